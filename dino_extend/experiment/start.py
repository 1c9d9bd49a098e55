"""The detector that a task starts from: the spec's checkpoint, its remap, or itself grown in memory."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dino_extend.checkpoint.siblings import find_remaps
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import add_classes, with_names
from dino_extend.classes import MAX_CLASSES, check_names, display_names, name_key, nearest
from dino_extend.data.findings import Findings, counted
from dino_extend.data.source import Source
from dino_extend.experiment.naming import ASK_FOR_NAMES, names_from_data
from dino_extend.experiment.vocabulary import BACKGROUND, Vocabulary, quoted


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None
    classes: list[str]
    named_by_data: bool = False
    settled: bool = True  # False if the rows' names are unknown, so that nothing can be matched to them

    @property
    def new_rows(self) -> list[int]:
        return list(self.checkpoint.metadata.untrained_rows if self.checkpoint else range(len(self.classes)))


@dataclass(frozen=True)
class StartChooser:
    """`sources` are those that decide the classes: the training sources, if there are any."""

    sources: Sequence[Source]
    vocabulary: Vocabulary
    num_classes: int | None
    findings: Findings

    def from_data(self, given: Sequence[str] = ()) -> Start:
        """With no detector the classes are those `given`, else the data's."""
        if given:
            self._report_lacking(given, "Add them to model.classes")
            return Start(None, list(given))
        listed, boxed = (
            self.vocabulary.lacking(self.sources, [BACKGROUND], boxless_too=every) for every in (True, False)
        )
        classes = [BACKGROUND, *(boxed if self.num_classes == len(boxed) + 1 else listed)]
        check_names(classes, "The data")
        self.findings.note(
            "start", "There is no starting detector, so the classes come from the data, with BG as row 0."
        )
        return Start(None, classes)

    def for_training(self, base: Checkpoint) -> Start:
        named = self._named(base)
        if named and not self._lacking(named) and not named.named_by_data:
            return named
        # A remap or num_classes outranks naming the bare file: data that leaves out BG would fit it, one row off.
        remaps = self._matching_remaps(base)
        if len(remaps) == 1:
            added = quoted(remaps[0].classes[row] for row in remaps[0].new_rows)
            self.findings.note(
                "start", f"Starting from {_path(remaps[0])}, the remap of {base.path} that adds {added}."
            )
            return remaps[0]
        if remaps:
            message = (
                f"Several remaps of {base.path} fit the data. Set train.pretrained_model_path to the one you mean."
            )
            self.findings.warn("several_remaps", message, map(_path, remaps))
        if grown := self._grown(base):
            added = quoted(grown.classes[base.num_classes :])
            asked = f"as dataset.num_classes asks for {self.num_classes} rows"
            self.findings.note("start", f"Adding {added} to {base.path} in memory, {asked}. The file is unchanged.")
            return grown
        if named is None or (named.named_by_data and self._expects_more(base)):
            return self._unnamed(base)
        command = ["dino-extend", "remap", str(base.path)]
        command += [word for name in self._lacking(named) for word in ("--add-class", name)]
        self._report_lacking(
            named.classes, f"To add them, run:\n        {shlex.join(command)}\n    and then this again"
        )
        return named

    def for_evaluation(self, checkpoint: Checkpoint) -> Start:
        """The checkpoint itself, named as training would name its rows."""
        named = self._named(checkpoint)
        if named and not named.named_by_data:
            return named
        larger = [*self._matching_remaps(checkpoint), *filter(None, [self._grown(checkpoint)])]
        if len({tuple(start.classes[: checkpoint.num_classes]) for start in larger}) == 1:
            names = larger[0].classes[: checkpoint.num_classes]
            return Start(with_names(checkpoint, names), names, larger[0].named_by_data)
        return named or self._unnamed(checkpoint)

    def _lacking(self, start: Start) -> list[str]:
        return self.vocabulary.lacking(self.sources, start.classes)

    def _named(self, checkpoint: Checkpoint) -> Start | None:
        known = checkpoint.metadata.classes
        names = names_from_data(known, self.sources, self.vocabulary)
        if names is None:
            return None
        return Start(with_names(checkpoint, names), names, True) if None in known else Start(checkpoint, names)

    def _expects_more(self, base: Checkpoint) -> bool:
        """Whether the spec, or a remap that adds one of the data's classes, says that the data has a new class."""
        boxed = set(map(name_key, self.vocabulary.lacking(self.sources, [])))
        added = {
            name_key(name or "") for remap in find_remaps(base) for name in remap.metadata.classes[base.num_classes :]
        }
        return (self.num_classes or 0) > base.num_classes or not boxed.isdisjoint(added)

    def _matching_remaps(self, base: Checkpoint) -> list[Start]:
        """The distinct remaps beside `base` that have a row for every class with boxes."""
        starts: dict[tuple[str, ...], Start] = {}
        for remap in find_remaps(base):
            start = self._named(_inherit_names(remap, base))
            if start and not self._lacking(start):
                starts.setdefault((remap.fingerprint, *start.classes), start)
        # One that adds just what the data teaches is a better match than one that adds more.
        boxed = set(map(name_key, self.vocabulary.lacking(self.sources, [])))
        exact = [
            start for start in starts.values() if all(name_key(start.classes[row]) in boxed for row in start.new_rows)
        ]
        return exact or list(starts.values())

    def _grown(self, base: Checkpoint) -> Start | None:
        """`base` with the data's further classes, if num_classes asks for just that many."""
        count, known = (self.num_classes or 0) - base.num_classes, base.metadata.classes
        if not 0 < count <= MAX_CLASSES:
            return None
        if None in known:
            names = names_from_data([*known, *[None] * count], self.sources, self.vocabulary) or []
        else:
            old = display_names(known)
            choices = (self.vocabulary.lacking(self.sources, old, boxless_too=every) for every in (False, True))
            names = next((old + new for new in choices if len(new) == count), [])
        if not names or self.vocabulary.lacking(self.sources, names):
            return None
        grown = add_classes(with_names(base, names[: base.num_classes]), names[base.num_classes :])
        return Start(grown, names, None in known)

    def _report_lacking(self, classes: Sequence[str], how_to_add: str) -> None:
        lacking = self.vocabulary.lacking(self.sources, classes)
        if not lacking:
            return
        close = nearest(lacking[0], classes) if len(classes) else None
        asked = (
            f"dataset.num_classes is {self.num_classes}, not {len(classes) + len(lacking)}. "
            if self.num_classes
            else ""
        )
        self.findings.error(
            "unknown_class",
            f"The training data has boxes of {quoted(lacking)}, which the model lacks. {asked}{how_to_add}.\n"
            f"    If it is a class of the model under another name, set dataset.class_aliases: "
            f'{{"{lacking[0]}": "{close or "ITS NAME"}"}}\n'
            f"    To leave such boxes out, set dataset.ignore_classes: [{quoted(lacking)}]",
            (f'"{name}": the nearest class is "{near}"' for name in lacking if (near := nearest(name, classes))),
        )

    def _unnamed(self, checkpoint: Checkpoint) -> Start:
        known = checkpoint.metadata.classes
        last = quoted(name for name in known if name)
        self.findings.error(
            "unnamed_rows",
            f"{checkpoint.path} has no names for {known.count(None)} of its {len(known)} rows, and the data cannot "
            f"supply them: that takes a source that lists exactly {max(len(known), self.num_classes or 0)} categories"
            f"{f', with {last} last in id order' if last else ''}, and no other that disagrees. {ASK_FOR_NAMES} "
            f"A new class is added with: dino-extend remap {shlex.quote(str(checkpoint.path))} --add-class NAME",
            (
                f"{source.annotations.origin} lists {counted(len(source.annotations.categories), 'class')}"
                for source in self.sources
            ),
        )
        return Start(checkpoint, display_names(known), settled=False)


def _inherit_names(remap: Checkpoint, base: Checkpoint) -> Checkpoint:
    """A remap made without names takes those that the spec has since given its source."""
    known, old = remap.metadata.classes, base.metadata.classes
    if None not in known or len(known) - len(remap.metadata.untrained_rows) != len(old):
        return remap
    names = tuple(name or (old[row] if row < len(old) else None) for row, name in enumerate(known))
    return replace(remap, metadata=replace(remap.metadata, classes=names))


def _path(start: Start) -> str:
    return str(start.checkpoint and start.checkpoint.path)
