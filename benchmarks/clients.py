"""Adds triangles to a YOLO's ONNX file, and runs the result in Ultralytics and by Frigate's rules.

    python benchmarks/clients.py FOLDER [--kinds fast accurate]

Ultralytics is AGPL, so it runs in a process of its own, from the folder $ULTRALYTICS_PEER that `.ci/run` fills. It
trains a nano model on circles and squares from random weights. A rerun reuses what FOLDER holds.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import dino_extend
from dino_extend.toy.scenes import SHAPES, write_scenes

SIDE, EPOCHS = 128, 25
SCENES = {"base": (320, SHAPES[:2]), "extend": (100, SHAPES[2:]), "test": (100, SHAPES)}
MARGIN = 24  # pixels that a trimmed scene keeps around its shapes

TRAIN = """
data, folder, side, epochs = sys.argv[1:]
options = dict(imgsz=int(side), batch=16, nbs=16, workers=0, plots=False, val=False, amp=False, close_mosaic=5)
model = YOLO("yolo11n.yaml")
model.train(data=data, epochs=int(epochs), project=folder, name="run", exist_ok=True, pretrained=False, **options)
model.export(format="onnx", imgsz=int(side))
"""


def ultralytics(program: str, folder: Path, *arguments: object) -> None:
    """Offline, and with its settings in `folder`."""
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
    command = [sys.executable, "-c", f"import json, sys\nfrom ultralytics import YOLO\n{program}", *map(str, arguments)]
    environment = os.environ | settings | {"PYTHONPATH": os.environ["ULTRALYTICS_PEER"]}
    with (folder / "ultralytics.log").open("a") as log:
        subprocess.run(command, env=environment, cwd=folder, stdout=log, stderr=log, check=True)


def write_trimmed(folder: Path, count: int, seed: int, labelled: tuple[str, ...]) -> None:
    """The demo's scenes, cut to their shapes in height or in width, so that a client has to letterbox them."""
    write_scenes(folder, count, seed=seed)
    coco = json.loads((folder / "annotations.json").read_text())
    for image in coco["images"]:
        axis, path = image["id"] % 2, folder / "images" / image["file_name"]
        boxes = [each["bbox"] for each in coco["annotations"] if each["image_id"] == image["id"]]
        window = [0, 0, image["width"], image["height"]]
        window[axis] = max(0, min(box[axis] for box in boxes) - MARGIN)
        window[axis + 2] = min(window[axis + 2], max(box[axis] + box[axis + 2] for box in boxes) + MARGIN)
        trimmed = Image.open(path).crop(window)
        trimmed.save(path, quality=95)
        image["width"], image["height"] = trimmed.size
        for box in boxes:
            box[axis] -= window[axis]
    coco["categories"] = [each for each in coco["categories"] if each["name"] in labelled]
    coco["annotations"] = [each for each in coco["annotations"] if SHAPES[each["category_id"] - 1] in labelled]
    (folder / "annotations.json").write_text(json.dumps(coco))


def trained_yolo(folder: Path) -> Path:
    if (exported := folder / "run/weights/best.onnx").exists():
        return exported
    coco = json.loads((folder / "base/annotations.json").read_text())
    (folder / "base/labels").mkdir(exist_ok=True)
    for image in coco["images"]:
        size, lines = np.array([image["width"], image["height"]]), []
        for each in (each for each in coco["annotations"] if each["image_id"] == image["id"]):
            corner, sides = np.reshape(each["bbox"], (2, 2)) / size
            lines.append(" ".join(map(str, [each["category_id"] - 1, *(corner + sides / 2), *sides])))
        (folder / "base/labels" / image["file_name"]).with_suffix(".txt").write_text("\n".join(lines))
    data = {"path": str(folder / "base"), "train": "images", "val": "images", "names": SHAPES[:2]}
    (folder / "data.yaml").write_text(json.dumps(data))
    ultralytics(TRAIN, folder, folder / "data.yaml", folder, SIDE, EPOCHS)
    return exported
