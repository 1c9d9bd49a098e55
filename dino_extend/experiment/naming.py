"""Names for a checkpoint's unnamed rows, from a data set that lists exactly its classes."""

from collections.abc import Sequence

from dino_extend.classes import name_key
from dino_extend.data.source import Source
from dino_extend.experiment.vocabulary import BACKGROUND, Vocabulary, in_id_order


def names_from_data(known: Sequence[str | None], sources: Sequence[Source], vocabulary: Vocabulary) -> list[str] | None:
    """`known` with its gaps filled, or None if no source fits or those that fit disagree.

    A source fits if it lists one category a row, and in id order has the known names where they are in `known`.
    """
    fits = [names for source in sources if (names := _fit(known, source, vocabulary))]
    return fits[0] if len({tuple(map(name_key, names)) for names in fits}) == 1 else None


def _fit(known: Sequence[str | None], source: Source, vocabulary: Vocabulary) -> list[str] | None:
    if any(category.position is None for category in source.annotations.categories):
        return None
    # A Roboflow parent or an ignored class may or may not have been a row; only the count can tell.
    for keep_parents, keep_ignored in ((False, False), (True, False), (False, True), (True, True)):
        listed = listed_classes(source, vocabulary, keep_parents, keep_ignored)
        if len(listed) != len(known):
            continue
        pairs = list(zip(known, listed, strict=True))
        if {name_key(name) for name, _ in pairs if name} == {name_key(found) for name, found in pairs if name}:
            return [name or found for name, found in pairs]
    return None


def listed_classes(
    source: Source, vocabulary: Vocabulary, keep_parents: bool = False, keep_ignored: bool = False
) -> list[str]:
    """The source's classes in id order. An alias takes no place of its own if its meaning has one."""
    categories = in_id_order(source)
    direct = {name_key(category.name) for category, _ in categories if not vocabulary.is_aliased(category.name)}
    names: dict[str, str] = {}
    for category, boxes in categories:
        name = vocabulary.meaning(category.name)
        if category.is_parent and not boxes:
            name, wanted = BACKGROUND, keep_parents
        elif vocabulary.is_ignored(category.name):
            wanted = keep_ignored
        else:
            wanted = not (vocabulary.is_aliased(category.name) and name_key(name) in direct)
        if wanted:
            names.setdefault(name_key(name), name)
    return list(names.values())
