"""From a detector to an ONNX graph with TAO's inputs and outputs."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dino_extend.deploy.interface import INPUT, OUTPUTS
from dino_extend.deploy.metadata import ExportMetadata
from dino_extend.deploy.operators import translations
from dino_extend.deploy.plugin import DOMAIN
from dino_extend.errors import DinoExtendError
from dino_extend.extras import require
from dino_extend.model import Detector
from dino_extend.model.detector import FILLER_LOGIT

if TYPE_CHECKING:
    from onnx import ModelProto

BATCH = "batch"
OPSETS = range(17, 21)  # from the first with LayerNormalization to the last that the tracing exporter writes


class _Exported(nn.Module):
    def __init__(self, detector: Detector, added_background: bool) -> None:
        super().__init__()
        self.detector = detector
        self.added_background = added_background

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # The exporter has just turned its log on, whatever `verbose` is, and on an error would print the whole graph.
        torch._C._jit_set_onnx_log_enabled(False)
        logits, boxes = self.detector(images)
        if self.added_background:
            logits = torch.cat([torch.full_like(logits[..., :1], FILLER_LOGIT), logits], dim=-1)
        return logits, boxes


def trace(detector: Detector, metadata: ExportMetadata, size: tuple[int, int], opset: int = OPSETS[0]) -> "ModelProto":
    """The plugin form for inputs of this (width, height), traced at a batch of one and open to any batch."""
    onnx, file = require("onnx"), io.BytesIO()
    example = torch.zeros(1, 3, size[1], size[0])
    with _explained(size), torch.no_grad(), _fixed_grid(detector, example), translations(opset):
        # The tracing exporter writes opset 17 itself. The dynamo one starts at 18, and needs a further package.
        torch.onnx.export(
            _Exported(detector, metadata.added_background).eval(),
            (example,),
            file,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_axes={name: {0: BATCH} for name in (INPUT, *OUTPUTS)},
            opset_version=opset,
            custom_opsets={DOMAIN: opset},  # as in TAO's files
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    queries = sum(each.size for each in metadata.query_sets)
    for output, width in zip(model.graph.output, (len(metadata.classes), 4), strict=True):
        output.CopyFrom(
            onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [BATCH, queries, width])
        )
    del model.graph.value_info[:]  # the exporter's guesses around the plugin node, which later edits would outdate
    onnx.helper.set_model_props(model, metadata.to_properties())
    return model


def fix_batch(model: "ModelProto", size: int) -> None:
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = size


@contextmanager
def _fixed_grid(detector: Detector, example: Tensor) -> Iterator[None]:
    """Position codes and anchors depend on the size alone. As constants, no runtime can round them differently."""
    _, position, grid = detector.pyramid(detector.backbone(example), None)
    with detector.pyramid.register_forward_hook(lambda module, inputs, output: (output[0], position, grid)):
        yield


@contextmanager
def _explained(size: tuple[int, int]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the tracer's doubts about every size; the parity check settles them
            yield
    except Exception as error:  # a backbone from elsewhere may raise anything when it is traced
        cause = str(error).strip().partition("\n")[0][:300]
        raise DinoExtendError(
            f"PyTorch cannot export this model at {size[0]} x {size[1]}: {cause}\n"
            "Try another input size or a higher export.opset_version, or replace that operator in your backbone."
        ) from error
