"""The NMS that `distill` stores for its new classes."""

import pytest
import torch
from torchvision.ops import box_iou

from dino_extend import export, load, remap
from dino_extend.checkpoint.detector import build_network, checkpoint_of
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.boxes import NMS_IOU
from dino_extend.toy import DETECTOR
from dino_extend.toy.scenes import write_scenes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every query of `plain.pth` detects both classes. `nms.pth` has the same weights, and NMS for squares."""
    folder, toy = tmp_path_factory.mktemp("nms"), open_checkpoint(DETECTOR)
    network = build_network(toy)
    network.shift_class_bias([0, 1], 10, 0)
    save_checkpoint(checkpoint_of(network, toy, toy.metadata), folder / "plain.pth")
    network.add_nms([1])
    save_checkpoint(checkpoint_of(network, toy, toy.metadata), folder / "nms.pth")
    return folder


@pytest.fixture(scope="module")
def image(folder):
    return f"{write_scenes(folder / 'scenes', 1, seed=1)['image_dir']}/0001.jpg"


def duplicates(path, image, name):
    boxes = torch.as_tensor(load(path).predict(image, 0.5, classes=name).boxes)
    assert len(boxes)
    return int((box_iou(boxes, boxes).triu(1) > NMS_IOU).sum())


def test_a_loaded_model_removes_the_duplicates_of_those_classes_alone(folder, image):
    assert open_checkpoint(folder / "nms.pth").metadata.nms_classes == ("square",)
    assert duplicates(folder / "plain.pth", image, "square") > duplicates(folder / "nms.pth", image, "square") == 0
    assert duplicates(folder / "plain.pth", image, "circle") == duplicates(folder / "nms.pth", image, "circle") > 0


def test_it_follows_its_class_through_a_remap(folder, image, tmp_path):
    changed = remap(
        folder / "nms.pth", rename_class={"square": "box"}, drop_class=["circle"], output=tmp_path / "a.pth"
    )
    assert duplicates(changed.output, image, "box") == 0
    dropped = remap(folder / "nms.pth", drop_class=["square"], output=tmp_path / "b.pth")
    assert open_checkpoint(dropped.output).metadata.nms_classes == ()


@pytest.mark.slow
def test_the_export_removes_them_too(folder, image, tmp_path):
    pytest.importorskip("onnxruntime")
    exported = export(checkpoint=folder / "nms.pth", output=tmp_path / "nms.onnx").onnx_file
    assert duplicates(exported, image, "square") == 0 < duplicates(exported, image, "circle")
