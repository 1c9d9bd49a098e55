"""Tiny untrained detectors in each maker's ONNX layout, and clients that decode them as the makers describe."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision.ops import batched_nms, box_convert

from dino_extend.checkpoint.add_on_file import save_add_on
from dino_extend.checkpoint.detector import architecture_of, checkpoint_of, extended_to_train
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import add_classes, add_ons_of, with_add_ons, with_replaced_labels
from dino_extend.core.classes import file_stem
from dino_extend.core.files import write_json
from dino_extend.models.add_ons.config import AddOnConfig, DenseConfig
from dino_extend.spec import ModelSpec

NAMES = ["ant", "bee", "cow"]
SIZE = (128, 96)
LISTED = 60  # the rows of a layout that lists its detections
IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)

# By layout: its inputs and outputs.
INTERFACES = {
    "yolov8": (["images"], ["output0"]),
    "yolov5": (["images"], ["output0"]),
    "yolo-end-to-end": (["images"], ["output0"]),
    "ultralytics-rt-detr": (["images"], ["output0"]),
    "ultralytics-rt-detr-scores": (["images"], ["output0"]),
    "rt-detr": (["images", "orig_target_sizes"], ["labels", "boxes", "scores"]),
    "rf-detr": (["input"], ["dets", "labels"]),
    "tao-dino": (["inputs"], ["pred_logits", "pred_boxes"]),
}


def _stage(channels, width):
    return nn.Sequential(nn.Conv2d(channels, width, 3, 2, 1), nn.ReLU(), nn.Conv2d(width, width, 1), nn.ReLU())


class Tiny(nn.Module):
    """A backbone with 10, 12 and 14 channels at strides 8, 16 and 32, a neck with 16, and a box for each cell."""

    def __init__(self, layout, classes):
        super().__init__()
        self.layout, self.classes, self.anchors = layout, classes, 3 if layout == "yolov5" else 1
        self.stem = nn.Sequential(_stage(3, 8), _stage(8, 8))
        self.stages = nn.ModuleList(map(_stage, (8, 10, 12), (10, 12, 14)))
        self.laterals = nn.ModuleList(nn.Conv2d(width, 16, 1) for width in (10, 12, 14))
        self.head = nn.Conv2d(16, self.anchors * (5 + classes), 1)
        for layer in (layer for layer in self.modules() if isinstance(layer, nn.Conv2d)):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, images, sizes=None):
        maps, levels = [self.stem(images)], []
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        for lateral, source in zip(self.laterals[::-1], maps[:0:-1], strict=True):
            levels.append(lateral(source) + F.interpolate(levels[-1], scale_factor=2) if levels else lateral(source))
        cells = torch.cat([self.head(level).flatten(2) for level in levels], 2).transpose(1, 2)
        cells = cells.reshape(images.shape[0], -1, 5 + self.classes)
        cells = (cells - cells.mean(1, keepdim=True)) / (cells.std(1, keepdim=True) + 0.01)
        boxes = torch.cat([0.2 + 0.6 * cells[..., :2].sigmoid(), 0.1 + 0.2 * cells[..., 2:4].sigmoid()], 2)
        logits, sides = cells[..., 5:] - 2, torch.stack([torch.as_tensor(images.shape[at]) for at in (3, 2, 3, 2)])
        best, pairs = (logits - 0.7).sigmoid().flatten(1).topk(LISTED)
        rows = pairs // self.classes
        labels, listed = pairs - rows * self.classes, boxes.gather(1, rows[..., None].expand(-1, -1, 4))
        corners, tail = box_convert(listed, "cxcywh", "xyxy"), torch.stack([best, labels.to(best.dtype)], 2)
        return {
            "yolov8": lambda: torch.cat([boxes * sides, logits.sigmoid()], 2).transpose(1, 2),
            "yolov5": lambda: torch.cat([boxes * sides, (cells[..., 4:5] + 2).sigmoid(), logits.sigmoid()], 2),
            "yolo-end-to-end": lambda: torch.cat([corners * sides, tail], 2),
            "ultralytics-rt-detr": lambda: torch.cat([listed, tail], 2),
            "ultralytics-rt-detr-scores": lambda: torch.cat([boxes, logits.sigmoid()], 2),
            "rt-detr": lambda: (labels, corners * sizes.repeat(1, 2)[:, None], best),
            "rf-detr": lambda: (boxes, logits),
            "tao-dino": lambda: (logits, boxes),
        }[self.layout]()


def write_base(path, layout, *, names=NAMES, free=(), opset=17, batch=1, half=False, seed=0, **properties):
    """`free` has the input's free axes. Only Ultralytics' layouts store their names; the rest get a labels file."""
    inputs, outputs = INTERFACES[layout]
    example = torch.zeros(batch, 3, *SIZE[::-1], dtype=torch.half if half else torch.float)
    axes = {name: {0: "batch"} for name in (*inputs, *outputs) if 0 in free}
    if 2 in free:
        axes[inputs[0]] |= {2: "height", 3: "width"}
        axes[outputs[0]] |= {2 if layout == "yolov8" else 1: "anchors"} if layout in ("yolov8", "yolov5") else {}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        model, examples = Tiny(layout, len(names)).to(example.dtype).eval(), (example, torch.tensor([SIZE] * batch))
        options = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes, "opset_version": opset}
        torch.onnx.export(model, examples[: len(inputs)], path, dynamo=False, **options)
    if outputs == ["output0"]:
        properties = {"names": dict(enumerate(names)), "imgsz": list(SIZE[::-1]), "stride": 32} | properties
    else:
        path.with_suffix(".labels.txt").write_text("\n".join(names))
    return edited(path, lambda model: set_properties(model, **properties))


def edited(path, edit):
    edit(model := onnx.load(path))
    onnx.save(model, path)
    return path


def set_properties(model, **changes):
    """None removes one."""
    properties = {entry.key: entry.value for entry in model.metadata_props} | changes
    onnx.helper.set_model_props(model, {key: str(value) for key, value in properties.items() if value is not None})


def write_backbone(folder):
    """One of timm's test models, with random weights."""
    torch.manual_seed(0)
    statistics = {"mean": [0.5] * 3, "std": [0.25] * 3}
    write_json(folder / "config.json", {"architecture": "test_resnet", "pretrained_cfg": statistics})
    save_file(timm.create_model("test_resnet").state_dict(), folder / "model.safetensors")
    return folder


