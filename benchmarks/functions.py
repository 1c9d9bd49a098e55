"""Adds a class to a published ONNX file of no known layout, which a function decodes.

The file is example/onnx-runtime/FastestDet.onnx in github.com/dog-qiuqiu/FastestDet (COCO, BSD-3). `add` gets only the
set's training labels, and its result is scored on the set's validation images. A rerun reuses what OUT holds.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

import dino_extend
from benchmarks import datasets
from dino_extend.core.classes import is_background, read_class_names
from dino_extend.core.display import text_table
from dino_extend.evaluation.metrics import score

SIDE, MIN_SCORE, NMS_IOU = 352, 0.05, 0.45
CLASSES = [name for name in read_class_names("coco") if not is_background(name)]


class FastestDet:
    """It takes BGR in 0..1. Each cell gives an objectness, the box's offset and size, and the classes' shares."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(path, options)

    def __call__(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        return [self._detect(image) for image in images]

    def _detect(self, image: Tensor) -> dict[str, Tensor]:
        pixels = F.interpolate(image.flip(0)[None], (SIDE, SIDE), mode="bilinear", antialias=True)
        (output,) = self.session.run(None, {self.session.get_inputs()[0].name: pixels.numpy()})
        cells, grid = torch.from_numpy(output[0]).flatten(1).T, output.shape[-1]
        places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).flip(1)
        boxes = torch.cat([(places + cells[:, 1:3].tanh()) / grid, cells[:, 3:5].sigmoid()], dim=1)
        boxes = box_convert(boxes, "cxcywh", "xyxy") * torch.tensor([image.shape[2], image.shape[1]] * 2)
        shares, labels = cells[:, 5:].max(1)
        scores = cells[:, 0].clamp(0, 1) ** 0.6 * shares**0.4
        kept = batched_nms(boxes, scores, labels, NMS_IOU)
        kept = kept[scores[kept] > MIN_SCORE]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", choices=["raccoon", "thermal"], default="raccoon")
    parser.add_argument("--kinds", nargs="+", choices=["accurate", "fast"], default=["accurate", "fast"])
    options = parser.parse_args()
    detect, source, rows = FastestDet(options.onnx), datasets.dataset(options.data), []
    train, val = (datasets.read_coco(source / name) for name in ("extend.json", "val_new.json"))
    data = datasets.write_dataset(train, source / "images", options.out / options.data / "data")
    for kind in options.kinds:
        if not list((output := data.with_name(kind)).glob("*.safetensors")):
            print(dino_extend.add(detect, data, classes=CLASSES, output=output, fast=kind == "fast"))
        models = [
            dino_extend.load(detect, classes=CLASSES, add_ons=each) for each in ([], [*output.glob("*.safetensors")])
        ]
        images, found, times = datasets.image_set(val, source / "images", models[1].classes), [], []
        for model in models:
            start = time.process_time()
            found.append(model.predict(images.paths(), 0))
            times.append(f"{1000 * (time.process_time() - start) / len(images):.0f}")
        old = [each.of_classes(range(len(CLASSES))) for each in found[1]]
        pairs = zip(found[0], old, strict=True)
        same = all(np.array_equal(a.boxes, b.boxes) and np.array_equal(a.scores, b.scores) for a, b in pairs)
        new = score(images, found[1], models[1].classes).per_class[-1]
        rows.append((kind, f"{100 * new.ap:.1f}", f"{100 * new.ap50:.1f}", "identical" if same else "changed", *times))
    print(text_table(("Add-on", "AP", "AP50", "Old detections", "Base, ms", "With the add-on, ms"), rows))
