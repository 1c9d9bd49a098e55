"""What an nvinfer config does to a model's input, and to its detections."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dino_extend.classes import find_row, is_background, short_list
from dino_extend.deploy.interface import Size
from dino_extend.deploy.nvinfer_reading import NvinferConfig, read_labels
from dino_extend.deploy.verification.bench import Columns
from dino_extend.deploy.verification.causes import Cause
from dino_extend.deploy.verification.pipeline import Pipeline
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.detections import Detections
from dino_extend.messages import notice


@dataclass(frozen=True)
class Effect:
    """Something that happens to the detections after the model."""

    cause: Cause
    apply: Callable[[Detections], Detections]


def pipeline_of(config: NvinferConfig, deployed: Pipeline, input_size: Size | None) -> Pipeline:
    size = config.size or input_size
    if size is None:
        raise DinoExtendError(f"The model takes any size, and {config.path} names none. Add infer-dims=3;H;W.")
    mean = tuple(offset / 255 for offset in (config.offsets[::-1] if config.bgr else config.offsets))
    preprocessing = replace(deployed.preprocessing, mean=mean, std=(1 / (255 * config.scale),) * 3, stretch_to=size)
    if not config.keeps_aspect:
        return Pipeline(preprocessing, config.bgr)
    return Pipeline(preprocessing, config.bgr, "centre" if config.pads_both_sides else "corner")


def wrong_size(config: NvinferConfig, input_size: Size | None) -> Cause | None:
    if config.size is None or input_size in (None, config.size):
        return None
    given, taken = (f"3;{size[1]};{size[0]}" for size in (config.size, input_size) if size)
    problem = f"infer-dims is {given}, but the model takes only {taken}, so the checkpoint stood in for it."
    return Cause("preprocessing", "infer-dims", problem, f"Set infer-dims={taken}.", fatal=True)


def effects_of(config: NvinferConfig, classes: Sequence[str], columns: Columns) -> list[Effect]:
    """In the order in which they act."""
    placed = {row: column for row, column in enumerate(columns) if column is not None}
    objects = {row: column for row, column in placed.items() if not is_background(classes[row])}
    return [*_discarded(config, classes, objects), *_topk(config, objects), *_labels(config, classes, objects)]


def _discarded(config: NvinferConfig, classes: Sequence[str], columns: dict[int, int]) -> Iterator[Effect]:
    def without(rows: list[int], factor: str, why: str, fix: str) -> Effect:
        cause = Cause("class order", factor, f"{why}: {short_list([classes[row] for row in rows])}.", fix, fatal=True)
        return Effect(cause, lambda found: found[~np.isin(found.rows, rows)])

    count = config.class_count
    if count is not None and (rows := [row for row, column in columns.items() if column >= count]):
        why = f"num-detected-classes is {count}, so nvinfer discards the later classes"
        yield without(rows, "num-detected-classes", why, f"Set it to {max(columns.values()) + 1}.")
    if config.discards_class_zero and (rows := [row for row, column in columns.items() if column == 0]):
        fix = "Use `dino-extend export`, which adds a background column."
        yield without(rows, "class 0", "TAO's parser discards class 0, and here that is a real one", fix)


def _topk(config: NvinferConfig, columns: dict[int, int]) -> Iterator[Effect]:
    limits = {row: limit for row, column in columns.items() if (limit := config.limit(column)).topk is not None}

    def cut(found: Detections) -> Detections:
        """The threshold is the user's own choice, so only what passes it can be lost to topk."""
        kept = np.ones(len(found), dtype=bool)
        for row, limit in limits.items():
            beyond = np.flatnonzero(found.rows == row)[limit.topk :]
            kept[beyond] = not (found.scores[beyond] >= limit.threshold).any()
        return found[kept]

    if limits:
        problem = f"topk keeps only {min(limit.topk or 0 for limit in limits.values())} detections of a class."
        yield Effect(
            Cause("postprocessing", "topk", problem, "Raise topk to 200, the most that TAO's parser gives."), cut
        )


def _labels(config: NvinferConfig, classes: Sequence[str], columns: dict[int, int]) -> Iterator[Effect]:
    """A label that is no class of the checkpoint is taken for another name of its own class."""
    if config.labels_file is None:
        return
    labels = read_labels(config.labels_file)
    shown, mistakes, renamed = dict(enumerate(range(len(classes)))), [], []
    for row, column in columns.items():
        label = labels[column] if column < len(labels) else None
        other = None if label is None else find_row(classes, label)
        if label is None or (other is None and is_background(label)):
            del shown[row]
            mistakes.append(f"{classes[row]} is shown as {label or 'nothing'}")
        elif other is None:
            renamed.append(f"{classes[row]} as {label}")
        elif other != row:
            shown[row] = other
            mistakes.append(f"{classes[row]} is shown as {label}")
    if renamed:
        notice(f"{config.labels_file} shows {short_list(renamed)}. These are taken to be the same classes.")
    if mistakes:
        fix = "List one name a line from column 0, with the background; TAO's classmap starts at 1 and does not fit."
        cause = Cause("class order", "labels", f"By {config.labels_file}, {short_list(mistakes, 6)}.", fix, fatal=True)
        yield Effect(cause, partial(Detections.renumbered, new_rows=shown))
