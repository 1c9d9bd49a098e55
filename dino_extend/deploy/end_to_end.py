"""The end-to-end form: the network's graph between one that prepares an image and one that picks the detections."""

import json
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from dino_extend.core.classes import is_background
from dino_extend.core.detections import Detections, DetectorOutput, select_top
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.free_sizes import input_size
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.graph import to_onnx
from dino_extend.deploy.metadata import INPUT, OUTPUTS, ExportMetadata, read_metadata
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.spec import Spec

if TYPE_CHECKING:
    from onnx import ModelProto

IMAGE = "image"
DETECTIONS = ("boxes", "scores", "labels")
FILTERS = {int(Image.Resampling.BILINEAR): "bilinear", int(Image.Resampling.BICUBIC): "bicubic"}

_PROGRAM = """\
import json, numpy, onnxruntime, PIL.Image, PIL.ImageOps
model = onnxruntime.InferenceSession("model.onnx")
names = json.loads(model.get_modelmeta().custom_metadata_map["classes"])
image = numpy.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open("photo.jpg")).convert("RGB"))
print([(names[label], score, box) for box, score, label in zip(*model.run(None, {"image": image})) if score >= 0.5])"""


def program(path: Path) -> str:
    """The Python that runs such a file."""
    return _PROGRAM.replace('"model.onnx"', json.dumps(str(path), ensure_ascii=False))


class _Preparing(nn.Module):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing

    def forward(self, image: Tensor) -> Tensor:
        """From (H, W, 3) bytes to the network's (1, 3, h, w) input."""
        own, mode = self.preprocessing, FILTERS[self.preprocessing.resample]
        width, height = input_size(own, image.shape[1], image.shape[0])
        pixels = image.permute(2, 0, 1)[None]
        if own.antialias:
            return own.normalise(F.interpolate(pixels, (height, width), mode=mode, antialias=True))
        # torchvision rounds after each axis. On bytes, ONNX Runtime would truncate, and only once.
        for size in ((image.shape[0], width), (height, width)):
            pixels = (F.interpolate(pixels.float(), size, mode=mode) + 0.5).floor().clamp(0, 255)
        return own.normalise(pixels)


class _Selecting(nn.Module):
    def __init__(self, metadata: ExportMetadata, count: int) -> None:
        super().__init__()
        self.metadata, self.count = metadata, count

    def forward(self, logits: Tensor, boxes: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen = select_top(DetectorOutput(logits, boxes), self.metadata.query_sets, self.count)
        scores, labels, corners = (part[0] for part in chosen)
        sides = torch.stack([image.shape[1], image.shape[0]] * 2).float()  # type: ignore[list-item]
        is_object = torch.tensor([not is_background(name) for name in self.metadata.classes])
        kept = is_object[labels].nonzero()[:, 0]
        return (corners.clamp(0, 1) * sides)[kept], scores[kept], labels[kept]


def add_ends(model: "ModelProto", metadata: ExportMetadata, spec: Spec) -> None:
    """Turn the network's graph into the end-to-end form, in place. Its input and outputs stay as inner tensors."""
    onnx, opset, graph = require("onnx"), spec.export.opset_version, model.graph
    image = {IMAGE: (torch.zeros(48, 64, 3, dtype=torch.uint8), {0: "height", 1: "width"})}
    queries = sum(each.size for each in metadata.query_sets)
    examples = (torch.zeros(1, queries, width) for width in (len(metadata.classes), 4))
    outputs = {name: (example, dict[int, str]()) for name, example in zip(OUTPUTS, examples, strict=True)}
    found = {name: {0: "detections"} for name in DETECTIONS}
    before = to_onnx(_Preparing(metadata.preprocessing), image, {INPUT: {}}, opset).graph
    after = to_onnx(_Selecting(metadata, spec.model.num_select), outputs | image, found, opset).graph
    for prefix, part in (("before", before), ("after", after)):
        shared = {f"{prefix}{value.name}": value.name for value in (*part.input, *part.output)}
        onnx.compose.add_prefix_graph(part, prefix, rename_inputs=False, rename_outputs=False, inplace=True)
        for node in part.node:
            node.input[:], node.output[:] = ([shared.get(n, n) for n in names] for names in (node.input, node.output))
    graph.value_info.extend([*graph.input, *graph.output])
    after.output[0].CopyFrom(onnx.helper.make_tensor_value_info("boxes", onnx.TensorProto.FLOAT, ["detections", 4]))
    nodes = [*before.node, *graph.node, *after.node]
    for field, values in ((graph.node, nodes), (graph.input, before.input), (graph.output, after.output)):
        del field[:]
        field.extend(values)
    graph.initializer.extend([*before.initializer, *after.initializer])
    # Keys of their own, for programs that know nothing of our entry.
    thresholds = [metadata.thresholds.get(name, spec.inference.conf_threshold) for name in metadata.classes]
    plain = {"classes": json.dumps(metadata.classes), "thresholds": json.dumps(thresholds)}
    onnx.helper.set_model_props(model, metadata.to_properties() | plain)


def is_end_to_end(model: "ModelProto", path: Path) -> bool:
    metadata = read_metadata({entry.key: entry.value for entry in model.metadata_props}, path)
    return metadata is not None and metadata.end_to_end


def network_of(model: "ModelProto", path: Path) -> "ModelProto":
    """Without the two ends, so that it runs as any export does: in batches, on tiles, and for any number of boxes."""
    try:
        network = require("onnx.utils").Extractor(model).extract_model([INPUT], list(OUTPUTS))
    except (KeyError, ValueError) as error:
        raise DinoExtendError(
            f"{path} lacks the inner tensors {INPUT}, {' and '.join(OUTPUTS)}. It was changed after its export: "
            "open the file that `dino-extend export` wrote."
        ) from error
    network.metadata_props.extend(deepcopy(model.metadata_props))
    return network


class WholeFile:
    """Runs an end-to-end graph as a user's program does."""

    def __init__(self, model: "ModelProto") -> None:
        self._session = Session(model, also=[INPUT])

    def __call__(self, image: Image.Image) -> tuple[Detections, Tensor]:
        """The detections, and the (3, h, w) input that the network got."""
        outputs = self._session(torch.from_numpy(np.array(image)))
        return Detections(*(outputs[name].numpy() for name in DETECTIONS)), outputs[INPUT][0]
