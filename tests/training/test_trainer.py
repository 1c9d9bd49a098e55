"""Loggers and callbacks that a spec names."""

import pytest
from pytorch_lightning.callbacks import LearningRateMonitor

from dino_extend import DinoExtendError, load, load_spec, train
from dino_extend.training.trainer import user_callbacks
from tests.training.runs import CLASSES, changed, output

OWN = """
from pathlib import Path
from pytorch_lightning import Callback

class Note(Callback):
    def __init__(self, name):
        self.file = Path(__file__).with_name(name)

    def on_validation_end(self, trainer, module):
        self.file.write_text(" ".join(trainer.callback_metrics))

Foreign = type("Foreign", (type("Callback", (), {"__module__": "lightning.pytorch.callbacks.callback"}),), {})
"""


def callbacks(*entries):
    return f"train.callbacks=[{', '.join(f'{{_target_: {entry}}}' for entry in entries)}]"


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OWN)


@pytest.mark.slow
def test_they_run_beside_ours_and_change_no_weight(spec, own, unbroken, tmp_path, capsys):
    entries = callbacks(
        "pytorch_lightning.callbacks.ModelCheckpoint, monitor: val_score, mode: max, filename: top",
        "pytorch_lightning.callbacks.TQDMProgressBar",
        "pytorch_lightning.callbacks.LearningRateMonitor, logging_interval: epoch",
        "mine.py:Note, name: seen.txt",
    )
    overrides = [entries, "train.loggers=[{_target_: pytorch_lightning.loggers.CSVLogger, save_dir: more}]"]
    train(spec, [*overrides, "train.is_dry_run=true"])
    assert not any((tmp_path / name).exists() for name in ("results", "more", "seen.txt"))

    result = train(spec, overrides)
    assert not changed(result.checkpoint, unbroken().checkpoint)
    assert "Epoch 0" in capsys.readouterr().out and "val_score" in (tmp_path / "seen.txt").read_text()
    assert load(output(spec) / "logs/version_0/checkpoints/top.ckpt").classes == CLASSES
    for logs in (tmp_path / "more/lightning_logs", output(spec) / "logs"):
        assert "lr-AdamW" in (logs / "version_0/metrics.csv").read_text()


def test_lightnings_other_name_works():
    spec = load_spec({}, [callbacks("lightning.pytorch.callbacks.LearningRateMonitor")])
    assert [type(callback) for callback in user_callbacks(spec.train)] == [LearningRateMonitor]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("collections.Counter", "gives a Counter, which is not a Callback of pytorch_lightning. Name a subclass"),
        ("pytorch_lightning.loggers.CSVLogger, save_dir: more", "Move it to train.loggers"),
        ("mine.py:Foreign", "import its base class from pytorch_lightning"),
    ],
)
def test_what_is_no_callback_is_named(own, entry, message):
    with pytest.raises(DinoExtendError, match=rf"train.callbacks.0: .*{message}"):
        user_callbacks(load_spec({}, [callbacks(entry)]).train)


def test_lightnings_objection_is_passed_on(spec):
    with pytest.raises(DinoExtendError, match=r"entry of train.callbacks.*multiple progress bar"):
        train(spec, [callbacks(*["pytorch_lightning.callbacks.TQDMProgressBar"] * 2)])
