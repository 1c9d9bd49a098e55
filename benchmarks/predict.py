"""What tiles gain on small objects, and what `predict` costs over the bare forward pass.

    python -m benchmarks predict mosaic base.pth images val.json --input-size 256,448 [--grid 3]
    python -m benchmarks predict overhead [--size 960x544] [--repeats 5] [--device cuda] [--half]

`mosaic` joins a COCO set's images, which must have one size, into grids, and evaluates those whole and in tiles of
that size. `overhead` runs PeopleNet's architecture with random weights on a 1920 x 1080 frame.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import dino_extend
from benchmarks.step import PEOPLENET
from dino_extend.core.allocator import tune_allocator
from dino_extend.core.display import text_table
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.model import as_model
from dino_extend.evaluation.metrics import points
from dino_extend.models.architecture import Architecture
from dino_extend.models.dino.detector import Dino

FRAME = (1920, 1080)


def write_mosaics(images: Path, annotations: Path, grid: int, folder: Path, limit: int | None = None) -> dict:
    """Of the first `limit` images, as a spec's data source. Those that would not fill a last mosaic are left out."""
    coco, mosaics, boxes = json.loads(annotations.read_bytes()), [], []
    records, width, height = coco["images"][:limit], coco["images"][0]["width"], coco["images"][0]["height"]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(len(records) // grid**2):
        mosaic = Image.new("RGB", (grid * width, grid * height))
        for place, record in enumerate(records[number * grid**2 : (number + 1) * grid**2]):
            left, top = place % grid * width, place // grid * height
            mosaic.paste(Image.open(images / record["file_name"]), (left, top))
            for box in (box for box in coco["annotations"] if box["image_id"] == record["id"]):
                moved = [box["bbox"][0] + left, box["bbox"][1] + top, *box["bbox"][2:]]
                boxes.append(box | {"image_id": number, "bbox": moved})
        mosaic.save(folder / f"{number}.png")
        mosaics.append({"id": number, "file_name": f"{number}.png", "width": mosaic.width, "height": mosaic.height})
    (folder / "mosaics.json").write_text(json.dumps(coco | {"images": mosaics, "annotations": boxes}))
    return {"image_dir": folder, "json_file": folder / "mosaics.json"}


def mosaic(checkpoint: Path, images: Path, annotations: Path, size: Preprocessing, grid: int) -> str:
    records = json.loads(annotations.read_bytes())["images"]
    tiles, used = "evaluate.tile_size={width},{height}".format(**records[0]), len(records) // grid**2 * grid**2
    sides = {"test_random_resize": size.short_side, "random_resize_max_size": size.max_side}
    with tempfile.TemporaryDirectory() as name:
        single, joined = (write_mosaics(images, annotations, n, Path(name, str(n)), used) for n in (1, grid))
        runs = {
            "The images one by one": (single, []),
            "Mosaics, shrunk whole": (joined, []),
            "Mosaics, in tiles": (joined, [tiles]),
            "Mosaics, in tiles, with NMS at 0.6": (joined, [tiles, "evaluate.nms_iou=0.6"]),
        }
        rows = []
        for title, (source, overrides) in runs.items():
            dataset = {"test_data_sources": source, "augmentation": sides}
            spec = {"results_dir": name, "dataset": dataset, "evaluate": {"checkpoint": checkpoint}}
            result = dino_extend.evaluate(spec, overrides)
            measured = [each for each in result.scores.per_class if each.boxes]
            rows.append([title, *(points(each.ap) for each in measured), points(result.mAP), points(result.mAP50)])
    table = text_table(["", *(each.name for each in measured), "mAP", "mAP50"], rows)
    return f"{used} images in mosaics of {grid} x {grid}\n{table}"


@torch.no_grad()
def overhead(architecture: Architecture, size: Preprocessing, repeats: int, device: str, half: bool) -> str:
    """The forward pass is timed inside each call too, so that the machine's drift does not count as overhead."""
    names = [f"class_{class_id}" for class_id in range(architecture.num_classes)]
    model, ticks = as_model(Dino(architecture, names), size, {}).eval().to(device), []

    def tick(*_: object) -> None:
        if device != "cpu":
            torch.cuda.synchronize()
        ticks.append(time.perf_counter())

    model.register_forward_pre_hook(tick)
    model.register_forward_hook(tick)
    frame = np.random.default_rng(0).integers(0, 256, (*FRAME[::-1], 3), dtype=np.uint8)
    sized = np.asarray(size.resize(Image.fromarray(frame)))
    rows = []
    for array in (sized, frame):
        ticks.clear()
        for _ in range(repeats + 1):
            tick()
            model.predict(array, half=half)
            tick()
        calls = np.reshape(ticks, (-1, 4))[1:] * 1000  # the first warms up
        forward = statistics.median(calls[:, 2] - calls[:, 1])
        rest = statistics.median(calls[:, 1] - calls[:, 0] + calls[:, 3] - calls[:, 2])
        rows.append([f"{array.shape[1]} x {array.shape[0]}", f"{forward:.1f}", f"{rest:.1f}", f"{rest / forward:.1%}"])
    return text_table(["RGB array", "forward pass, ms", "the rest of predict, ms", "overhead"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    tiles, cost = parts.add_parser("mosaic"), parts.add_parser("overhead")
    for name in ("checkpoint", "images", "annotations"):
        tiles.add_argument(name, type=lambda text: Path(text).resolve())
    tiles.add_argument("--input-size", type=Preprocessing().with_size, required=True)
    tiles.add_argument("--grid", type=int, default=3)
    cost.add_argument("--size", type=Preprocessing().with_size, default="960x544")
    cost.add_argument("--repeats", type=int, default=5)
    cost.add_argument("--device", default="cpu")
    cost.add_argument("--half", action="store_true")
    args = parser.parse_args()
    tune_allocator()
    if args.part == "mosaic":
        print(mosaic(args.checkpoint, args.images, args.annotations, args.input_size, args.grid))
    else:
        print(overhead(PEOPLENET, args.size, args.repeats, args.device, args.half))
