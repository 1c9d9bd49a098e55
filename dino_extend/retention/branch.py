"""Exact mode's branch: new queries for the new classes, beside a detector that does not change."""

from collections.abc import Sequence
from dataclasses import replace

from dino_extend.model import Detector
from dino_extend.model.architecture import BranchShape

MOST_QUERIES = 100
MOST_LAYERS = 3
_CLASS_TENSORS = ("class_head.", "proposals.class_head.", "label_embedding.")


def with_new_branch(detector: Detector, rows: Sequence[int]) -> Detector:
    """A copy in which only a new branch, for `rows`, can learn. It starts as the detector's own first layers."""
    architecture = detector.architecture
    queries, layers = min(architecture.num_queries, MOST_QUERIES), min(architecture.decoder_layers, MOST_LAYERS)
    branches = (*architecture.branches, BranchShape(tuple(rows), queries, layers))
    extended = Detector(replace(architecture, branches=branches), detector.classes)
    branch, head = extended.branches[-1], detector.head.state_dict()
    start = {
        name: head[name][list(rows)] if name.startswith(_CLASS_TENSORS) else head[name][: len(own)]
        for name, own in branch.state_dict().items()
    }
    prefix = f"branches.{len(branches) - 1}."
    extended.load_state_dict(detector.state_dict() | {prefix + name: tensor for name, tensor in start.items()})
    extended.requires_grad_(False)
    branch.requires_grad_(True)
    return extended


def without_branches(detector: Detector) -> Detector:
    """An ordinary detector with the same rows. Those that branches answered for are untrained in it."""
    if not detector.branches:
        return detector
    plain = Detector(replace(detector.architecture, branches=()), detector.classes)
    plain.load_state_dict(
        {name: value for name, value in detector.state_dict().items() if not name.startswith("branches.")}
    )
    return plain
