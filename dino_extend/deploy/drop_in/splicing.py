"""An add-on that is an ONNX graph itself cannot be traced. The trace leaves a gap, and that graph then fills it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from dino_extend.core.errors import require
from dino_extend.models.opaque.graph import GraphBase

if TYPE_CHECKING:
    from onnx import ModelProto


class Gap:
    """Stands in for a graph's session. Its `feeds` become outputs of the trace, and its `results` inputs."""

    def __init__(self, base: GraphBase) -> None:
        self.base, self.session = base, base.session
        self.feeds: dict[str, Tensor] = {}
        self.results: list[Tensor] = []

    def __call__(self, images: Tensor) -> list[Tensor]:
        self.feeds = self.session.feeds(images)
        self.results = self.results or self.session(images)
        return self.results


def graphs_in(module: nn.Module) -> list[GraphBase]:
    return [each for each in module.modules() if isinstance(each, GraphBase)]


@contextmanager
def gaps_in(module: nn.Module) -> Iterator[list[Gap]]:
    gaps = [Gap(base) for base in graphs_in(module)]
    try:
        for gap in gaps:
            gap.base.session, gap.base.can_be_traced = cast(Any, gap), True
        yield gaps
    finally:
        for gap in gaps:
            gap.base.session, gap.base.can_be_traced = gap.session, False


class WithGaps(nn.Module):
    """`module`, with the gaps' results after its own `count` inputs, and their feeds after its outputs."""

    def __init__(self, module: nn.Module, count: int, gaps: Sequence[Gap]) -> None:
        super().__init__()
        self.module, self.count, self.gaps = module, count, gaps

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        results = iter(inputs[self.count :])
        for gap in self.gaps:
            gap.results = list(islice(results, len(gap.results)))
        outputs = self.module(*inputs[: self.count])
        return [*outputs, *(feed for gap in self.gaps for feed in gap.feeds.values())]


def port(gap: int, name: str) -> str:
    """What the trace calls an input or output of the graph in this gap."""
    return f"gap{gap}/{name}"


def fill(model: "ModelProto", gap: int, graph: "ModelProto") -> None:
    """`graph` is in the opset of `model`. Its nodes go before the first that needs its results."""
    results = {port(gap, output.name) for output in graph.graph.output}
    require("onnx.compose").add_prefix(graph, port(gap, ""), inplace=True)
    before, after, waiting = [], [], set(results)
    for node in model.graph.node:
        if waiting.isdisjoint(node.input):
            before.append(node)
        else:
            after.append(node)
            waiting.update(node.output)
    nodes = [type(node).FromString(node.SerializeToString()) for node in (*before, *graph.graph.node, *after)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(graph.graph.initializer)
    ports = {value.name for value in (*model.graph.input, *model.graph.output) if value.name.startswith(port(gap, ""))}
    for values in (model.graph.input, model.graph.output):
        for value in [value for value in values if value.name in ports]:
            values.remove(value)
