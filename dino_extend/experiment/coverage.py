"""Which classes each picture is labelled for."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dino_extend.classes import is_background
from dino_extend.data.annotations import Annotations, Picture
from dino_extend.data.image_set import Coverage
from dino_extend.data.source import Source


def coverage_of(
    source: Source,
    rows: Sequence[int | None],
    classes: Sequence[str],
    labelled: Sequence[int] | None,
    incomplete: Sequence[int],
) -> np.ndarray:
    """(pictures, classes) Coverage. `rows` has one entry a category; the last two are the rows that the spec names."""
    annotations = source.annotations
    with_boxes = [row for row, count in zip(rows, annotations.box_counts, strict=True) if count and row is not None]
    by_source = _levels(len(classes), with_boxes if labelled is None else labelled, incomplete)
    coverage = np.tile(by_source, (len(annotations.pictures), 1))

    # Where a picture lists the classes found absent, as in LVIS, nobody looked for those that it does not mention.
    itemised = np.array([picture.absent is not None for picture in annotations.pictures], dtype=bool)
    coverage[itemised] = _levels(len(classes), labelled or [], incomplete)

    box_rows = row_array(rows)[annotations.boxes.categories]
    pictures, box_rows = annotations.boxes.pictures[box_rows >= 0], box_rows[box_rows >= 0]
    checked = itemised[pictures] & ~np.isin(box_rows, incomplete)
    at_least = np.where(checked, Coverage.COMPLETE, Coverage.INCOMPLETE)
    coverage[pictures, box_rows] = np.maximum(coverage[pictures, box_rows], at_least)

    categories_of_row = Counter(rows)
    for index, picture in enumerate(annotations.pictures):
        if picture.absent or picture.not_exhaustive:
            _apply_statements(coverage[index], picture, rows, categories_of_row)
    if annotations.format == "fiftyone":
        _doubt_merged_rows(coverage, annotations, rows, labelled or [])
    coverage[:, [row for row, name in enumerate(classes) if is_background(name)]] = Coverage.COMPLETE
    return coverage


def row_array(rows: Sequence[int | None]) -> np.ndarray:
    """-1 stands for no row."""
    return np.array([-1 if row is None else row for row in rows], dtype=np.int64)


def _levels(count: int, complete: Sequence[int], incomplete: Sequence[int]) -> np.ndarray:
    levels = np.full(count, Coverage.UNLABELLED, dtype=np.uint8)
    levels[list(complete)] = Coverage.COMPLETE
    levels[list(incomplete)] = Coverage.INCOMPLETE
    return levels


def _doubt_merged_rows(
    coverage: np.ndarray, annotations: Annotations, rows: Sequence[int | None], labelled: Sequence[int]
) -> None:
    """With aliases, a verified Man says nothing of the women, so his box alone does not make Person complete."""
    pictures, boxes = annotations.pictures, annotations.boxes
    for row in {row for row, count in Counter(rows).items() if row is not None and count > 1} - set(labelled):
        verified = np.ones(len(pictures), dtype=bool)
        for category in np.flatnonzero(row_array(rows) == row).tolist():
            known = np.array([one.absent is None or category in one.absent for one in pictures], dtype=bool)
            known[boxes.pictures[boxes.categories == category]] = True
            verified &= known
        coverage[~verified, row] = np.minimum(coverage[~verified, row], Coverage.INCOMPLETE)


def _apply_statements(
    levels: np.ndarray, picture: Picture, rows: Sequence[int | None], categories_of_row: Counter[int | None]
) -> None:
    # With aliases, "no Man here" does not yet mean "no Person here".
    for row, count in Counter(rows[category] for category in picture.absent or ()).items():
        if row is not None and count == categories_of_row[row]:
            levels[row] = Coverage.COMPLETE
    for category in picture.not_exhaustive:
        if (row := rows[category]) is not None:
            levels[row] = Coverage.INCOMPLETE
