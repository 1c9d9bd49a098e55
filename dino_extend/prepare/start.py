"""The detector that a task starts from: the spec's checkpoint, its remap, or itself with other classes in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dino_extend.checkpoint.store import Checkpoint, find_remaps
from dino_extend.checkpoint.stored_size import stored_size, with_stored_size
from dino_extend.checkpoint.surgery import add_classes, with_names, with_only_classes
from dino_extend.core.classes import (
    BACKGROUND,
    MAX_CLASSES,
    check_names,
    display_names,
    find_class,
    is_background,
    name_key,
    short_list,
    short_quoted,
    with_gaps_freed,
)
from dino_extend.core.findings import Findings
from dino_extend.data.source import Source
from dino_extend.prepare.class_advice import fewer_classes, lacking_classes, unnamed_classes
from dino_extend.prepare.class_names import Vocabulary, listed_classes, names_from_data


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None
    classes: list[str]
    named_by_data: bool = False
    settled: bool = True  # False if the classes are unknown or in doubt, so that nothing can be matched to them

    @property
    def new_ids(self) -> list[int]:
        return list(self.checkpoint.metadata.untrained_rows if self.checkpoint else range(len(self.classes)))

    @property
    def new_classes(self) -> list[str]:
        return [self.classes[class_id] for class_id in self.new_ids]

    @property
    def path(self) -> str:
        return str(self.checkpoint and self.checkpoint.path)


@dataclass(frozen=True)
class StartChooser:
    sources: Sequence[Source]  # those that decide the classes: the training sources, if there are any
    vocabulary: Vocabulary
    num_classes: int | None
    findings: Findings

    def without_detector(self, given: Sequence[str]) -> Start:
        """The classes are those `given`, else the data's."""
        if given:
            return self._requiring_every_class(Start(None, list(given)))
        boxed, listed = self._further_classes([BACKGROUND])
        classes = [BACKGROUND, *(boxed if self.num_classes == 1 + len(boxed) else listed)]
        check_names(classes, "The data")
        self.findings.note("start", "With no starting detector, the classes come from the data, with BG as class 0.")
        return Start(None, classes)

    def for_training(self, base: Checkpoint) -> Start:
        named = self._named(base)
        if named and not named.named_by_data and not self._lacking(named.classes):
            return named
        # A remap or num_classes comes before naming the bare file, which data without BG would fit, off by one.
        remaps = find_remaps(base)
        matching = self._matching(remaps, base)
        if len(matching) == 1:
            remap = matching[0]
            adds = f"the remap of {base.path} that adds {short_quoted(remap.new_classes)}"
            self.findings.note("start", f"Starting from {remap.path}, {adds}.")
            return remap
        if matching:
            message = f"Several remaps of {base.path} fit the data. Set train.pretrained_model_path to one of them."
            self.findings.warn("several_remaps", message, (remap.path for remap in matching))
        if grown := self._grown(base):
            added = short_quoted(grown.classes[base.num_classes :])
            asked = f"as dataset.num_classes asks for {self.num_classes} classes"
            self.findings.note("start", f"Adding {added} to {base.path} in memory, {asked}. The file is unchanged.")
            return grown
        if self.asks_for_fewer(base) and (named is None or self._lacking(named.classes)):
            message = fewer_classes(base, self._counted_classes() or [], self.num_classes)
            self.findings.error("unknown_class" if named else "unnamed_rows", message)
            return Start(base, display_names(base.metadata.classes), settled=False)
        if named is None or (named.named_by_data and self._expects_new_class(base, remaps)):
            return self._unnamed(base)
        return self._requiring_every_class(named)

    def asks_for_fewer(self, base: Checkpoint) -> bool:
        """Whether num_classes is below the checkpoint's and counts the data's classes, as in a spec for TAO."""
        return (self.num_classes or base.num_classes) < base.num_classes and self._counted_classes() is not None

    def with_fresh_classes(self, base: Checkpoint) -> Start:
        """`base` with the data's classes alone."""
        names = self._counted_classes() or self._lacking([BACKGROUND])
        fresh = with_only_classes(base, Vocabulary({}, ()).as_in_model(names, display_names(base.metadata.classes)))
        start = Start(with_stored_size(fresh, stored_size(base)), display_names(fresh.metadata.classes))
        kept = [name for name in start.classes if name not in start.new_classes and not is_background(name)]
        outcome = f"keeps its weights for {short_list(kept)}" if kept else "has none of them by name"
        message = f"Fine-tuning to the data's own classes: {base.path} {outcome}, and its other classes are dropped."
        self.findings.note("start", f"{message} The file is unchanged.")
        return start

    def _counted_classes(self) -> list[str] | None:
        """The data's classes, if num_classes is their number with or without a background."""
        choices = self._further_classes([BACKGROUND])
        return next((names for extra in (1, 0) for names in choices if len(names) + extra == self.num_classes), None)

    def for_evaluation(self, checkpoint: Checkpoint) -> Start:
        """The checkpoint itself, named as training would name its classes."""
        named = self._named(checkpoint)
        if named and not named.named_by_data:
            return named
        larger = [*self._matching(find_remaps(checkpoint), checkpoint), *filter(None, [self._grown(checkpoint)])]
        if len({tuple(start.classes[: checkpoint.num_classes]) for start in larger}) == 1:
            names = larger[0].classes[: checkpoint.num_classes]
            return Start(with_names(checkpoint, names), names, larger[0].named_by_data)
        return named or self._unnamed(checkpoint)

    @cached_property
    def _keys_with_boxes(self) -> set[str]:
        return set(map(name_key, self._lacking([])))

    def _lacking(self, classes: Sequence[str]) -> list[str]:
        return self.vocabulary.lacking(self.sources, classes)

    def _further_classes(self, classes: Sequence[str]) -> tuple[list[str], list[str]]:
        """The data's other classes: those with boxes, and all that it lists."""
        return self._lacking(classes), self.vocabulary.lacking(self.sources, classes, boxless_too=True)

    def _named(self, checkpoint: Checkpoint) -> Start | None:
        known = checkpoint.metadata.classes
        if None not in known:
            return Start(checkpoint, display_names(known))
        names = self._names_from_data(checkpoint)
        return Start(with_names(checkpoint, names), names, named_by_data=True) if names else None

    def _names_from_data(self, checkpoint: Checkpoint, added: int = 0) -> list[str] | None:
        known, background_first = [*checkpoint.metadata.classes, *[None] * added], checkpoint.layout.background_first
        return names_from_data(known, self.sources, self.vocabulary, background_first=background_first)

    def _matching(self, remaps: Sequence[Checkpoint], base: Checkpoint) -> list[Start]:
        """The distinct remaps that have every class with boxes."""
        starts: dict[tuple[str, ...], Start] = {}
        for remap in sorted(remaps, key=lambda remap: stored_size(remap) is None):  # of twins, one with a size wins
            start = self._named(_inherit_names(remap, base))
            if start and not self._lacking(start.classes):
                starts.setdefault((remap.fingerprint, *start.classes), start)
        # One that adds just what the data teaches is a better match than one that adds more.
        best = [
            start for start in starts.values() if self._keys_with_boxes.issuperset(map(name_key, start.new_classes))
        ]
        return best or list(starts.values())

    def _grown(self, base: Checkpoint) -> Start | None:
        """`base` with the data's further classes, if num_classes asks for just that many."""
        count, known = (self.num_classes or 0) - base.num_classes, base.metadata.classes
        if not 0 < count <= MAX_CLASSES:
            return None
        if None in known:
            names = self._names_from_data(base, count)
        else:
            old = display_names(known)
            names = next((old + new for new in self._further_classes(old) if len(new) == count), None)
        if not names or self._lacking(names):
            return None
        grown = with_named_classes(with_names(base, names[: base.num_classes]), names[base.num_classes :])
        return Start(grown, names, named_by_data=None in known)

    def _expects_new_class(self, base: Checkpoint, remaps: Sequence[Checkpoint]) -> bool:
        """Whether the spec, or a remap that adds one of the data's classes, says that the data has a new class."""
        added = (name_key(name) for remap in remaps for name in remap.metadata.classes[base.num_classes :] if name)
        return (self.num_classes or 0) > base.num_classes or not self._keys_with_boxes.isdisjoint(added)

    def _requiring_every_class(self, start: Start) -> Start:
        if lacking := self._lacking(start.classes):
            message = lacking_classes(lacking, start.classes, start.checkpoint, self.num_classes)
            self.findings.error("unknown_class", message)
        return start

    def _unnamed(self, checkpoint: Checkpoint) -> Start:
        listings = [(source, listed_classes(source, self.vocabulary)) for source in self.sources]
        self.findings.error("unnamed_rows", unnamed_classes(checkpoint, self.num_classes, listings))
        return Start(checkpoint, display_names(checkpoint.metadata.classes), settled=False)


def with_named_classes(checkpoint: Checkpoint, names: Sequence[str]) -> Checkpoint:
    """With an untrained class for each of these that it lacks, as `remap` would add it."""
    lacking = [name for name in names if find_class(with_gaps_freed(checkpoint.metadata.classes), name) is None]
    grown, size = add_classes(checkpoint, lacking), stored_size(checkpoint)
    return with_stored_size(grown, size) if size else grown  # with untrained classes, it would pass for a default


def _inherit_names(remap: Checkpoint, base: Checkpoint) -> Checkpoint:
    """A remap made without names takes those that the spec has since given its source."""
    known, old = remap.metadata.classes, base.metadata.classes
    added = set(map(name_key, filter(None, known[len(old) :])))
    if None not in known or not added.isdisjoint(map(name_key, filter(None, old))):
        return remap
    return with_names(
        remap, [name or (old[class_id] if class_id < len(old) else None) for class_id, name in enumerate(known)]
    )
