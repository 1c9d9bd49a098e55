"""Finds the backbone's feature maps in a graph, by their sizes and by how they are wired."""

from collections import Counter, defaultdict
from math import ceil
from typing import TYPE_CHECKING

import torch

from dino_extend.models.add_ons.config import STRIDES
from dino_extend.models.opaque.session import GraphSession

if TYPE_CHECKING:
    from onnx import ModelProto

MIN_CHANNELS = 8
_ON_MAPS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "Upsample")  # these take (B, C, H, W)


def find_feature_maps(model: "ModelProto", example: torch.Tensor, source: object) -> tuple[str, ...]:
    """The name of a map at each of the dense head's strides, or none at all. `model` gains nodes.

    A neck keeps mostly what the old classes need, so the choice is the end of each stage of the backbone: the last map
    of its size that owes nothing to a coarser one, and that goes both on and into the neck.
    """
    nodes = list(model.graph.node)
    strides, channels = _measured(model, example, source)
    coarsest: dict[str, int] = defaultdict(int)  # among the maps that a tensor is made from
    for node in nodes:
        before = max((coarsest[name] for name in node.input), default=0)
        coarsest |= {name: max(before, strides.get(name, 0)) for name in node.output}
    reached: dict[str, set[int]] = defaultdict(set)  # the strides of the maps that are made from a tensor
    for node in reversed(nodes):
        after = {each for name in node.output for each in (*reached[name], strides.get(name, 0)) if each}
        for name in node.input:
            reached[name] |= after
    readers = Counter(name for node in nodes if node.op_type != "Shape" for name in set(node.input))
    read_as_maps = {node.input[0] for node in nodes if node.op_type in _ON_MAPS}
    names = [name for node in nodes for name in node.output if name in read_as_maps and name in strides]
    chosen = []
    for stride in STRIDES:
        own = [name for name in names if strides[name] == coarsest[name] == stride and channels[name] >= MIN_CHANNELS]
        if not own:
            return ()
        chosen.append(max(reversed(own), key=lambda name: (bool(reached[name] - {stride}), readers[name] > 1)))
    return tuple(chosen)


def _measured(model: "ModelProto", example: torch.Tensor, source: object) -> tuple[dict[str, int], dict[str, int]]:
    """Each map's stride and channels. They come from a run, as shape inference gives up on many dynamic graphs."""
    on_maps = (node for node in model.graph.node if node.op_type in _ON_MAPS)
    names = list(dict.fromkeys(name for node in on_maps for name in (node.input[0], node.output[0])))
    if not names:
        return {}, {}
    probes = [f"{name} shape" for name in names]
    for name, probe in zip(names, probes, strict=True):
        model.graph.node.add(op_type="Shape", input=[name], output=[probe])
    shapes = dict(zip(names, (each.tolist() for each in GraphSession(model, probes, source).run(example)), strict=True))
    by_grid = {tuple(ceil(side / stride) for side in example.shape[2:]): stride for stride in (64, 32, 16, 8, 4, 2)}
    strides = {name: by_grid[grid] for name, shape in shapes.items() if (grid := tuple(shape[2:])) in by_grid}
    return strides, {name: shapes[name][1] for name in strides}
