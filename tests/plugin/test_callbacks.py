import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dino_extend.retention.callbacks import RECENCY

from dino_extend import DinoExtendError, PseudoLabelDataset, RetentionAveraging, RetentionReport
from tests.plugin.samples import BLUE, CLASSES, GREEN, QUIET, RED, learner, scene, target

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("in_tmp_path")]

VALIDATION = [(scene(), target(RED, GREEN, BLUE))] * 6


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def package(request):
    return pytest.importorskip(request.param)


def average(values):
    result = 0
    for step, value in enumerate(values, 1):
        result += (value - result) * (RECENCY + 1) / (step + RECENCY)
    return result


def gains(path):
    return torch.load(path)["state_dict"]["model.gains"]


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_average_takes_each_optimizer_step_once(package, accumulated):
    module = learner(package)
    averaging = RetentionAveraging(old_weight_share=0.2)
    package.Trainer(max_epochs=1, accumulate_grad_batches=accumulated, callbacks=averaging, **QUIET).fit(module)
    blue = 0.8 * average(0.25 * step for step in range(1, 4 // accumulated + 1))
    assert module.model.gains.tolist() == pytest.approx([1 - blue, 1, blue])


def test_excluded_modules_lose_their_start_and_frozen_ones_may_thaw(package):
    class Thaw(package.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.model.gains.requires_grad_(trainer.current_epoch == 1)

    module = learner(package)
    module.model.gains.requires_grad_(False)
    callbacks = [Thaw(), RetentionAveraging(old_weight_share=0.5, exclude=module.model, decay=0)]
    package.Trainer(max_epochs=2, callbacks=callbacks, **QUIET).fit(module)
    assert module.model.gains.tolist() == [0, 1, 1]


@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoints_hold_the_average(package, weights_only):
    saver = package.callbacks.ModelCheckpoint(
        ".", "{step}", every_n_train_steps=1, save_top_k=-1, save_weights_only=weights_only
    )
    package.Trainer(max_epochs=1, callbacks=[RetentionAveraging(old_weight_share=0), saver], **QUIET).fit(
        learner(package)
    )
    assert gains("step=3.ckpt")[2].item() == pytest.approx(average([0.25, 0.5, 0.75]))


def test_a_resumed_run_ends_as_an_unbroken_one(package):
    def fit(folder, seed, **options):
        torch.manual_seed(seed)
        module = learner(package)
        report = RetentionReport(VALIDATION, module.model, CLASSES, "blue", output_dir=folder)
        saver = package.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        package.Trainer(max_epochs=3, callbacks=[report, RetentionAveraging(), saver], **QUIET).fit(module, **options)
        return module.state_dict(), json.loads(Path(folder, "report.json").read_text())

    weights, report = fit("unbroken", 0)
    assert [entry["epoch"] for entry in report["history"]] == [1, 2, 3]
    for epoch in (0, 2):  # the last has nothing left to train
        resumed_weights, resumed_report = fit(f"from_{epoch}", 1, ckpt_path=f"epoch={epoch}.ckpt")
        torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
        assert resumed_report == report


def test_the_report_compares_with_the_model_as_it_was(package, tmp_path):
    module = learner(package)
    report = RetentionReport(VALIDATION, lambda images: module.model(images), dict(enumerate(CLASSES)), [BLUE])
    best = package.callbacks.ModelCheckpoint(monitor="retention_score", mode="max")
    trainer = package.Trainer(max_epochs=2, callbacks=[report, RetentionAveraging(), best], **QUIET)
    trainer.fit(module)
    assert report.comparison.means() == pytest.approx(
        {"old_mAP_before": 1, "old_mAP_after": 0.5, "new_mAP": 1, "mAP": 2 / 3}
    )
    assert trainer.callback_metrics["old_mAP"] == 0.5 and "epoch=0" in best.best_model_path
    assert report.verdict.status == "lost" and "red: AP 100.0 to 0.0 (-100.0; 95% interval" in str(report.verdict)
    assert report.report == tmp_path / "report.html" and "data:image/jpeg" in report.report.read_text()


def test_a_function_that_misses_the_model_in_training_is_pointed_out(package, capsys):
    module = learner(package)
    frozen = copy.deepcopy(module.model)
    mistaken = RetentionReport(VALIDATION, frozen, CLASSES, "blue", every_n_epochs=0)
    package.Trainer(max_epochs=1, callbacks=[mistaken], **QUIET).fit(module)
    assert "No detection has changed" in capsys.readouterr().err

    right = RetentionReport(VALIDATION, lambda images: module.model.eval()(images), CLASSES, "blue", teacher=frozen)
    package.Trainer(max_epochs=2, callbacks=[right], **QUIET).fit(module.train())
    assert right.verdict.status == "lost" and "No detection has changed" not in capsys.readouterr().err


def test_a_teacher_that_has_been_trained_is_refused(package):
    def fit(choose_teacher, **options):
        module = learner(package)
        teacher, loader = choose_teacher(module.model), module.train_dataloader()

        class Data(package.LightningDataModule):
            def train_dataloader(self):
                PseudoLabelDataset([scene()], teacher, CLASSES, "blue")
                return loader

        trainer = package.Trainer(max_epochs=1 + len(options), **QUIET)
        trainer.fit(module, Data(), **options)
        return trainer.checkpoint_callback.best_model_path

    saved = fit(lambda model: model)
    with pytest.raises(DinoExtendError, match="already taken 4 steps"):
        fit(lambda model: model, ckpt_path=saved)
    assert gains(fit(copy.deepcopy, ckpt_path=saved))[2] == 2


def test_mistaken_options_are_named(package):
    with pytest.raises(DinoExtendError, match="old_weight_share is 10"):
        RetentionAveraging(old_weight_share=10)
    with pytest.raises(DinoExtendError, match="exclude has a Linear that is no part"):
        stranger = RetentionAveraging(exclude=[torch.nn.Linear(1, 1)])
        package.Trainer(max_epochs=1, callbacks=[stranger], **QUIET).fit(learner(package))


@pytest.mark.slow
def test_two_ranks_share_the_work_and_agree(tmp_path):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, "-m", "tests.plugin.two_ranks", str(tmp_path)], Path(__file__).parents[2]
    run = subprocess.run(command, cwd=root, env=os.environ | loopback, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    first, second = (json.loads((tmp_path / f"rank_{rank}.json").read_text()) for rank in range(2))
    assert first == second and run.stderr.count("Old classes:") == 1
    assert first["shown_to_teacher"] == 2 and first["labels"] == [[RED], [], [GREEN], [RED]]
    assert first["report"]["images"] == 3 and first["report"]["new_mAP"] == pytest.approx(1)
