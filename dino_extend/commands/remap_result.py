"""What `remap` returns and prints."""

import re
import shlex
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from dino_extend.checkpoint.architecture import stored_architecture
from dino_extend.checkpoint.metadata import ADD_ON_PREFIX
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import stored_size
from dino_extend.core.classes import (
    display_names,
    is_unused_id,
    short_list,
    with_gaps_freed,
)
from dino_extend.core.display import Displayed, Table
from dino_extend.core.errors import DinoExtendError
from dino_extend.spec.target import is_code

MAX_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class RemapResult(Displayed):
    output: Path
    classes: tuple[str | None, ...]  # by class id; None where the name is not known
    _report: tuple[str | Table, ...] = field(repr=False)

    def _paragraphs(self) -> list[object]:
        return list(self._report)


def remap_result(source: Checkpoint, edited: Checkpoint, origins: list[list[int]], path: Path) -> RemapResult:
    """`origins` has the source's ids of each class, up to the last that came from it."""
    changes = _class_changes(source, edited, origins), _tensor_changes(source, edited), _size_change(source, edited)
    return RemapResult(path, edited.metadata.classes, (f"Wrote {path}", *changes, _next_step(edited, path)))


def _class_changes(source: Checkpoint, edited: Checkpoint, origins: list[list[int]]) -> str | Table:
    before, after = display_names(source.metadata.classes), display_names(edited.metadata.classes)
    rows: list[tuple[object, str, str]] = []
    for class_id, (name, ids) in enumerate(zip_longest(after, origins)):
        if not ids:
            rows.append((class_id, name, "added, untrained"))
        elif len(ids) > 1:
            rows.append((class_id, name, f"merged from {short_list([before[each] for each in ids])}"))
        elif source.metadata.classes[ids[0]] != edited.metadata.classes[class_id]:
            rows.append((class_id, name, f"renamed from {before[ids[0]]}"))
        elif (replaced := edited.metadata.replaces.get(name, ())) != source.metadata.replaces.get(name, ()):
            rows.append((class_id, name, f"replaces {short_list(replaced) or 'no label'}"))
        elif len(after) <= MAX_CLASSES_SHOWN:
            rows.append((class_id, name, "" if ids[0] == class_id else f"was id {ids[0]}"))
    dropped_ids = sorted(set(range(len(before))).difference(*origins))
    if len(dropped_ids) > MAX_CLASSES_SHOWN:
        rows.append(("-", short_list([before[class_id] for class_id in dropped_ids], 3), "dropped"))
    else:
        rows += [("-", before[class_id], f"dropped from id {class_id}") for class_id in dropped_ids]
    note = ""
    if unnamed := edited.metadata.classes.count(None):
        note = f"{unnamed} classes have no name. Give --classes, or training will look for names in the dataset."
    counts = (sum(not is_unused_id(name) for name in with_gaps_freed(names)) for names in (before, after))
    table = Table(("Id", "Class", "Change"), rows, "Classes: {} -> {}".format(*counts), note)
    ranks = [(change.startswith("renamed"), change.startswith("added")) for *_, change in rows]  # the bulk goes last
    return table.shortened("`inspect --all` lists every class.", ranks) if rows else f"{table.title}\n{note}".strip()


def _tensor_changes(source: Checkpoint, edited: Checkpoint) -> str | Table:
    changed = {key: tensor for key, tensor in edited.tensors.items() if tensor is not source.tensors.get(key)}
    # One line for all the layers' copies of a head.
    shapes = {
        re.sub(r"\.\d+\.", ".*.", key): (list(source.tensors[key].shape), list(tensor.shape))
        for key, tensor in changed.items()
        if not key.startswith(ADD_ON_PREFIX)
    }
    title = f"{len(changed)} tensors changed; the other {len(edited.tensors) - len(changed)} are kept bit for bit."
    note = f"Left out, as stale training state: {', '.join(source.training_state)}." if source.training_state else ""
    if not shapes:
        return "\n".join(filter(None, [title, note]))
    return Table(("Tensor", "Before", "After"), [(key, *pair) for key, pair in shapes.items()], title, note)


def _size_change(source: Checkpoint, edited: Checkpoint) -> str:
    before, after = stored_size(source), stored_size(edited)
    if after and (published := edited.metadata.published_preprocessing) and edited.metadata.untrained_rows:
        return f"Input size: {after.size_text}, to train at. Beside an add-on, the base keeps {published.size_text}."
    if after:
        return f"Input size: {after.size_text}" + (f" (was {before.size_text})" if before and before != after else "")
    unknown = "Input size: not stored. If you know the size that the model was trained at, add --input-size."
    return unknown if edited.layout.trainable else ""


def _next_step(edited: Checkpoint, path: Path) -> str:
    try:
        stored_architecture(edited)
    except DinoExtendError:
        return f"Next: this model trains in its own framework, not here. {edited.layout.usage(edited.tensors, path)}"
    # Not the stored name: a command that is ready to paste would run it without a word of warning.
    needs_name = edited.metadata.backbone is not None and is_code(edited.metadata.backbone.source)
    if edited.metadata.untrained_rows:
        start = shlex.quote(f"train.pretrained_model_path={path}")
        return f"Next: dino-extend train -e train.yaml {start}" + " model.backbone=YOUR_BACKBONE" * needs_name
    return f"Next: dino-extend inference {shlex.quote(str(path))} IMAGES" + " --backbone YOUR_BACKBONE" * needs_name
