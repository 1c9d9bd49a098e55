"""Reading, matching and checking class names. A name's position in the list is its class id."""

import difflib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError

ClassesSource = str | Path | Sequence[str]

LABELS_FILE = "labels.txt"
MAX_CLASSES = 100_000
MAX_NAMES_FILE_BYTES = 10_000_000
PRESETS = ("peoplenet", "coco")
BACKGROUND = "BG"

_BACKGROUND = re.compile(r"bg|_*background_*")
_FILLER = re.compile(r"n/a|unused_\d+")
# From id 1. torchvision has them too, but takes seconds to import.
_COCO = (
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, N/A, "
    "stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, N/A, "
    "backpack, umbrella, N/A, N/A, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, "
    "baseball glove, skateboard, surfboard, tennis racket, bottle, N/A, wine glass, cup, fork, knife, spoon, bowl, "
    "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, "
    "N/A, dining table, N/A, N/A, toilet, N/A, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, "
    "toaster, sink, refrigerator, N/A, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
)
_GAP_NAMES = ("street sign", "hat", "shoe", "eye glasses", "plate", "mirror", "window", "desk", "door", "blender")
_COCO_GAPS = dict(zip((12, 26, 29, 30, 45, 66, 68, 69, 71, 83), _GAP_NAMES, strict=True))


@lru_cache(maxsize=MAX_CLASSES)  # matching long lists asks for each many times
def name_key(name: str) -> str:
    """The form in which names are compared: it ignores case, surrounding space and Unicode normalisation."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def is_background(name: str | None) -> bool:
    """Whether the class is the background or a gap in COCO's numbering."""
    return _matches(_BACKGROUND, name) or is_unused_id(name)


def is_unused_id(name: str | None) -> bool:
    """Whether the name only fills a gap in COCO's numbering."""
    return _matches(_FILLER, name)


def class_count(names: Sequence[str | None]) -> str:
    """As people count them: COCO has 80 classes, in 91 ids."""
    names = with_gaps_freed(names)
    objects = sum(not is_background(name) for name in names)
    return f"{objects}, in {len(names)} ids" if any(map(is_unused_id, names)) else str(len(names))


def display_names(names: Sequence[str | None]) -> list[str]:
    return [f"class_{class_id}" if name is None else name for class_id, name in enumerate(names)]


def find_class(names: Sequence[str | None], name: str) -> int | None:
    key = name_key(name)
    return next(
        (class_id for class_id, other in enumerate(names) if other is not None and name_key(other) == key), None
    )


def nearest(name: str, names: Sequence[str | None]) -> str | None:
    """The name that `name` is most likely a misspelling of."""
    by_key = {name_key(other): other for other in names if other is not None}
    matches = difflib.get_close_matches(name_key(name), by_key, n=1, cutoff=0.5)
    return by_key[matches[0]] if matches else None


def require_class(names: Sequence[str | None], name: str) -> int:
    """The id of the class that the user gave by name or, failing that, by number."""
    shown = display_names(names)
    for candidates in (names, shown, [str(class_id) for class_id in range(len(names))]):
        if (class_id := find_class(candidates, name)) is not None:
            return class_id
    hint = f" Did you mean {guess!r}?" if (guess := nearest(name, names)) else ""
    if None in names:
        hint += " Name the classes with --classes, or give a class id."
    raise DinoExtendError(f"There is no class {name!r}: the classes are {short_list(shown)}.{hint}")


def short_list(names: Sequence[str], limit: int = 12) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def file_stem(names: Iterable[str]) -> str:
    """A file name for these classes that any system takes, such as "baseball_bat"."""
    words = re.findall(r"\w+", name_key(" ".join(names)))
    return "_".join(words).encode()[:80].decode(errors="ignore") or "classes"


def check_names(names: Sequence[str | None], source: str) -> None:
    """Raise unless every name is unique and a single line of text."""
    if len(names) > MAX_CLASSES:
        raise DinoExtendError(f"{source} has {len(names):,} classes, over the limit of {MAX_CLASSES:,}.")
    class_ids: dict[str, int] = {}
    for class_id, name in enumerate(names):
        if name is None or is_unused_id(name):
            continue
        if not name_key(name):
            raise DinoExtendError(f"{source} has an empty class name for class id {class_id}. Name every class.")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
            raise DinoExtendError(
                f"{source} has the class name {name[:60]!r}, which holds a control character. "
                "Use one line of UTF-8 text for each name."
            )
        if (first := class_ids.setdefault(name_key(name), class_id)) != class_id:
            raise DinoExtendError(
                f"{source} has the name {name!r} for class ids {first} and {class_id} (case and surrounding spaces "
                "do not count). Give each class a name of its own."
            )


def read_class_names(source: str | Path | Sequence[str]) -> list[str]:
    """Names in class id order, from a preset, a file, a comma list or a list."""
    if preset := _preset_of(source):
        return ["BG", "Person", "Face", "Bag"] if preset == "peoplenet" else _coco_names()
    if isinstance(source, Path) or (isinstance(source, str) and _is_path(source)):
        names = read_names_file(Path(source).expanduser())
    else:
        names = source.strip().removesuffix(",").split(",") if isinstance(source, str) else list(source)
    names = [str(name).strip() for name in names]
    check_names(names, _describe(source))
    return names


