"""Writing sources again as COCO files whose category ids are the rows, which is what TAO needs."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dino_extend.core.files import refuse_to_overwrite, write_json
from dino_extend.data.image_set import Coverage
from dino_extend.data.source import Source
from dino_extend.prepare.alignment import Aligned


def write_fixed_annotations(sources: Sequence[Aligned], classes: Sequence[str], folder: Path) -> list[Path]:
    by_origin: dict[Path | str, Aligned] = {}
    for aligned in sources:
        if aligned.source.annotations.format != "none":
            by_origin.setdefault(aligned.source.annotations.origin, aligned)
    outputs = [folder / name for name in _file_names(list(by_origin.values()))]
    for output in outputs:
        refuse_to_overwrite(output, [origin for origin in by_origin if isinstance(origin, Path)])
    for output, aligned in zip(outputs, by_origin.values(), strict=True):
        write_json(output, as_coco(aligned, classes, _image_names(aligned.source)), indent=None)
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
    name = source.spec.fiftyone
    return re.sub(r"[^\w-]+", "_", name) if name else Path(source.annotations.origin).stem


def _image_names(source: Source) -> list[str]:
    """Relative to image_dir, which a FiftyOne source need not have."""
    folder = source.spec.image_dir
    return [(os.path.relpath(path, folder) if folder else path).replace(os.sep, "/") for path in source.files.paths]


def as_coco(aligned: Aligned, classes: Sequence[str], image_names: Sequence[str]) -> dict[str, Any]:
    images, boxes, origin = _images(aligned, image_names), aligned.boxes, aligned.source.annotations.origin
    bboxes = np.concatenate([boxes.corners[:, :2], boxes.corners[:, 2:] - boxes.corners[:, :2]], axis=1).round(4)
    columns = zip(
        boxes.images.tolist(), aligned.images.class_ids.tolist(), bboxes.tolist(), boxes.crowd.tolist(), strict=True
    )
    annotations = [
        {
            "id": number,
            "image_id": images[image]["id"],
            "category_id": class_id,
            "bbox": bbox,
            "area": round(bbox[2] * bbox[3], 4),
            "iscrowd": int(crowd),
        }
        for number, (image, class_id, bbox, crowd) in enumerate(columns, start=1)
    ]
    title = origin.name if isinstance(origin, Path) else origin
    return {
        "info": {"description": f"{title} with the model's rows as category ids"},
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(classes)],
        "images": images,
        "annotations": annotations,
    }


def _images(aligned: Aligned, names: Sequence[str]) -> list[dict[str, Any]]:
    source = aligned.source
    pictures = source.annotations.images
    keep_ids = all(isinstance(picture.id, int) for picture in pictures)  # TAO puts them in tensors
    images = []
    for index, (picture, name) in enumerate(zip(pictures, names, strict=True)):
        width, height = source.files.sizes[index].tolist()
        image = {"id": picture.id if keep_ids else index + 1, "file_name": name, "width": width, "height": height}
        if picture.absent is not None:
            # As in coverage: a row is absent only if all of its categories are.
            unchecked = {
                class_id for category, class_id in enumerate(aligned.class_ids) if category not in picture.absent
            }
            image["neg_category_ids"] = sorted(
                {aligned.class_ids[category] for category in picture.absent} - unchecked - {None}
            )
        partial = np.flatnonzero(aligned.images.coverage[index] == Coverage.INCOMPLETE).tolist()
        if picture.not_exhaustive or (partial and picture.absent is not None):
            image["not_exhaustive_category_ids"] = partial
        images.append(image)
    return images
