import pytest
import torch

from dino_extend import evaluate, load
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from scripts.make_demo_detector import make_detector


def layout(path):
    return {key: (value.shape, value.dtype) for key, value in torch.load(path, weights_only=True)["state_dict"].items()}


def test_the_shipped_detector_is_small():
    assert DETECTOR.stat().st_size < 3_000_000
    assert {dtype for _, dtype in layout(DETECTOR).values() if dtype.is_floating_point} == {torch.float16}
    assert load(DETECTOR).classes == list(OLD_CLASSES)


def test_the_shipped_detector_finds_its_classes(tmp_path):
    scenes = write_scenes(tmp_path, 12, seed=3, labelled=OLD_CLASSES)
    spec = {"dataset": {"test_data_sources": scenes, "workers": 0}, "evaluate": {"checkpoint": DETECTOR}}
    assert evaluate({"results_dir": tmp_path, **spec}).mAP > 0.8


@pytest.mark.slow
def test_the_script_makes_a_detector_like_the_shipped_one(tmp_path):
    make_detector(tmp_path / "detector.pth", scenes=8, epochs=1)
    assert layout(tmp_path / "detector.pth") == layout(DETECTOR)
