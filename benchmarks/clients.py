"""Adds triangles to a YOLO's ONNX file, and runs the result in Ultralytics and by Frigate's rules.

Ultralytics is AGPL, so it runs in a process of its own, from the folder $ULTRALYTICS_PEER. To fill that:

    pip install --no-deps --target "$ULTRALYTICS_PEER" ultralytics==8.4.190 onnxslim colorama polars polars-runtime-32

It trains a nano model on circles and squares from random weights. A rerun reuses what OUT holds.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from torchvision.ops import box_convert, nms

import dino_extend
from benchmarks import datasets
from dino_extend.core.detections import Detections
from dino_extend.core.display import text_table
from dino_extend.evaluation.metrics import score
from dino_extend.toy.scenes import SHAPES, write_scenes

SIDE, EPOCHS = 128, 25
SCENES = {"base": (320, SHAPES[:2]), "extend": (100, SHAPES[2:]), "test": (60, SHAPES)}
MARGIN = 24  # pixels that a trimmed scene keeps around its shapes

TRAIN = """
data, folder, side, epochs = sys.argv[1:]
options = dict(imgsz=int(side), batch=16, nbs=16, workers=0, plots=False, val=False, amp=False, close_mosaic=5)
model = YOLO("yolo11n.yaml")
model.train(data=data, epochs=int(epochs), project=folder, name="run", exist_ok=True, pretrained=False, **options)
model.export(format="onnx", imgsz=int(side))
"""
PREDICT = """
model, threshold, output, *images = sys.argv[1:]
model = YOLO(model, task="detect")
found = [model(image, conf=float(threshold), verbose=False)[0] for image in images]
with open(output, "w") as file:
    json.dump({"names": list(found[0].names.values()), "rows": [each.boxes.data.tolist() for each in found]}, file)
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


def in_ultralytics(model: Path, images: Sequence[Path], threshold: float, folder: Path) -> list[Detections]:
    ultralytics(PREDICT, folder, model, threshold, folder / "found.json", *images)
    found = json.loads((folder / "found.json").read_text())
    assert found["names"] == list(SHAPES[: len(found["names"])])
    tables = (np.array(rows, np.float32).reshape(-1, 6) for rows in found["rows"])
    return [Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64)) for rows in tables]


def by_frigates_rules(model: Path, images: Sequence[Path]) -> list[Detections]:
    """Its `yolo-generic` on square regions: one class a row, scores over 0.4, NMS across classes at 0.4, 20 boxes."""
    session, found = onnxruntime.InferenceSession(model), []
    for image in map(Image.open, images):
        pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32) / 255
        (output,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None]})
        rows = torch.from_numpy(output[0].T)
        rows = rows[rows[:, 4:].amax(1) > 0.4]
        boxes, (scores, labels) = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
        kept = nms(boxes, scores, 0.4)[:20]
        found.append(Detections(*(part[kept].numpy() for part in (boxes * image.width / SIDE, scores, labels))))
    return found


def largest_change(before: Sequence[Detections], after: Sequence[Detections]) -> str:
    """Among the old classes' detections."""
    old, new = (Detections.join([each.of_classes([0, 1]) for each in found]) for found in (before, after))
    if not np.array_equal(old.labels, new.labels):
        return f"{len(old)} became {len(new)}"
    boxes, scores = np.abs(old.boxes - new.boxes).max(), np.abs(old.scores - new.scores).max()
    return f"all {len(old)}, within {boxes:.1g} pixels and {scores:.1g} of a score"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("--kinds", nargs="+", choices=["fast", "accurate"], default=["fast", "accurate"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a change to add's spec")
    options = parser.parse_args()
    if "ULTRALYTICS_PEER" not in os.environ:
        sys.exit("Set ULTRALYTICS_PEER to a folder that holds Ultralytics: see --help.")
    folder, rows = options.out, []
    for seed, (name, (count, labelled)) in enumerate(SCENES.items()):
        write_trimmed(folder / name, count, seed, labelled)
    write_scenes(folder / "square", SCENES["test"][0], seed=len(SCENES))
    base = trained_yolo(folder)
    clients = {
        "Ultralytics, at 0.001": ("test", lambda model, images: in_ultralytics(model, images, 0.001, folder)),
        "Frigate's rules": ("square", by_frigates_rules),
    }
    for kind in options.kinds:
        if not (result := folder / kind / "model.onnx").exists():
            print(
                dino_extend.add(
                    base, folder / "extend", output=result.parent, fast=kind == "fast", overrides=options.set
                )
            )
        for client, (scenes, detect) in clients.items():
            coco = datasets.read_coco(folder / scenes / "annotations.json")
            images = datasets.image_set(coco, folder / scenes / "images", SHAPES)
            before, after = (detect(model, images.paths()) for model in (base, result))
            aps = (f"{100 * each.ap:.1f}" for each in score(images, after, SHAPES).per_class)
            rows.append((kind, client, *aps, largest_change(before, after)))
    print(text_table(("Add-on", "Client", *(f"AP, {name}" for name in SHAPES), "Old detections"), rows))
