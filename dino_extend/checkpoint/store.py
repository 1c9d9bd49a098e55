"""The in-memory `Checkpoint`, and how it is opened and saved."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dino_extend.checkpoint.files import CHECKPOINT_SUFFIXES, is_add_on_file, read_file
from dino_extend.checkpoint.files import save_contents as save_contents
from dino_extend.checkpoint.hub import ADD_ON_FILE, IsAnAddOnError, download
from dino_extend.checkpoint.layouts import TAO, Layout, Weights, find_weights
from dino_extend.checkpoint.layouts.opaque import DropIn, Onnx
from dino_extend.checkpoint.layouts.tao import LIGHTNING_PREFIX
from dino_extend.checkpoint.layouts.transformers import (
    CONFIG,
    Transformers,
    folder_of,
    read_folder,
    read_settings,
)
from dino_extend.checkpoint.metadata import ADD_ON_PREFIX, METADATA_KEY, Metadata
from dino_extend.checkpoint.onnx import read_onnx_base
from dino_extend.core.classes import LABELS_FILE, check_names, names_for_classes
from dino_extend.core.classes import ClassesSource as ClassesSource
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import printable
from dino_extend.core.onnx_files import is_onnx
from dino_extend.spec.base import is_hub_id

# What Lightning, IDEA's trainer and mmengine resume from. It describes the old tensors, so it is never written back.
_TRAINING_STATE = re.compile(
    r".*(optimizer|scheduler|scaler|precision|datamodule).*|epoch|global_step|iteration|loops|callbacks|message_hub",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path | None
    layout: Layout
    tensors: dict[str, Tensor] = field(repr=False)  # the weights, without `prefix`
    prefix: str
    metadata: Metadata
    extras: dict[str, Any] = field(repr=False)  # the rest of the file

    @property
    def num_classes(self) -> int:
        return self.layout.count_classes(self.tensors)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights alone: the same under any file name, container or class names."""
        return fingerprint_of(self.tensors)

    @cached_property
    def base_fingerprint(self) -> str:
        """A hash of the weights that make the feature maps: the same under any classes, keys or wider number type."""
        digests = {
            hashlib.sha256(_bytes_of(tensor.float())).digest()
            for key, tensor in self.tensors.items()
            if tensor.is_floating_point() and not key.startswith(ADD_ON_PREFIX) and not self.layout.role_of(key)
        }
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()

    @property
    def trained_fingerprint(self) -> str:
        """The fingerprint of the trained model in this file: its source's, while it has untrained classes."""
        return (self.metadata.untrained_rows and self.metadata.source_fingerprint) or self.fingerprint

    @property
    def training_state(self) -> list[str]:
        """The keys of `extras` that a trainer would resume from."""
        return [key for key in self.extras if _TRAINING_STATE.fullmatch(str(key))]


