"""Finding the input size that suits a trained detector, by running it on a few images at a few sizes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dino_extend.core.classes import is_background
from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import counted
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.metrics import mean_of_measured, points, score

Detect = Callable[[Sequence[Path], Preprocessing], list[Detections]]

SAMPLE_SIZE = 6
SCREENING_SIZE = 3  # the images that try every coarse size; most probes end there
SHORT_SIDES = (48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 544, 640, 800, 960, 1152)
COARSE_SIDES = (64, 128, 256, 448)
STEP = 1.4  # from the size in question to the next that is screened

PLATEAU = 0.9  # of the best value. Sizes above it cannot be told apart on so few images
MIN_AP = 0.15
AP_MARGIN = 0.05
MIN_BOXES = 5
COUNTED_SCORE = 0.3
# Out of its domain, a model's false positives reach 0.6 too, at some size.
CONFIDENT, MIN_CONFIDENT = 0.65, 5
CONFIDENCE_MARGIN = 0.25  # of the higher value


@dataclass(frozen=True)
class SizeProbe:
    best: Preprocessing  # `start` itself, unless another size is clearly better
    start: Preprocessing
    values: tuple[float, float]  # at `best` and at `start`
    by_ap: bool  # else by confidence
    images: int

    def __str__(self) -> str:
        best, start = (points(value) if self.by_ap else f"{value:.1f}" for value in self.values)
        measure = "the old classes' AP" if self.by_ap else "the model's summed confidence"
        text = f"on {counted(self.images, 'image')}, {measure} is {best} at {_name(self.best)}"
        if self.best == self.start:
            return f"{text}, and no size tried is clearly better"
        return f"{text}, and {start} at {_name(self.start)}"


def _name(size: Preprocessing) -> str:
    return size.size_text if size.stretch_to else f"short side {size.short_side}"


def probe_size(
    detect: Detect, sets: Sequence[ImageSet], classes: Sequence[str], class_ids: Sequence[int], start: Preprocessing
) -> SizeProbe | None:
    """Whether another size suits the model's `class_ids` clearly better than `start`. None if the images cannot tell.

    The measure is AP on the first of `sets` that has boxes of those classes. Failing that, it is the model's confidence
    on the first other one that shows them.
    """
    class_ids = [class_id for class_id in class_ids if not is_background(classes[class_id])]
    samples = [_sample(images, class_ids) for images in sets if len(images)]
    labelled = [sample for sample in samples if sample.box_counts()[class_ids].sum() >= MIN_BOXES]
    others = [sample for sample in samples if not any(sample is each for each in labelled)]
    for sample, by_ap in [*((each, True) for each in labelled[:1]), *((each, False) for each in others[:2])]:
        with suppress(DinoExtendError):  # such as too little memory; the task itself may still fit
            if probe := _Trials(detect, sample, classes, class_ids, by_ap).probe(start):
                return probe
    return None


def _sample(images: ImageSet, class_ids: Sequence[int]) -> ImageSet:
    """Those with the most classes to find, and otherwise at random, since consecutive ones often show one scene."""
    owners = images.owners()
    shown = np.zeros(images.coverage.shape, dtype=bool)
    shown[owners[~images.crowd], images.class_ids[~images.crowd]] = True
    shuffled = np.random.default_rng(0).permutation(len(images))
    return images.select(shuffled[np.argsort(-shown[shuffled][:, class_ids].sum(1), kind="stable")][:SAMPLE_SIZE])


@dataclass(frozen=True)
class _Trials:
    detect: Detect
    images: ImageSet
    classes: Sequence[str]
    class_ids: Sequence[int]
    by_ap: bool
    _found: dict[Preprocessing, list[Detections]] = field(default_factory=dict)

    def probe(self, start: Preprocessing) -> SizeProbe | None:
        count = min(SCREENING_SIZE, len(self.images))
        sizes = [start, *map(start.with_short_side, _coarse_sides(start))]
        best = max(sizes, key=lambda size: self._value(size, count))
        if not self._is_evidence(best, count) and (self.by_ap or not self._value(best, count)):
            return None
        if self._is_better(best, start, count):
            best = self._refined(best)
            count = len(self._found[start])  # a far larger size is slow, and has lost already
        if not self._is_evidence(best, count) and not self._is_evidence(best, len(self.images)):
            return None
        if not self._is_better(best, start, count):
            best = start
        elif self._value(start, count) > self._value(best, count) / 2:  # a close call takes every image
            count = len(self.images)
            best = best if self._is_better(best, start, count) else start
        return SizeProbe(best, start, (self._value(best, count), self._value(start, count)), self.by_ap, count)

    def _refined(self, rough: Preprocessing) -> Preprocessing:
        """The middle of the sizes that do about equally well, as a model is trained at scales around its own."""
        first = min(range(len(SHORT_SIDES)), key=lambda place: abs(math.log(SHORT_SIDES[place] / rough.short_side)))
        values: dict[int, float] = {}
        waiting = {first}
        while waiting:
            for place in waiting:
                values[place] = self._value(rough.with_short_side(SHORT_SIDES[place]), len(self.images))
            plateau = sorted(place for place, value in values.items() if value > PLATEAU * max(values.values()))
            around = {place + step for place in plateau for step in (-1, 1)}
            waiting = around.intersection(range(len(SHORT_SIDES))) - values.keys()
        # Of two middle sizes, AP can choose. Confidence tends to peak a little below the trained size.
        middle = plateau[(len(plateau) - self.by_ap) // 2 : len(plateau) // 2 + 1]
        return rough.with_short_side(SHORT_SIDES[max(middle, key=values.__getitem__, default=first)])

    def _detections(self, size: Preprocessing, count: int) -> list[Detections]:
        found = self._found.setdefault(size, [])
        if paths := self.images.paths()[len(found) : count]:
            found += [each.of_classes(self.class_ids) for each in self.detect(paths, size)]
        return found[:count]

    def _value(self, size: Preprocessing, count: int) -> float:
        """On the first `count` images."""
        found = self._detections(size, count)
        if not self.by_ap:
            return float(sum((each.scores - COUNTED_SCORE).clip(0).sum() for each in found))
        per_class = score(self.images.select(range(count)), found, self.classes).per_class
        return mean_of_measured(per_class[class_id].ap for class_id in self.class_ids) or 0.0

    def _is_evidence(self, size: Preprocessing, count: int) -> bool:
        if self.by_ap:
            return self._value(size, count) >= MIN_AP
        return sum(len(each.above(CONFIDENT)) for each in self._detections(size, count)) >= MIN_CONFIDENT

    def _is_better(self, size: Preprocessing, other: Preprocessing, count: int) -> bool:
        value = self._value(size, count)
        return value - self._value(other, count) > (AP_MARGIN if self.by_ap else CONFIDENCE_MARGIN * value)


def _coarse_sides(start: Preprocessing) -> list[int]:
    """Smaller sizes cost little. One larger size shows whether it pays to go on upwards."""
    own = min(start.stretch_to or [start.short_side])
    smaller = [side for side in COARSE_SIDES if side * math.sqrt(STEP) < own]
    return [*smaller, round(own * STEP)] if own < Preprocessing.short_side else smaller
