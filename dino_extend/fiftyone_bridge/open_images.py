"""Fetching part of Open Images V7 through FiftyOne's zoo, as COCO folders."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dino_extend.core.classes import find_class, nearest
from dino_extend.core.display import Displayed
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.progress import working
from dino_extend.data.annotations import Annotations, Boxes, Category, ImageRecord
from dino_extend.data.readers.fiftyone import connect
from dino_extend.data.source import Source
from dino_extend.evaluation.metrics import overlaps
from dino_extend.fiftyone_bridge.coco_folder import CocoFolder, checked_source, require_unused, write_coco_folder
from dino_extend.prepare.class_names import BACKGROUND
from dino_extend.spec import DataSource
from dino_extend.spec.view_stages import source_keys

SPLITS = ("train", "validation")
_CREDIT = (
    "Part of Open Images V7, with Man, Woman, Boy and Girl merged into Person. "
    "Labels by Google LLC, under CC BY 4.0; the images are their authors', listed as under CC BY 2.0. "
    "Each image's entry names its author and source: check its licence there before you use it."
)

PERSON = "Person"
KINDS_OF_PERSON = ("Man", "Woman", "Boy", "Girl")
SAME_PERSON_IOU = 0.7


@dataclass(frozen=True)
class OpenImagesSubset(Displayed):
    train: CocoFolder
    validation: CocoFolder

    def _paragraphs(self) -> list[object]:
        return ["train", self.train, "validation", self.validation]

    def __str__(self) -> str:
        return f"train\n{self.train}\n\nvalidation\n{self.validation}"


@working("Fetching Open Images")
def fetch_open_images(
    classes: str | Sequence[str],
    output_dir: str | Path,
    *,
    keep: str | Sequence[str] = (PERSON,),
    max_images: int | None = None,
) -> OpenImagesSubset:
    """Write the images in Open Images that show any of `classes` to `train/` and `validation/` in `output_dir`.

    Man, Woman, Boy and Girl become Person. The classes verified in each image are kept, as LVIS's fields, and so
    are its author and the licence that it is listed under, which is yours to check.

    Args:
        classes: Open Images' names of the classes to find images of.
        output_dir: Its `train` and `validation` must be new or empty.
        keep: Further classes whose boxes in those images are kept.
        max_images: The maximum number of images per split. Which ones depends on the zoo's cache. By default, all.

    Returns:
        `.train` and `.validation`, each with `.source` for a spec.
    """
    if not classes:
        raise DinoExtendError('Name at least one Open Images class, such as "Baseball bat".')
    if max_images is not None and max_images < 1:
        raise DinoExtendError(f"max_images is {max_images}. Give 1 or more, or leave it out for all.")
    folders = [Path(output_dir).expanduser().absolute() / split for split in SPLITS]
    for folder in folders:
        require_unused(folder)
    connect()
    with _explained_failures():
        known = require("fiftyone.utils.openimages").get_classes("v7")
    wanted, kept = _as_spelt(classes, known), _as_spelt(keep, known)
    names = list(dict.fromkeys(PERSON if name in KINDS_OF_PERSON else name for name in [BACKGROUND, *kept, *wanted]))
    # Both are fetched before either is written, so that after a failure the same command can run again.
    sources = [_fetch_split(split, wanted, names, max_images) for split in SPLITS]
    written = (write_coco_folder(one, names, folder, _CREDIT) for one, folder in zip(sources, folders, strict=True))
    return OpenImagesSubset(*written)


def _as_spelt(names: str | Sequence[str], known: Sequence[str]) -> list[str]:
    """The zoo skips a name that differs even in case, and says so only after its largest download."""
    spelt = []
    for name in [names] if isinstance(names, str) else names:
        if (index := find_class(known, name)) is None:
            hint = f'Did you mean "{close}"? ' if (close := nearest(name, known)) else ""
            listing = "`fiftyone.utils.openimages.get_classes()` lists them all."
            raise DinoExtendError(f'Open Images has no class "{name}". {hint}{listing}')
        spelt.append(known[index])
    return spelt


def _with_kinds(names: Sequence[str]) -> list[str]:
    return [*names, *KINDS_OF_PERSON] if PERSON in names else list(names)


def _fetch_split(split: str, wanted: Sequence[str], names: Sequence[str], max_images: int | None) -> Source:
    with _explained_failures():
        dataset = require("fiftyone.zoo").load_zoo_dataset(
            "open-images-v7",
            split=split,
            label_types=["detections", "classifications"],
            classes=_with_kinds(wanted),
            max_samples=max_images,
            dataset_name=f"open-images-{split}-{secrets.token_hex(4)}",  # under a name in use, the zoo loads nothing
        )
    try:
        if not len(dataset):
            raise DinoExtendError(f"Open Images' {split} split has no boxes of {', '.join(wanted)}. Add another class.")
        # A fault in a box that is not kept must not stop the rest.
        is_kept = require("fiftyone").ViewField("label").is_in(_with_kinds(names))
        source = checked_source(DataSource.model_validate(source_keys(dataset.filter_labels("detections", is_kept))))
    finally:
        dataset.delete()
    return replace(source, annotations=merge_people(source.annotations))


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from any of the zoo's several download libraries
        cache = require("fiftyone").config.dataset_zoo_dir
        raise DinoExtendError(
            f"FiftyOne's zoo could not fetch Open Images: {error}. Check the connection and the free space in {cache}, "
            "and run this again. Files that are there are not fetched twice, so remove any that was cut short."
        ) from error


def merge_people(annotations: Annotations) -> Annotations:
    """The boxes must be in the order of their images. The four categories stay listed, with no boxes."""
    categories = list(annotations.categories)
    if PERSON not in (category.name for category in categories):
        categories.append(Category(len(categories) + 1, PERSON))
    names = [category.name for category in categories]
    person = names.index(PERSON)
    people = {index for index, name in enumerate(names) if name in (PERSON, *KINDS_OF_PERSON)}

    boxes = annotations.boxes
    is_person, kept = np.isin(boxes.categories, list(people)), np.ones(len(boxes), dtype=bool)
    starts = np.searchsorted(boxes.images, np.arange(len(annotations.images) + 1))
    images = []
    for image, start, end in zip(annotations.images, starts[:-1], starts[1:], strict=True):
        own = start + np.flatnonzero(is_person[start:end])
        kept[own[_repeats(boxes.select(own), person)]] = False
        images.append(_with_person_verdict(image, set(boxes.categories[own].tolist()), people, person))
    merged = replace(boxes, categories=np.where(is_person, person, boxes.categories)).select(kept)
    return replace(annotations, categories=categories, images=images, boxes=merged)


def _with_person_verdict(image: ImageRecord, boxed: set[int], people: set[int], person: int) -> ImageRecord:
    """Only Person's own verdict covers everybody: a verified Man says nothing of the women, present or absent."""
    seen = boxed | (people & set(image.not_exhaustive))
    is_absent = not seen and person in (image.absent or ())
    is_partial = bool(seen) and (person not in boxed or person in image.not_exhaustive)
    absent = [category for category in image.absent or () if category not in people] + [person] * is_absent
    partial = [category for category in image.not_exhaustive if category not in people] + [person] * is_partial
    return replace(image, absent=tuple(absent), not_exhaustive=tuple(partial))


def _repeats(boxes: Boxes, person: int) -> list[int]:
    """The boxes that show somebody again under another name. Two of one name are two people, however close."""
    overlap = overlaps(boxes.corners, boxes.corners) * (boxes.crowd[:, None] == boxes.crowd)
    names_of: dict[int, set[int]] = {}  # by box that is kept
    repeats = []
    for index in np.argsort(boxes.categories != person, kind="stable").tolist():
        name = int(boxes.categories[index])
        others = [kept for kept, names in names_of.items() if name not in names]
        if others and overlap[index, others].max() >= SAME_PERSON_IOU:
            names_of[others[overlap[index, others].argmax()]].add(name)
            repeats.append(index)
        else:
            names_of[index] = {name}
    return repeats
