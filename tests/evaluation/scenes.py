"""Small labelled sets and detections, written out by hand."""

import json
import os
from dataclasses import replace

import numpy as np
import yaml
from PIL import Image

from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.detections import Detections
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.toy import DETECTOR

LEFT, MIDDLE, RIGHT = (0, 0, 20, 20), (30, 10, 50, 30), (60, 20, 80, 40)


def image_set(images, class_count, paths=None):
    """Each image is a list of (class id, box) or (class id, box, "crowd")."""
    objects = [entry for image in images for entry in image]
    return ImageSet(
        encoded_paths=np.array([os.fsencode(path) for path in paths or ["absent.png"] * len(images)]),
        sizes=np.tile([96, 64], (len(images), 1)),
        coverage=np.full((len(images), class_count), Coverage.COMPLETE, dtype=np.uint8),
        starts=np.cumsum([0, *map(len, images)]),
        boxes=np.array([entry[1] for entry in objects], dtype=np.float32).reshape(-1, 4),
        class_ids=np.array([entry[0] for entry in objects], dtype=np.int64),
        crowd=np.array([len(entry) == 3 for entry in objects], dtype=bool),
    )


def found(*entries):
    """Each entry is (class id, box, score)."""
    entries = sorted(entries, key=lambda entry: -entry[2])
    return Detections(
        np.array([entry[1] for entry in entries], dtype=np.float32).reshape(-1, 4),
        np.array([entry[2] for entry in entries], dtype=np.float32),
        np.array([entry[0] for entry in entries], dtype=np.int64),
    )


def noise_image(path, size=(96, 64), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)).save(path)
    return path


def labelled_project(folder, checkpoint, categories):
    """A spec and three images, whose boxes are near what the random `checkpoint` finds, so that AP is not 0.

    `categories` maps the names to label to their ids.
    """
    from dino_extend import load
    from dino_extend.core.preprocessing import Preprocessing
    from dino_extend.evaluation.predict import predict

    sizes = [(96, 64), (96, 64), (64, 80)]
    paths = [noise_image(folder / "images" / f"{seed}.png", size, seed) for seed, size in enumerate(sizes)]
    model, annotations = load(checkpoint), []
    for index, detections in enumerate(predict(model, paths, Preprocessing(short_side=64), count=60)):
        for name in categories.keys() & model.classes:
            for left, top, right, bottom in detections.of_classes([model.classes.index(name)]).boxes[:6:2].tolist():
                box = [left, top, 0.83 * (right - left), bottom - top]
                annotations.append({"image_id": 70 - index, "category_id": categories[name], "bbox": box})
    labels = {
        "info": {},
        "images": [
            {"id": 70 - index, "file_name": path.name, "width": width, "height": height}
            for index, (path, (width, height)) in enumerate(zip(paths, sizes, strict=True))
        ],
        "categories": [{"id": number, "name": name} for name, number in categories.items()],
        "annotations": [
            {"id": number, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3], **entry}
            for number, entry in enumerate(annotations, 1)
        ],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    dataset = {
        "test_data_sources": {"image_dir": "images", "json_file": "labels.json"},
        "augmentation": {"test_random_resize": 64},
    }
    (folder / "spec.yaml").write_text(yaml.safe_dump({"results_dir": "results", "dataset": dataset}))
    return folder / "spec.yaml"


def with_thresholds(path, thresholds, source=DETECTOR):
    """Write a copy of `source` with these suggested thresholds."""
    old = open_checkpoint(source)
    save_checkpoint(replace(old, metadata=replace(old.metadata, thresholds=thresholds)), path)
    return path