def names_for_classes(
    source: str | Path | Sequence[str], current: Sequence[str | None], added: int, *, background_first: bool
) -> list[str | None]:
    """One name per class in `current`. `source` may omit the last `added` classes, which keep their names."""
    names = read_class_names(source)
    counts = [len(current), len(current) - added]
    if _preset_of(source) == "coco" and len(names) not in counts:
        real = [name for name in names if not is_background(name)]
        names = real if {len(real), len(real) + background_first} & set(counts) else names
    # N names for N + 1 classes are the old classes or, if they end with the added class, TAO's classmap without BG.
    ends_with_added = bool(added and names) and find_class(current[-added:], names[-1]) is not None
    counts = counts[:1] if ends_with_added else counts
    lacks_background = background_first and not any(_matches(_BACKGROUND, name) for name in names)
    if len(names) not in counts and len(names) + 1 in counts and lacks_background:
        notice(f"{_describe(source)} is one name short and has no background class, so class 0 is taken to be BG.")
        names = [BACKGROUND, *names]
    if len(names) not in counts:
        raise DinoExtendError(
            f"{_describe(source)} has {len(names)} names ({short_list(names)}), but the checkpoint has "
            f"{len(current)} class rows. Give one name per class, from class id 0, with --classes or model.classes."
        )
    return [*names, *current[len(names) :]]


def _matches(pattern: re.Pattern[str], name: str | None) -> bool:
    return name is not None and pattern.fullmatch(name_key(name)) is not None


def _preset_of(source: object) -> str | None:
    return name_key(source) if isinstance(source, str) and name_key(source) in PRESETS else None


def _is_path(text: str) -> bool:
    # os.path, since pathlib raises on a comma list that is too long to be a file name.
    looks_like_one = "," not in text and re.search(r"[/\\]|\.(txt|names)$", text, re.IGNORECASE) is not None
    return looks_like_one or os.path.isfile(text)  # noqa: PTH113


def _describe(source: object) -> str:
    if preset := _preset_of(source):
        return f"The preset {preset}"
    is_file = isinstance(source, Path) or (isinstance(source, str) and _is_path(source))
    return str(source) if is_file else "The class list"


def named_coco_gaps(names: Sequence[str | None]) -> list[int]:
    """Published configs name ids that COCO never labelled, such as "hat". A model that has them detects none."""
    ids = list(enumerate(names[1:91], 1))
    is_coco = len(ids) == 90 and all(
        name == own or at in _COCO_GAPS for (at, name), own in zip(ids, _coco_names()[1:], strict=True)
    )
    return [at for at, name in ids if name == _COCO_GAPS.get(at)] if is_coco else []


def with_gaps_freed(names: Sequence[str | None], wanted: Iterable[str] | None = None) -> tuple[str | None, ...]:
    """Those of `named_coco_gaps` give up their names, so that real classes can have them. By default, all do."""
    keys = None if wanted is None else set(map(name_key, wanted))
    freed = {at for at in named_coco_gaps(names) if keys is None or name_key(_COCO_GAPS[at]) in keys}
    return tuple(f"unused_{at}" if at in freed else name for at, name in enumerate(names))


def _coco_names() -> list[str]:
    """COCO's 91 class ids. Each gap in the numbering gets its own name, so that names are unique."""
    names = [BACKGROUND, *_COCO.split(", ")]
    return [f"unused_{class_id}" if name == "N/A" else name for class_id, name in enumerate(names)]


def read_names_file(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_NAMES_FILE_BYTES:
            raise DinoExtendError(f"{path} is over {MAX_NAMES_FILE_BYTES:,} bytes, too large for a list of names.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DinoExtendError(f"Cannot read the class names in {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8, with one class name a line.") from error
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        raise DinoExtendError(f"{path} is not a plain list of names. Give a text file with one class name a line.")
    text = re.sub(r"(?m)^[ \t]*#+[ \t]+\S.*$", "", text)  # comment lines; "#" and "#2 pencil" are names
    names = text.strip().splitlines()
    if len(names) == 1:  # DeepStream's "a;b;c", a comma list, or a row from a spreadsheet
        delimiter = next((mark for mark in ";,\t" if mark in text.strip()), ",")
        names = re.sub(r"^\[(.*)\]$", r"\1", names[0]).split(delimiter)
    names = [name for line in names if (name := _bare(line))]
    if not names:
        raise DinoExtendError(f"{path} is empty. List the class names in it, one a line.")
    return names


def _bare(entry: str) -> str:
    """Without the separator after it, or the quotes that spreadsheets and code put around it."""
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", entry.strip().rstrip(",; "))


def quoted(names: Iterable[str]) -> str:
    """Quoted so that they can be pasted into a spec."""
    return ", ".join(json.dumps(name, ensure_ascii=False) for name in names)


def short_quoted(names: Iterable[str]) -> str:
    """For a sentence, which stays short with any number of classes."""
    return short_list([quoted([name]) for name in names])
