"""What the data's category names mean, once the spec's aliases and ignored classes are applied."""

from collections.abc import Iterable, Mapping, Sequence

from dino_extend.classes import is_background, name_key
from dino_extend.data.annotations import Category
from dino_extend.data.source import Source

BACKGROUND = "BG"


class Vocabulary:
    def __init__(self, aliases: Mapping[str, str], ignored: Iterable[str]) -> None:
        self._aliases = {name_key(name): meaning.strip() for name, meaning in aliases.items()}
        self._ignored = set(map(name_key, ignored))

    def meaning(self, name: str) -> str:
        return self._aliases.get(name_key(name), name)

    def is_aliased(self, name: str) -> bool:
        return name_key(self.meaning(name)) != name_key(name)

    def is_ignored(self, name: str) -> bool:
        return not self._ignored.isdisjoint(map(name_key, (name, self.meaning(name))))

    def rows(self, names: Iterable[str], classes: Sequence[str]) -> list[int | None]:
        """The row of each of the data's names; None if it is ignored or the model lacks it."""
        row_at = {name_key(name): row for row, name in reversed(list(enumerate(classes)))}
        return [None if self.is_ignored(name) else row_at.get(name_key(self.meaning(name))) for name in names]

    def lacking(self, sources: Iterable[Source], classes: Sequence[str], *, boxless_too: bool = False) -> list[str]:
        """The classes that the sources have boxes of and `classes` lacks, in id order."""
        known = set(map(name_key, classes))
        found: dict[str, str] = {}
        for source in sources:
            for category, boxes in in_id_order(source):
                is_class = boxes or (boxless_too and not category.is_parent and not is_background(category.name))
                if is_class and not self.is_ignored(category.name):
                    found.setdefault(name_key(self.meaning(category.name)), self.meaning(category.name))
        return [name for key, name in found.items() if key not in known]


def in_id_order(source: Source) -> list[tuple[Category, int]]:
    """Each category and its number of boxes. Where ids have no order, that of the names stands in."""
    pairs = zip(source.annotations.categories, source.annotations.box_counts.tolist(), strict=True)
    return sorted(pairs, key=lambda pair: (pair[0].position is None, pair[0].position or 0, name_key(pair[0].name)))
