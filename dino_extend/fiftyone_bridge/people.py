"""Merging Open Images' Man, Woman, Boy and Girl into Person."""

from dataclasses import replace

import numpy as np

from dino_extend.data.annotations import Annotations, Boxes, Category, Picture
from dino_extend.evaluation.matching import overlaps

PERSON = "Person"
KINDS_OF_PERSON = ("Man", "Woman", "Boy", "Girl")
SAME_PERSON_IOU = 0.7


def merge_people(annotations: Annotations) -> Annotations:
    """The boxes must be in the order of their pictures. The four categories stay listed, with no boxes."""
    categories = list(annotations.categories)
    if PERSON not in (category.name for category in categories):
        categories.append(Category(len(categories) + 1, PERSON))
    names = [category.name for category in categories]
    person = names.index(PERSON)
    people = {index for index, name in enumerate(names) if name in (PERSON, *KINDS_OF_PERSON)}

    boxes = annotations.boxes
    is_person, kept = np.isin(boxes.categories, list(people)), np.ones(len(boxes), dtype=bool)
    starts = np.searchsorted(boxes.pictures, np.arange(len(annotations.pictures) + 1))
    pictures = []
    for picture, start, end in zip(annotations.pictures, starts[:-1], starts[1:], strict=True):
        own = start + np.flatnonzero(is_person[start:end])
        kept[own[_repeats(boxes.select(own), person)]] = False
        pictures.append(_with_person_verdict(picture, set(boxes.categories[own].tolist()), people, person))
    merged = replace(boxes, categories=np.where(is_person, person, boxes.categories)).select(kept)
    return replace(annotations, categories=categories, pictures=pictures, boxes=merged)


def _with_person_verdict(picture: Picture, boxed: set[int], people: set[int], person: int) -> Picture:
    """Only Person's own verdict covers everybody: a verified Man says nothing of the women, present or absent."""
    seen = boxed | (people & set(picture.not_exhaustive))
    is_absent = not seen and person in (picture.absent or ())
    is_partial = bool(seen) and (person not in boxed or person in picture.not_exhaustive)
    absent = [category for category in picture.absent or () if category not in people] + [person] * is_absent
    partial = [category for category in picture.not_exhaustive if category not in people] + [person] * is_partial
    return replace(picture, absent=tuple(absent), not_exhaustive=tuple(partial))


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
