"""Whether a checkpoint computes the old classes exactly as another does."""

import torch

from dino_extend.checkpoint.detector import architecture_of
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import drop_rows
from dino_extend.spec import ModelSpec


def has_same_old_weights(old: Checkpoint, new: Checkpoint, model_spec: ModelSpec | None = None) -> bool:
    """True if `new` is `old` plus branches, so that on the same input its old outputs are identical.

    Equal tensors are not enough: a class that is added without a branch changes which queries are selected.
    """
    if untrained := old.metadata.untrained_rows:
        old = drop_rows(old, untrained)
    names, new_names = old.metadata.classes, new.metadata.classes
    if len(new_names) < len(names) or any(
        name not in (None, other) for name, other in zip(names, new_names, strict=False)
    ):
        return False
    added = range(len(names), len(new_names))
    if not set(added) <= {class_id for branch in new.metadata.branches for class_id in branch}:
        return False
    if added:
        new = drop_rows(new, added)
    theirs = new.tensors
    if not all(key in theirs and torch.equal(value.float(), theirs[key].float()) for key, value in old.tensors.items()):
        return False
    return architecture_of(old, model_spec) == architecture_of(new, model_spec)
