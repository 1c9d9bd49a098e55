"""Write a FiftyOne dataset as COCO whose category ids are a model's rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dino_extend.checkpoint.store import ClassesSource, open_checkpoint
from dino_extend.classes import display_names, is_background, read_class_names, short_list
from dino_extend.data.source import Source
from dino_extend.errors import DinoExtendError
from dino_extend.experiment.advice import quoted
from dino_extend.experiment.vocabulary import Vocabulary
from dino_extend.fiftyone_bridge.coco_folder import CocoFolder, checked_source, require_unused, write_coco_folder
from dino_extend.fiftyone_bridge.stages import is_collection, source_keys
from dino_extend.messages import notice
from dino_extend.spec import DataSource


def export_coco(
    samples: Any,
    output_dir: str | Path,
    *,
    classes: ClassesSource | None = None,
    checkpoint: str | Path | None = None,
    label_field: str | None = None,
) -> CocoFolder:
    """Write a FiftyOne dataset or view as COCO, with each class's row as its category id, which is what TAO needs.

    Copies the pictures to `data/` and writes `labels.json`. Crowd flags are kept, and Open Images' verified classes
    become LVIS's fields. The folder appears whole or not at all.

    Args:
        samples: A dataset, a view, or a dataset's name.
        output_dir: A new or empty folder.
        classes: The names of the rows, from row 0: a list, a file, `peoplenet` or `coco`.
        checkpoint: A checkpoint to take the rows from. If it has no names, give `classes` too.
        label_field: The field that holds the boxes. By default, the only one.

    Returns:
        `.image_dir` and `.json_file`, both as `.source` for a spec, and the counts `.pictures` and `.boxes`.
    """
    if not (is_collection(samples) or (samples and isinstance(samples, str))):
        raise DinoExtendError(f"samples is {samples!r:.80}. Give a FiftyOne dataset, a view, or a dataset's name.")
    names, folder = _row_names(classes, checkpoint), Path(output_dir).expanduser().absolute()
    require_unused(folder)
    keys = {"fiftyone": samples} if isinstance(samples, str) else source_keys(samples)
    source = checked_source(DataSource.model_validate({**keys, "label_field": label_field}))
    _require_rows(source, names)
    return write_coco_folder(source, names, folder, f"{source.annotations.origin} with the rows as category ids")


def _row_names(classes: ClassesSource | None, checkpoint: str | Path | None) -> list[str]:
    if checkpoint is not None:
        known = open_checkpoint(checkpoint, classes).metadata.classes
        if None in known:
            raise DinoExtendError(f"{checkpoint} has no class names. Give them too, from row 0, as `classes`.")
        return display_names(known)
    if not classes:
        raise DinoExtendError("The category ids are a model's rows. Give `checkpoint`, or their names as `classes`.")
    names = read_class_names(classes)
    if not is_background(names[0]):
        notice(f'"{names[0]}" gets id 0. If the model has a background row, as TAO\'s do, start the classes with BG.')
    return names


def _require_rows(source: Source, classes: Sequence[str]) -> None:
    if lacking := Vocabulary({}, ()).lacking([source], classes):
        raise DinoExtendError(
            f"{source.annotations.origin} has boxes of {quoted(lacking)}, but the rows are {short_list(classes)}. "
            "For a new class, give the checkpoint that `remap` wrote, or add its name to `classes`. "
            "To rename boxes or leave them out, export a view from `map_labels` or `filter_labels`."
        )
