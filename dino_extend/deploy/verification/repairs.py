"""Looks for the input and the order of columns under which a deployed model answers as it should."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dino_extend.deploy.parity import TOLERANCE
from dino_extend.deploy.verification.bench import Bench, Output, Setup
from dino_extend.deploy.verification.causes import Cause, Trial
from dino_extend.deploy.verification.columns import fitted_columns, misplaced, typical_error
from dino_extend.deploy.verification.pipeline import Pipeline, numbers
from dino_extend.preprocessing import Preprocessing

SCREENED = 2  # pictures on which each other input is tried
CLEAR_GAIN = 3  # times smaller that another input must make the error

_IMAGENET = Preprocessing()
_COMMON_INPUTS = {
    ((0.0,) * 3, (1 / 255,) * 3): "pixels from 0 to 255",
    ((0.0,) * 3, (1.0,) * 3): "pixels from 0 to 1",
    ((0.5,) * 3, (0.5,) * 3): "pixels from -1 to 1",
    (_IMAGENET.mean, (1 / 255,) * 3): "pixels from 0 to 255 less ImageNet's mean",
    (_IMAGENET.mean, (0.224,) * 3): "ImageNet's mean and one deviation",
    (_IMAGENET.mean, _IMAGENET.std): "ImageNet's normalisation",
}
_FEED = "Feed it that, or export the checkpoint again, which gives a graph that takes what training gave."


def find_repair(
    bench: Bench, deployed: Setup, expected: Sequence[Output], pictures: Sequence[int], limit: float
) -> Setup | None:
    """`deployed`, changed so that its typical error from `expected` is within `limit`."""
    errors = {}
    for pipeline in _inputs(deployed.pipeline):
        _, errors[pipeline] = _fit(
            bench, replace(deployed, pipeline=pipeline), expected[:SCREENED], pictures[:SCREENED]
        )
        if errors[pipeline] <= TOLERANCE / 10:
            break
    best = min(errors, key=errors.__getitem__)
    is_better = CLEAR_GAIN * errors[best] < errors[deployed.pipeline]
    repaired, error = _fit(bench, replace(deployed, pipeline=best) if is_better else deployed, expected, pictures)
    return repaired if error <= limit else None


def score_repair(bench: Bench, deployed: Setup, repaired: Setup) -> list[Trial]:
    """What each part of the repair is worth: it alone is undone."""
    given, wanted = deployed.pipeline.preprocessing, repaired.pipeline.preprocessing
    undone = []
    if repaired.pipeline.bgr != deployed.pipeline.bgr:
        problem = "The graph expects blue, green, red: fed in that order, it agrees with the checkpoint."
        as_rgb = replace(repaired.pipeline, bgr=deployed.pipeline.bgr)
        undone.append((Cause("preprocessing", "BGR", problem, _FEED, fatal=True), replace(repaired, pipeline=as_rgb)))
    if wanted != given:
        problem = (
            f"The graph expects {_COMMON_INPUTS[wanted.mean, wanted.std]} (mean {numbers(wanted.mean)}; deviations "
            f"{numbers(wanted.std)}): fed those, it agrees with the checkpoint."
        )
        as_given = replace(repaired, pipeline=repaired.pipeline.normalising(given.mean, given.std))
        undone.append((Cause("preprocessing", "mean and deviation", problem, _FEED), as_given))
    if cause := misplaced(bench.classes, deployed.columns, repaired.columns):
        undone.append((cause, replace(repaired, columns=deployed.columns)))
    return [Trial(cause, bench.gap(repaired, setup, bench.sample)) for cause, setup in undone]


def _inputs(given: Pipeline) -> Iterator[Pipeline]:
    for pipeline in dict.fromkeys([given, *(given.normalising(*each) for each in _COMMON_INPUTS)]):
        yield pipeline
        yield replace(pipeline, bgr=not pipeline.bgr)


def _fit(bench: Bench, setup: Setup, expected: Sequence[Output], pictures: Sequence[int]) -> tuple[Setup, float]:
    found = list(bench.outputs(setup, pictures))
    columns = fitted_columns(expected, found, setup.columns)
    return replace(setup, columns=columns), typical_error(expected, found, columns)
