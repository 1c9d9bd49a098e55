"""Adding, dropping, merging and renaming class rows. Each returns a new checkpoint and leaves its input as it is."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dino_extend.checkpoint.layouts import Role
from dino_extend.checkpoint.layouts.base import map_entries
from dino_extend.checkpoint.metadata import ADD_ON_PREFIX, add_on_tensors
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import (
    BACKGROUND,
    check_names,
    display_names,
    find_class,
    is_background,
    name_key,
    quoted,
    require_class,
    with_gaps_freed,
)
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.add_ons.config import AddOnConfig

if TYPE_CHECKING:
    from dino_extend.models.protocol import Network

# How far a new row's logit lies below the mean of the rows that it starts from. A mean never exceeds its largest term,
# so the proposal head needs only a margin over 16-bit rounding. A detection starts at a hundredth of the odds.
BIAS_DROP = {Role.PROPOSAL_HEAD: 1.0, Role.HEAD: math.log(100), Role.OBJECTNESS_HEAD: math.log(100)}
_ABSENT_LOGIT = -math.log(99)  # the focal loss's prior, near which a class stays on anything but its own objects


def add_classes(checkpoint: Checkpoint, names: Sequence[str], init_from: str | None = None) -> Checkpoint:
    """Append one untrained row for each name. Old-class logits and all boxes stay as they are."""
    if not names:
        return checkpoint
    checkpoint = with_names(checkpoint, with_gaps_freed(checkpoint.metadata.classes, names))
    metadata, count = checkpoint.metadata, checkpoint.num_classes
    classes = (*metadata.classes, *(name.strip() for name in names))
    _refuse_existing(checkpoint, names)
    check_names(classes, f"With the added classes, {_name_of(checkpoint)}")
    parents = _parent_rows(checkpoint) if init_from is None else [require_class(metadata.classes, init_from)]

    def grow(key: str, role: Role, tensor: Tensor) -> Tensor:
        row = tensor[parents].double().mean(0, keepdim=True)
        if key.endswith("bias"):
            row -= BIAS_DROP[role]
        return torch.cat([tensor[:count], *[row.to(tensor.dtype)] * len(names), tensor[count:]])

    metadata = replace(
        metadata,
        classes=classes,
        untrained_rows=(*metadata.untrained_rows, *range(count, len(classes))),
        source_fingerprint=checkpoint.trained_fingerprint,
    )
    return replace(_edit_class_tensors(checkpoint, grow), metadata=metadata)


def restore_bias(network: "Network", class_ids: Sequence[int]) -> None:
    """Undo the low bias that silenced these classes when they were added. It would not recover within a short run."""
    network.shift_class_bias(class_ids, BIAS_DROP[Role.HEAD], BIAS_DROP[Role.PROPOSAL_HEAD])


def drop_rows(checkpoint: Checkpoint, rows: Iterable[int]) -> Checkpoint:
    """Remove rows; later ones move up. This can change which queries are picked, unless the rows were untrained."""
    metadata, count, dropped = checkpoint.metadata, checkpoint.num_classes, set(rows)
    if not dropped:
        return checkpoint
    if outside := dropped - set(range(count)):
        raise DinoExtendError(f"There is no row {min(outside)}: {_name_of(checkpoint)} has rows 0 to {count - 1}.")
    if dropped.issuperset(_trunk_rows(checkpoint)):
        raise DinoExtendError(f"That would drop every class that {_name_of(checkpoint)} first had. Keep at least one.")
    kept = [row for row in range(count) if row not in dropped]
    new_row = {row: index for index, row in enumerate(kept)}

    def shrink(_key: str, role: Role, tensor: Tensor) -> Tensor:
        return torch.cat([tensor[[0, *kept[1:]] if role is Role.OBJECTNESS_HEAD else kept], tensor[count:]])

    edited = _edit_class_tensors(checkpoint, shrink)
    untrained = tuple(new_row[row] for row in metadata.untrained_rows if row in new_row)
    metadata = replace(metadata.of_classes({row: metadata.classes[row] for row in kept}), untrained_rows=untrained)
    return renumber_add_ons(replace(edited, metadata=metadata), new_row)


def renumber_add_ons(checkpoint: Checkpoint, new_ids: Mapping[int, int]) -> Checkpoint:
    """One that is left with no class goes."""
    parts = [(config.renumbered(new_ids), own) for config, own in add_ons_of(checkpoint)]
    return with_add_ons(checkpoint, [(config, own) for config, own in parts if config.columns])


def add_ons_of(checkpoint: Checkpoint) -> list[tuple[AddOnConfig, dict[str, Tensor]]]:
    configs = enumerate(checkpoint.metadata.add_ons)
    return [(config, add_on_tensors(checkpoint.tensors, index)) for index, config in configs]


def with_add_ons(checkpoint: Checkpoint, add_ons: Sequence[tuple[AddOnConfig, Mapping[str, Tensor]]]) -> Checkpoint:
    """These in place of its own. It has a row for each of their classes, which no longer counts as untrained."""
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if not key.startswith(ADD_ON_PREFIX)}
    for index, (_, own) in enumerate(add_ons):
        tensors |= {f"{ADD_ON_PREFIX}{index}.{name}": tensor for name, tensor in own.items()}
    metadata = replace(checkpoint.metadata, add_ons=tuple(config for config, _ in add_ons))
    untrained = tuple(row for row in metadata.untrained_rows if row not in metadata.add_on_ids)
    return replace(checkpoint, tensors=tensors, metadata=replace(metadata, untrained_rows=untrained))


def trained_part(checkpoint: Checkpoint) -> Checkpoint:
    """As it was before its untrained classes were added."""
    return drop_rows(checkpoint, checkpoint.metadata.untrained_rows)


def base_of(checkpoint: Checkpoint) -> Checkpoint:
    """Without its add-ons and its untrained classes."""
    return drop_rows(checkpoint, [*checkpoint.metadata.add_on_ids, *checkpoint.metadata.untrained_rows])


def with_replaced_labels(checkpoint: Checkpoint, replaces: Mapping[str, Sequence[str]]) -> Checkpoint:
    """Each of these add-on classes removes those labels from its objects, in place of any that it removed before."""
    metadata, names = checkpoint.metadata, display_names(checkpoint.metadata.classes)
    stored = dict(metadata.replaces)
    for name, others in replaces.items():
        class_id, *other_ids = (require_class(metadata.classes, each) for each in (name, *others))
        if class_id not in metadata.add_on_ids or class_id in other_ids:
            raise DinoExtendError(
                f"{name!r} cannot replace {quoted(others)} in {_name_of(checkpoint)}: only an add-on's class can, and "
                "only other classes. Train it with train.retention.mode exact, or remove the entry."
            )
        if mutual := [names[other] for other in other_ids if names[class_id] in stored.get(names[other], ())]:
            raise DinoExtendError(f"{name!r} and {mutual[0]!r} would replace each other, and leave no label. Keep one.")
        stored[names[class_id]] = tuple(names[other] for other in other_ids)
    return replace(
        checkpoint, metadata=replace(metadata, replaces={key: value for key, value in stored.items() if value})
    )


def merge_rows(checkpoint: Checkpoint, rows: Sequence[int]) -> Checkpoint:
    """Make the first of `rows` score the objects of them all. The others stay, for `drop_rows` to remove.

    The highest of their logits would be exact, but is not linear. Their sum is near it once the absent ones are offset.
    An add-on does take the highest.
    """
    _check_mergeable(checkpoint, rows)

    def merge(key: str, role: Role, tensor: Tensor) -> Tensor:
        if role is Role.OBJECTNESS_HEAD:
            return tensor
        merged, parts = tensor.clone(), tensor[list(rows)].double()
        offset = (len(rows) - 1) * _ABSENT_LOGIT if key.endswith("bias") else 0
        merged[rows[0]] = parts.mean(0) if role is Role.LABEL_TABLE else parts.sum(0) - offset
        return merged

    new_ids = {row: rows[0] if row in rows else row for row in range(checkpoint.num_classes)}
    edited = renumber_add_ons(_edit_class_tensors(checkpoint, merge), new_ids)
    stale = display_names(checkpoint.metadata.classes)[rows[0]]  # its scores are on another scale now
    thresholds = {name: score for name, score in checkpoint.metadata.thresholds.items() if name != stale}
    return replace(edited, metadata=replace(edited.metadata, thresholds=thresholds))


def with_only_classes(checkpoint: Checkpoint, names: Sequence[str]) -> Checkpoint:
    """A start for fine-tuning to `names` alone. A class that is among them keeps its rows, and the others follow."""
    checkpoint = trained_part(checkpoint)
    known, background = checkpoint.metadata.classes, background_rows(checkpoint)
    if background and known[0] is None:
        checkpoint = with_names(checkpoint, known := (BACKGROUND, *known[1:]))
    wanted = {name_key(name): name for name in names if not is_background(name)}
    if not wanted:
        raise DinoExtendError(f"There are no classes to fine-tune {_name_of(checkpoint)} to. Name at least one.")
    kept = {*background, *(row for row, name in enumerate(known) if name and name_key(name) in wanted)}
    added = [name for name in wanted.values() if find_class(known, name) is None]
    dropped = set(range(len(known))) - kept
    if not kept.isdisjoint(_trunk_rows(checkpoint)):
        return drop_rows(add_classes(checkpoint, added), dropped)  # in this order, so new rows start from all the old
    # The teacher is the checkpoint without its untrained rows, and needs one. A silent background row is that one.
    unnamed = with_names(checkpoint, [name if row in kept else None for row, name in enumerate(known)])
    grown = add_classes(unnamed, [BACKGROUND, *added])
    metadata = replace(grown.metadata, untrained_rows=grown.metadata.untrained_rows[1:])
    return drop_rows(replace(grown, metadata=metadata), dropped)


def background_rows(checkpoint: Checkpoint) -> list[int]:
    """Row 0, if it is the background by the family's convention and by its name."""
    first = checkpoint.metadata.classes[0]
    return [0] if checkpoint.layout.background_first and (first is None or is_background(first)) else []


