"""An add-on as a safetensors file of its own: writing it, reading it, and adding it to a checkpoint."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dino_extend.checkpoint.embedded import embedded, is_detector
from dino_extend.checkpoint.files import ADD_ON_KEY
from dino_extend.checkpoint.hub import add_on_path
from dino_extend.checkpoint.layouts.opaque import Onnx
from dino_extend.checkpoint.store import Checkpoint, ClassesSource, open_checkpoint
from dino_extend.checkpoint.stored_size import published_part, published_size, stored_size, with_stored_size
from dino_extend.checkpoint.surgery import add_classes, add_ons_of, trained_part, with_add_ons
from dino_extend.core.classes import (
    check_names,
    display_names,
    file_stem,
    find_class,
    is_background,
    short_list,
    with_gaps_freed,
)
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.add_ons.config import AddOnConfig, DetectorConfig

FORMAT_VERSION = 1
SUFFIX = ".safetensors"

AddOnsSource = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class BaseRecord:
    """The model that an add-on was trained beside."""

    name: str
    family: str
    fingerprint: str
    preprocessing: Preprocessing | None = None  # this and the next serve a base whose own file does not store them
    settings: dict[str, int | float | list[int]] = field(default_factory=dict)
    licence: str = ""  # as an ONNX base states it

    def __str__(self) -> str:
        return f"{self.name} ({self.family}, {self.fingerprint[:16]})"


@dataclass(frozen=True)
class Header:
    classes: tuple[str, ...]
    parts: tuple[AddOnConfig, ...]  # with class ids that count `classes`
    base: BaseRecord
    thresholds: dict[str, float] = field(default_factory=dict)  # this and the rest are as in a checkpoint
    replaces: dict[str, tuple[str, ...]] = field(default_factory=dict)
    failures: tuple[str, ...] = ()
    image_size: tuple[int, int] | None = None

    @property
    def reads_base(self) -> bool:
        """If not, it works beside any base."""
        return any(config.reads_base for config in self.parts)


class AddOnFile(NamedTuple):
    path: Path
    header: Header
    tensors: list[dict[str, Tensor]]  # of each part


_ADAPTER = TypeAdapter(Header)


def add_on_of(checkpoint: Checkpoint, name: str) -> AddOnFile:
    """The checkpoint's add-on of this name."""
    metadata, names = checkpoint.metadata, display_names(checkpoint.metadata.classes)
    parts = [(config, own) for config, own in add_ons_of(checkpoint) if config.name == name]
    class_ids = sorted(class_id for config, _ in parts for class_id in config.columns)
    classes = tuple(names[class_id] for class_id in class_ids)
    fingerprint, size = checkpoint.base_fingerprint, stored_size(checkpoint)
    licence = checkpoint.layout.graph.facts.licence if isinstance(checkpoint.layout, Onnx) else ""
    header = Header(
        classes,
        tuple(config.renumbered({old: new for new, old in enumerate(class_ids)}) for config, _ in parts),
        BaseRecord(
            metadata.origin or "a model", checkpoint.layout.title, fingerprint, size, metadata.settings, licence
        ),
        {name: metadata.thresholds[name] for name in classes if name in metadata.thresholds},
        {name: metadata.replaces[name] for name in classes if name in metadata.replaces},
        metadata.failures,
        metadata.image_size,
    )
    return AddOnFile(checkpoint.path or Path(name), header, [own for _, own in parts])


def save_add_on(checkpoint: Checkpoint, name: str, path: Path) -> None:
    _, header, parts = add_on_of(checkpoint, name)
    with atomic_write(path) as file:
        file.write(add_on_bytes(header, parts))


def add_on_bytes(header: Header, parts: Sequence[dict[str, Tensor]]) -> bytes:
    text = json.dumps({"format_version": FORMAT_VERSION, **_ADAPTER.dump_python(header, mode="json")})
    tensors = {f"{index}.{key}": one.contiguous() for index, own in enumerate(parts) for key, one in own.items()}
    return safetensors.torch.save(tensors, metadata={"format": "pt", ADD_ON_KEY: text})


