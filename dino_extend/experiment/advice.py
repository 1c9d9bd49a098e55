"""What to tell the user when the checkpoint and the data do not agree on their classes."""

import json
import shlex
from collections.abc import Iterable, Sequence

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.classes import nearest, short_list
from dino_extend.data.source import Source

ASK_FOR_NAMES = (
    "Give the names of the rows, from row 0: set model.classes (a file, a list, peoplenet or coco), "
    "pass --classes to remap, or put a labels.txt beside the checkpoint."
)


def quoted(names: Iterable[str]) -> str:
    """Quoted so that they can be pasted into a spec."""
    return ", ".join(json.dumps(name, ensure_ascii=False) for name in names)


def remap_command(checkpoint: Checkpoint, names: Sequence[str]) -> str:
    additions = (word for name in names for word in ("--add-class", name))
    return shlex.join(["dino-extend", "remap", str(checkpoint.path), *additions])


def lacking_classes(
    lacking: Sequence[str], classes: Sequence[str], checkpoint: Checkpoint | None, num_classes: int | None
) -> str:
    guesses = {name: guess for name in lacking if (guess := nearest(name, classes))}
    lines = [f"The training data has boxes of {quoted(lacking)}, but the model has only {short_list(classes)}."]
    lines += [f"The nearest class to {quoted([name])} is {quoted([guess])}." for name, guess in guesses.items()]
    if checkpoint is None:
        lines.append("For a new class, add its name to model.classes.")
    else:
        lines += ["For a new class, run this and try again:", f"  {remap_command(checkpoint, lacking)}"]
    if checkpoint and num_classes:
        lines.append(f"Or change dataset.num_classes from {num_classes} to {len(classes) + len(lacking)}.")
    aliases = json.dumps(guesses or {lacking[0]: "ITS CLASS"}, ensure_ascii=False)
    lines.append(f"For another name of a class, set dataset.class_aliases: {aliases}")
    lines.append(f"To leave the boxes out, set dataset.ignore_classes: [{quoted(lacking)}]")
    return "\n    ".join(lines)


def unnamed_rows(
    checkpoint: Checkpoint, num_classes: int | None, listings: Sequence[tuple[Source, Sequence[str]]]
) -> str:
    """`listings` has each source and the classes that it lists, in id order."""
    known = checkpoint.metadata.classes
    added = quoted(known[row] or "" for row in checkpoint.metadata.untrained_rows)
    needed = f"exactly {max(len(known), num_classes or 0)} categories" + (f", with {added} last" if added else "")
    lines = [
        f"{checkpoint.path} has no names for {known.count(None)} of its {len(known)} rows. {ASK_FOR_NAMES}",
        f"The data can supply them only if, in id order, it lists {needed}, and its sources agree.",
    ]
    lines += [f"{source.annotations.origin} lists {len(names)}: {short_list(names)}" for source, names in listings]
    if further := next((names[len(known) :] for _, names in listings if len(names) > len(known)), None):
        lines += [f"If the last {len(further)} of those are new, run this and try again:"]
        lines += [f"  {remap_command(checkpoint, further)}"]
    return "\n    ".join(lines)
