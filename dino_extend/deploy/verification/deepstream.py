"""What an nvinfer config does to a model's input, and to its detections."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dino_extend.core.classes import find_class, is_background, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.deploy import parser_library
from dino_extend.deploy.metadata import Size
from dino_extend.deploy.nvinfer import NvinferConfig, read_labels
from dino_extend.deploy.onnx_runtime import OnnxRuntime
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.verification.bench import Columns, Pipeline
from dino_extend.deploy.verification.gap import Cause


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


def misfits(config: NvinferConfig, model: DeployedModel) -> list[Cause]:
    """Settings that do not fit the model's input or outputs."""
    count = len(model.classes)
    causes = wrong_size(config, model.input_size), _wrong_library(config, count), _wrong_class_count(config, count)
    return list(filter(None, causes))


def wrong_size(config: NvinferConfig, input_size: Size | None) -> Cause | None:
    if config.size is None or input_size in (None, config.size):
        return None
    given, taken = (f"3;{size[1]};{size[0]}" for size in (config.size, input_size) if size)
    problem = f"infer-dims is {given}, but the model takes only {taken}, so the checkpoint stood in for it."
    return Cause("preprocessing", "infer-dims", problem, f"Set infer-dims={taken}.", fatal=True)


def _wrong_library(config: NvinferConfig, column_count: int) -> Cause | None:
    stock, classes = parser_library.STOCK_LIBRARY, parser_library.STOCK_CLASSES
    if not config.has_taos_parser or config.library != stock or column_count == classes:
        return None
    problem = (
        f"{config.path} names DeepStream's stock {stock}, which takes every model to have {classes} classes. This one "
        f"has {column_count}, so its boxes would get other queries' classes and scores. The tables leave that out."
    )
    fix = (
        f"Set custom-lib-path={parser_library.TAO_LIBRARY_PATH}. DeepStream does not ship that library. "
        f"{parser_library.HOW_TO_BUILD}"
    )
    return Cause("postprocessing", "custom-lib-path", problem, fix, fatal=True)


def _wrong_class_count(config: NvinferConfig, column_count: int) -> Cause | None:
    if config.class_count == column_count or (config.class_count is None and not config.has_taos_parser):
        return None
    problem = (
        f"num-detected-classes is {'not set' if config.class_count is None else config.class_count}, but the model "
        f"has {column_count} classes, counting any background. From DeepStream 8.0, TAO's parser then fails on every "
        "frame."
    )
    return Cause("class order", "num-detected-classes", problem, f"Set it to {column_count}.", fatal=True)


def warn_of_unchecked(config: NvinferConfig, model: DeployedModel) -> None:
    """What may be wrong, depending on files that are not here."""
    if not config.has_taos_parser or config.library not in (parser_library.TAO_LIBRARY, parser_library.STOCK_LIBRARY):
        warn(
            f"{config.path} does not name {parser_library.FUNCTION} in {parser_library.TAO_LIBRARY} "
            "(parse-bbox-func-name and custom-lib-path), so how it parses the model's outputs is not checked."
        )
    if isinstance(model.runtime, OnnxRuntime) and model.runtime.precision == "FP16" and not config.strongly_typed:
        warn(
            f"{config.path} lacks strongly-typed=1, so an engine that nvinfer builds may not keep this FP16 file's "
            "float32 layers. Add it with network-mode=0 (DeepStream 9.1 or later), or build the engine beforehand."
        )


def effects_of(config: NvinferConfig, classes: Sequence[str], columns: Columns, column_count: int) -> list[Effect]:
    """In the order in which they act."""
    placed = {class_id: column for class_id, column in enumerate(columns) if column is not None}
    objects = {class_id: column for class_id, column in placed.items() if not is_background(classes[class_id])}
    discarded = _discarded(config, classes, objects, column_count)
    return [*discarded, *_topk(config, objects), *_labels(config, classes, objects)]


def _discarded(
    config: NvinferConfig, classes: Sequence[str], columns: dict[int, int], column_count: int
) -> Iterator[Effect]:
    def losing(is_lost: Callable[[int], bool], factor: str, why: str, fix: str) -> Iterator[Effect]:
        if class_ids := [class_id for class_id, column in columns.items() if is_lost(column)]:
            names = short_list([classes[class_id] for class_id in class_ids])
            yield Effect(Cause("class order", factor, f"{why}: {names}.", fix, fatal=True), _without(class_ids))

    count, cause = config.class_count, _wrong_class_count(config, column_count)
    if cause and count is not None and (later := [class_id for class_id, column in columns.items() if column >= count]):
        yield Effect(cause, _without(later))  # at best, before DeepStream 8.0
    if config.has_taos_parser:
        why = "TAO's parser discards class 0, and here that is a real one"
        fix = "Use `dino-extend export`, which adds a background column."
        yield from losing(lambda column: column == 0, "class 0", why, fix)
    if_meant = "If that is meant, verify a copy of the config without it."
    why = f"filter-out-class-ids is {';'.join(map(str, config.filtered_out))}, so nvinfer discards"
    fix = f"Remove those ids, which count from column 0. {if_meant}"
    yield from losing(lambda column: column in config.filtered_out, "filter-out-class-ids", why, fix)
    why, fix = "pre-cluster-threshold is 1 or more, so nvinfer discards", f"Lower it. {if_meant}"
    yield from losing(lambda column: config.limit(column).threshold >= 1, "pre-cluster-threshold", why, fix)


def _without(class_ids: list[int]) -> Callable[[Detections], Detections]:
    return lambda found: found[~np.isin(found.labels, class_ids)]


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
