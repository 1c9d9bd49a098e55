"""Runs the model and the probes over the labelled images and the pool."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import printable
from dino_extend.core.progress import with_progress
from dino_extend.data.decisions import Decisions, NamedBox
from dino_extend.data.images import UnreadableImageError, probe_image
from dino_extend.evaluation.matching import overlaps
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU
from dino_extend.evaluation.mistakes import Box, Mistakes, find_mistakes
from dino_extend.evaluation.thresholds import MIN_BOXES
from dino_extend.models.add_ons.accurate.encoders import Features
from dino_extend.reviewing.contents import Contents, ToLabel
from dino_extend.reviewing.labelled import Labelled
from dino_extend.reviewing.pool import PoolImage
from dino_extend.reviewing.probes import Probes, detect
from dino_extend.reviewing.selection import choose, describe
from dino_extend.reviewing.subject import Subject
from dino_extend.reviewing.suspects import Suspect, find_suspects

PROBE = "a linear probe on the labelled images"
PROBE_THRESHOLD = 0.5
MAX_PROPOSALS = 100  # per image
LOWEST_PROPOSAL = 0.2  # of its class's threshold


def examine(
    subject: Subject,
    labelled: Labelled,
    pool: Sequence[PoolImage],
    earlier: Collection[Decisions],
    *,
    count: int,
    is_unseen: bool,
) -> Contents:
    """`count` images of the pool are chosen. What a person has decided `earlier` is not asked again."""
    images, classes = labelled.images, labelled.classes
    unseen = labelled.unseen_by(subject, is_all=is_unseen)
    own = _own_mistakes(subject, labelled, unseen)
    # An accurate add-on has just encoded the images that it was measured on.
    has_encoded = own is not None and any(
        config and not config.reads_base for config in map(subject.add_on_for, classes)
    )
    encoded = set(images.select(unseen).paths()) if has_encoded else set()
    quick, exact = subject.encoding(exact=False), subject.encoding(exact=True)

    def encode(path: Path) -> Features:
        return (exact if path in encoded else quick)(path)

    probes = Probes(quick.encoders, encode, subject.text(classes), images)
    found, shifts = probes.out_of_fold()
    readable = np.setdiff1d(range(len(images)), list(probes.unreadable))
    if not len(readable):
        raise DinoExtendError("None of the labelled images could be read. The warnings above give the reason for each.")
    halves = np.full(len(classes), PROBE_THRESHOLD)
    mistakes = own or find_mistakes(images.select(readable), [found[at] for at in readable], classes, halves)
    suspects = [one for one in find_suspects(images, found) if one.image not in probes.unreadable]
    proposes = all(map(subject.detects, classes))
    thresholds = subject.thresholds(classes) if proposes else halves
    to_label = _to_label(probes, shifts, pool, count, subject if proposes else None, classes, thresholds)
    return Contents(
        printable(subject.path),
        classes,
        images,
        labelled.digests,
        mistakes,
        "" if own else _why_probe(subject, classes),
        list(_undecided(suspects, labelled, earlier)),
        list(to_label),
        len(pool),
        printable(subject.path) if proposes else PROBE,
        thresholds,
    )


def _own_mistakes(subject: Subject, labelled: Labelled, unseen: np.ndarray) -> Mistakes | None:
    """None if the images that it has not seen hold too few of its objects."""
    images, thresholds = labelled.images.select(unseen), subject.thresholds(labelled.classes)
    boxes, total = (part.box_counts()[np.isfinite(thresholds)].sum() for part in (images, labelled.images))
    if not boxes or boxes < min(MIN_BOXES, total):
        return None
    results = subject.detect(images.paths(), labelled.classes, "Running the model")
    found = {at: one for at, one in enumerate(results) if isinstance(one, Detections)}  # the probes name the others
    return (
        find_mistakes(images.select(list(found)), list(found.values()), labelled.classes, thresholds) if found else None
    )


def _why_probe(subject: Subject, classes: Sequence[str]) -> str:
    detected = list(filter(subject.detects, classes))
    if not detected:
        return "The model has none of these classes, so a linear probe stands in for it."
    if all(map(subject.add_on_for, detected)):
        return "Too few of these images are new to the model to measure it, so a linear probe stands in for it."
    return (
        "The model may have trained on these images, so a linear probe stands in for it. If it did not, add --unseen."
    )


def _undecided(suspects: Sequence[Suspect], labelled: Labelled, earlier: Collection[Decisions]) -> Iterator[Suspect]:
    """Without those on a label that a person has kept or accepted, and on a box that they have rejected."""
    asked: dict[str, list[tuple[bool, NamedBox]]] = {}  # by digest: whether the box is a label now, and the box
    for image in (image for decisions in earlier for image in decisions.images):
        for one in image.decisions:
            box = one.proposal if one.accepted else one.label or one.proposal
            if box and one.accepted is not None:
                asked.setdefault(image.sha256, []).append((one.accepted or one.label is not None, box))

    def is_same(box: Box | None, other: NamedBox, least: float) -> bool:
        is_of_class = box is not None and labelled.classes[box.class_id] == other.name
        return bool(box and is_of_class and overlaps(np.array([box.corners]), np.array([other.box]))[0, 0] >= least)

    for suspect in suspects:
        if not any(
            is_same(suspect.label, box, 0.9)
            if is_label
            else not suspect.label and is_same(suspect.proposal, box, SAME_OBJECT_IOU)
            for is_label, box in asked.get(labelled.digests[suspect.image], ())
        ):
            yield suspect


def _to_label(
    probes: Probes,
    shifts: Mapping[int, float],
    pool: Sequence[PoolImage],
    count: int,
    proposer: Subject | None,
    classes: Sequence[str],
    thresholds: np.ndarray,
) -> Iterator[ToLabel]:
    """The probe chooses, so the model runs only on the chosen images. Without a `proposer`, the probe proposes too."""
    if not pool:
        return
    add_on, candidates = probes.fit(range(len(probes.images))), {}
    for image in with_progress(pool, "Scoring the pool"):
        try:
            candidates[image] = describe(add_on, probes.encode(image.path), shifts)
        except UnreadableImageError as error:
            warn(f"Skipped. {error}")
    readable = list(candidates)
    chosen = [readable[at] for at in choose(list(candidates.values()), count)]
    paths = [image.path for image in chosen]
    sizes = [probe_image(path)[0] for path in paths]
    own = (detect(add_on, probes.encode(path), size).shifted(shifts) for path, size in zip(paths, sizes, strict=True))
    for image, size, found in zip(chosen, sizes, proposer.propose(paths, classes) if proposer else own, strict=True):
        if isinstance(found, DinoExtendError):
            raise found
        has_area = (found.boxes[:, 2:] - found.boxes[:, :2]).min(1) >= 1
        kept = found[has_area & (found.scores >= LOWEST_PROPOSAL * thresholds[found.labels])][:MAX_PROPOSALS]
        yield ToLabel(image, size, candidates[image].doubt, kept)