def has_softmax(checkpoint: Checkpoint) -> bool:
    """Whether the classes compete with one another, and with a last row for "no object"."""
    return checkpoint.layout.spare_head_rows > 0


def rename_class(checkpoint: Checkpoint, old: str, new: str) -> Checkpoint:
    names = list(checkpoint.metadata.classes)
    names[require_class(names, old)] = new
    return with_names(checkpoint, names)


def with_names(checkpoint: Checkpoint, names: Sequence[str | None]) -> Checkpoint:
    """The same weights with one new name for each row."""
    if len(names) != checkpoint.num_classes:
        raise DinoExtendError(
            f"{len(names)} names were given, but {_name_of(checkpoint)} has {checkpoint.num_classes} class rows. "
            "Give one name for each row, from row 0."
        )
    classes = tuple(name and name.strip() for name in names)
    check_names(classes, f"With the new names, {_name_of(checkpoint)}")
    return replace(checkpoint, metadata=checkpoint.metadata.renamed(classes))


def _name_of(checkpoint: Checkpoint) -> str:
    return str(checkpoint.path or "the checkpoint")


def _refuse_existing(checkpoint: Checkpoint, names: Sequence[str]) -> None:
    classes = checkpoint.metadata.classes
    for name in names:
        if (row := find_class(classes, name)) is not None:
            raise DinoExtendError(
                f"Cannot add {name!r}: {_name_of(checkpoint)} already has {classes[row]!r} as row {row}. "
                "Train on it as it is, or choose another name."
            )


