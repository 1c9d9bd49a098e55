"""Arguments that are mappings in Python and NAME=VALUE on the command line. Python may use either form."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dino_extend.core.classes import check_names
from dino_extend.core.errors import DinoExtendError

Entries = str | Sequence[str]


def read_renames(given: Mapping[str, str] | Entries | None) -> dict[str, str]:
    """From the old name to the new."""
    if isinstance(given, Mapping):
        return {str(old): new for old, new in given.items()}
    renames: dict[str, str] = {}
    for old, new in _pairs(given, "OLD=NEW"):
        if renames.setdefault(old, new) != new:
            raise DinoExtendError(f"{old!r} is given two new names. Keep one.")
    return renames


def read_phrases(given: Mapping[str, str] | Entries | None) -> dict[str, str]:
    """From a class's name to the words that describe it, which are the name unless NAME=PHRASE gives others."""
    pairs = given.items() if isinstance(given, Mapping) else (str(one).partition("=")[::2] for one in _entries(given))
    phrases = [(name.strip(), phrase.strip() or name.strip()) for name, phrase in pairs]
    check_names([name for name, _ in phrases], "--text")
    return dict(phrases)


def read_merges(given: Mapping[str, Entries] | Entries | None) -> dict[str, list[str]]:
    """From the new name to the classes that it is made of."""
    return _lists(given.items() if isinstance(given, Mapping) else (pair[::-1] for pair in _pairs(given, "A,B=NAME")))


def read_replacements(given: Mapping[str, Entries] | Entries | None) -> dict[str, list[str]]:
    """From a class to those whose label it replaces. "NEW=" has none."""
    if isinstance(given, Mapping):
        return _lists(given.items())
    undone = [entry for entry in _entries(given) if str(entry).endswith("=")]
    pairs = _pairs([entry for entry in _entries(given) if entry not in undone], "NEW=A,B")
    return {entry[:-1].strip(): list[str]() for entry in undone} | _lists(pairs)


def _lists(pairs: Iterable[Sequence[Any]]) -> dict[str, list[str]]:
    lists: dict[str, list[str]] = {}
    for name, parts in pairs:
        names = parts.split(",") if isinstance(parts, str) else _entries(parts)
        lists.setdefault(name, []).extend(str(part).strip() for part in names)
    return lists


def read_thresholds(given: float | Mapping[str, float] | Entries | None) -> float | dict[str, float] | None:
    """One score for all classes, or scores by class name."""
    pairs: list[tuple[str, Any]]
    if isinstance(given, Mapping):
        pairs = [(str(name), score) for name, score in given.items()]
    else:
        pairs = [(name.strip(), score) for name, _, score in (str(one).rpartition("=") for one in _entries(given))]
    problem = DinoExtendError(f"The threshold cannot be {given!r}. Give one SCORE, or NAME=SCORE for each class.")
    try:
        scores = {name: float(score) for name, score in pairs}
    except (TypeError, ValueError):
        raise problem from None
    if "" in scores and len(pairs) > 1:
        raise problem
    return scores.get("", scores or None)


def _pairs(given: Entries | None, form: str) -> list[tuple[str, str]]:
    pairs = []
    for entry in _entries(given):
        left, _, right = (side.strip() for side in str(entry).partition("="))
        if not left or not right:
            raise DinoExtendError(f"{entry!r} is not of the form {form}.")
        pairs.append((left, right))
    return pairs


def _entries(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
