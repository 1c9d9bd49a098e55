"""Reads what a DeepStream nvinfer config says about a model's input and its detections."""

import configparser
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

import yaml

from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.deploy import parser_library

DEFAULT_THRESHOLD = 0.2  # nvinfer's
Value = TypeVar("Value")


@dataclass(frozen=True)
class ClassLimit:
    threshold: float
    topk: int | None


@dataclass(frozen=True)
class NvinferConfig:
    """A pixel x from 0 to 255 becomes `scale` * (x - offset)."""

    path: Path
    scale: float
    offsets: tuple[float, ...]  # in the order of the model's channels
    bgr: bool
    size: tuple[int, int] | None  # (width, height)
    keeps_aspect: bool
    pads_both_sides: bool
    labels_file: Path | None
    class_count: int | None
    filtered_out: tuple[int, ...]  # classes
    has_taos_parser: bool  # the function, which either library may supply
    library: str | None  # the file's name, without its folder
    strongly_typed: bool
    limits: dict[int | None, ClassLimit]  # by class; None for the rest

    def limit(self, column: int) -> ClassLimit:
        return self.limits.get(column, self.limits[None])


@dataclass(frozen=True)
class _Group:
    path: Path
    values: dict[str, str]

    def get(self, key: str, parse: Callable[[str], Value], wanted: str) -> Value | None:
        if typed := next((each for each in self.values if each != key == each.lower().replace("_", "-")), None):
            raise DinoExtendError(f"{self.path} has the key {typed}, which nvinfer does not know. Spell it {key}.")
        if not self.values.get(key):
            return None
        try:
            return parse(self.values[key])
        except ValueError:
            raise DinoExtendError(f"{self.path} has {key}={self.values[key]}. It must be {wanted}.") from None


def read_nvinfer(path: Path) -> NvinferConfig:
    """Keys that are absent have nvinfer's defaults."""
    groups = _read_groups(path)
    if "property" not in groups:
        raise DinoExtendError(
            f"{path} has no [property] group, so it is not an nvinfer config. "
            "In a deepstream-app config, that file is the config-file of [primary-gie]."
        )
    main = groups["property"]
    if main.values.get("mean-file"):
        raise DinoExtendError(f"{path} has a mean-file, which cannot be scored. Give the mean as offsets.")
    dims = main.get("infer-dims", _dims, "3;height;width")
    return NvinferConfig(
        path,
        scale=main.get("net-scale-factor", _positive, "one number above 0, such as 0.017352") or 1.0,
        offsets=main.get("offsets", _three_numbers, "three numbers, such as 123.675;116.28;103.53") or (0.0,) * 3,
        bgr=bool(main.get("model-color-format", _switch, "0 (RGB) or 1 (BGR), since DINO takes three channels")),
        size=dims,
        keeps_aspect=bool(main.get("maintain-aspect-ratio", _switch, "0 or 1")),
        pads_both_sides=bool(main.get("symmetric-padding", _switch, "0 or 1")),
        labels_file=_labels_file(path, main.values.get("labelfile-path")),
        class_count=main.get("num-detected-classes", int, "a whole number"),
        filtered_out=main.get("filter-out-class-ids", _whole_numbers, "class ids, such as 0;2") or (),
        has_taos_parser=main.get("parse-bbox-func-name", str, "a name") == parser_library.FUNCTION,
        library=main.get("custom-lib-path", lambda text: PureWindowsPath(text).name, "a path"),  # takes either slash
        strongly_typed=bool(main.get("strongly-typed", _switch, "0 or 1")),
        limits=_limits(path, groups),
    )


def read_labels(path: Path) -> list[str]:
    """One name a class, from class 0. Unlike a checkpoint's they may repeat: TAO calls every gap `unknown`."""
    lines = [line.strip() for line in _read_text(path).splitlines() if line.strip()]
    return _items(lines[0]) if len(lines) == 1 else [line.partition(";")[0].strip() for line in lines]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DinoExtendError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _read_groups(path: Path) -> dict[str, _Group]:
    """As in DeepStream, the file's name says which form it has."""
    text, is_yaml = _read_text(path), path.suffix.lower() in (".yml", ".yaml")
    try:
        tree = yaml.load(text, yaml.BaseLoader) if is_yaml else _read_ini(text)  # BaseLoader gives only text
    except (yaml.YAMLError, configparser.Error) as error:
        form = "YAML" if is_yaml else "key=value lines under [groups] (the YAML form needs a name that ends in .yml)"
        raise DinoExtendError(f"{path} cannot be read as {form}: {' '.join(str(error).split())[:300]}") from error
    return {
        name.strip(): _Group(path, {key: _as_text(value) for key, value in values.items()})
        for name, values in (tree.items() if isinstance(tree, dict) else ())
        if isinstance(values, dict)
    }


def _read_ini(text: str) -> dict[str, dict[str, str]]:
    # As in GLib's key files, the last of two equal keys wins, and indenting a line means nothing.
    parser = configparser.ConfigParser(delimiters="=", inline_comment_prefixes="#", strict=False, interpolation=None)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    parser.read_file((line.strip() for line in text.splitlines()), "the file")
    return {name: dict(parser[name]) for name in parser.sections()}


def _as_text(value: Any) -> str:
    return ";".join(map(str, value)) if isinstance(value, list) else str(value).strip().strip("\"'")


def _labels_file(config: Path, name: str | None) -> Path | None:
    """A path inside a container is common, so the file is also looked for beside the config."""
    if not name:
        return None
    given = Path(name.replace("\\", "/"))
    found = next((path for path in (config.parent / given, config.parent / given.name) if path.is_file()), None)
    if found is None:
        warn(f"{config} has labelfile-path={name}, which is not here, so the order of its labels is not checked.")
    return found


def _limits(path: Path, groups: dict[str, _Group]) -> dict[int | None, ClassLimit]:
    shared = groups.get("class-attrs-all", _Group(path, {}))
    limits: dict[int | None, ClassLimit] = {None: _limit(shared)}
    for name, group in groups.items():
        if numbered := re.fullmatch(r"class-attrs-([0-9]+)", name):
            limits[int(numbered[1])] = _limit(_Group(path, shared.values | group.values))
    return limits


def _limit(group: _Group) -> ClassLimit:
    threshold, topk = group.get("pre-cluster-threshold", float, "a score"), group.get("topk", int, "a whole number")
    return ClassLimit(DEFAULT_THRESHOLD if threshold is None else threshold, None if topk is None or topk < 0 else topk)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(";") if item.strip()]


def _whole_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, _items(text)))


def _three_numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(map(float, _items(text)))
    if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
        raise ValueError(text)
    return numbers


def _dims(text: str) -> tuple[int, int]:
    channels, height, width = map(int, _items(text))
    if channels != 3 or min(height, width) < 1:
        raise ValueError(text)
    return width, height


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _switch(text: str) -> bool:
    return bool(["0", "false", "1", "true"].index(text.lower()) // 2)
