"""What an nvinfer config does to a model's input, and to its detections."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dino_extend.core.classes import find_class, is_background, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.deploy.metadata import Size, size_text
from dino_extend.deploy.nvinfer import NvinferConfig, read_labels
from dino_extend.deploy.verification.bench import Bench, Columns, Pipeline, numbers
from dino_extend.deploy.verification.gap import Cause, Trial

Suspects = Iterator[tuple[Cause, Pipeline]]

_RESIZE = "Export with export.input_width and input_height {}, or train at the deployed size."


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
    placed = {class_id: column for class_id, column in enumerate(columns) if column is not None}
    objects = {class_id: column for class_id, column in placed.items() if not is_background(classes[class_id])}
    return [*_discarded(config, classes, objects), *_topk(config, objects), *_labels(config, classes, objects)]


def _discarded(config: NvinferConfig, classes: Sequence[str], columns: dict[int, int]) -> Iterator[Effect]:
    def without(class_ids: list[int], factor: str, why: str, fix: str) -> Effect:
        cause = Cause(
            "class order",
            factor,
            f"{why}: {short_list([classes[class_id] for class_id in class_ids])}.",
            fix,
            fatal=True,
        )
        return Effect(cause, lambda found: found[~np.isin(found.labels, class_ids)])

    count = config.class_count
    if count is not None and (class_ids := [class_id for class_id, column in columns.items() if column >= count]):
        why = f"num-detected-classes is {count}, so nvinfer discards the later classes"
        yield without(class_ids, "num-detected-classes", why, f"Set it to {max(columns.values()) + 1}.")
    if config.discards_class_zero and (class_ids := [class_id for class_id, column in columns.items() if column == 0]):
        fix = "Use `dino-extend export`, which adds a background column."
        yield without(class_ids, "class 0", "TAO's parser discards class 0, and here that is a real one", fix)


def _topk(config: NvinferConfig, columns: dict[int, int]) -> Iterator[Effect]:
    limits = {
        class_id: limit for class_id, column in columns.items() if (limit := config.limit(column)).topk is not None
    }

    def cut(found: Detections) -> Detections:
        """The threshold is the user's own choice, so only what passes it can be lost to topk."""
        kept = np.ones(len(found), dtype=bool)
        for class_id, limit in limits.items():
            beyond = np.flatnonzero(found.labels == class_id)[limit.topk :]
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
    for class_id, column in columns.items():
        label = labels[column] if column < len(labels) else None
        other = None if label is None else find_class(classes, label)
        if label is None or (other is None and is_background(label)):
            del shown[class_id]
            mistakes.append(f"{classes[class_id]} is shown as {label or 'nothing'}")
        elif other is None:
            renamed.append(f"{classes[class_id]} as {label}")
        elif other != class_id:
            shown[class_id] = other
            mistakes.append(f"{classes[class_id]} is shown as {label}")
    if renamed:
        notice(f"{config.labels_file} shows {short_list(renamed)}. These are taken to be the same classes.")
    if mistakes:
        fix = "List one name per line from column 0, with the background; TAO's classmap starts at 1 and does not fit."
        cause = Cause("class order", "labels", f"By {config.labels_file}, {short_list(mistakes, 6)}.", fix, fatal=True)
        yield Effect(cause, partial(Detections.renumbered, mapping=shown))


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
