"""Ultralytics' own exports of untrained models, and our drop-in files in its own client and by Frigate's rules.

Ultralytics is AGPL, so it runs in a process of its own, from the folder $ULTRALYTICS_PEER that `.ci/run` fills.
"""

import json
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_convert, nms

import dino_extend
from benchmarks.clients import SIDE, by_frigates_rules, ultralytics
from dino_extend import DinoExtendError
from tests.onnx_bases import NAMES, Found, assert_same, of_labels, photo, run, write_add_on

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("ULTRALYTICS_PEER" not in os.environ, reason="needs Ultralytics at $ULTRALYTICS_PEER"),
]

# By file name: Ultralytics' config, and the options of its export.
EXPORTS = {
    "plain": ("yolov8n.yaml", {}),
    "dynamic": ("yolo11n.yaml", {"dynamic": True}),
    "end_to_end": ("yolo26n.yaml", {"nms": False}),
    "with_nms": ("yolov8n.yaml", {"nms": True}),
}
THRESHOLD = 0.4

# As built, a model's outputs hardly depend on its input. Measured norms and larger class weights make them.
EXPORT = """
import torch
from ultralytics.nn.tasks import DetectionModel
exports, names, side = map(json.loads, sys.argv[1:])
for name, (config, options) in exports.items():
    torch.manual_seed(0)
    yolo, network = YOLO(config), DetectionModel(config, nc=len(names), verbose=False)
    network.args, yolo.model = yolo.model.args, network
    network.names, network.task, network.yaml["yaml_file"] = dict(enumerate(names)), "detect", name
    for key, part in network.named_modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum, part.eps = 1, 0.01
        elif type(part) is torch.nn.Conv2d and part.bias is not None and part.out_channels == len(names):
            part.weight.data *= 5
            part.bias.data.fill_(-3)
    network.train()(torch.nn.functional.interpolate(torch.rand(8, 3, 6, 6), side, mode="bicubic"))
    yolo.export(format="onnx", imgsz=side, simplify=False, **options)
yolo.save("pickled.pt")
"""
PREDICT = """
threshold, side, *models = sys.argv[1:]
options = {"conf": float(threshold), "imgsz": int(side)}  # a dynamic file would run at 640
found = {model: YOLO(model, task="detect")("photo.png", **options)[0] for model in models}
with open("found.json", "w") as file:
    json.dump({model: [list(each.names.values()), each.boxes.data.tolist()] for model, each in found.items()}, file)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With each export, its add-on and its drop-in file, and what Ultralytics finds with them."""
    folder = tmp_path_factory.mktemp("ultralytics")
    photo(SIDE, 75).save(folder / "photo.png")
    ultralytics(EXPORT, folder, *map(json.dumps, (EXPORTS, NAMES, SIDE)))
    for name in EXPORTS:
        add_on = write_add_on(folder / f"{name}.onnx", "dog", bias=3.5).rename(folder / f"{name}.safetensors")
        dino_extend.combine(folder / f"{name}.onnx", add_on, output=folder / f"{name}_dog.onnx")
    ultralytics(PREDICT, folder, THRESHOLD, SIDE, *(path.name for path in folder.glob("*.onnx")))
    return folder


def found_by_ultralytics(folder, file):
    names, rows = json.loads((folder / "found.json").read_text())[file]
    rows = np.array(rows)
    return names, Found(rows[:, :4], rows[:, 4], rows[:, 5])


@pytest.mark.parametrize("name", EXPORTS)
def test_we_detect_what_ultralytics_does(folder, name):
    for file in (f"{name}.onnx", f"{name}_dog.onnx"):
        model, (names, expected) = dino_extend.load(folder / file), found_by_ultralytics(folder, file)
        assert model.classes == names
        assert_same(model.predict(folder / "photo.png", THRESHOLD), expected)


@pytest.mark.parametrize("name", EXPORTS)
def test_ultralytics_finds_the_old_detections_and_the_add_ons(folder, name):
    (_, before), (names, after) = (found_by_ultralytics(folder, f"{name}{end}.onnx") for end in ("", "_dog"))
    assert names == [*NAMES, "dog"]
    assert_same(of_labels(after, range(3)), before)
    beside = dino_extend.load(folder / f"{name}.onnx", add_ons=folder / f"{name}.safetensors")
    assert_same(of_labels(after, [3]), beside.predict(folder / "photo.png", THRESHOLD, classes="dog"), least=1)


def test_frigates_rules_give_the_best_of_the_old_and_the_new(folder):
    photo(SIDE, SIDE).save(region := folder / "region.png")
    (found,) = by_frigates_rules(folder / "plain_dog.onnx", [region])
    both = dino_extend.load(folder / "plain.onnx", add_ons=folder / "plain.safetensors")
    images = both.preprocessing.normalise(photo(SIDE, SIDE))[None]
    old, (logits, boxes) = torch.from_numpy(run(folder / "plain.onnx", images.numpy())[0][0].T), both(images)
    new = torch.cat([SIDE * boxes[0, 300:], logits[0, 300:].sigmoid()], dim=1).detach()
    rows = torch.cat([F.pad(old, (0, 1)), new])
    corners, (scores, labels) = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
    kept = nms(corners, scores, 0.4)[:20]
    assert_same(found, Found(*(part[kept[scores[kept] > 0.4]].numpy() for part in (corners, scores, labels))))
    assert 3 in found.labels and (found.labels < 3).any()


def test_images_are_resized_as_opencv_resizes_them(folder):
    cv2, image = pytest.importorskip("cv2"), photo(333, 205)
    resized = dino_extend.load(folder / "plain.onnx").preprocessing.resize(image)
    assert resized.size == (128, 79)
    assert np.abs(np.asarray(resized, int) - cv2.resize(np.asarray(image), resized.size)).max() <= 1


def test_its_pickle_is_not_opened(folder, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("It was unpickled."))
    with pytest.raises(DinoExtendError, match="yolo export model="):
        dino_extend.load(folder / "pickled.pt")
