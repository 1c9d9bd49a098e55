"""Which of a deployed model's columns holds which class: as it claims, and as its outputs show."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment

from dino_extend.classes import find_row, is_background, short_list
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.verification.bench import Columns, Output
from dino_extend.deploy.verification.causes import Cause
from dino_extend.evaluation.agreement import CONFIDENT

FEWEST_QUERIES = 3  # of each picture, confident or not
LOGIT_LIMIT = 15.0  # beyond it, all logits mean the same
CLEAR_GAIN = 0.5  # another column must halve the error, or noise would reorder the classes that are never seen


def claimed_columns(model: DeployedModel, classes: Sequence[str]) -> Columns:
    """By name if the file's names are the checkpoint's, else by position."""
    names = model.metadata.classes
    if all(name and (is_background(name) or find_row(classes, name) is not None) for name in names):
        return tuple(find_row(names, name) for name in classes)
    return positional_columns(model, classes)


def positional_columns(model: DeployedModel, classes: Sequence[str]) -> Columns:
    """As `export` lays them out."""
    count = len(model.classes)
    looks_added = count == len(classes) + 1 and not is_background(classes[0])
    shift = int(model.exported.added_background if model.exported else looks_added)
    return tuple(row + shift if row + shift < count else None for row in range(len(classes)))


def fitted_columns(expected: Sequence[Output], found: Sequence[Output], claimed: Columns) -> Columns:
    """The columns that fit the reference's rows best, for queries with the same boxes. `claimed` wins a close call."""
    wanted, given = [], []
    for one, other in zip(expected, found, strict=True):
        queries = _telling_queries(one)
        partners = torch.cdist(one.boxes[queries], other.boxes.nan_to_num(), p=1).argmin(1)
        wanted.append(one.logits[queries])
        given.append(other.logits[partners].nan_to_num())
    rows, columns = (torch.cat(parts).clamp(-LOGIT_LIMIT, LOGIT_LIMIT).T for parts in (wanted, given))
    costs = torch.cdist(rows, columns, p=1) + 1e-3  # (rows, columns); never 0, so that the discount always counts
    for row, column in enumerate(claimed):
        if column is not None:
            costs[row, column] *= CLEAR_GAIN
    chosen = dict(zip(*(part.tolist() for part in linear_sum_assignment(costs.numpy())), strict=True))
    return tuple(chosen.get(row) for row in range(len(claimed)))


def typical_error(expected: Sequence[Output], found: Sequence[Output], columns: Columns) -> float:
    """The median distance of a telling query from its nearest match, in scores and in boxes."""
    errors, rows = [], [row for row, column in enumerate(columns) if column is not None]
    for one, other in zip(expected, found, strict=True):
        if other.logits.isnan().any() or not other.boxes.isfinite().all():
            return torch.inf
        wanted = torch.cat([one.logits[:, rows].sigmoid(), one.boxes], 1)[_telling_queries(one)]
        given = torch.cat([other.in_rows(columns)[:, rows].sigmoid(), other.boxes], 1)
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


def _telling_queries(output: Output) -> torch.Tensor:
    """Weak queries are left out, since a swap of tied proposals changes them freely."""
    scores = output.logits.amax(1).sigmoid()
    return scores.topk(min(len(scores), max(FEWEST_QUERIES, int((scores >= CONFIDENT).sum())))).indices
