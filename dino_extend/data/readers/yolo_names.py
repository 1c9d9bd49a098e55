"""What YOLO's class numbers mean, from the spec or from the files near the labels."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dino_extend.core.classes import check_names, name_key, quoted, read_class_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.core.nesting import check_yaml
from dino_extend.data.input_files import read_bytes

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "data.yml", "dataset.yaml", "dataset.yml")


@dataclass(frozen=True)
class _Statement:
    """What one file, or the spec, says of the classes."""

    origin: Path | str
    names: dict[int, str]
    count: str | None = None  # `nc`
    has_keypoints: bool = False


def name_files_near(folder: Path) -> list[Path]:
    parents = (folder, *folder.parents[:2])  # labels/, labels/train/ or train/labels/
    return [parent / name for parent in parents for name in NAME_FILES if (parent / name).is_file()]


def read_names(
    folder: Path, given: str | Path | Sequence[str] | None, findings: Findings
) -> tuple[dict[int, str], bool]:
    """The names by number, and whether keypoints follow each box. From the numbers alone, they pass for a polygon."""
    statements = [_read(given)] if given else []
    for path in name_files_near(folder):
        with suppress(*[DinoExtendError] * bool(given)):  # class_names is the way past a bad file
            statements.append(_read(path))
    if given and not statements[0].names:
        raise _needs_names(given)
    used = next((statement for statement in statements if statement.names), None)
    if used is None:
        raise DinoExtendError(
            f"The YOLO labels in {folder} have numbers for classes, and no classes.txt, obj.names or data.yaml near "
            "them has their names. Set class_names on the source, to a file or a list."
        )
    if isinstance(used.origin, Path):  # a list in the spec may rename the classes on purpose
        findings.note("yolo_names", f"{folder}: took {counted(len(used.names), 'class name')} from {used.origin}.")
        for other in statements:
            _check_agreement(used, other, bool(given), findings)
    return used.names, any(statement.has_keypoints for statement in statements)


def keypoint_counts_near(folder: Path, given: object) -> set[int]:
    """How many values of keypoints each YAML file nearby states. One with another name may be another dataset's."""
    counts = set()
    for parent in (folder, *folder.parents[:2], *([given.parent] if isinstance(given, Path) else [])):
        for path in parent.glob("*.y*ml"):
            with suppress(DinoExtendError, KeyError, TypeError, ValueError):
                counts.add(math.prod(map(int, read_yaml(path)["kpt_shape"])))
    return counts


def _check_agreement(used: _Statement, other: _Statement, was_chosen: bool, findings: Findings) -> None:
    cases = [
        f"class {number} is {_name(used, number)} in the first and {_name(other, number)} in the second"
        for number in (sorted(used.names | other.names) if other.names else ())
        if name_key(used.names.get(number, "")) != name_key(other.names.get(number, ""))
    ]
    is_decided = was_chosen and other.origin != used.origin
    if cases:
        problem = f"{used.origin} and {other.origin} disagree on the class names."
        fix = "Correct or remove one of them" + ("" if was_chosen else ", or set class_names on the source")
    elif other.count not in (None, str(len(used.names)), str(max(used.names) + 1)):
        problem = f"{other.origin} has nc: {other.count}, but {used.origin} has {counted(len(used.names), 'name')}."
        fix = "A missing name shifts those after it, so correct the names or nc"
    else:
        return
    findings.add("warning" if is_decided else "error", "names_disagree", f"{problem} {fix}.", cases)


def _name(statement: _Statement, number: int) -> str:
    return quoted([statement.names[number]]) if number in statement.names else "missing"


def _read(source: str | Path | Sequence[str]) -> _Statement:
    if isinstance(source, str | Path) and Path(source).suffix.lower() in YAML_SUFFIXES:
        return _read_data_yaml(Path(source))
    names = read_class_names(source)
    if not isinstance(source, Path):
        return _Statement("class_names", dict(enumerate(names)))
    names = [re.sub(r"\s+#\s+[^\d\s].*", "", name) for name in names]  # a comment, unlike "Item # 5"
    check_names(names, str(source))
    return _Statement(source, dict(enumerate(names)))


def _read_data_yaml(source: Path) -> _Statement:
    contents = read_yaml(source)
    names = contents.get("names") or {}
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(names[key], str) for key in names):
        raise _needs_names(source)
    check_names(list(names.values()), str(source))
    by_number = {int(key): name.strip() for key, name in names.items()}
    return _Statement(source, by_number, contents.get("nc") or None, "kpt_shape" in contents)


def _needs_names(source: object) -> DinoExtendError:
    return DinoExtendError(f"{source} needs `names`: a list of class names, or a map from numbers to names.")


def read_yaml(path: Path) -> dict[str, Any]:
    """Every value stays text, so that a class called "no" or "010" keeps its name."""
    check_yaml(data := read_bytes(path), path)
    try:
        contents = yaml.load(data, Loader=yaml.CBaseLoader)
    except yaml.YAMLError as error:
        raise DinoExtendError(f"{path} is not valid YAML in UTF-8: {error}") from error
    return contents if isinstance(contents, dict) else {}
