"""Runs models on chosen images under a given preprocessing, and caches their detections."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from dino_extend.core.detections import FILLER_LOGIT, Detections, DetectorOutput, QuerySet, select_top
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import with_progress
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.deploy.metadata import Size
from dino_extend.deploy.runtime import DeployedModel, one_set
from dino_extend.deploy.samples import spread
from dino_extend.deploy.verification.gap import Gap, measure_gap
from dino_extend.evaluation.predict import input_device
from dino_extend.models import Detector

SAMPLE = 32  # images on which one factor is scored

Columns = tuple[int | None, ...]  # by the reference's class id, the column that is read as that class


class Layout(NamedTuple):
    image: Size
    canvas: Size  # larger where there is padding


@dataclass(frozen=True)
class Pipeline:
    preprocessing: Preprocessing  # its mean and std are for red, green and blue, even with `bgr`
    bgr: bool = False
    padding: Literal["corner", "centre"] | None = None  # keep the shape within `stretch_to`, on black
    area_like: "Pipeline | None" = None  # scale to as many pixels as that one keeps, to tell size from shape

    def __call__(self, image: Image.Image) -> Tensor:
        layout = self.layout(image.size)
        canvas = Image.new("RGB", layout.canvas)
        canvas.paste(replace(self.preprocessing, stretch_to=layout.image).resize(image), self._corner(layout))
        tensor = self.preprocessing.normalise(canvas)
        return tensor.flip(0) if self.bgr else tensor

    def layout(self, size: Size) -> Layout:
        image = canvas = self.preprocessing.input_size(*size)
        if self.padding:
            (width, height), (max_width, max_height) = size, canvas
            fitted = min(max_width, max_height * width // height), min(max_height, max_width * height // width)
            image = _scaled(fitted, 1)
        if self.area_like is None:
            return Layout(image, canvas)
        scale = math.sqrt(math.prod(self.area_like.layout(size).image) / math.prod(image))
        return Layout(_scaled(image, scale), _scaled(canvas, scale))

    def without_padding(self, boxes: Tensor, size: Size) -> Tensor:
        """Centres and sides in 0..1 of the canvas become those in 0..1 of the image."""
        if not self.padding:
            return boxes
        layout = self.layout(size)
        pixels = boxes * torch.tensor(layout.canvas * 2) - torch.tensor([*self._corner(layout), 0, 0])
        return pixels / torch.tensor(layout.image * 2)

    def normalising(self, mean: tuple[float, ...], std: tuple[float, ...]) -> "Pipeline":
        return replace(self, preprocessing=replace(self.preprocessing, mean=mean, std=std))

    def coloured_as(self, other: "Pipeline") -> "Pipeline":
        return replace(self.normalising(other.preprocessing.mean, other.preprocessing.std), bgr=other.bgr)

    def _corner(self, layout: Layout) -> Size:
        if self.padding != "centre":
            return 0, 0
        return (layout.canvas[0] - layout.image[0]) // 2, (layout.canvas[1] - layout.image[1]) // 2


def numbers(values: tuple[float, ...]) -> str:
    """A mean or std as messages show them."""
    return ", ".join(f"{value:.3g}" for value in values)


def _scaled(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@dataclass(frozen=True)
class Setup:
    """A model, and how it is fed and read."""

    model: Detector | DeployedModel
    pipeline: Pipeline
    columns: Columns


class Output(NamedTuple):
    """For one image."""

    logits: Tensor  # (queries, columns)
    boxes: Tensor  # (queries, 4) centres and sides in 0..1 of the image
    size: Size  # of the original

    def by_class(self, columns: Columns) -> Tensor:
        """(queries, classes) logits. NaN counts as no detection."""
        logits = torch.nn.functional.pad(self.logits.nan_to_num(FILLER_LOGIT), (0, 1), value=FILLER_LOGIT)
        return logits[:, [-1 if column is None else column for column in columns]]


@dataclass
class Bench:
    images: ImageSet
    classes: list[str]
    reference: Setup
    query_sets: tuple[QuerySet, ...]  # the reference's, with its class ids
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
        """The distinct image sizes."""
        return sorted({(width, height) for width, height in self.images.sizes.tolist()})

    def sized_as(self, pipeline: Pipeline) -> "Bench":
        """With a reference that sees the images at the size that `pipeline` gives them. Results are shared."""
        own = self.reference.pipeline
        if all(pipeline.layout(size) == own.layout(size) for size in self.sizes):
            return self
        return replace(self, reference=replace(self.reference, pipeline=pipeline.coloured_as(own)))

    def detections(self, setup: Setup, images: Sequence[int], progress: str | None = None) -> list[Detections]:
        found = self._found.setdefault(setup, {})
        lacking = [image for image in images if image not in found]
        for image, output in zip(lacking, self.outputs(setup, lacking, progress), strict=True):
            found[image] = self._select(output, setup.columns)
        return [found[image] for image in images]

    def gap(
        self, expected: Setup, found: Setup | Sequence[Detections], images: Sequence[int], *, rough: bool = False
    ) -> Gap:
        before = self.detections(expected, images, "Running the reference")
        after = self.detections(found, images, "Running an experiment") if isinstance(found, Setup) else found
        return measure_gap(self.images.select(images), self.classes, before, after, rough=rough)

    def tensor(self, pipeline: Pipeline, image: int) -> Tensor:
        return pipeline(open_image(self.images.path(image), pipeline.preprocessing.deep_pixels))

    def outputs(
        self, setup: Setup, images: Sequence[int], progress: str | None = None, batch_size: int | None = None
    ) -> Iterator[Output]:
        limit = batch_size or getattr(setup.model, "batch_size", 1)
        chunks = [images[start : start + limit] for start in range(0, len(images), limit)]
        for chunk in with_progress(chunks, progress):
            opened = [open_image(self.images.path(index), setup.pipeline.preprocessing.deep_pixels) for index in chunk]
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
        batch = DetectorOutput(output.by_class(columns)[None], output.boxes[None])
        scores, class_ids, boxes = (part[0] for part in select_top(batch, sets, self.count))
        pixels = boxes.nan_to_num().clamp(0, 1) * torch.tensor(output.size * 2)
        return Detections(pixels.numpy(), scores.numpy(), class_ids.numpy())
