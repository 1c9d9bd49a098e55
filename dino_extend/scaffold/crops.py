"""Example crops, which show an object and no scene, pasted into labelled training images."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import uniform_filter

from dino_extend.core.coco import CocoWriter
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write
from dino_extend.data.images import list_images, open_image, probe_image
from dino_extend.scaffold.tree import role_of
from dino_extend.training.cross_validation import PASTED_FILE

MAX_CROP_SIDE = 384  # of a typical image, for a folder to pass for crops unasked
CANVAS = 480
GRIDS = (2, 3, 4)  # cells along each side of an image, in turn
MIN_IMAGES, MAX_IMAGES = 6, 48
FADE = 9  # pixels over which a crop's edge turns into its cell's colour


def crops_by_class(folder: Path, names: Sequence[str], output: Path) -> dict[str, list[Path]]:
    """A subfolder names its images' class. For the others it is the one of `names`, or else the folder itself."""
    if len(names) > 1 and any(path.parent == folder for path in list_images([folder])):
        raise DinoExtendError(
            f"The crops in {folder} could be of any of the names given. Put each class in a subfolder."
        )
    by_class: dict[str, list[Path]] = {}
    for path in (path for path in list_images([folder]) if not path.is_relative_to(output)):
        parts = [part for part in path.relative_to(folder).parts[:-1] if role_of(part) is None]
        by_class.setdefault(parts[0] if parts else names[0] if names else folder.name, []).append(path)
    if not by_class:
        raise DinoExtendError(f"There are no images in {folder}. Check the path.")
    return by_class


def look_like_crops(folder: Path) -> bool:
    """Crops have their objects' sizes, where photos have their camera's, or are large."""
    sizes = Counter(frozenset(probe_image(path)[0]) for path in list_images([folder])[:100])
    is_small = bool(sizes) and np.median([max(size) for size in sizes.elements()]) <= MAX_CROP_SIDE
    return bool(is_small) and (sizes.total() == 1 or max(sizes.values()) <= sizes.total() / 2)


def write_pasted(crops: Mapping[str, Sequence[Path]], folder: Path) -> None:
    """Images that are grids of the crops, and their COCO file."""
    coco = CocoWriter(dict(enumerate(crops, 1)), "Example crops, pasted by dino-extend.")
    random, examples = (
        np.random.default_rng(0),
        [(at, path) for at, paths in enumerate(crops.values(), 1) for path in paths],
    )
    drawn = _in_turns(examples, random)
    for number in range(int(np.clip(len(examples), MIN_IMAGES, MAX_IMAGES))):
        grid = GRIDS[number % len(GRIDS)]
        canvas, side = Image.new("RGB", (CANVAS, CANVAS)), CANVAS // grid
        corners = product(range(0, CANVAS, side), repeat=2)
        for (x, y), (category, path) in zip(corners, islice(drawn, grid**2), strict=True):
            cell, (left, top, width, height) = _in_cell(open_image(path), side, random)
            canvas.paste(cell, (x, y))
            coco.add_box(number, category, [x + left, y + top, width, height])
        coco.add_image(number, file_name=f"pasted_{number}.jpg", width=CANVAS, height=CANVAS)
        canvas.save(contents := io.BytesIO(), "JPEG", quality=95)
        with atomic_write(folder / f"pasted_{number}.jpg") as file:
            file.write(contents.getvalue())
    coco.write(folder / PASTED_FILE)


def _in_turns(examples: Sequence[tuple[int, Path]], random: np.random.Generator) -> Iterator[tuple[int, Path]]:
    while True:
        yield from (examples[index] for index in random.permutation(len(examples)))


def _in_cell(crop: Image.Image, side: int, random: np.random.Generator) -> tuple[Image.Image, tuple[int, ...]]:
    """With its box. The crop's own edge colours are spread around it, so that no rectangle gives the box away."""
    share, across, down = random.uniform(0.25, 0.75, 3)
    width, height = (max(2, round(own * side * share / max(crop.size))) for own in crop.size)
    left, top = round((side - width) * across), round((side - height) * down)
    pixels = np.asarray(crop.resize((width, height), Image.Resampling.BILINEAR), np.float32)
    margins = ((top, side - height - top), (left, side - width - left))
    rim = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    inside = np.pad(np.ones((height, width)), margins)
    nearness = np.maximum(inside, np.minimum(2 * uniform_filter(inside, FADE), 1))[..., None]
    cell = rim + nearness * (np.pad(pixels, (*margins, (0, 0)), "edge") - rim)
    return Image.fromarray(cell.round().astype(np.uint8)), (left, top, width, height)
