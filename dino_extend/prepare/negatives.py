"""A source with no boxes at all, which is how people add images that hold no object."""

from collections.abc import Sequence

import numpy as np

from dino_extend.core.classes import is_background, quoted
from dino_extend.core.findings import Findings, counted
from dino_extend.data.image_set import Coverage
from dino_extend.data.source import Source
from dino_extend.prepare.alignment import Aligned

MAX_NAMES_PRINTED = 20


def holds_negatives(source: Source) -> bool:
    """Replay images need no labels, so there the lack of boxes says nothing."""
    is_boxless = bool(source.annotations.images) and not source.boxed_categories
    return is_boxless and source.role != "replay" and source.spec.labelled_classes is None


def with_negatives(aligned: Aligned, classes: Sequence[str], findings: Findings) -> Aligned:
    """Left unlabelled, such images would teach the teacher's false positives as objects.

    An image that says for itself which classes were checked, as in LVIS and FiftyOne, keeps that.
    """
    if not holds_negatives(aligned.source):
        return aligned
    annotations, coverage = aligned.source.annotations, aligned.images.coverage.copy()
    silent = np.array([image.absent is None for image in annotations.images])
    coverage[silent[:, None] & (coverage == Coverage.UNLABELLED)] = Coverage.COMPLETE
    if silent.any():
        findings.note(
            "negatives",
            f"{annotations.origin} has no boxes, so no class is taken to appear in its {counted(silent.sum(), 'image')}"
            ". If some classes may, list the others as labelled_classes of that source. Images that were never "
            "labelled belong in train.retention.replay_sources.",
        )
    if unchecked := sum(image.absent == () for image in annotations.images):
        names = [name for name in classes if not is_background(name)]
        findings.warn(
            "negatives",
            f"{annotations.origin} has no boxes, and {counted(unchecked, 'image')} marked as not checked for any "
            "class. To use them as negatives, add to that source the classes that they lack:",
            [f"labelled_classes: [{quoted(names[:MAX_NAMES_PRINTED])}{', ...' * (len(names) > MAX_NAMES_PRINTED)}]"],
        )
    return aligned.with_coverage(coverage)
