"""What goes wrong in the middle of a run."""

import errno
import resource

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger

from dino_extend import DinoExtendError, train
from dino_extend.training import loading
from tests.training.runs import NO_VALIDATION, changed, latest, output, saved_step, statuses, weights

pytestmark = pytest.mark.slow

TWO_EPOCHS = "train.num_epochs=2"


def spoil_weights(module):
    module.detector.head.decoder.norm.weight.data[0] = torch.nan


def raising(error):
    def action(*_):
        raise error

    return action


@pytest.mark.parametrize(
    ("hook", "step", "overrides", "message"),
    [
        ("training_step", 4, [], "outputs became NaN or infinite at step 5"),
        ("on_before_optimizer_step", 5, [], "weights became NaN or infinite at step 6"),
        ("on_before_optimizer_step", 5, [NO_VALIDATION], "weights became NaN or infinite at step 6"),
    ],
)
def test_a_nan_names_the_step_and_the_images_and_is_never_saved(spec, once, hook, step, overrides, message):
    once(hook, step, spoil_weights)
    with pytest.raises(DinoExtendError, match=rf"{message}, on \S+p\d\.jpg, \S+p\d\.jpg"):
        train(spec, [TWO_EPOCHS, *overrides])
    assert saved_step(latest(spec)) == 3 and statuses(spec)[-1]["status"] == "FAILURE"
    assert all(tensor.isfinite().all() for file in output(spec).glob("*.pth") for tensor in weights(file).values())


def test_a_save_that_does_not_fit_keeps_the_last_checkpoint(spec, unbroken, once):
    expected, limits = unbroken(TWO_EPOCHS, "train.retention.mode=distill"), resource.getrlimit(resource.RLIMIT_FSIZE)
    # A cap on the size of this process's files fails a write half way, as a full disk does.
    once("on_train_epoch_end", 3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1])))
    try:
        with pytest.raises(DinoExtendError, match=r"Cannot write .*latest.pth: File too large.*Free some space"):
            train(spec, [TWO_EPOCHS])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_step(latest(spec)) == 3 and not list(output(spec).glob(".*"))
    assert not changed(train(spec, [TWO_EPOCHS]).checkpoint, expected.checkpoint)


def test_a_full_disk_that_the_logs_meet_first(spec, once, monkeypatch):
    full = raising(OSError(errno.ENOSPC, "No space left on device"))
    once("training_step", 3, lambda _: monkeypatch.setattr(CSVLogger, "save", full))
    with pytest.raises(DinoExtendError, match=r"No space left on device. The last checkpoint is unchanged"):
        train(spec, [TWO_EPOCHS])
    assert saved_step(latest(spec)) == 3


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_running_out_of_memory_names_the_settings(spec, once, error):
    once("training_step", 0, raising(error))
    with pytest.raises(DinoExtendError, match=r"dataset.batch_size \(now 2\).*train.activation_checkpoint"):
        train(spec)


def test_a_truncated_image_is_named_before_training(spec):
    image = spec.parent / "train" / "images" / "p3.jpg"
    image.write_bytes(image.read_bytes()[:1000])
    with pytest.raises(DinoExtendError, match=r"p3\.jpg"):
        train(spec)
    assert not output(spec).exists()


def spoiling(spec, *names):
    return lambda _: [(spec.parent / name).write_bytes(b"spoilt") for name in names]


def test_images_that_go_bad_are_skipped_and_counted_once(spec, once, capsys):
    once("on_fit_start", 0, spoiling(spec, "train/images/p3.jpg", "val/images/v1.jpg"))
    assert saved_step(train(spec, [TWO_EPOCHS]).checkpoint) == 6
    first, second = (line for line in capsys.readouterr().err.splitlines() if "Skipping" in line)
    assert "1 of at most 10" in first and "p3.jpg" in first
    assert "2 of at most 10" in second and "v1.jpg" in second


def test_too_many_bad_images_stop_the_run(spec, once, monkeypatch):
    monkeypatch.setattr(loading, "ALWAYS_TOLERATED", 1)
    once("on_fit_start", 0, spoiling(spec, "train/images/p1.jpg", "train/images/p4.jpg"))
    with pytest.raises(DinoExtendError, match="More than 1 images cannot be read"):
        train(spec)


def test_data_that_has_gone_stops_the_run(spec, once):
    once("on_fit_start", 0, lambda _: (spec.parent / "train").rename(spec.parent / "unmounted"))
    with pytest.raises(DinoExtendError, match="10 images in a row cannot be read"):
        train(spec)