def fingerprint_of(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        digest.update(_bytes_of(tensor))
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def open_checkpoint(path: str | Path, classes: ClassesSource | None = None) -> Checkpoint:
    """Open a file, a transformers folder or a hub id. Names come from `classes`, itself, or `labels.txt` beside it."""
    path = Path(path).expanduser()
    if is_add_on_file(path) or is_add_on_file(path / ADD_ON_FILE):
        raise IsAnAddOnError(path)
    if is_onnx(path):
        return _open_onnx(path, classes)
    if is_hub_id(path):
        weights = find_weights(read_folder(download(path)), path)
    elif folder := folder_of(path):
        path, weights = folder, find_weights(read_folder(folder), folder)
    else:
        weights = find_weights(read_file(path), path)
    extras = {key: value for key, value in weights.extras.items() if key != METADATA_KEY}
    metadata = _stored_metadata(weights, path)
    if classes is None and None in metadata.classes and (path.parent / LABELS_FILE).is_file():
        found = _named(metadata, path.parent / LABELS_FILE, weights.layout).classes
        names = tuple(stored or name for stored, name in zip(metadata.classes, found, strict=True))
        metadata = metadata.renamed(names)
    elif classes is not None:
        metadata = _named(metadata, classes, weights.layout)
    metadata = replace(metadata, origin=metadata.origin or printable(path if is_hub_id(path) else path.name))
    return Checkpoint(path, weights.layout, weights.tensors, weights.prefix, metadata, extras)


def _open_onnx(path: Path, classes: ClassesSource | None) -> Checkpoint:
    base, tensors, metadata, joined = read_onnx_base(path, classes)
    metadata = metadata if classes is None else _named(metadata, classes, Onnx(base))
    layout = Onnx(base, DropIn(joined, fingerprint_of(tensors), metadata) if joined else None)
    return Checkpoint(path, layout, tensors, "", replace(metadata, origin=metadata.origin or printable(path.name)), {})


def new_checkpoint(tensors: dict[str, Tensor], metadata: Metadata) -> Checkpoint:
    """A checkpoint in TAO's layout."""
    return Checkpoint(None, TAO, tensors, LIGHTNING_PREFIX, metadata, {})


def file_contents(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `torch.save` gets. The weights keep their keys, and all that is ours stays outside them."""
    layout, stale = checkpoint.layout, checkpoint.training_state
    extras = {key: value for key, value in checkpoint.extras.items() if key not in stale}
    extras = layout.updated_extras(extras, checkpoint.tensors, checkpoint.prefix, checkpoint.metadata)
    weights = {checkpoint.prefix + key: tensor for key, tensor in checkpoint.tensors.items()}
    weights |= extras.pop(layout.weights_key, None) or {}
    return {layout.weights_key: weights, **extras, METADATA_KEY: checkpoint.metadata.to_stored()}


def save_checkpoint(checkpoint: Checkpoint, path: str | Path) -> None:
    checkpoint.layout.write(file_contents(checkpoint), Path(path), checkpoint.path)


def _named(metadata: Metadata, source: ClassesSource, layout: Layout) -> Metadata:
    added = len(metadata.untrained_rows)
    names = names_for_classes(source, metadata.classes, added, background_first=layout.background_first)
    check_names(names, "With the names given, the checkpoint")
    return metadata.renamed(names)


def _stored_metadata(weights: Weights, path: Path) -> Metadata:
    """The file's own metadata, checked against the tensors."""
    layout, extras = weights.layout, weights.extras
    count = layout.count_classes(weights.tensors)
    metadata = Metadata((None,) * count, settings=layout.settings(extras))
    if METADATA_KEY in extras:
        metadata = Metadata.from_stored(extras[METADATA_KEY], path, weights.tensors)
    if isinstance(layout, Transformers):  # the processor's settings are what transformers goes by
        metadata = replace(metadata, preprocessing=layout.preprocessing(extras, path))
    elif metadata.preprocessing is None:
        metadata = replace(metadata, preprocessing=layout.stored_preprocessing(extras))
    if names := layout.stored_names(extras):
        fits = len(names) == len(metadata.classes)
        metadata = metadata.renamed(names) if fits else replace(metadata, classes=tuple(names), untrained_rows=())
    for place, stated in {**layout.stored_counts(extras), "its list of names": len(metadata.classes)}.items():
        if stated != count:
            warn(f"{path} states {stated} classes in {place}, but its tensors have {count}. The tensors win.")
    if len(metadata.classes) != count:
        metadata = replace(metadata, classes=(None,) * count, untrained_rows=())
    return metadata


def find_remaps(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The files beside `checkpoint` that hold its trained weights and further, untrained classes."""
    if checkpoint.path is None:
        return []
    own = checkpoint.metadata

    def only_adds(other: Metadata) -> bool:
        added = len(other.untrained_rows) - len(own.untrained_rows)
        is_from_it = other.source_fingerprint == checkpoint.trained_fingerprint
        return is_from_it and 0 < added == len(other.classes) - len(own.classes)

    found = (open_checkpoint(path) for path, metadata in _our_files_beside(checkpoint.path) if only_adds(metadata))
    return [other for other in found if only_adds(other.metadata)]  # a folder's entry may be stale


def _our_files_beside(source: Path) -> Iterator[tuple[Path, Metadata]]:
    """A hub model's remaps are in the working directory."""
    for path in sorted((Path.cwd() if is_hub_id(source) else source.parent).iterdir()):
        with suppress(DinoExtendError, OSError):  # someone else's file, or a broken one, is no concern of this run
            is_file = path.suffix.lower() in CHECKPOINT_SUFFIXES and path.is_file()
            if (is_file or (path / CONFIG).is_file()) and path.resolve() != source.resolve():
                contents = read_file(path, mmap=True) if is_file else read_settings(path / CONFIG)
                if isinstance(contents, dict) and METADATA_KEY in contents:
                    yield path, Metadata.from_stored(contents[METADATA_KEY], path)
