"""Reads an ONNX file, ours or TAO's, and runs it on the CPU."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.onnx_files import inputs_of, properties_of, shape_of
from dino_extend.deploy.metadata import INPUT, Precision, check_interface
from dino_extend.deploy.precision import precision_of, with_explicit_rounding
from dino_extend.ops.onnx_plugin import runnable

if TYPE_CHECKING:
    from onnx import ModelProto

_ONLY_FATAL = 4  # errors are raised, and need not be logged too
_INPUT_TYPES = {"tensor(float16)": torch.half, "tensor(uint8)": torch.uint8}


class Ranking(NamedTuple):
    """The input and output of a graph's TopK node."""

    scores: Tensor  # (B, tokens) logits
    chosen: Tensor  # (B, K) tokens, best first


class Session:
    """Takes plugin nodes, half precision, and batches of any size even where the graph's is fixed."""

    def __init__(self, model: "ModelProto", also: Sequence[str] = ()) -> None:
        """`also` names inner tensors to give among the outputs."""
        onnxruntime = require("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ONLY_FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch needs the cores in turn
        self._outputs = [*(output.name for output in model.graph.output), *also]
        self._rankings = [(node.input[0], node.output[1]) for node in model.graph.node if node.op_type == "TopK"]
        with _exposed(model, [*also, *(name for names in self._rankings for name in names)]):
            serialised = with_explicit_rounding(runnable(model)).SerializeToString()
        with _explained():
            self._session = onnxruntime.InferenceSession(serialised, options, providers=["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0]

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """The graph's outputs by name, for normalised (B, 3, H, W) images."""
        return self.with_rankings(images)[0]

    def with_rankings(self, images: Tensor) -> tuple[dict[str, Tensor], list[Ranking]]:
        tensors = self._in_batches(images)
        rankings = [Ranking(tensors[scores].float(), tensors[chosen]) for scores, chosen in self._rankings]
        return {name: tensors[name] for name in self._outputs}, rankings

    def _in_batches(self, images: Tensor) -> dict[str, Tensor]:
        fixed = self._input.shape[0]
        if not isinstance(fixed, int) or fixed == len(images):
            return self._run(images)
        filled = images[torch.arange(len(images) + -len(images) % fixed) % len(images)]
        parts = [self._run(batch) for batch in filled.split(fixed)]
        return {name: torch.cat([part[name] for part in parts])[: len(images)] for name in parts[0]}

    def _run(self, images: Tensor) -> dict[str, Tensor]:
        dtype = _INPUT_TYPES.get(self._input.type, torch.float)
        with _explained():
            arrays = self._session.run(None, {self._input.name: images.to("cpu", dtype).contiguous().numpy()})
        names = (output.name for output in self._session.get_outputs())
        return {name: torch.from_numpy(array) for name, array in zip(names, arrays, strict=True)}


@contextmanager
def _exposed(model: "ModelProto", names: list[str]) -> Iterator[None]:
    """For a while, these tensors are outputs too."""
    outputs = model.graph.output
    own = [output.name for output in outputs]
    for name in sorted(set(names) - set(own)):
        outputs.add(name=name)
    try:
        yield
    finally:
        del outputs[len(own) :]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no narrower class in common
        raise DinoExtendError(f"ONNX Runtime cannot run the model: {error}") from error


class OnnxRuntime:
    def __init__(self, model: "ModelProto", path: Path) -> None:
        self.model, self.path = model, path
        inputs = {value.name: shape_of(value) for value in inputs_of(model)}
        self.output_shapes = {value.name: shape_of(value) for value in model.graph.output}
        check_interface(path, inputs, list(self.output_shapes))
        self.input_shape = inputs[INPUT]
        self.properties = properties_of(model)
        self.precision: Precision | None = precision_of(model)

    def __call__(self, images: Tensor) -> Mapping[str, Tensor]:
        try:
            return self.session(images)
        except DinoExtendError as error:
            raise DinoExtendError(f"{self.path}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        """A session cannot be copied or pickled, so a copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Session:
        """Made on first use, since building an engine needs none."""
        return Session(self.model)
