"""Writing sources again as COCO files whose category ids are the rows, which is what TAO needs."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dino_extend.experiment.alignment import Aligned
from dino_extend.files import refuse_to_overwrite, write_json


def write_fixed_annotations(sources: Sequence[Aligned], classes: Sequence[str], folder: Path) -> list[Path]:
    by_origin: dict[Path, Aligned] = {}
    for aligned in sources:
        if aligned.source.annotations.format != "none":
            by_origin.setdefault(aligned.source.annotations.origin, aligned)
    outputs = [folder / name for name in _file_names(list(by_origin.values()))]
    for output in outputs:
        refuse_to_overwrite(output, by_origin)
    for output, aligned in zip(outputs, by_origin.values(), strict=True):
        write_json(output, _as_coco(aligned, classes), indent=None)
    return outputs


def _file_names(sources: Sequence[Aligned]) -> list[str]:
    """Each keeps its name, unless several have the same, as FiftyOne's labels.json do."""
    stems = [aligned.source.annotations.origin.stem for aligned in sources]
    uses = Counter(map(str.casefold, stems))
    return [
        f"{stem}.json" if uses[stem.casefold()] == 1 else f"{number}_{aligned.source.role}_{stem}.json"
        for number, (stem, aligned) in enumerate(zip(stems, sources, strict=True), start=1)
    ]


def _as_coco(aligned: Aligned, classes: Sequence[str]) -> dict[str, Any]:
    images, boxes = _images(aligned), aligned.boxes
    bboxes = np.concatenate([boxes.corners[:, :2], boxes.corners[:, 2:] - boxes.corners[:, :2]], axis=1).round(4)
    columns = zip(
        boxes.pictures.tolist(), aligned.images.rows.tolist(), bboxes.tolist(), boxes.crowd.tolist(), strict=True
    )
    annotations = [
        {
            "id": number,
            "image_id": images[picture]["id"],
            "category_id": row,
            "bbox": bbox,
            "area": round(bbox[2] * bbox[3], 4),
            "iscrowd": int(crowd),
        }
        for number, (picture, row, bbox, crowd) in enumerate(columns, start=1)
    ]
    return {
        "info": {"description": f"{aligned.source.annotations.origin.name} with the model's rows as category ids"},
        "categories": [{"id": row, "name": name} for row, name in enumerate(classes)],
        "images": images,
        "annotations": annotations,
    }


def _images(aligned: Aligned) -> list[dict[str, Any]]:
    source = aligned.source
    pictures = source.annotations.pictures
    keep_ids = all(isinstance(picture.id, int) for picture in pictures)  # TAO puts them in tensors
    images = []
    for index, picture in enumerate(pictures):
        name = os.path.relpath(source.files.paths[index], source.spec.image_dir).replace(os.sep, "/")
        width, height = source.files.sizes[index].tolist()
        image = {"id": picture.id if keep_ids else index + 1, "file_name": name, "width": width, "height": height}
        if picture.absent is not None:
            # As in coverage: a row is absent only if all of its categories are.
            unchecked = {row for category, row in enumerate(aligned.rows) if category not in picture.absent}
            image["neg_category_ids"] = sorted(
                {aligned.rows[category] for category in picture.absent} - unchecked - {None}
            )
        if picture.not_exhaustive:
            image["not_exhaustive_category_ids"] = sorted(
                {aligned.rows[category] for category in picture.not_exhaustive} - {None}
            )
        images.append(image)
    return images
