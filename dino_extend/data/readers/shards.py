"""A source that is spread over several JSON files, as TAO's converter writes it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dino_extend.core.classes import name_key
from dino_extend.data.annotations import Annotations, Boxes, Category, ImageRecord
from dino_extend.data.patterns import is_pattern, matches


def json_files(path: Path) -> list[Path]:
    """The file itself, or the JSON files that a pattern matches or a folder holds."""
    if not path.is_dir() and not is_pattern(path):
        return [path]
    files = matches(path / "*" if path.is_dir() else path)
    return [file for file in files if file.suffix.lower() == ".json"]


def join_shards(origin: Path, shards: Sequence[Annotations]) -> Annotations:
    """Categories are matched by name. Ids are kept unless two shards use one for different things."""
    categories: list[Category] = []
    images: list[ImageRecord] = []
    index_at: dict[str, int] = {}
    parts = []
    for shard in shards:
        indices = []
        for category in shard.categories:
            indices.append(index := index_at.setdefault(name_key(category.name), len(categories)))
            if index == len(categories):
                categories.append(category)
            elif categories[index].is_parent:  # Roboflow's may have the name of a real class
                categories[index] = category
        moved = np.array(indices, dtype=np.int64)[shard.boxes.categories]
        parts.append(replace(shard.boxes, images=shard.boxes.images + len(images), categories=moved))
        new_indices = dict(enumerate(indices))
        images += [image.with_categories_at(new_indices) for image in shard.images]
    if len({str(image.id) for image in images}) < len(images):
        images = [replace(image, id=number) for number, image in enumerate(images, start=1)]
    if len({str(category.id) for category in categories}) < len(categories):
        categories = [replace(category, id=number, position=None) for number, category in enumerate(categories, 1)]
    boxes = Boxes(*(np.concatenate([vars(part)[column] for part in parts]) for column in vars(parts[0])))
    return Annotations(origin, shards[0].format, categories, images, boxes)
