"""`dino-extend remap`: add, rename, merge and drop a checkpoint's classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource, open_extended
from dino_extend.checkpoint.files import CHECKPOINT_SUFFIXES
from dino_extend.checkpoint.layouts.transformers import WEIGHT_FILES, is_unwritten
from dino_extend.checkpoint.store import Checkpoint, open_checkpoint, save_checkpoint
from dino_extend.checkpoint.stored_size import stored_size, with_changed_size, with_stored_size
from dino_extend.checkpoint.surgery import (
    add_classes,
    background_rows,
    drop_rows,
    has_softmax,
    merge_rows,
    with_names,
    with_only_classes,
    with_replaced_labels,
)
from dino_extend.commands.remap_result import RemapResult, remap_result
from dino_extend.core.classes import display_names, file_stem, find_class, read_class_names, require_class
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import refuse_to_overwrite
from dino_extend.core.onnx_files import is_onnx
from dino_extend.core.pairs import Entries, read_merges, read_renames, read_replacements
from dino_extend.core.preprocessing import Preprocessing, SizeSource
from dino_extend.core.progress import working
from dino_extend.spec.base import is_hub_id, split_hub_id

_OTHER_FORMATS = (".safetensors", ".onnx", ".tlt", ".etlt", ".txt", ".names", ".json", ".yaml")


@working("Remapping")
def remap(
    checkpoint: str | Path,
    add_class: str | Sequence[str] = (),
    *,
    output: str | Path | None = None,
    classes: str | Path | Sequence[str] | None = None,
    init_from: str | None = None,
    rename_class: Mapping[str, str] | Entries | None = None,
    drop_class: str | Sequence[str] = (),
    input_size: SizeSource | None = None,
    keep_class: str | Sequence[str] = (),
    merge_class: Mapping[str, Entries] | Entries | None = None,
    fresh_classes: str | Path | Sequence[str] | None = None,
    replace_label: Mapping[str, Entries] | Entries | None = None,
    add_ons: AddOnsSource = (),
) -> RemapResult:
    """Write a copy of a checkpoint with classes merged, dropped, renamed and added, in that order.

    Only the tensors that depend on the classes change. Adding a class leaves old-class logits and boxes as they were.

    Args:
        checkpoint: A TAO, IDEA or MMDetection DINO checkpoint, or a transformers detector's folder or hub id.
        add_class: Names of the new classes, which get the last class ids.
        output: Where to write. By default, beside the input or, for a hub model, in the working directory.
        classes: The current class names: a file, a comma list, a list, "peoplenet" or "coco".
        init_from: The class whose weights the new classes start from. By default, the mean of the trained classes.
        rename_class: Old name to new name, or "OLD=NEW" entries.
        drop_class: Classes to remove. This can change which queries are picked.
        input_size: The size to store in the copy: a short side such as 256, "256,448" with a cap on the long side, or
            "960x544" or (960, 544) for a width and height to stretch to. If the model has one already, an add-on
            trains at the new size while the base keeps its own.
        keep_class: The only classes to keep, besides the merged ones and TAO's background.
        merge_class: A new name, and the classes that become one under it, or "A,B=NAME" entries. It is approximate.
        fresh_classes: The only classes of the result, given as `classes` is. Those that the checkpoint has keep their
            weights, and the others are added.
        replace_label: An add-on's class, and the classes whose label it removes from the same object.
        add_ons: Add-on files to apply first.
    """
    added, dropped, kept = map(_as_list, (add_class, drop_class, keep_class))
    renamed, merged = read_renames(rename_class), read_merges(merge_class)
    edits = {"add": added, "keep": kept, "merge": list(merged), "drop": dropped, "rename": list(renamed.values())}
    replaces = read_replacements(replace_label)
    _check_options(
        edits, init_from, fresh_classes is not None, names_or_size=bool(classes or replaces) or input_size is not None
    )
    source = open_extended(checkpoint, classes, add_ons)
    assert source.path is not None
    if fresh_classes is None:
        groups = _merge_groups(source, merged)
        dropped_ids = _dropped_ids(source, dropped, kept, groups)
        kept_ids = [class_id for class_id in range(source.num_classes) if class_id not in dropped_ids]
        edited = add_classes(_rename(_merge_and_drop(source, groups, dropped_ids), renamed), added, init_from)
        origins = [next((ids for ids in groups.values() if ids[0] == first), [first]) for first in kept_ids]
    else:
        edits["fresh"] = read_class_names(fresh_classes)
        edited = with_only_classes(source, edits["fresh"])
        origins = _origins_by_name(source, edited)
    edited = _with_origin(with_replaced_labels(edited, replaces), source, input_size)
    edits["replace"] = list(replaces)

    label = next(filter(None, (_slug(verb, names) for verb, names in edits.items())), "")
    label = "_".join(filter(None, [label, _size_slug(edited) if input_size else ""])) or "named"
    path = _output_path(source.path, label, output, edited, is_resized=input_size is not None)
    if is_onnx(path):
        from dino_extend.deploy.drop_in import save_model  # slow to import, and a checkpoint needs none of it

        save_model(edited, path, classes)
    else:
        save_checkpoint(edited, path)
    _warn_of_changes(source, origins)
    return remap_result(source, edited, origins, path)


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_options(edits: Mapping[str, list[str]], init_from: str | None, is_fresh: bool, names_or_size: bool) -> None:
    given = [f"--{verb}-class" for verb, names in edits.items() if names]
    if init_from is not None and not edits["add"]:
        raise DinoExtendError("--init-from says where a new class starts from, so it needs --add-class.")
    if edits["keep"] and edits["drop"]:
        raise DinoExtendError("--keep-class drops every other class, so it cannot go with --drop-class. Give one.")
    if is_fresh and given:
        raise DinoExtendError(f"--fresh-classes names all the classes, so it cannot go with {given[0]}. Remap twice.")
    if not (given or is_fresh or names_or_size):
        options = ", ".join(f"--{verb}-class" for verb in edits)
        raise DinoExtendError(
            f"There is nothing to change. Give {options}, --fresh-classes, --replace-label, --classes or --input-size."
        )


def _merge_groups(source: Checkpoint, merged: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    """By its new name, the ids of each merge. It takes the place of the lowest."""
    known, groups = source.metadata.classes, {}
    for name, parts in merged.items():
        groups[name] = sorted(require_class(known, part) for part in parts)
    uses = Counter(class_id for ids in groups.values() for class_id in set(ids))
    if shared := [display_names(known)[class_id] for class_id, count in uses.items() if count > 1]:
        raise DinoExtendError(f"{shared[0]!r} is in two merges. Give each class to one --merge-class.")
    return groups


def _dropped_ids(source: Checkpoint, dropped: list[str], kept: list[str], groups: dict[str, list[int]]) -> set[int]:
    known, in_merges = source.metadata.classes, set().union(*groups.values())
    ids = {require_class(known, name) for name in dropped}
    if both := ids & in_merges:
        raise DinoExtendError(f"{display_names(known)[min(both)]!r} is both merged and dropped. Choose one.")
    if kept:
        wanted = {require_class(known, name) for name in kept if find_class(list(groups), name) is None}
        ids = set(range(len(known))).difference(wanted, in_merges, background_rows(source))
    return ids.union(*(others for _, *others in groups.values()))


def _merge_and_drop(checkpoint: Checkpoint, groups: dict[str, list[int]], dropped_ids: set[int]) -> Checkpoint:
    names = dict(enumerate(checkpoint.metadata.classes))
    for name, ids in groups.items():
        checkpoint, names[ids[0]] = merge_rows(checkpoint, ids), name
    kept_names = [name for class_id, name in names.items() if class_id not in dropped_ids]
    return with_names(drop_rows(checkpoint, dropped_ids), kept_names)


def _origins_by_name(source: Checkpoint, edited: Checkpoint) -> list[list[int]]:
    trained = edited.metadata.classes[: edited.num_classes - len(edited.metadata.untrained_rows)]
    found = [find_class(source.metadata.classes, name or "") for name in trained]
    return [background_rows(source) if class_id is None else [class_id] for class_id in found]


def _warn_of_changes(source: Checkpoint, origins: list[list[int]]) -> None:
    in_add_ons = set(source.metadata.add_on_ids)  # their classes are merged and dropped exactly
    if any(len(ids) > 1 and ids[0] not in in_add_ons for ids in origins):
        warn(
            "A merged class is approximate: it scores higher than its parts did, and has more false positives. "
            "Measure it with `evaluate`, with the parts' names in dataset.class_aliases, or fine-tune it."
        )
    if set(range(source.num_classes)) - in_add_ons - {ids[0] for ids in origins if ids}:
        effect = "Dropping a class can change which queries are picked, and so the other classes' detections."
        if has_softmax(source):
            effect = (
                "The classes share a softmax, so dropping one raises the others' scores: an object of a dropped class "
                "can now be detected as a similar class that was kept."
            )
        warn(f"{effect} The later classes have new ids: update any labels file.")


def _rename(checkpoint: Checkpoint, renamed: Mapping[str, str]) -> Checkpoint:
    """All at once, so that two names can be swapped."""
    names = list(checkpoint.metadata.classes)
    for old, new in renamed.items():
        names[require_class(checkpoint.metadata.classes, old)] = new
    return with_names(checkpoint, names)


def _with_origin(edited: Checkpoint, source: Checkpoint, input_size: SizeSource | None) -> Checkpoint:
    edited = replace(edited, metadata=replace(edited.metadata, source_fingerprint=source.trained_fingerprint))
    size = stored_size(source)
    edited = with_stored_size(edited, size) if size or source.layout.trainable else edited
    return edited if input_size is None else with_changed_size(edited, input_size)


def _size_slug(checkpoint: Checkpoint) -> str:
    size = stored_size(checkpoint) or Preprocessing()
    return "at_{}x{}".format(*size.stretch_to) if size.stretch_to else f"at_{size.short_side}"


def _slug(verb: str, names: Sequence[str]) -> str:
    """Part of a file name, such as "add_baseball_bat". Empty if there are no names."""
    return file_stem([verb, *names]) if names else ""


def _output_path(source: Path, label: str, output: str | Path | None, edited: Checkpoint, *, is_resized: bool) -> Path:
    is_named = source.is_dir() or is_hub_id(source)
    is_folder = is_named and not edited.metadata.add_ons
    named = Path(split_hub_id(source)[0]) if is_hub_id(source) else source.resolve()
    # An ONNX file has no place for an untrained class, nor for another size than its own.
    suffix = (None if edited.metadata.untrained_rows or is_resized else edited.layout.suffix) or ".pth"
    name = f"{named.name if is_named else source.stem}_{label}" + suffix * (not is_folder)
    if output is None:
        path = Path(name) if is_hub_id(source) else (source.resolve() if is_named else source).with_name(name)
    else:
        path = Path(output).expanduser()
        if not is_folder and (path.is_dir() or str(output).endswith(("/", "\\"))):
            path /= name
    refuse_to_overwrite(path, [source])
    if is_folder and path.is_file() and path.suffix.lower() not in CHECKPOINT_SUFFIXES:
        raise DinoExtendError(f"{path} is a file, but a transformers model is saved as a folder. Give -o a folder.")
    if not is_folder and path.suffix.lower() in set(_OTHER_FORMATS) - {suffix}:
        kind = "a PyTorch checkpoint" if suffix == ".pth" else "an ONNX file"
        raise DinoExtendError(f"The result is {kind}, not a {path.suffix} file. End {path} with {suffix}.")
    if path.exists() and not is_unwritten(path) and not _holds(path, edited):
        if output is None or path != Path(output).expanduser():
            raise DinoExtendError(f"{path} already exists and differs from this result. Choose a name with -o.")
        if path.is_dir() and not any((path / name).is_file() for name in WEIGHT_FILES):
            raise DinoExtendError(f"{path} holds files that are not a model's. Give -o a new or empty folder.")
        notice(f"Replacing {path}.")
    return path


def _holds(path: Path, checkpoint: Checkpoint) -> bool:
    """Whether `path` is what an earlier run of the same command wrote."""
    try:
        existing = open_checkpoint(path)
    except DinoExtendError:
        return False
    same_names = display_names(existing.metadata.classes) == display_names(checkpoint.metadata.classes)
    same_size = stored_size(existing) == stored_size(checkpoint)
    return (
        same_names
        and same_size
        and existing.metadata.replaces == checkpoint.metadata.replaces
        and existing.fingerprint == checkpoint.fingerprint
    )
