"""Running out of memory while reading is an error of its own, and is never taken for a damaged file."""

import errno

import numpy as np
import pytest
import torch
from PIL import ImageFile

from dino_extend.core.errors import OutOfMemoryError
from dino_extend.core.memory import explained_worker_loss, reading
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data import images
from dino_extend.data.dataset import BatchPlan, Supervision, TrainingBatches, ValidationImages
from dino_extend.deploy.samples import without_labels
from dino_extend.evaluation.predict import predict_each
from dino_extend.spec import AugmentationSpec
from tests.datasets import write_image

MESSAGE = r"^Ran out of memory while reading .*large\.png\. Free some memory"


def fail_to_decode(monkeypatch, error):
    def load(_):
        raise error

    monkeypatch.setattr(ImageFile.ImageFile, "load", load)


@pytest.fixture
def large(tmp_path, monkeypatch):
    found = without_labels([write_image(tmp_path / "large.png")], 1)
    fail_to_decode(monkeypatch, MemoryError())
    return found


@pytest.mark.parametrize("allocate", [lambda: np.empty(2**60, np.uint8), lambda: torch.empty(2**60, dtype=torch.uint8)])
def test_a_refused_allocation_names_the_file(allocate):
    with pytest.raises(OutOfMemoryError, match=MESSAGE), reading("large.png"):
        allocate()


@pytest.mark.parametrize("error", [RuntimeError("bad header"), OSError(errno.EIO, "Input/output error")])
def test_other_errors_pass(error):
    with pytest.raises(type(error)), reading("a.png"), explained_worker_loss():
        raise error


@pytest.mark.parametrize(("has_room", "expected"), [(True, images.UnreadableImageError), (False, OutOfMemoryError)])
def test_a_decoder_s_failure_is_the_file_s_only_if_there_was_room(tmp_path, monkeypatch, has_room, expected):
    path = write_image(tmp_path / "large.png")
    fail_to_decode(monkeypatch, OSError("broken data stream when reading image file"))
    monkeypatch.setattr(images, "has_room", lambda _: has_room)
    with pytest.raises(expected, match=r"large\.png"):
        images.open_image(path)


def test_training_does_not_skip_the_image(large):
    batches = TrainingBatches(Supervision.plain(large), AugmentationSpec(), Preprocessing(), {0: "BG"}, 0)
    assert isinstance(batches[BatchPlan([0], 0)], OutOfMemoryError)


def test_the_teacher_does_not_take_the_image_for_empty(large):
    with pytest.raises(OutOfMemoryError, match=MESSAGE):
        list(predict_each(torch.nn.Identity(), large.paths(), Preprocessing()))


def test_a_worker_s_error_comes_without_its_traceback(large):
    dataset = ValidationImages(large, Preprocessing())
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(OutOfMemoryError, match=MESSAGE), explained_worker_loss():
        list(loader)


def test_a_killed_worker_is_explained():
    with pytest.raises(OutOfMemoryError, match=r"Lower dataset\.workers"), explained_worker_loss():
        raise RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. ")
