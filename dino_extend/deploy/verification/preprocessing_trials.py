"""What each difference from training's preprocessing costs the reference, with everything else as in training."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dino_extend.deploy.metadata import Size, size_text
from dino_extend.deploy.verification.bench import Bench, Pipeline, numbers
from dino_extend.deploy.verification.gap import Cause, Trial

Suspects = Iterator[tuple[Cause, Pipeline]]

_RESIZE = "Export with export.input_width and input_height {}, or train at the deployed size."


def score_geometry(bench: Bench, pipeline: Pipeline) -> list[Trial]:
    return _scored(bench, _geometry(bench.reference.pipeline, pipeline, bench.sizes), rough=True)


def score_colours(bench: Bench, pipeline: Pipeline) -> list[Trial]:
    return _scored(bench, _colours(bench.reference.pipeline, pipeline), rough=False)


def _scored(bench: Bench, suspects: Suspects, *, rough: bool) -> list[Trial]:
    return [
        Trial(cause, bench.gap(bench.reference, replace(bench.reference, pipeline=changed), bench.sample, rough=rough))
        for cause, changed in suspects
    ]


def _geometry(trained: Pipeline, deployed: Pipeline, sizes: list[Size]) -> Suspects:
    resized = replace(trained, area_like=deployed)
    if size := _most_changed(trained, resized, sizes):
        problem = _seen_at(size, trained, deployed, "is seen at")
        yield Cause("preprocessing", "size", problem, _RESIZE.format("near the checkpoint's size")), resized
    reshaped = replace(deployed.coloured_as(trained), area_like=trained)
    if not (size := _most_changed(trained, reshaped, sizes)):
        return
    fix = _RESIZE.format("in the images' own proportions")
    if deployed.padding:
        problem = _seen_at(size, trained, deployed, "is padded with black, which the graph cannot mask, to")
        yield Cause("preprocessing", "pad", problem, f"Set maintain-aspect-ratio=0. {fix}"), reshaped
    else:
        yield Cause("preprocessing", "stretch", _seen_at(size, trained, deployed, "is stretched to"), fix), reshaped


def _most_changed(trained: Pipeline, changed: Pipeline, sizes: list[Size]) -> Size | None:
    def change(size: Size) -> int:
        return int(np.abs(np.subtract(trained.layout(size), changed.layout(size))).max())

    return max(filter(change, sizes), key=change, default=None)


def _seen_at(size: Size, trained: Pipeline, deployed: Pipeline, how: str) -> str:
    original, given, wanted = map(size_text, (size, deployed.layout(size).canvas, trained.layout(size).canvas))
    return f"An image of {original} {how} {given}, where the checkpoint sees it at {wanted}."


def _colours(trained: Pipeline, deployed: Pipeline) -> Suspects:
    wanted, given = trained.preprocessing, deployed.preprocessing
    if deployed.bgr:
        problem = "The channels arrive as blue, green, red, and the model was trained on red, green, blue."
        fix = "Set model-color-format=0, with offsets in the order red, green, blue."
        yield Cause("preprocessing", "BGR", problem, fix, fatal=True), replace(trained, bgr=True)
    if not np.allclose(given.mean, wanted.mean, atol=1e-4):
        problem = f"The mean is {numbers(given.mean)}, and training's was {numbers(wanted.mean)}."
        offsets = ";".join(f"{255 * value:g}" for value in wanted.mean)
        fix = f"Use training's in dataset.augmentation.input_mean; for nvinfer that is offsets={offsets}."
        yield Cause("preprocessing", "mean", problem, fix), trained.normalising(given.mean, wanted.std)
    if not np.allclose(given.std, wanted.std, atol=1e-4):
        problem = f"The std is {numbers(given.std)}, and training's was {numbers(wanted.std)}."
        nearest = f"net-scale-factor={1 / (255 * np.mean(wanted.std)):.6g}"
        fix = f"Use training's in dataset.augmentation.input_std; the nearest for nvinfer is {nearest}."
        yield Cause("preprocessing", "deviation", problem, fix), trained.normalising(wanted.mean, given.std)
