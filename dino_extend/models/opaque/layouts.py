"""The ONNX layouts: what each maker's export takes and gives, and how its own client decodes that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dino_extend.core.boxes import centred, cornered

# `scores` and `logits` have a column for each class. `score` and `label` are those of the row's one class.
Field = Literal["boxes", "objectness", "scores", "logits", "score", "label"]
Rows = dict[Field, Tensor]  # each (B, N, its width), in the type that the graph gives it

ANY_NAME = "*"
_WIDTHS = {"boxes": 4, "objectness": 1, "score": 1, "label": 1}
_CLIENT_NAMES = "Give your program the names in {labels}."


@dataclass(frozen=True)
class OnnxLayout:
    title: str
    inputs: tuple[str, ...]  # RGB images, and in some their (width, height)
    outputs: Mapping[str, tuple[Field, ...]]  # by name: the fields that lie side by side in each
    unit: Literal["pixels", "fractions", "given size"] = "pixels"  # of the boxes
    has_corners: bool = False  # if not, a box is its centre and size
    is_transposed: bool = False  # rows come last
    letterboxes: bool = False  # if not, images are stretched
    standardises: bool = False  # with ImageNet's mean and std; if not, pixels are in 0..1
    antialias: bool = True
    nms_iou: float | None = None
    background_first: bool = False
    has_softmax_clients: bool = False
    # What a client must change to see further classes.
    advice: str = "Ultralytics reads the names from it. Give any other program those in {labels}."

    def rows(self, outputs: Sequence[Tensor], num_classes: int) -> Rows:
        """From the outputs, in the order of `self.outputs`. Raises RuntimeError if their widths do not fit."""
        rows: Rows = {}
        for output, fields in zip(outputs, self.outputs.values(), strict=True):
            output = output[..., None] if output.ndim == 2 else output.transpose(1, 2) if self.is_transposed else output
            rows |= zip(fields, output.split([_WIDTHS.get(each, num_classes) for each in fields], dim=2), strict=True)
        return rows

    def packed(self, rows: Rows) -> list[Tensor]:
        """The reverse of `rows`."""
        outputs = []
        for fields in self.outputs.values():
            output = torch.cat([rows[field] for field in fields], dim=2)
            is_flat = fields in (("score",), ("label",))
            outputs.append(output[..., 0] if is_flat else output.transpose(1, 2) if self.is_transposed else output)
        return outputs

    def best_classes(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Each row's (B, N) score and class id."""
        if "label" in rows:
            return rows["score"][..., 0].float(), rows["label"][..., 0].long()
        scores = rows["logits"].float().sigmoid() if "logits" in rows else rows["scores"].float()
        best = (scores * rows["objectness"] if "objectness" in rows else scores).max(2)
        return best.values, best.indices

    def read_boxes(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        """As centre and size in 0..1. `sizes` (B or 1, 2) are the width and height that the boxes are measured in."""
        boxes = centred(boxes.float()) if self.has_corners else boxes.float()
        return boxes if self.unit == "fractions" else boxes / sizes.float().repeat(1, 2)[:, None]

    def written_boxes(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        """The reverse of `read_boxes`."""
        boxes = boxes if self.unit == "fractions" else boxes * sizes.float().repeat(1, 2)[:, None]
        return cornered(boxes) if self.has_corners else boxes


# The keys are stored in files.
LAYOUTS = {
    "yolov8": OnnxLayout(
        "YOLOv8 or YOLO11",
        ("images",),
        {ANY_NAME: ("boxes", "scores")},
        is_transposed=True,
        letterboxes=True,
        antialias=False,
        nms_iou=0.7,
    ),
    "yolov5": OnnxLayout(
        "YOLOv5",
        ("images",),
        {ANY_NAME: ("boxes", "objectness", "scores")},
        letterboxes=True,
        antialias=False,
        nms_iou=0.45,
    ),
    "yolo-end-to-end": OnnxLayout(
        "end-to-end YOLO",
        ("images",),
        {ANY_NAME: ("boxes", "score", "label")},
        has_corners=True,
        letterboxes=True,
        antialias=False,
    ),
    "ultralytics-rt-detr": OnnxLayout(
        "Ultralytics RT-DETR", ("images",), {ANY_NAME: ("boxes", "score", "label")}, "fractions", antialias=False
    ),
    "ultralytics-rt-detr-scores": OnnxLayout(
        "Ultralytics RT-DETR", ("images",), {ANY_NAME: ("boxes", "scores")}, "fractions", antialias=False
    ),
    "rt-detr": OnnxLayout(
        "RT-DETR or D-FINE",
        ("images", "orig_target_sizes"),
        {"labels": ("label",), "boxes": ("boxes",), "scores": ("score",)},
        "given size",
        has_corners=True,
        advice=_CLIENT_NAMES,
    ),
    "rf-detr": OnnxLayout(
        "RF-DETR",
        ("input",),
        {"dets": ("boxes",), "labels": ("logits",)},
        "fractions",
        standardises=True,
        background_first=True,
        has_softmax_clients=True,
        advice=f"{_CLIENT_NAMES} Frigate's label map leaves out the first.",
    ),
    "tao-dino": OnnxLayout(
        "TAO DINO",
        ("inputs",),
        {"pred_logits": ("logits",), "pred_boxes": ("boxes",)},
        "fractions",
        standardises=True,
        background_first=True,
        advice="In DeepStream, set labelfile-path to {labels}, num-detected-classes to {count}, and custom-lib-path "
        "to libnvds_infercustomparser_tao.so: the stock library reads only four classes correctly.",
    ),
}