def read_add_on(path: str | Path) -> AddOnFile:
    """From its file, a folder that `share` wrote, or a hub id."""
    path = add_on_path(Path(path).expanduser())
    if not path.is_file():
        raise DinoExtendError(
            f"The add-on {path} {'is a folder' if path.is_dir() else 'does not exist'}: check the path."
        )
    try:
        with safe_open(path, "pt") as file:
            stored = json.loads((file.metadata() or {})[ADD_ON_KEY])
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise DinoExtendError(
                    f"{path} has format version {version}, and this dino-extend reads add-ons up to version "
                    f"{FORMAT_VERSION}: upgrade dino-extend."
                )
            header = _ADAPTER.validate_python(stored)
            tensors: list[dict[str, Tensor]] = [{} for _ in header.parts]
            for key in file.keys():  # noqa: SIM118 (not a mapping)
                index, _, name = key.partition(".")
                tensors[int(index)][name] = file.get_tensor(key)
        columns = sorted(class_id for config in header.parts for class_id in config.columns)
        if not (columns and all(tensors) and columns == list(range(len(header.classes)))):
            raise ValueError
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise DinoExtendError(
            f"{path} is not an add-on, or is damaged. Give the {SUFFIX} file that training wrote, or copy it again."
        ) from error
    check_names(header.classes, str(path))
    return AddOnFile(path, header, tensors)


def as_paths(add_ons: AddOnsSource) -> list[Path]:
    return [Path(each) for each in ([add_ons] if isinstance(add_ons, str | Path) else add_ons)]


def open_extended(path: str | Path, classes: ClassesSource | None = None, add_ons: AddOnsSource = ()) -> Checkpoint:
    """As `open_checkpoint`, with these add-ons' classes after its own."""
    return extended(open_checkpoint(path, classes), add_ons)


def extended(checkpoint: Checkpoint, add_ons: AddOnsSource) -> Checkpoint:
    """An untrained class stays last, unless an add-on brings it."""
    files = [file for path in as_paths(add_ons) for file in _open_add_ons(path, checkpoint)]
    if not files:
        return checkpoint
    names, owners = display_names(checkpoint.metadata.classes), dict[int, Path]()
    untrained = [names[class_id] for class_id in checkpoint.metadata.untrained_rows]
    result = trained_part(checkpoint)
    for file in files:
        _check_fit(file, checkpoint, result, owners)
        owners |= dict.fromkeys(range(result.num_classes, result.num_classes + len(file.header.classes)), file.path)
        result = _with_file(result, file)
    result = add_classes(result, [name for name in untrained if find_class(result.metadata.classes, name) is None])
    _mention_absent_labels(result)
    # A remap's own size was the one to train at.
    size = (published_size if untrained else stored_size)(checkpoint)
    is_its_base = (each.header.base for each in files if each.header.base.fingerprint == checkpoint.base_fingerprint)
    return with_stored_size(result, size or next(filter(None, (base.preprocessing for base in is_its_base)), None))


