"""Writing sources again as COCO files whose category ids are the model's class ids, as TAO needs."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import coco_boxes
from dino_extend.core.files import refuse_to_overwrite
from dino_extend.data.image_set import Coverage
from dino_extend.data.readers.shards import is_pattern, json_files
from dino_extend.data.source import Source
from dino_extend.prepare.alignment import Aligned


def write_fixed_annotations(sources: Sequence[Aligned], classes: Sequence[str], folder: Path) -> list[Path]:
    distinct: dict[object, Aligned] = {}
    for aligned in sources:
        if aligned.source.annotations.format != "none":
            distinct.setdefault(aligned.source.key, aligned)
    outputs = [folder / name for name in _file_names(list(distinct.values()))]
    origins = (aligned.source.annotations.origin for aligned in sources)
    inputs = [file for origin in origins if isinstance(origin, Path) for file in json_files(origin)]
    for output in outputs:
        refuse_to_overwrite(output, inputs)
    for output, aligned in zip(outputs, distinct.values(), strict=True):
        as_coco(aligned, classes, _image_names(aligned.source)).write(output)
    return outputs


def _file_names(sources: Sequence[Aligned]) -> list[str]:
    """Each keeps its name, unless several have the same, as FiftyOne's labels.json do."""
    stems = [_stem(aligned.source) for aligned in sources]
    uses = Counter(map(str.casefold, stems))
    return [
        f"{stem}.json" if uses[stem.casefold()] == 1 else f"{number}_{aligned.source.role}_{stem}.json"
        for number, (stem, aligned) in enumerate(zip(stems, sources, strict=True), start=1)
    ]


def _stem(source: Source) -> str:
    if name := source.spec.fiftyone:
        return re.sub(r"[^\w-]+", "_", name)
    origin = Path(source.annotations.origin)
    return next(path.stem for path in (origin, *origin.parents) if not is_pattern(path))


def _image_names(source: Source) -> list[str]:
    """Relative to image_dir, which a FiftyOne source need not have."""
    folder = source.spec.image_dir
    return [(os.path.relpath(path, folder) if folder else path).replace(os.sep, "/") for path in source.files.paths]


def as_coco(
    aligned: Aligned, classes: Sequence[str], image_names: Sequence[str], description: str | None = None
) -> CocoWriter:
    source, boxes = aligned.source, aligned.boxes
    origin, records = source.annotations.origin, source.annotations.images
    title = origin.name if isinstance(origin, Path) else origin
    coco = CocoWriter(dict(enumerate(classes)), description or f"{title} with the model's rows as category ids")
    keep_ids = all(isinstance(record.id, int) for record in records)  # TAO puts them in tensors
    image_ids = [record.id if keep_ids else number for number, record in enumerate(records, 1)]
    for index, (image_id, name) in enumerate(zip(image_ids, image_names, strict=True)):
        width, height = source.files.sizes[index].tolist()
        coco.add_image(image_id, file_name=name, width=width, height=height, **_lvis_fields(aligned, index))
    bboxes = np.round(coco_boxes(boxes.corners), 4).tolist()
    columns = zip(boxes.images.tolist(), aligned.images.class_ids.tolist(), bboxes, boxes.crowd, strict=True)
    for index, (image, class_id, bbox, crowd) in enumerate(columns):
        area = round(bbox[2] * bbox[3], 4)
        coco.add_box(image_ids[image], class_id, bbox, area=area, iscrowd=crowd, **boxes.provenance(index))
    return coco


def _lvis_fields(aligned: Aligned, index: int) -> dict[str, list[int]]:
    """The classes that are verified absent from one image, and those that are not exhaustively labelled in it."""
    record, fields = aligned.source.annotations.images[index], {}
    if record.absent is not None:
        # A class is absent only if all of its categories are.
        absent = {class_id for category in record.absent if (class_id := aligned.class_ids[category]) is not None}
        unchecked = {class_id for category, class_id in enumerate(aligned.class_ids) if category not in record.absent}
        fields["neg_category_ids"] = sorted(absent - unchecked)
    partial = np.flatnonzero(aligned.images.coverage[index] == Coverage.INCOMPLETE).tolist()
    if record.not_exhaustive or (partial and record.absent is not None):
        fields["not_exhaustive_category_ids"] = partial
    return fields
