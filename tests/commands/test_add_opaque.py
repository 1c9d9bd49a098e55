"""`add`, and the commands around it, on bases that can only be run: ONNX files and functions."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.transforms.v2.functional import pil_to_tensor

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.core.coco import CocoWriter
from tests.encoders import write_encoders
from tests.onnx_bases import NAMES, Found, assert_same, client, of_labels, photo, write_backbone, write_base

pytestmark = pytest.mark.slow
QUICK = ["train.folds=null", "train.precision=fp32", "dataset.workers=0", "train.num_epochs=1"]
WIDE = (128, 56)  # which a YOLO's canvas holds as it is, under a margin of 20 pixels


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_lamps(folder, count=12, seed=0, name="lamp"):
    """White squares on dark images. Returns the boxes."""
    (folder / "images").mkdir(parents=True)
    coco, random, boxes = CocoWriter({1: name}), np.random.default_rng(seed), []
    for number in range(count):
        image, (left, top) = (
            photo(*WIDE, 100 * seed + number).point(lambda level: level // 3),
            random.integers((100, 32)),
        )
        boxes.append([int(left), int(top), int(left) + 24, int(top) + 24])
        image.paste("white", boxes[-1])
        image.save(folder / "images" / f"{number}.png")
        coco.add_image(number, file_name=f"{number}.png", width=WIDE[0], height=WIDE[1])
        coco.add_box(number, 1, [*boxes[-1][:2], 24, 24])
    coco.write(folder / "annotations.json")
    return boxes


def spec_for(folder):
    source = {"image_dir": str(folder / "images"), "json_file": str(folder / "annotations.json")}
    return {"results_dir": str(folder.parent / "results"), "dataset": {"val_data_sources": [source], "workers": 0}}


def fast_overrides(folder, repeats):
    """With no encoders to be had, there is no teacher."""
    backbone, absent = write_backbone(folder / "backbone"), folder / "absent"
    encoders = [f"train.retention.encoders.{part}={absent}" for part in ("detector", "backbone")]
    return [*QUICK, *encoders, f"train.retention.fast_backbone={backbone}", f"train.repeats={repeats}"]


def corner_finder(images):
    """Finds one bee, in the top left quarter of any image."""
    boxes = [torch.tensor([[2.0, 3.0, image.shape[2] / 2, image.shape[1] / 2]]) for image in images]
    return [{"boxes": each, "scores": torch.tensor([0.8]), "labels": torch.tensor([1])} for each in boxes]


def test_a_fast_add_on_learns_on_the_letterbox_and_every_command_takes_its_file(tmp_path):
    base, _ = write_base(tmp_path / "base.onnx", "yolov8"), write_lamps(tmp_path / "train")
    overrides = fast_overrides(tmp_path, 40)
    result = dino_extend.add(base, tmp_path / "train", output=tmp_path / "out", fast=True, overrides=overrides)
    assert result.weights == tmp_path / "out/model.onnx" and not list(result.weights.parent.glob("*.pth"))
    assert "the base's backbone" in dino_extend.inspect(result.weights).add_ons["lamp"]
    for number, box in enumerate(write_lamps(tmp_path / "val", 4, seed=1)):
        image = Image.open(tmp_path / f"val/images/{number}.png")
        found = client(result.weights, "yolov8", image)
        assert of_labels(found, [3]).boxes[0] == pytest.approx(box, abs=5)
        assert_same(of_labels(found, range(3)), client(base, "yolov8", image))

    spec, images = spec_for(tmp_path / "val"), tmp_path / "val/images"
    scores = dino_extend.evaluate(spec, [f"evaluate.checkpoint={result.weights}"])
    beside = dino_extend.evaluate(spec, [f"evaluate.checkpoint={base}"], add_ons=result.add_on)
    assert scores.mAP50 > 0.9 and scores.mAP == pytest.approx(beside.mAP, abs=0.02)
    comparison = dino_extend.compare(base, result.weights, spec, max_drop=0).comparison
    assert comparison.same_weights == {0, 1, 2} and comparison.new[0].after.ap == pytest.approx(scores.mAP)
    dino_extend.inference(result.weights, images=images, output=tmp_path / "shown")
    assert "lamp" in (tmp_path / "shown/labels/0.txt").read_text()
    dino_extend.label(images, "lamp", model=result.weights, output=tmp_path / "labels.json", threshold=0.3)
    assert len(json.loads((tmp_path / "labels.json").read_text())["annotations"]) >= 4


def test_a_name_is_added_and_then_a_class_with_images(tmp_path):
    base, encoders = write_base(tmp_path / "base.onnx", "rt-detr"), write_encoders(tmp_path)
    named = dino_extend.add(base, text="dog", output=tmp_path / "named", overrides=encoders)
    assert str(tmp_path / "named/model.labels.txt") in str(named)
    write_lamps(tmp_path / "train", 4)
    overrides = [*QUICK, *encoders, "train.repeats=1"]
    second = dino_extend.add(named.weights, tmp_path / "train", output=tmp_path / "second", overrides=overrides)
    assert (tmp_path / "second/model.labels.txt").read_text().split() == [*NAMES, "dog", "lamp"]
    image = photo(200, 90)
    assert_same(of_labels(client(second.weights, "rt-detr", image, 0.3), range(3)), client(base, "rt-detr", image, 0.3))
    assert list(dino_extend.inspect(second.weights).add_ons) == ["dog", "lamp"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.retention.mode=distill"], "can only be run"),
        (["train.retention.mode=off"], "can only be run"),
        (["train.retention.branch_depth=backbone"], "can only be run"),
        (["dataset.augmentation.test_random_resize=64"], "must have its input size"),
    ],
)
def test_what_would_need_the_network_itself_is_refused(tmp_path, overrides, message):
    base, _ = write_base(tmp_path / "base.onnx", "yolov8"), write_lamps(tmp_path / "train", 4)
    spec = spec_for(tmp_path / "train")
    spec["dataset"] = {"train_data_sources": spec["dataset"]["val_data_sources"]}
    with pytest.raises(DinoExtendError, match=message):
        dino_extend.train(spec, [f"train.pretrained_model_path={base}", "model.add_classes=[lamp]", *overrides])


def test_a_function_gets_an_add_on_with_its_own_backbone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lamps(tmp_path / "train")
    options = {"fast": True, "overrides": fast_overrides(tmp_path, 40)}
    result = dino_extend.add(corner_finder, "train", classes=NAMES, output="out", **options)
    assert result.weights is None and result.spec is None and not list(Path("out").rglob("*.pth"))
    add_ons = ast.literal_eval(re.search(r"add_ons=(\[.*\])", str(result))[1])
    model = dino_extend.load(corner_finder, classes=NAMES, add_ons=add_ons)
    for number, box in enumerate(write_lamps(tmp_path / "val", 4, seed=1)):
        found = model.predict(f"val/images/{number}.png", 0.25)
        assert found.of_classes([3]).boxes[0] == pytest.approx(box, abs=5)
        assert found.of_classes([1]).boxes == pytest.approx(np.array([[2, 3, 64, 28]]))

    base, spec = dino_extend.wrap(corner_finder, NAMES), spec_for(tmp_path / "val")
    assert dino_extend.evaluate(spec, [f"evaluate.checkpoint={base}"], add_ons=add_ons).mAP50 > 0.9
    assert dino_extend.compare(base, base, spec, add_ons=add_ons).comparison.same_weights == {0, 1, 2}
    assert dino_extend.inspect(base, add_ons=add_ons).classes == (*NAMES, "lamp")
    with pytest.raises(DinoExtendError, match="No file can hold"):
        dino_extend.combine(base, add_ons, output="model.pth")


def test_a_changed_function_is_measured_afresh(tmp_path):
    def lamp_finder(images):
        found = corner_finder(images)
        for image, each in zip(images, found, strict=True):
            ys, xs = (image.amin(0) == 1).nonzero().T
            each["boxes"] = (
                torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])[None] if len(xs) else each["boxes"]
            )
        return found

    write_lamps(tmp_path / "data/train", 4)
    write_lamps(tmp_path / "data/val", 5, seed=1, name="bee")
    options = {"classes": NAMES, "output": tmp_path / "out", "overrides": [*QUICK, *write_encoders(tmp_path)]}
    options["overrides"].append("train.repeats=1")
    results = [dino_extend.add(function, tmp_path / "data", **options) for function in (corner_finder, lamp_finder)]
    poor, perfect = (result.comparison.old[1].after.ap for result in results)
    assert poor < 0.1 and perfect == pytest.approx(1)


def test_a_torchvision_detector_is_a_base_as_it_stands(tmp_path):
    torch.manual_seed(0)
    detector = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3, detections_per_img=20)
    classes, image = {1: "ant", 2: "bee"}, photo(150, 100)
    result = dino_extend.add(
        detector, text="dog", classes=classes, output=tmp_path / "out", overrides=write_encoders(tmp_path)
    )
    found = dino_extend.load(detector, classes=classes, add_ons=result.add_on).predict(image, 0)
    assert detector.training and "dog" in found.names
    with torch.no_grad():
        (own,) = detector.eval()([pil_to_tensor(image) / 255])
    assert_same(of_labels(found, [1, 2]), Found(*(own[key].numpy() for key in Found._fields)))


@pytest.mark.parametrize(
    ("change", "classes", "message"),
    [
        ({}, None, "has no class names"),
        ({}, "coco", "80 classes from 0, or 91"),
        ({}, ["ant"], "has the label 1"),
        ({"boxes": [[0.1, 0.2, 0.5, 0.6]]}, NAMES, "look like fractions"),
        ({"scores": [3.0]}, NAMES, "from 0 to 1"),
    ],
)
def test_a_function_that_breaks_the_contract_is_told_how(change, classes, message):
    with pytest.raises(DinoExtendError, match=message):
        dino_extend.load(lambda images: [corner_finder(images)[0] | change], classes=classes).predict(photo(80, 60))
