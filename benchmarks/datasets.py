"""The real datasets, which are not part of the repository. docs/measurements.md describes them."""

import json
import os
import random
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from dino_extend.data.image_set import Coverage, ImageSet

DETR = "facebook/detr-resnet-50"


def dataset(name: str) -> Path:
    folder = Path(os.environ.get("DINO_EXTEND_SHARED", Path(__file__).parents[2] / "shared")).absolute() / "data" / name
    if not folder.is_dir():
        sys.exit(f"{folder} does not exist. Set DINO_EXTEND_SHARED to the folder that holds data/.")
    return folder


def old_classes(name: str) -> list[str]:
    """Of the dataset's own detector, if it has one."""
    path = dataset(name) / "labels.txt"
    return path.read_text().splitlines() if path.exists() else []


def new_classes(name: str) -> list[str]:
    names = (category["name"] for category in read_coco(dataset(name) / "extend.json")["categories"])
    return [each for each in names if each not in old_classes(name)]


def read_coco(path: Path, names: Collection[str] | None = None) -> dict:
    """With only the classes `names`, if given."""
    coco = json.loads(path.read_bytes())
    coco["categories"] = [category for category in coco["categories"] if names is None or category["name"] in names]
    ids = {category["id"] for category in coco["categories"]}
    return coco | {"annotations": [box for box in coco["annotations"] if box["category_id"] in ids]}


def with_images(coco: dict, ids: Collection[int]) -> dict:
    images = [image for image in coco["images"] if image["id"] in ids]
    return coco | {"images": images, "annotations": [box for box in coco["annotations"] if box["image_id"] in ids]}


def few_images(coco: dict, count: int, seed: int) -> dict:
    """So many for each class, drawn from those that show it."""
    draw, chosen = random.Random(seed), set()
    for category in coco["categories"]:
        showing = sorted({box["image_id"] for box in coco["annotations"] if box["category_id"] == category["id"]})
        chosen.update(draw.sample(showing, count))
    return with_images(coco, chosen)


def write_dataset(coco: dict, images: Path, folder: Path) -> Path:
    """In a folder of its own, so that `add` finds no validation labels beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.json").write_text(json.dumps(coco))
    if not (folder / "images").exists():
        (folder / "images").symlink_to(images)
    return folder


def image_set(coco: dict, images: Path, classes: Sequence[str]) -> ImageSet:
    """In the class ids of a model with these classes."""
    class_ids = {category["id"]: classes.index(category["name"]) for category in coco["categories"]}
    places = {image["id"]: place for place, image in enumerate(coco["images"])}
    boxes = [box for box in coco["annotations"] if min(box["bbox"][2:]) > 0]
    boxes.sort(key=lambda box: places[box["image_id"]])
    corners = np.array([box["bbox"] for box in boxes], np.float32).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    return ImageSet(
        np.array([os.fsencode(images / image["file_name"]) for image in coco["images"]]),
        np.array([(image["width"], image["height"]) for image in coco["images"]]),
        np.full((len(places), len(classes)), Coverage.COMPLETE, np.uint8),
        np.searchsorted([places[box["image_id"]] for box in boxes], np.arange(len(places) + 1)),
        corners,
        np.array([class_ids[box["category_id"]] for box in boxes], np.int64),
        np.array([bool(box.get("iscrowd")) for box in boxes], bool),
    )
