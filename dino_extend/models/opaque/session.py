"""Runs someone else's graph in ONNX Runtime, on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.onnx_files import refuse_external_data
from dino_extend.ops.onnx_plugin import runnable

if TYPE_CHECKING:
    from onnx import ModelProto

_ONLY_FATAL = 4  # errors are raised, and need not be logged too
_TYPES = {"float": torch.float32, "float16": torch.float16, "int64": torch.int64, "int32": torch.int32}


class GraphSession:
    """`outputs` may name any tensors of the graph. `source` is its file, for messages."""

    def __init__(self, model: "ModelProto", outputs: Sequence[str], source: object) -> None:
        refuse_external_data(model, source)
        onnxruntime, self._outputs, self._source = require("onnxruntime"), list(outputs), source
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch needs the cores in turn
        own = [output.name for output in model.graph.output]
        for name in dict.fromkeys(name for name in outputs if name not in own):
            model.graph.output.add(name=name)
        with self._explained():
            serialised = runnable(model).SerializeToString()
            del model.graph.output[len(own) :]
            self._session = onnxruntime.InferenceSession(serialised, options, providers=["CPUExecutionProvider"])
        self._inputs = sorted(self._session.get_inputs(), key=lambda each: -len(each.shape))  # the images first

    def __call__(self, images: Tensor) -> list[Tensor]:
        """For a batch of any length, even where the graph's is fixed."""
        fixed = self._inputs[0].shape[0]
        if not isinstance(fixed, int) or fixed in (len(images), 0, -1):
            return self.run(images)
        filled = images[torch.arange(len(images) + -len(images) % fixed) % len(images)]
        return [torch.cat(parts)[: len(images)] for parts in zip(*map(self.run, filled.split(fixed)), strict=True)]

    def feeds(self, images: Tensor) -> dict[str, Tensor]:
        """By input. A graph that also takes the images' sizes gets those that they have here."""
        pairs = zip(self._inputs, (images, sizes_of(images)), strict=False)
        return {each.name: value.to("cpu", _TYPES[each.type[len("tensor(") : -1]]) for each, value in pairs}

    def run(self, images: Tensor) -> list[Tensor]:
        with self._explained():
            feeds = {name: value.detach().contiguous().numpy() for name, value in self.feeds(images).items()}
            return [torch.from_numpy(array) for array in self._session.run(self._outputs, feeds)]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors have no narrower class in common
            cause = " ".join(str(error).split())[:400]
            raise DinoExtendError(
                f"ONNX Runtime cannot run {self._source} ({cause}). Export it again, with standard operators only."
            ) from error


def sizes_of(images: Tensor) -> Tensor:
    """(B, 2) widths and heights."""
    return torch.tensor([[images.shape[3], images.shape[2]]] * len(images))
