"""Programs tell `validate`'s findings apart by their `kind`."""

import json
import shutil

import pytest
import torch

import dino_extend
from tests.compatibility.program import DISTILL
from tests.compatibility.release import read_json

SOURCE = "dataset.train_data_sources.0"


def box(bbox, category_id=1):
    return {"id": 99, "image_id": 1, "category_id": category_id, "bbox": bbox}


def image(file_name, side=96, id=99):
    return {"id": id, "file_name": file_name, "width": side, "height": side}


# For each kind: its level, and either overrides or entries to add to the training annotations.
CASES = {
    "no_sources": ("errors", ["dataset.train_data_sources=[]", "dataset.val_data_sources=[]"]),
    "unreadable_source": ("errors", [f"{SOURCE}.json_file=absent.json"]),
    "no_images": ("errors", [f"{SOURCE}.json_file=empty.json"]),
    "no_boxes": ("errors", ["dataset.ignore_classes=[circle,triangle]"]),
    "checkpoint": ("errors", ["train.pretrained_model_path=train.yaml"]),
    "unknown_class": ("errors", ["dataset.class_aliases.circle=ring"]),
    "unknown_declared_class": ("errors", [f"{SOURCE}.incomplete_classes=[ring]"]),
    "nothing_to_train": ("errors", ["train.pretrained_model_path=distill.pth", "train.retention.mode=exact"]),
    "max_queries": ("errors", ["model.max_queries=5", "train.retention.mode=exact"]),
    "transforms": ("errors", ["dataset.augmentation.transforms=[{_target_: torchvision.transforms.v2.Absent}]"]),
    "bad_category": ("errors", {"categories": [{"id": 9}]}),
    "bad_image_entry": ("errors", {"images": [{"id": 99}]}),
    "duplicate_id": ("errors", {"images": [image("2.png", id=1)]}),
    "bad_label": ("errors", {"annotations": [box([1, 2, 3])]}),
    "missing_image": ("errors", {"images": [image("absent.png")]}),
    "ambiguous_image": ("errors", {"images": [image("twin.png")]}),
    "unreadable_image": ("errors", {"images": [image("broken.png")]}),
    "size_mismatch": ("errors", {"images": [image("a/twin.png", side=50)]}),
    "bad_box": ("errors", {"annotations": [box([10, 10, -50, 5])]}),
    "box_outside": ("errors", {"annotations": [box([200, 200, 5, 5])]}),
    "box_convention": ("errors", [f"{SOURCE}.json_file=fractions.json"]),
    "box_far_outside": ("warnings", {"annotations": [box([90, 90, 50, 50])]}),
    "repeated_image": ("warnings", {"images": [image("1.png")]}),
    "background_boxes": ("warnings", ["dataset.class_aliases.circle=BG"]),
    "train_val_overlap": (
        "warnings",
        [f"{SOURCE}.image_dir=data/val/images", f"{SOURCE}.json_file=data/val/annotations.json"],
    ),
    "more_boxes_than_queries": ("warnings", ["model.max_queries=1"]),
    "new_class_without_boxes": ("warnings", ["dataset.ignore_classes=[triangle]"]),
    "evidence": ("warnings", ["dataset.class_aliases.circle=square"]),
    "incomplete_labels": ("warnings", [f"{SOURCE}.labelled_classes=[circle,square,triangle]"]),
    "empty_box": ("notes", {"annotations": [box([10, 10, 0, 5])]}),
    "box_clipped": ("notes", {"annotations": [box([60, 60, 38, 38])]}),
    "rotated_boxes": ("notes", {"annotations": [box([30, 30, 20, 10]) | {"attributes": {"rotation": 30}}]}),
    "no_label_file": (
        "notes",
        ["dataset.train_data_sources=[{image_dir: data/val/images, label_dir: yolo, class_names: [triangle]}]"],
    ),
    "start": ("notes", ["train.pretrained_model_path=null"]),
    "ids_remapped": ("notes", []),
    "forgetting": ("notes", []),
    "spec_contradiction": ("notes", ["model.enc_layers=4"]),
    "new_class_resembles_old": ("notes", ["dataset.class_aliases.circle=triangle"]),
    "not_written": ("notes", {"images": [image("absent.png")]}),
    "unnamed_rows": ("errors", ["train.pretrained_model_path=unnamed.pth", "dataset.class_aliases.circle=triangle"]),
    "names_from_data": (
        "notes",
        [
            "train.pretrained_model_path=unnamed.pth",
            f"{SOURCE}.image_dir=data/val/images",
            f"{SOURCE}.json_file=every_class.json",
        ],
    ),
}


def write_faulty_files(files):
    images = files / "data/train/images"
    (images / "broken.png").write_text("not an image")
    for folder in ("a", "b"):
        (images / folder).mkdir()
        shutil.copy(images / "1.png", images / folder / "twin.png")
    coco = read_json(files / "data/train/annotations.json")
    (files / "empty.json").write_text(json.dumps(coco | {"images": [], "annotations": []}))
    (files / "fractions.json").write_text(json.dumps(coco | {"annotations": [box([0.1, 0.1, 0.5, 0.5])]}))
    val = read_json(files / "data/val/annotations.json")
    val["categories"].append({"id": 0, "name": "BG"})
    (files / "every_class.json").write_text(json.dumps(val))
    (files / "yolo").mkdir()
    for number in (1, 2, 3):
        (files / f"yolo/{number}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    torch.save({"state_dict": torch.load(files / "distill.pth")["state_dict"]}, files / "unnamed.pth")


@pytest.mark.parametrize("kind", CASES)
def test_a_finding_keeps_its_kind(files, kind, monkeypatch):
    monkeypatch.chdir(files)
    write_faulty_files(files)
    level, change = CASES[kind]
    if isinstance(change, dict):
        path = files / "data/train/annotations.json"
        path.write_text(json.dumps({key: entries + change.get(key, []) for key, entries in read_json(path).items()}))
    overrides = [DISTILL, *(change if isinstance(change, list) else [])]
    report = dino_extend.validate("train.yaml", overrides, write_fixed="fixed").to_json()
    assert kind in {finding["kind"] for finding in report[level]}, report
