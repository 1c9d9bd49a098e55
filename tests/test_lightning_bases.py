"""Our modules under `lightning.pytorch`'s Trainer. The other tests use `pytorch_lightning`'s."""

import subprocess
import sys
import warnings

import pytest
import pytorch_lightning
import torch

from dino_extend import DinoDataModule, DinoModule
from tests.training.runs import changed, write_experiment

pytestmark = pytest.mark.slow

lightning = pytest.importorskip("lightning.pytorch")

OURS_FIRST = """
from dino_extend.lightning_bases import LightningModule
module = LightningModule()
import lightning, logging, pytorch_lightning
assert isinstance(module, lightning.LightningModule) and isinstance(module, pytorch_lightning.LightningModule)
logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)  # must still silence it
pytorch_lightning.Trainer()
"""


def test_both_trainers_give_the_same_weights_and_resume_each_others_runs(tmp_path):
    spec, threads = write_experiment(tmp_path), torch.get_num_threads()

    def fit(package, name, **options):
        data = DinoDataModule(spec)
        saver = package.callbacks.ModelCheckpoint(tmp_path / name, "{epoch}", monitor="val_score", save_top_k=-1)
        trainer = package.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], logger=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(overridden|overriding|configure_sharded_model)")
            trainer.fit(DinoModule(data), data, **options)
        return tmp_path / name / "epoch=1.ckpt"

    torch.set_num_threads(1)
    try:
        ours, theirs = fit(pytorch_lightning, "ours"), fit(lightning, "theirs")
        resumed = fit(lightning, "resumed", ckpt_path=tmp_path / "ours/epoch=0.ckpt")
    finally:
        torch.set_num_threads(threads)
    assert changed(ours, tmp_path / "ours/epoch=0.ckpt") and not changed(ours, theirs) and not changed(ours, resumed)


def test_lightning_may_be_imported_after_us():
    run = subprocess.run([sys.executable, "-c", OURS_FIRST], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0 and "GPU available" not in run.stderr, run.stderr
