"""The public modules, with a Trainer of the user's own."""

import pickle

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities import move_data_to_device

from dino_extend import DinoDataModule, DinoModule, load, train
from dino_extend.core.batch import Labels, Sample, collate
from dino_extend.models.layers import Recomputable
from dino_extend.models.protocol import LossOptions
from dino_extend.spec.dataset import DatasetSpec
from dino_extend.training import hardware
from dino_extend.training.identity import RUN_KEY
from tests.training.runs import CLASSES, NO_VALIDATION, changed, images

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def fit(spec, *overrides, ckpt_path=None, **options):
    data = DinoDataModule(spec, overrides)
    module = DinoModule(data)
    trainer = Trainer(accelerator="cpu", default_root_dir=spec.parent, enable_progress_bar=False, **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer, module


def test_the_default_checkpoint_opens_with_load_and_is_what_train_gives(spec, unbroken):
    trainer, module = fit(spec, max_epochs=2)
    path = trainer.checkpoint_callback.best_model_path
    assert torch.load(path, weights_only=True)["global_step"] == 6
    assert load(path).classes == CLASSES and "val_mAP" in trainer.callback_metrics
    assert torch.equal(load(path)(images()).pred_logits, module.eval()(images()).pred_logits)
    assert not changed(path, unbroken("train.num_epochs=2", "train.retention.mode=distill").checkpoint)


def test_resuming_from_any_step(spec, tmp_path):
    every_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(spec, NO_VALIDATION, max_epochs=2, callbacks=[every_step])
    for step in (3, 4):  # an epoch's last, and the next one's first
        trainer, _ = fit(spec, NO_VALIDATION, max_epochs=2, ckpt_path=tmp_path / f"step={step}.ckpt")
        trainer.save_checkpoint(tmp_path / "resumed.ckpt", weights_only=True)
        assert not changed(tmp_path / "resumed.ckpt", tmp_path / "step=6.ckpt")


def test_to_checkpoint_leaves_the_live_weights_alone(spec):
    class Peek(Callback):
        def on_before_optimizer_step(self, trainer, module, _):
            live = {name: tensor.clone() for name, tensor in module.detector.state_dict().items()}
            self.saved = {key: tensor.clone() for key, tensor in module.to_checkpoint().tensors.items()}
            torch.testing.assert_close(module.detector.state_dict(), live, rtol=0, atol=0)
            self.live = live

    peek = Peek()
    fit(spec, NO_VALIDATION, max_epochs=1, callbacks=[peek], logger=False, enable_checkpointing=False)
    assert not torch.equal(peek.saved["transformer.decoder.norm.weight"], peek.live["head.decoder.norm.weight"])


def test_the_average_counts_the_steps_that_the_loss_scaler_skips(spec, monkeypatch):
    monkeypatch.setattr(hardware, "FIRST_LOSS_SCALE", 2.0**40)
    trained = train(spec, [NO_VALIDATION, "train.precision=fp16", "train.optim.optimizer=SGD"]).checkpoint
    assert torch.load(trained, weights_only=True)[RUN_KEY]["average"]["steps"] == 3


def test_the_module_can_be_pickled_as_ddp_spawn_needs(spec):
    copied = pickle.loads(pickle.dumps(DinoModule(DinoDataModule(spec))))
    (averaging,) = copied.own_callbacks
    assert averaging.model is copied.detector


def test_validating_alone_measures_the_starting_model(spec):
    data = DinoDataModule(spec, ["train.retention.mode=exact"])
    module = DinoModule(data)
    (metrics,) = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).validate(module, data)
    assert metrics["val_AP/Face"] == pytest.approx(module.comparison.old[1].before.ap)


def test_recomputing_changes_neither_gradients_nor_batch_statistics(spec):
    data = DinoDataModule(spec, ["train.retention.mode=off"])
    batch, outcomes = next(iter(data.train_dataloader())), []
    for recompute in (False, True):
        module = DinoModule(data)
        detector = module.detector.train()  # batch norms too, as when there is no starting detector
        detector.configure_training(dropout=0.1, drop_path=0.3, recompute=recompute)
        calls = []
        detector.encoder.layers[0].attention.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(0)
        detector.loss(batch, data.spec.model, LossOptions()).total.backward()
        assert len(calls) == 1 + recompute
        statistics = {name: value for name, value in detector.named_buffers() if "running" in name}
        outcomes.append(({name: weight.grad for name, weight in detector.named_parameters()}, statistics))
    assert all(value.any() for value in statistics.values())
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_frozen_part_that_carries_gradients_is_recomputed_too(spec):
    data = DinoDataModule(spec, ["train.retention.mode=off", "train.freeze=[transformer.encoder]"])
    module, calls = DinoModule(data), []
    module.detector.configure_training(recompute=True)
    module.detector.encoder.layers[0].attention.register_forward_pre_hook(lambda *_: calls.append(1))
    module.detector.loss(next(iter(data.train_dataloader())), data.spec.model, LossOptions()).total.backward()
    assert len(calls) == 2 and not module.detector.encoder.training


@pytest.mark.parametrize(
    ("overrides", "free_bytes", "expected"),
    [
        ([], 1e8, False),
        (["dataset.augmentation.scales=[800]", "dataset.augmentation.random_resize_max_size=1333"], 1e8, True),
        (["train.activation_checkpoint=false"], 1, False),
        (["train.activation_checkpoint=true"], 1e12, True),
    ],
)
def test_activations_are_recomputed_when_memory_needs_it(spec, monkeypatch, overrides, free_bytes, expected):
    monkeypatch.setattr(hardware, "_memory_of", lambda device: free_bytes)
    _, module = fit(spec, NO_VALIDATION, "train.retention.mode=off", *overrides, max_epochs=0, logger=False)
    assert {part.recompute for part in module.modules() if isinstance(part, Recomputable)} == {expected}
    assert module.detector.encoder.training


def test_the_memory_estimate_allows_for_a_wide_and_a_tall_image_in_one_batch():
    dataset = DatasetSpec(batch_size=2, augmentation={"scales": [48], "random_resize_max_size": 80})
    labels = Labels(torch.zeros(0, 4), torch.zeros(0).long(), torch.zeros(0), *torch.zeros(2, 0).bool())
    batch = collate([Sample(torch.zeros(3, *size), labels, torch.ones(1), "") for size in [(48, 80), (80, 48)]])
    assert hardware._max_pixels(dataset) == batch.padding_mask.numel()


def test_every_tensor_of_a_batch_follows_it_to_the_device(spec):
    batch = move_data_to_device(next(iter(DinoDataModule(spec).train_dataloader())), "meta")
    targets = batch.targets
    assert all(tensor.is_meta for tensor in (batch.images, *targets.objects, *targets.ignored, targets.exhaustive))
    assert all(isinstance(count, int) for count in targets.counts)