def write_add_on(base, *names, head=None, replaces=None, bias=4.0):
    """An untrained add-on beside `base` whose scores spread widely. By default it reads the base's maps."""
    grown = add_classes(open_checkpoint(base), names)
    head = head or DenseConfig(has_stem=True, maps=architecture_of(grown).feature_map_names)
    class_ids, size = range(grown.num_classes - len(names), grown.num_classes), grown.metadata.preprocessing
    config = AddOnConfig(file_stem(names), head, tuple(class_ids), getattr(head, "input_size", size))
    start = with_replaced_labels(with_add_ons(grown, [*add_ons_of(grown), (config, {})]), replaces or {})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(sum(config.name.encode()))
        model = extended_to_train(start, ModelSpec())
        if class_head := getattr(model.add_ons[-1], "class_head", None):
            class_head.weight.normal_(std=0.2)
            class_head.bias += bias
            model.add_ons[-1].box_head.bias -= 0.7
            model.add_ons[-1].refiner.head.weight.normal_(std=0.02)
    path = base.with_name(f"{config.name}.safetensors")
    save_add_on(checkpoint_of(model, start, replace(start.metadata)), config.name, path)
    return path


def photo(width, height, seed=0):
    patches = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


class Found(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def run(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {each.name: value for each, value in zip(session.get_inputs(), inputs, strict=False)})


def client(path, layout, image, threshold=0.25, canvas=SIZE):
    """The detections in the image's pixels, best first. A YOLO's image must fit its canvas as it is."""
    margin, scale = (np.array(canvas) - image.size) // 2, np.ones(2)
    if layout.startswith("yolo"):
        padded = Image.new("RGB", canvas, (114,) * 3)
        padded.paste(image, tuple(margin))
    else:
        padded, margin, scale = image.resize(canvas, Image.Resampling.BILINEAR), np.zeros(2), np.array(image.size)
    pixels = np.asarray(padded, np.float32) / 255
    pixels = (pixels - IMAGENET[0]) / IMAGENET[1] if layout in ("rf-detr", "tao-dino") else pixels
    outputs = [torch.from_numpy(each[0]) for each in run(path, pixels.transpose(2, 0, 1)[None], np.array([image.size]))]
    boxes, scores, labels = _decoded(layout, outputs)
    kept = (scores > threshold).nonzero()[:, 0]
    if nms_iou := {"yolov8": 0.7, "yolov5": 0.45}.get(layout):
        kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], nms_iou)]
    kept = kept[scores[kept].argsort(descending=True)]
    boxes = (boxes[kept].numpy() - np.tile(margin, 2)) * (1 if layout == "rt-detr" else np.tile(scale, 2))
    return Found(boxes.clip(0, image.size * 2), scores[kept].numpy(), labels[kept].long().numpy())


def _decoded(layout, outputs):
    first = outputs[0].T if layout == "yolov8" else outputs[0]
    if layout == "rt-detr":
        return outputs[1], outputs[2], outputs[0]
    if layout in ("rf-detr", "tao-dino"):  # every pair of a query and a class
        boxes, logits = outputs if layout == "rf-detr" else outputs[::-1]
        corners = box_convert(boxes, "cxcywh", "xyxy").repeat_interleave(logits.shape[1], 0)
        return corners, logits.sigmoid().flatten(), torch.arange(logits.shape[1]).repeat(len(logits))
    corners = first[:, :4] if layout == "yolo-end-to-end" else box_convert(first[:, :4], "cxcywh", "xyxy")
    if layout in ("yolo-end-to-end", "ultralytics-rt-detr"):
        return corners, first[:, 4], first[:, 5]
    return corners, *(first[:, 5:] * first[:, 4:5] if layout == "yolov5" else first[:, 4:]).max(1)


def assert_same(found, expected, least=3):
    """In any order, since scores that are almost equal may swap."""
    own, others = (np.column_stack([each.boxes / 100, each.scores, each.labels]) for each in (found, expected))
    assert len(own) == len(others) >= least
    distances = np.abs(own[:, None] - others).max(2)
    assert max(distances.min(0).max(), distances.min(1).max()) < 1e-3


def of_labels(found, labels):
    return Found(*(part[np.isin(found.labels, labels)] for part in (found.boxes, found.scores, found.labels)))
