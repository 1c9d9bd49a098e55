"""Looks for the input and the order of columns under which a deployed model's outputs match the reference's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment

from dino_extend.core.classes import find_class, is_background, short_list
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.parity import TOLERANCE
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.verification.bench import Bench, Columns, Output, Pipeline, Setup, numbers
from dino_extend.deploy.verification.gap import Cause, Trial
from dino_extend.evaluation.agreement import CONFIDENT

MIN_QUERIES = 3  # per image, confident or not
LOGIT_LIMIT = 15.0  # beyond it, all logits mean the same
CLEAR_COLUMN_GAIN = 0.5  # another column must halve the error, or noise would reorder the classes that are never seen

SCREENED = 2  # images on which each other input is tried
CLEAR_GAIN = 3  # times smaller that another input must make the error

_IMAGENET = Preprocessing()
_COMMON_INPUTS = {
    ((0.0,) * 3, (1 / 255,) * 3): "pixels from 0 to 255",
    ((0.0,) * 3, (1.0,) * 3): "pixels from 0 to 1",
    ((0.5,) * 3, (0.5,) * 3): "pixels from -1 to 1",
    (_IMAGENET.mean, (1 / 255,) * 3): "pixels from 0 to 255 less ImageNet's mean",
    (_IMAGENET.mean, (0.224,) * 3): "ImageNet's mean and a single std",
    (_IMAGENET.mean, _IMAGENET.std): "ImageNet's normalisation",
}
_FEED = "Feed it that, or export the checkpoint again, which gives a graph that takes what training gave."


def claimed_columns(model: DeployedModel, classes: Sequence[str]) -> Columns:
    """By name if the file's names are the checkpoint's, else by position."""
    names = model.metadata.classes
    if all(name and (is_background(name) or find_class(classes, name) is not None) for name in names):
        return tuple(find_class(names, name) for name in classes)
    return positional_columns(model, classes)


def positional_columns(model: DeployedModel, classes: Sequence[str]) -> Columns:
    """As `export` lays them out."""
    count = len(model.classes)
    looks_added = count == len(classes) + 1 and not is_background(classes[0])
    shift = int(model.exported.added_background if model.exported else looks_added)
    return tuple(class_id + shift if class_id + shift < count else None for class_id in range(len(classes)))


def fitted_columns(expected: Sequence[Output], found: Sequence[Output], claimed: Columns) -> Columns:
    """The columns that fit the reference's classes best, for queries with the same boxes. `claimed` wins near-ties."""
    wanted, given = [], []
    for one, other in zip(expected, found, strict=True):
        queries = _top_queries(one)
        partners = torch.cdist(one.boxes[queries], other.boxes.nan_to_num(), p=1).argmin(1)
        wanted.append(one.logits[queries])
        given.append(other.logits[partners].nan_to_num())
    by_class, by_column = (torch.cat(parts).clamp(-LOGIT_LIMIT, LOGIT_LIMIT).T for parts in (wanted, given))
    costs = torch.cdist(by_class, by_column, p=1) + 1e-3  # never 0, so that the discount below always counts
    for class_id, column in enumerate(claimed):
        if column is not None:
            costs[class_id, column] *= CLEAR_COLUMN_GAIN
    chosen = dict(zip(*(part.tolist() for part in linear_sum_assignment(costs.numpy())), strict=True))
    return tuple(chosen.get(class_id) for class_id in range(len(claimed)))


def typical_error(expected: Sequence[Output], found: Sequence[Output], columns: Columns) -> float:
    """The median distance of a top query from its nearest match, in scores and in boxes."""
    errors, class_ids = [], [class_id for class_id, column in enumerate(columns) if column is not None]
    for one, other in zip(expected, found, strict=True):
        if other.logits.isnan().any() or not other.boxes.isfinite().all():
            return torch.inf
        wanted = torch.cat([one.logits[:, class_ids].sigmoid(), one.boxes], 1)[_top_queries(one)]
        given = torch.cat([other.by_class(columns)[:, class_ids].sigmoid(), other.boxes], 1)
        errors.append(torch.cdist(wanted, given, p=torch.inf).amin(1))
    return torch.cat(errors).median().item()


def misplaced(classes: Sequence[str], claimed: Columns, fitted: Columns) -> Cause | None:
    names = {column: name for name, column in zip(classes, claimed, strict=True)}
    moved = [
        (name, was, column)
        for name, was, column in zip(classes, claimed, fitted, strict=True)
        if column not in (was, None) and not is_background(name)
    ]
    if not moved:
        return None
    places = [f"{name} is in column {column} (read as {names.get(column, 'nothing')})" for name, _, column in moved]
    steps = {column - was for _, was, column in moved if was is not None and column is not None}
    factor = f"shifted by {steps.pop():+}" if len(steps) == 1 and len(moved) > 1 else "permuted"
    problem = f"{short_list(places, 6)}. Read in that order, the outputs agree."
    fix = "Export this checkpoint again, and use the labels that come with it."
    return Cause("class order", factor, problem, fix, fatal=True)


def lacking(classes: Sequence[str], columns: Columns) -> Cause | None:
    names = [name for name, column in zip(classes, columns, strict=True) if column is None and not is_background(name)]
    if not names:
        return None
    problem = f"The model has no column for {short_list(names)}."
    return Cause("class order", "missing class", problem, "Export this checkpoint, not an earlier one.", fatal=True)


def _top_queries(output: Output) -> torch.Tensor:
    """Low-scoring queries are left out, since a swap of tied proposals changes them freely."""
    scores = output.logits.amax(1).sigmoid()
    return scores.topk(min(len(scores), max(MIN_QUERIES, int((scores >= CONFIDENT).sum())))).indices


def find_repair(
    bench: Bench, deployed: Setup, expected: Sequence[Output], images: Sequence[int], limit: float
) -> Setup | None:
    """`deployed`, changed so that its typical error from `expected` is within `limit`."""
    errors = {}
    for pipeline in _inputs(deployed.pipeline):
        _, errors[pipeline] = _fit(bench, replace(deployed, pipeline=pipeline), expected[:SCREENED], images[:SCREENED])
        if errors[pipeline] <= TOLERANCE / 10:
            break
    best = min(errors, key=errors.__getitem__)
    is_better = CLEAR_GAIN * errors[best] < errors[deployed.pipeline]
    repaired, error = _fit(bench, replace(deployed, pipeline=best) if is_better else deployed, expected, images)
    return repaired if error <= limit else None


def score_repair(bench: Bench, deployed: Setup, repaired: Setup) -> list[Trial]:
    """Measures each part of the repair by undoing it alone."""
    given, wanted = deployed.pipeline.preprocessing, repaired.pipeline.preprocessing
    undone = []
    if repaired.pipeline.bgr != deployed.pipeline.bgr:
        problem = "The graph expects blue, green, red: fed in that order, it agrees with the checkpoint."
        as_rgb = replace(repaired.pipeline, bgr=deployed.pipeline.bgr)
        undone.append((Cause("preprocessing", "BGR", problem, _FEED, fatal=True), replace(repaired, pipeline=as_rgb)))
    if wanted != given:
        problem = (
            f"The graph expects {_COMMON_INPUTS[wanted.mean, wanted.std]} (mean {numbers(wanted.mean)}; std "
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


def _fit(bench: Bench, setup: Setup, expected: Sequence[Output], images: Sequence[int]) -> tuple[Setup, float]:
    found = list(bench.outputs(setup, images))
    columns = fitted_columns(expected, found, setup.columns)
    return replace(setup, columns=columns), typical_error(expected, found, columns)