def _open_add_ons(path: Path, base: Checkpoint) -> list[AddOnFile]:
    """`path` may be a detector. It then brings the classes that `base` lacks."""
    if not is_detector(path):
        return [read_add_on(path)]
    other = published_part(open_checkpoint(path))
    if other.layout.suffix is None:
        raise DinoExtendError(
            "A function cannot be an add-on. Give it as the model, and the other detector as its add-on."
        )
    metadata, known = other.metadata, with_gaps_freed(trained_part(base).metadata.classes)
    if None in metadata.classes or stored_size(other) is None:
        raise DinoExtendError(
            f"{path} does not store its class names or its input size, which it needs as an add-on. Store them with "
            f"`dino-extend remap {shlex.quote(str(path))} --classes NAMES --input-size SIZE`, and give the result."
        )
    names = {
        at: name for at, name in enumerate(display_names(with_gaps_freed(metadata.classes))) if not is_background(name)
    }
    new = {at: name for at, name in names.items() if find_class(known, name) is None}
    if not new:
        raise DinoExtendError(f"{base.path} has every class of {path}. Rename one with `dino-extend remap`.")
    if list(new) == metadata.add_on_ids:  # its base would only cost time
        return [add_on_of(other, name) for name in dict.fromkeys(config.name for config in metadata.add_ons)]
    if shared := [name for at, name in names.items() if at not in new]:
        notice(f"Both models have {short_list(shared)}, which {base.path} goes on detecting alone.")
    class_ids = tuple(list(new).index(at) if at in new else None for at in range(other.num_classes))
    head, size = DetectorConfig(metadata.origin or path.name), metadata.preprocessing or Preprocessing()
    config = AddOnConfig(file_stem(new.values()), head, class_ids, size)
    thresholds = {name: metadata.thresholds[name] for name in new.values() if name in metadata.thresholds}
    header = Header(tuple(new.values()), (config,), BaseRecord("", "", ""), thresholds, failures=metadata.failures)
    return [AddOnFile(path, header, [embedded(other)])]


def _mention_absent_labels(checkpoint: Checkpoint) -> None:
    """The base may have other names than in training, or none."""
    names = display_names(checkpoint.metadata.classes)
    for name, labels in checkpoint.metadata.replaces.items():
        if absent := [label for label in labels if find_class(names, label) is None]:
            notice(
                f"{name} replaces {short_list(absent)}, which {checkpoint.path} does not have, so that has no effect. "
                "If its classes lack their names, give them with --classes."
            )


def _check_fit(file: AddOnFile, given: Checkpoint, so_far: Checkpoint, owners: dict[int, Path]) -> None:
    base = file.header.base
    if file.header.reads_base and base.fingerprint != given.base_fingerprint:
        raise DinoExtendError(
            f"{file.path} reads the features of {base}, but {given.path} has other weights ({given.layout.title}, "
            f"{given.base_fingerprint[:16]}). Give that base, or train the add-on again beside this model."
        )
    for name in file.header.classes:
        if (class_id := find_class(with_gaps_freed(so_far.metadata.classes), name)) is None:
            continue
        other = ["--add-on", str(owners[class_id])] if class_id in owners else []
        command = ["dino-extend", "remap", str(given.path), *other, "--rename-class", f"{name}={name} 2"]
        raise DinoExtendError(
            f"{owners.get(class_id, given.path)} and {file.path} both have the class {name!r}. Leave the add-on out, "
            f"or rename the first one's class and add it to the result:\n  {shlex.join(command)}"
        )


def _with_file(checkpoint: Checkpoint, file: AddOnFile) -> Checkpoint:
    header, first = file.header, checkpoint.num_classes
    grown, class_ids = (
        add_classes(checkpoint, header.classes),
        dict(enumerate(range(first, first + len(header.classes)))),
    )
    own = grown.metadata
    metadata = replace(
        own,
        thresholds=own.thresholds | header.thresholds,
        replaces=own.replaces | header.replaces,
        failures=(*own.failures, *header.failures),
        image_size=header.image_size or own.image_size,
        settings=header.base.settings | own.settings
        if header.base.fingerprint == checkpoint.base_fingerprint
        else own.settings,
    )
    name = unused_name(header.parts[0].name, checkpoint)
    parts = [replace(config.renumbered(class_ids), name=name) for config in header.parts]
    return with_add_ons(replace(grown, metadata=metadata), [*add_ons_of(grown), *zip(parts, file.tensors, strict=True)])


def unused_name(wanted: str, checkpoint: Checkpoint) -> str:
    """A safe file name that none of the checkpoint's add-ons has."""
    stem, taken = file_stem([wanted]), {config.name for config in checkpoint.metadata.add_ons}
    return next(name for name in (stem, *(f"{stem}_{n}" for n in range(2, len(taken) + 3))) if name not in taken)