def _check_mergeable(checkpoint: Checkpoint, rows: Sequence[int]) -> None:
    metadata = checkpoint.metadata
    names = [display_names(metadata.classes)[row] for row in rows]
    if len(rows) < 2 or len(set(rows)) < len(rows):
        raise DinoExtendError(f"Cannot merge {quoted(names)}: name two or more different classes.")
    if has_softmax(checkpoint) and rows[0] not in metadata.add_on_ids:
        reason = "its classes share a softmax, in which one row cannot stand for several and loses most detections"
    elif any(row in metadata.untrained_rows or is_background(metadata.classes[row]) for row in rows):
        reason = "one of them is untrained or the background, and has no objects to bring"
    elif any(0 < len(set(rows).intersection(config.columns)) < len(rows) for config in metadata.add_ons):
        reason = "an add-on detects some of them, with other queries than the rest"
    else:
        return
    raise DinoExtendError(
        f"Cannot merge {quoted(names)} in {_name_of(checkpoint)}: {reason}. Keep one with --drop-class and "
        "--rename-class, and train it on the boxes of all, with their names in dataset.class_aliases."
    )


def _trunk_rows(checkpoint: Checkpoint) -> list[int]:
    """The trained rows that pick the main queries."""
    others = {*checkpoint.metadata.untrained_rows, *checkpoint.metadata.add_on_ids}
    return [row for row in range(checkpoint.num_classes) if row not in others]


def _parent_rows(checkpoint: Checkpoint) -> list[int]:
    """The rows whose mean initialises a new class. Background rows are excluded: they saw only negatives."""
    rows = _trunk_rows(checkpoint) or list(range(checkpoint.num_classes))
    return [row for row in rows if not is_background(checkpoint.metadata.classes[row])] or rows


def _edit_class_tensors(checkpoint: Checkpoint, edit: Callable[[str, Role, Tensor], Tensor]) -> Checkpoint:
    """Edit the weights, and every copy of them elsewhere in the file (EMA). Tied tensors stay tied."""
    count = checkpoint.num_classes
    done: dict[tuple[object, ...], Tensor] = {}

    def edit_entry(key: str, value: Any) -> Any:
        role = checkpoint.layout.role_among(key, checkpoint.tensors) if isinstance(value, Tensor) else None
        if role is None or value.ndim == 0 or len(value) < count:
            return value
        memory = (value.data_ptr(), value.shape, value.stride())
        if memory not in done:
            done[memory] = edit(key, role, value.detach())
        return done[memory]

    tensors = map_entries(checkpoint.tensors, edit_entry)
    return replace(checkpoint, tensors=tensors, extras=map_entries(checkpoint.extras, edit_entry))
