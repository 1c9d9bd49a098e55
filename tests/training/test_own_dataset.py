"""`DinoDataModule` on a user's Dataset."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from torchvision.transforms.v2.functional import to_dtype, to_image

from dino_extend import DinoDataModule, DinoExtendError, DinoModule
from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.report import write_report
from dino_extend.retention import teacher
from tests.training.runs import CLASSES, changed, validation_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = {10 - class_id: name for class_id, name in enumerate(CLASSES) if class_id}  # not the model's numbering


def as_items(images, convert=lambda image: image):
    spans = map(images.span, range(len(images)))
    return [
        (convert(images.open(index)), {"boxes": images.boxes[span], "labels": 10 - images.class_ids[span]})
        for index, span in enumerate(spans)
    ]


@pytest.fixture
def datasets(spec):
    """The spec's own data, as float tensors and as PIL images."""
    experiment = DinoDataModule(spec).experiment
    train = as_items(experiment.train, lambda image: to_dtype(to_image(image), torch.float32, scale=True))
    return {"train_dataset": train, "val_dataset": as_items(experiment.val), "classes": NAMES}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["off", "distill", "exact", "auto"])
def test_it_trains_and_resumes_as_the_same_data_in_files_does(spec, datasets, mode, tmp_path):
    def fit(name, ckpt_path=None, **sources):
        data = DinoDataModule(spec, [f"train.retention.mode={mode}", f"results_dir={tmp_path / name}"], **sources)
        module, saver = DinoModule(data), ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1)
        trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], logger=False, enable_progress_bar=False)
        trainer.fit(module, data, ckpt_path=ckpt_path)
        return module.comparison

    from_files, from_datasets = fit("files"), fit("datasets", **datasets)
    assert not changed(tmp_path / "files/epoch=1.ckpt", tmp_path / "datasets/epoch=1.ckpt")
    assert validation_scores(from_datasets) == validation_scores(from_files)
    assert "Old classes" in write_report(from_datasets, tmp_path).read_text()
    (tmp_path / "datasets/epoch=1.ckpt").unlink()
    fit("datasets", tmp_path / "datasets/epoch=0.ckpt", **datasets)
    assert not changed(tmp_path / "files/epoch=1.ckpt", tmp_path / "datasets/epoch=1.ckpt")


def test_it_is_stored_once_and_by_its_contents(spec, datasets, monkeypatch):
    def stored():
        return {path: path.stat().st_mtime_ns for path in (spec.parent / "results/cache/datasets").iterdir()}

    DinoDataModule(spec, **datasets).setup("fit")
    first = stored()
    monkeypatch.delattr(teacher, "predict_each")  # its detections must all come from the cache
    DinoDataModule(spec, **datasets).setup("fit")
    assert stored() == first

    pixels = torch.randint(256, datasets["train_dataset"][0][0].shape, dtype=torch.uint8)
    datasets["train_dataset"][0] = (pixels / 255, None)
    images = DinoDataModule(spec, **datasets).experiment.train
    assert sorted(path.suffix for path in stored().keys() - first.keys()) == [".json", ".png"]
    assert np.array_equal(images.open(0), pixels.permute(1, 2, 0)) and images.starts[1] == 0


def test_it_fills_an_open_key_and_takes_a_sources_overrides(spec, datasets):
    text = spec.read_text()
    spec.write_text(
        text[: text.index("  train_data_sources")] + "  train_data_sources: ???\n" + text[text.index("  val_d") :]
    )
    overrides = ["dataset.train_data_sources.0.incomplete_classes=[Person]"]
    experiment = DinoDataModule(spec, overrides, train_dataset=datasets["train_dataset"], classes=NAMES).experiment
    assert (experiment.train.coverage[:, CLASSES.index("Person")] == Coverage.INCOMPLETE).all()
    assert experiment.val.path(0).is_relative_to(spec.parent / "val")


def test_mistakes_are_named(spec, datasets):
    with pytest.raises(DinoExtendError, match="classes names the labels of train_dataset"):
        DinoDataModule(spec, **datasets | {"classes": None})
    normalised = [(4 * image - 2, target) for image, target in datasets["train_dataset"]]
    with pytest.raises(DinoExtendError, match="Item 0 of train_dataset has pixels from -"):
        DinoDataModule(spec, **datasets | {"train_dataset": normalised})
