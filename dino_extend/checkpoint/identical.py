"""Which classes a checkpoint computes exactly as another does."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dino_extend.checkpoint.detector import architecture_of
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import add_ons_of, base_of, has_softmax, trained_part
from dino_extend.core.classes import display_names
from dino_extend.models.add_ons.config import AddOnConfig
from dino_extend.spec import ModelSpec


def identical_classes(old: Checkpoint, new: Checkpoint, model_spec: ModelSpec | None = None) -> set[int]:
    """The ids of those whose outputs cannot differ on the same input.

    Equal rows are not enough: a class that is trained in the base itself changes which queries are selected.
    """
    old, names = trained_part(old), display_names(new.metadata.classes)
    if new.metadata.untrained_rows and has_softmax(new):  # even a silent class takes its share of a softmax
        return set()
    old_base, new_base = base_of(old), base_of(new)
    if not _equal(old_base.tensors, new_base.tensors):
        return set()
    if architecture_of(old_base, model_spec) != architecture_of(new_base, model_spec):
        return set()
    same = set(range(old_base.num_classes))
    for was, old_tensors in add_ons_of(old):
        for now, tensors in add_ons_of(new):
            if _settings(was) == _settings(now) and _equal(old_tensors, tensors):
                same.update(each for each in was.columns if was.outputs_of(each) == now.outputs_of(each))
    # What a class replaces depends on that class's own outputs.
    pairs = [
        {(name, label) for name, labels in one.metadata.replaces.items() for label in labels} for one in (old, new)
    ]
    kept = {names[class_id] for class_id in same}
    changed = {
        label for name, label in pairs[0] | pairs[1] if (name, label) not in pairs[0] & pairs[1] or name not in kept
    }
    return {each for each in same if old.metadata.classes[each] in (None, names[each]) and names[each] not in changed}


def _settings(config: AddOnConfig) -> tuple[object, ...]:
    return config.head, config.input_size.size_text, config.offsets


def _equal(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> bool:
    return all(key in new and torch.equal(value.float(), new[key].float()) for key, value in old.items())
