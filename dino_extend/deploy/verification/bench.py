"""Runs models on chosen pictures, and never the same experiment twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.deploy.interface import Size
from dino_extend.deploy.metadata import QuerySet
from dino_extend.deploy.runtime import DeployedModel, one_set, select_best
from dino_extend.deploy.samples import spread
from dino_extend.deploy.verification.gap import Gap, measure_gap
from dino_extend.deploy.verification.pipeline import Pipeline
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.predict import input_device, with_progress
from dino_extend.model import Detector
from dino_extend.model.detector import FILLER_LOGIT, DetectorOutput

SAMPLE = 32  # pictures on which one factor is scored

Columns = tuple[int | None, ...]  # for each of the reference's rows, the column that is taken for it


@dataclass(frozen=True)
class Setup:
    """A model, and how it is fed and read."""

    model: Detector | DeployedModel
    pipeline: Pipeline
    columns: Columns


class Output(NamedTuple):
    """For one picture."""

    logits: Tensor  # (queries, columns)
    boxes: Tensor  # (queries, 4) centres and sides in 0..1 of the picture
    size: Size  # of the original

    def in_rows(self, columns: Columns) -> Tensor:
        """(queries, rows) logits. NaN counts as no detection."""
        logits = torch.nn.functional.pad(self.logits.nan_to_num(FILLER_LOGIT), (0, 1), value=FILLER_LOGIT)
        return logits[:, [-1 if column is None else column for column in columns]]


@dataclass
class Bench:
    images: ImageSet
    classes: list[str]
    reference: Setup
    query_sets: tuple[QuerySet, ...]  # the reference's, in its rows
    count: int  # detections kept for each set
    _found: dict[Setup, dict[int, Detections]] = field(default_factory=dict)

    @property
    def everything(self) -> list[int]:
        return list(range(len(self.images)))

    @property
    def sample(self) -> list[int]:
        return spread(len(self.images), SAMPLE)

    @property
    def sizes(self) -> list[Size]:
        """Those that the pictures come in."""
        return sorted({(width, height) for width, height in self.images.sizes.tolist()})

    def sized_as(self, pipeline: Pipeline) -> "Bench":
        """With a reference that sees the pictures at the size that `pipeline` gives them. Results are shared."""
        own = self.reference.pipeline
        if all(pipeline.layout(size) == own.layout(size) for size in self.sizes):
            return self
        return replace(self, reference=replace(self.reference, pipeline=pipeline.coloured_as(own)))

    def detections(self, setup: Setup, pictures: Sequence[int], progress: str | None = None) -> list[Detections]:
        found = self._found.setdefault(setup, {})
        lacking = [picture for picture in pictures if picture not in found]
        for picture, output in zip(lacking, self.outputs(setup, lacking, progress), strict=True):
            found[picture] = self._select(output, setup.columns)
        return [found[picture] for picture in pictures]

    def gap(
        self, expected: Setup, found: Setup | Sequence[Detections], pictures: Sequence[int], *, rough: bool = False
    ) -> Gap:
        before = self.detections(expected, pictures, "Running the reference")
        after = self.detections(found, pictures, "Running an experiment") if isinstance(found, Setup) else found
        return measure_gap(self.images.select(pictures), self.classes, before, after, rough=rough)

    def tensor(self, pipeline: Pipeline, picture: int) -> Tensor:
        return pipeline(open_image(self.images.path(picture)))

    def outputs(
        self, setup: Setup, pictures: Sequence[int], progress: str | None = None, batch_size: int | None = None
    ) -> Iterator[Output]:
        limit = batch_size or getattr(setup.model, "batch_size", 1)
        chunks = [pictures[start : start + limit] for start in range(0, len(pictures), limit)]
        for chunk in with_progress(chunks, progress):
            opened = [open_image(self.images.path(picture)) for picture in chunk]
            for _, group in groupby(opened, lambda image: setup.pipeline.layout(image.size).canvas):
                alike = list(group)
                with torch.no_grad():
                    batch = torch.stack([setup.pipeline(image) for image in alike])
                    output = setup.model(batch.to(input_device(setup.model)))
                for image, logits, boxes in zip(alike, *(part.cpu() for part in output), strict=False):
                    yield Output(logits, setup.pipeline.without_padding(boxes, image.size), image.size)

    def _select(self, output: Output, columns: Columns) -> Detections:
        queries = len(output.boxes)
        fits = sum(each.size for each in self.query_sets) == queries
        sets = self.query_sets if fits else one_set(queries, len(self.classes))
        batch = DetectorOutput(output.in_rows(columns)[None], output.boxes[None])
        scores, rows, boxes = (part[0] for part in select_best(batch, sets, self.count))
        pixels = boxes.nan_to_num().clamp(0, 1) * torch.tensor(output.size * 2)
        return Detections(pixels.numpy(), scores.numpy(), rows.numpy())
