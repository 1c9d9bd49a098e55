"""`dino-extend remap`: add, rename and drop a checkpoint's classes."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dino_extend.checkpoint.detector import architecture_of
from dino_extend.checkpoint.files import CHECKPOINT_SUFFIXES
from dino_extend.checkpoint.store import Checkpoint, open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import add_classes, drop_rows, with_names
from dino_extend.core.classes import display_names, name_key, require_class
from dino_extend.core.display import Displayed, Table, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import refuse_to_overwrite
from dino_extend.core.preprocessing import Preprocessing, SizeSource
from dino_extend.prepare.stored_size import stored_size, with_stored_size
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.target import is_code

MAX_CLASSES_SHOWN = 20
_OTHER_FORMATS = (".safetensors", ".onnx", ".tlt", ".etlt", ".txt", ".names", ".json", ".yaml")


@dataclass(frozen=True)
class RemapResult(Displayed):
    output: Path
    classes: tuple[str | None, ...]  # by class id; None where the name is not known
    _report: tuple[str | Table, ...] = field(repr=False)

    def _paragraphs(self) -> list[object]:
        return list(self._report)


def remap(
    checkpoint: str | Path,
    add_class: str | Sequence[str] = (),
    *,
    output: str | Path | None = None,
    classes: str | Path | Sequence[str] | None = None,
    init_from: str | None = None,
    rename_class: Mapping[str, str] | None = None,
    drop_class: str | Sequence[str] = (),
    input_size: SizeSource | None = None,
) -> RemapResult:
    """Write a copy of a checkpoint with classes dropped, renamed and added, in that order.

    Only the tensors that depend on the classes change. Adding a class leaves old-class logits and boxes as they were.

    Args:
        checkpoint: A TAO, IDEA or MMDetection DINO checkpoint, or a transformers detector's folder or hub id.
        add_class: Names of the new classes, which get the last class ids.
        output: Where to write. By default, beside the input or, for a hub model, in the working directory.
        classes: The current class names: a file, a comma list, a list, "peoplenet" or "coco".
        init_from: The class whose weights the new classes start from. By default, the mean of the trained classes.
        rename_class: Old name to new name.
        drop_class: Classes to remove. This can change which queries are picked.
        input_size: The size that the model was trained at, to store in the copy: a short side such as 256,
            "256,448" with a cap on the long side, or "960x544" or (960, 544) for a width and height to stretch to.
    """
    added, dropped, renamed = _as_list(add_class), _as_list(drop_class), rename_class or {}
    if init_from is not None and not added:
        raise DinoExtendError("--init-from says where a new class starts from, so it needs --add-class.")
    if not (added or dropped or renamed or classes) and input_size is None:
        raise DinoExtendError(
            "There is nothing to change. Give --add-class, --rename-class, --drop-class, --classes or --input-size."
        )
    source = open_checkpoint(checkpoint, classes)
    assert source.path is not None
    dropped_ids = {require_class(source.metadata.classes, name) for name in dropped}
    kept_ids = [class_id for class_id in range(source.num_classes) if class_id not in dropped_ids]
    edited = _rename(drop_rows(source, dropped_ids), renamed)
    edited = _with_origin(add_classes(edited, added, init_from), source, input_size)

    label = _slug("add", added) or _slug("drop", dropped) or _slug("rename", list(renamed.values()))
    label = "_".join(filter(None, [label, _size_slug(edited) if input_size else ""])) or "named"
    path = _output_path(source.path, label, output, edited)
    save_checkpoint(edited, path)
    if dropped_ids:
        warn(
            "Dropping a class can change which queries are picked, and so the other classes' detections. "
            "The later classes have new ids: update any labels file."
        )
    report = (f"Wrote {path}", _class_changes(source, edited, kept_ids), _tensor_changes(source, edited))
    return RemapResult(path, edited.metadata.classes, (*report, _size_change(source, edited), _next_step(edited, path)))


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _rename(checkpoint: Checkpoint, renamed: Mapping[str, str]) -> Checkpoint:
    """All at once, so that two names can be swapped."""
    names = list(checkpoint.metadata.classes)
    for old, new in renamed.items():
        names[require_class(checkpoint.metadata.classes, old)] = new
    return with_names(checkpoint, names)


def _with_origin(edited: Checkpoint, source: Checkpoint, input_size: SizeSource | None) -> Checkpoint:
    edited = replace(edited, metadata=replace(edited.metadata, source_fingerprint=source.trained_fingerprint))
    size = stored_size(source)
    if input_size is not None:
        size = (size or Preprocessing()).with_size(input_size)
    return with_stored_size(edited, size) if size or source.layout.trainable else edited


def _size_slug(checkpoint: Checkpoint) -> str:
    size = stored_size(checkpoint) or Preprocessing()
    return "at_{}x{}".format(*size.stretch_to) if size.stretch_to else f"at_{size.short_side}"


def _slug(verb: str, names: Sequence[str]) -> str:
    """Part of a file name, such as "add_baseball_bat". Empty if there are no names."""
    words = re.findall(r"\w+", name_key(" ".join([verb, *names])))
    return "_".join(words).encode()[:80].decode(errors="ignore") if names else ""


def _output_path(source: Path, label: str, output: str | Path | None, edited: Checkpoint) -> Path:
    is_folder = source.is_dir() or is_hub_id(source)
    name = f"{source.resolve().name}_{label}" if is_folder else f"{source.stem}_{label}.pth"
    if output is None:
        path = Path(name) if is_hub_id(source) else (source.resolve() if is_folder else source).with_name(name)
    else:
        path = Path(output).expanduser()
        if not is_folder and (path.is_dir() or str(output).endswith(("/", "\\"))):
            path /= name
    refuse_to_overwrite(path, [source])
    if is_folder and path.is_file() and path.suffix.lower() not in CHECKPOINT_SUFFIXES:
        raise DinoExtendError(f"{path} is a file, but a transformers model is saved as a folder. Give -o a folder.")
    if not is_folder and path.suffix.lower() in _OTHER_FORMATS:
        raise DinoExtendError(f"The result is a PyTorch checkpoint, not a {path.suffix} file. End {path} with .pth.")
    if path.exists() and not _is_empty_folder(path) and not _holds(path, edited):
        if output is None or path != Path(output).expanduser():
            raise DinoExtendError(f"{path} already exists and differs from this result. Choose a name with -o.")
        notice(f"Replacing {path}.")
    return path


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _holds(path: Path, checkpoint: Checkpoint) -> bool:
    """Whether `path` is what an earlier run of the same command wrote."""
    try:
        existing = open_checkpoint(path)
    except DinoExtendError:
        return False
    same_names = display_names(existing.metadata.classes) == display_names(checkpoint.metadata.classes)
    same_size = stored_size(existing) == stored_size(checkpoint)
    return same_names and same_size and existing.fingerprint == checkpoint.fingerprint


def _class_changes(source: Checkpoint, edited: Checkpoint, kept_ids: list[int]) -> Table:
    before, after = display_names(source.metadata.classes), display_names(edited.metadata.classes)
    rows: list[tuple[object, str, str]] = []
    for class_id, name in enumerate(after):
        if class_id >= len(kept_ids):
            rows.append((class_id, name, "added, untrained"))
        elif source.metadata.classes[kept_ids[class_id]] != edited.metadata.classes[class_id]:
            rows.append((class_id, name, f"renamed from {before[kept_ids[class_id]]}"))
        elif len(after) <= MAX_CLASSES_SHOWN:
            rows.append((class_id, name, "" if kept_ids[class_id] == class_id else f"was id {kept_ids[class_id]}"))
    dropped_ids = sorted(set(range(len(before))) - set(kept_ids))
    rows += [("-", before[class_id], f"dropped from id {class_id}") for class_id in dropped_ids]
    note = ""
    if unnamed := edited.metadata.classes.count(None):
        note = f"{unnamed} classes have no name. Give --classes, or training will look for names in the dataset."
    return Table(("Id", "Class", "Change"), rows, f"Classes: {len(before)} -> {len(after)}", note)


def _tensor_changes(source: Checkpoint, edited: Checkpoint) -> str | Table:
    changed = {key: tensor for key, tensor in edited.tensors.items() if tensor is not source.tensors.get(key)}
    # One line for all the layers' copies of a head.
    shapes = {
        re.sub(r"\.\d+\.", ".*.", key): (list(source.tensors[key].shape), list(tensor.shape))
        for key, tensor in changed.items()
        if not key.startswith("branches.")
    }
    title = f"{len(changed)} tensors changed; the other {len(edited.tensors) - len(changed)} are kept bit for bit."
    note = f"Left out, as stale training state: {', '.join(source.training_state)}." if source.training_state else ""
    if not shapes:
        return "\n".join(filter(None, [title, note]))
    return Table(("Tensor", "Before", "After"), [(key, *pair) for key, pair in shapes.items()], title, note)


def _size_change(source: Checkpoint, edited: Checkpoint) -> str:
    before, after = stored_size(source), stored_size(edited)
    if after:
        return f"Input size: {after.size_text}" + (f" (was {before.size_text})" if before and before != after else "")
    unknown = "Input size: not stored. If you know the size that the model was trained at, add --input-size."
    return unknown if edited.layout.trainable else ""


def _next_step(edited: Checkpoint, path: Path) -> str:
    try:
        architecture_of(edited)
    except DinoExtendError:
        return f"Next: this model trains in its own framework, not here. {edited.layout.usage(edited.tensors, path)}"
    # Not the stored name: a command that is ready to paste would run it without a word of warning.
    needs_name = edited.metadata.backbone is not None and is_code(edited.metadata.backbone.source)
    if edited.metadata.untrained_rows:
        start = shlex.quote(f"train.pretrained_model_path={path}")
        return f"Next: dino-extend train -e train.yaml {start}" + " model.backbone=YOUR_BACKBONE" * needs_name
    return f"Next: dino-extend inference {shlex.quote(str(path))} IMAGES" + " --backbone YOUR_BACKBONE" * needs_name
