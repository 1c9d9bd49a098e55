"""What the data's category names mean, once the spec's aliases, parents and ignored classes are applied."""

from collections.abc import Iterable, Mapping, Sequence

from dino_extend.core.classes import BACKGROUND, is_background, name_key
from dino_extend.data.annotations import Category
from dino_extend.data.source import Source
from dino_extend.spec import Spec

# Pascal VOC's names for six of COCO's classes. The published RT-DETR and D-FINE models use them.
_VOC_TO_COCO = {
    "aeroplane": "airplane",
    "diningtable": "dining_table",
    "motorbike": "motorcycle",
    "pottedplant": "potted_plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def _spelling(name: str) -> str:
    """KITTI files, ours among them, have underscores for the spaces in a name."""
    return "_".join(name_key(name).split())


def _class_key(name: str) -> str:
    """The same for all the names that data may have for one class."""
    return _VOC_TO_COCO.get(_spelling(name), _spelling(name))


class Vocabulary:
    def __init__(
        self, aliases: Mapping[str, str], ignored: Iterable[str], parents: Mapping[str, str] | None = None
    ) -> None:
        self._aliases = {_spelling(name): meaning.strip() for name, meaning in aliases.items()}
        self._ignored = set(map(_spelling, ignored))
        self._parents = {name_key(self.meaning(name)): self.meaning(parent) for name, parent in (parents or {}).items()}

    @staticmethod
    def of(spec: Spec) -> "Vocabulary":
        return Vocabulary(spec.dataset.class_aliases, spec.dataset.ignore_classes, spec.model.class_parents)

    def meaning(self, name: str) -> str:
        return self._aliases.get(_spelling(name), name)

    def is_aliased(self, name: str) -> bool:
        return name_key(self.meaning(name)) != name_key(name)

    def is_ignored(self, name: str) -> bool:
        return not self._ignored.isdisjoint(map(_spelling, (name, self.meaning(name))))

    def ancestors(self, name: str) -> list[str]:
        """The classes that `name` is a kind of, nearest first. In a cycle, it is among them."""
        found: list[str] = []
        key = name_key(self.meaning(name))
        while key in self._parents and self._parents[key] not in found:
            found.append(self._parents[key])
            key = name_key(found[-1])
        return found

    def class_ids(self, names: Iterable[str], classes: Sequence[str]) -> list[int | None]:
        """The class id of each of the data's names; None if it is ignored or the model lacks it."""
        ids = list(enumerate(classes))[::-1]
        # The closest spelling wins, so a model that has both sofa and couch keeps them apart.
        tables = [(key, {key(name): class_id for class_id, name in ids}) for key in (name_key, _spelling, _class_key)]

        def find(name: str) -> int | None:
            return next((table[key(name)] for key, table in tables if key(name) in table), None)

        meanings = (None if self.is_ignored(name) else self.meaning(name) for name in names)
        return [None if name is None else find(name) for name in meanings]

    def as_in_model(self, names: Sequence[str], classes: Sequence[str]) -> list[str]:
        """Each of the data's names as the model spells it, if it has that class."""
        pairs = zip(names, self.class_ids(names, classes), strict=True)
        return [name if class_id is None else classes[class_id] for name, class_id in pairs]

    def lacking(self, sources: Iterable[Source], classes: Sequence[str], *, boxless_too: bool = False) -> list[str]:
        """The classes that the sources have boxes of and `classes` lacks, in id order."""
        known = set(map(_class_key, classes))
        found: dict[str, str] = {}
        for source in sources:
            for category, boxes in in_id_order(source):
                is_class = boxes or (boxless_too and not category.is_parent and not is_background(category.name))
                if is_class and not self.is_ignored(category.name):
                    found.setdefault(_class_key(self.meaning(category.name)), self.meaning(category.name))
        return [name for key, name in found.items() if key not in known]


def in_id_order(source: Source) -> list[tuple[Category, int]]:
    """Each category and its number of boxes. Where ids have no order, that of the names stands in."""
    pairs = zip(source.annotations.categories, source.annotations.box_counts.tolist(), strict=True)
    return sorted(pairs, key=lambda pair: (pair[0].position is None, pair[0].position or 0, name_key(pair[0].name)))


def names_from_data(
    known: Sequence[str | None], sources: Sequence[Source], vocabulary: Vocabulary, *, background_first: bool = False
) -> list[str] | None:
    """`known` with its gaps filled, or None if no source fits or those that fit disagree.

    A source fits if it lists one category per class, and in id order has the known names where they are in `known`.
    With `background_first`, it may instead have the ids 1, 2, ... and leave class 0 unlisted, as is usual for TAO.
    """
    fits = [names for source in sources if (names := _fit(known, source, vocabulary, background_first))]
    return fits[0] if len({tuple(map(name_key, names)) for names in fits}) == 1 else None


def _fit(
    known: Sequence[str | None], source: Source, vocabulary: Vocabulary, background_first: bool
) -> list[str] | None:
    if any(category.position is None for category in source.annotations.categories):
        return None
    # A Roboflow parent or an ignored class may or may not be in the model; only the count can tell.
    listings = [
        _positions(source, vocabulary, keep_parents, keep_ignored)
        for keep_parents, keep_ignored in ((False, False), (True, False), (False, True), (True, True))
    ]
    for positions in listings:
        listed = list(positions)
        is_from_one = list(positions.values()) == list(range(1, len(known))) and not any(map(is_background, listed))
        if background_first and listed and is_from_one:
            listed.insert(0, known[0] or BACKGROUND)
        if len(listed) != len(known):
            continue
        pairs = list(zip(known, listed, strict=True))
        if {_class_key(name) for name, _ in pairs if name} == {_class_key(found) for name, found in pairs if name}:
            return [name or found for name, found in pairs]
    return None


def listed_classes(source: Source, vocabulary: Vocabulary) -> list[str]:
    """The source's classes in id order. An alias takes no place of its own if its meaning has one."""
    return list(_positions(source, vocabulary, keep_parents=False, keep_ignored=False))


def _positions(
    source: Source, vocabulary: Vocabulary, keep_parents: bool, keep_ignored: bool
) -> dict[str, float | None]:
    categories = in_id_order(source)
    direct = {name_key(category.name) for category, _ in categories if not vocabulary.is_aliased(category.name)}
    found: dict[str, tuple[str, float | None]] = {}
    for category, boxes in categories:
        name = vocabulary.meaning(category.name)
        if category.is_parent and not boxes:
            name, wanted = BACKGROUND, keep_parents
        elif vocabulary.is_ignored(category.name):
            wanted = keep_ignored
        else:
            wanted = not (vocabulary.is_aliased(category.name) and name_key(name) in direct)
        if wanted:
            found.setdefault(name_key(name), (name, category.position))
    return dict(found.values())
