"""What to tell the user when the data's classes and the model's cannot be matched: the exact line or command."""

import json
import shlex
from collections.abc import Sequence

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import BACKGROUND, nearest, quoted, short_list, short_quoted
from dino_extend.data.source import Source

ASK_FOR_NAMES = (
    "Give the class names, from class id 0: set model.classes (a file, a list, peoplenet or coco), "
    "pass --classes to remap, or put a labels.txt beside the checkpoint."
)
_FRESH = "set train.fresh_classes: true"
_NAMES_FILE = "FILE_WITH_ONE_NAME_A_LINE.txt"
_MAX_NAMES = 12  # in a line that is meant to be pasted
# By the number of trained classes: the preset, and the model that it is for.
_PRESETS = {
    4: ("peoplenet", "is PeopleNet (BG, Person, Face, Bag)"),
    80: ("coco", "was trained on COCO"),
    91: ("coco", "was trained on COCO"),
}


def lacking_classes(
    lacking: Sequence[str], classes: Sequence[str], checkpoint: Checkpoint | None, num_classes: int | None
) -> str:
    shown, total = lacking[:_MAX_NAMES], len(classes) + len(lacking)
    guesses = {name: guess for name in shown if (guess := nearest(name, classes))}
    lines = [f"The training data has boxes of {short_quoted(lacking)}, but the model has only {short_list(classes)}."]
    lines += [f"The nearest class to {quoted([name])} is {quoted([guess])}." for name, guess in guesses.items()]
    if checkpoint is None:
        lines.append("For a new class, add its name to model.classes.")
    elif len(lacking) > _MAX_NAMES:
        lines.append(f"To add them all, set dataset.num_classes: {total}")
    else:
        lines.append(f"For a new class, add it to model.add_classes: [{quoted(lacking)}]")
        lines += ["Or run this and try again:", f"  {_remap_command(checkpoint, lacking)}"]
        lines += [f"Or change dataset.num_classes from {num_classes} to {total}."] if num_classes else []
    if checkpoint:
        lines.append(f"To fine-tune to the data's classes alone, {_FRESH}")
    aliases = json.dumps(guesses or {lacking[0]: "ITS CLASS"}, ensure_ascii=False)
    lines.append(f"For another name of a class, set dataset.class_aliases: {aliases}")
    more = ", ..." * (len(lacking) > _MAX_NAMES)
    lines.append(f"To leave the boxes out, set dataset.ignore_classes: [{quoted(shown)}{more}]")
    return "\n    ".join(lines)


def fewer_classes(checkpoint: Checkpoint, names: Sequence[str], num_classes: int | None) -> str:
    """For a spec that, as in TAO, counts only the data's classes. The others are dropped only on request."""
    lines = [
        f"dataset.num_classes is {num_classes}, which counts only the data's classes ({short_list(names)}), "
        f"but {checkpoint.path} has {checkpoint.num_classes}.",
        f"To fine-tune to the data's classes alone, {_FRESH}",
        "To keep the checkpoint's classes as well, remove dataset.num_classes.",
    ]
    return "\n    ".join(lines)


def unnamed_classes(
    checkpoint: Checkpoint, num_classes: int | None, listings: Sequence[tuple[Source, Sequence[str]]]
) -> str:
    """`listings` has each source and the classes that it lists, in id order."""
    known = checkpoint.metadata.classes
    added = short_quoted(known[class_id] or "" for class_id in checkpoint.metadata.untrained_rows)
    count = max(len(known), num_classes or 0)
    needed = f"exactly {count} categories"
    needed += f" (or all but the background, as ids 1 to {count - 1})" if checkpoint.layout.background_first else ""
    needed += f", with {added} last" if added else ""
    lines = [f"{checkpoint.path} has no names for {known.count(None)} of its {len(known)} classes."]
    lines += _lines_to_add(checkpoint)
    lines.append(f"The data can supply the names only if, in id order, it lists {needed}, and its sources agree.")
    lines += [f"{source.annotations.origin} lists {len(names)}: {short_list(names)}" for source, names in listings]
    further = next((names[len(known) :] for _, names in listings if len(names) > len(known)), [])
    if 0 < len(further) <= _MAX_NAMES:
        lines += [f"If the last {len(further)} of those are new, run this and try again:"]
        lines += [f"  {_remap_command(checkpoint, further)}"]
    return "\n    ".join(lines)


def object_in_class_zero(checkpoint: Checkpoint, names: Sequence[str]) -> str:
    """Data that lists the old objects and one new class has the model's count too, with every name off by one."""
    trained = names[: checkpoint.num_classes - len(checkpoint.metadata.untrained_rows)]
    as_listed = f"[{quoted(trained)}]" if len(trained) <= _MAX_NAMES else _NAMES_FILE
    lines = [
        f"Is class 0 of {checkpoint.path} {quoted(names[:1])}, or the background? The file has no names. The data's "
        "order gives the first, but the second is usual, and then every name would be off by one.",
        f"If class 0 is {quoted(names[:1])}, add this line under `model:` in the spec:",
        f"  classes: {as_listed}",
        "If it is the background:",
    ]
    return "\n    ".join([*lines, *(f"  {line}" for line in _lines_to_add(checkpoint))])


def _lines_to_add(checkpoint: Checkpoint) -> list[str]:
    trained = checkpoint.num_classes - len(checkpoint.metadata.untrained_rows)
    names = [f"NAME_{class_id}" for class_id in range(trained)]
    if checkpoint.layout.background_first:
        names[0] = BACKGROUND
    own = f"[{', '.join(names)}]" if trained <= _MAX_NAMES else _NAMES_FILE
    if trained not in _PRESETS:
        return ["Set model.classes to its names from class id 0. Add this line under `model:`", f"  classes: {own}"]
    preset, condition = _PRESETS[trained]
    return [
        f"If it {condition}, add this line under `model:` in the spec, or pass model.classes={preset}",
        f"  classes: {preset}",
        f"Otherwise, give its own names from class id 0, as in `classes: {own}`.",
    ]


def _remap_command(checkpoint: Checkpoint, names: Sequence[str]) -> str:
    additions = (word for name in names for word in ("--add-class", name))
    return shlex.join(["dino-extend", "remap", str(checkpoint.path), *additions])
