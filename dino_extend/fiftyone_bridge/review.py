"""Labels and predictions as a temporary FiftyOne dataset, and the App that shows it."""

import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.agreement import SURVIVING
from dino_extend.retention.pseudo_labels import MIN_SCORE, PseudoLabels

MODEL_LABELLED = "model-labelled"
_PREDICTIONS = ("old_model", "new_model")
_RANKED = ("forgotten", "model_labelled")  # images with most of the first come first, then of the second
_COLORS = {  # FiftyOne's own choice for these names is four shades of blue
    "ground_truth": "#33dd55",
    "old_model": "#ffd21f",
    "new_model": "#3399ff",
    "forgotten": "#ff2a2a",
    "model_labelled": "#e055ff",
}

LOOPBACK = "127.0.0.1"  # left to itself, FiftyOne listens on every address when it is in a container


@dataclass(frozen=True)
class Split:
    """Images, and whatever is known of them."""

    images: ImageSet
    tags: Sequence[str]  # one per image
    old_model: Sequence[Detections] | None = None
    new_model: Sequence[Detections] | None = None
    forgotten: Sequence[Detections] | None = None
    pseudo_labels: PseudoLabels | None = None


def build_dataset(splits: Sequence[Split], classes: Sequence[str]) -> Any:
    """Under a new name and not persistent, so it replaces nothing and goes when FiftyOne next tidies up."""
    fiftyone = require("fiftyone")
    dataset = fiftyone.Dataset(f"dino-extend-{secrets.token_hex(4)}")
    dataset.default_classes = list(classes)
    samples = (_sample(split, index, classes) for split in splits for index in range(len(split.images)))
    dataset.add_samples(samples, dynamic=True, progress=False)  # dynamic: the App can then filter by iscrowd
    colors = [{"path": name, "fieldColor": color} for name, color in _COLORS.items() if dataset.has_sample_field(name)]
    dataset.app_config.color_scheme = fiftyone.ColorScheme(color_by="field", fields=colors)
    dataset.save()
    return dataset


def forgotten_first(dataset: Any) -> Any:
    """The view hides weak predictions too. The dataset has them."""
    view, is_confident = dataset.view(), require("fiftyone").ViewField("confidence") >= SURVIVING
    for name in filter(dataset.has_sample_field, _PREDICTIONS):
        view = view.filter_labels(name, is_confident, only_matches=False)
    return view.sort_by([*((f"{name}_count", -1) for name in _RANKED), ("filepath", 1)])


def _sample(split: Split, index: int, classes: Sequence[str]) -> Any:
    fiftyone, (width, height) = require("fiftyone"), split.images.sizes[index].tolist()
    boxes = _boxes_by_field(split, index, _BoxMaker(classes, width, height))
    return fiftyone.Sample(
        str(split.images.path(index)),
        tags=[split.tags[index]],
        metadata=fiftyone.ImageMetadata(width=width, height=height),
        **{name: fiftyone.Detections(detections=found) for name, found in boxes.items()},
        **{f"{name}_count": len(boxes.get(name, ())) for name in _RANKED},
    )


@dataclass(frozen=True)
class _BoxMaker:
    classes: Sequence[str]
    width: int
    height: int

    def one(self, corners: Sequence[float], class_id: int, **attributes: Any) -> Any:
        left, top, right, bottom = np.divide(corners, [self.width, self.height] * 2).tolist()
        box = [left, top, right - left, bottom - top]
        return require("fiftyone").Detection(label=self.classes[class_id], bounding_box=box, **attributes)

    def scored(self, found: Detections, *tags: str) -> list[Any]:
        return [
            self.one(corners, class_id, confidence=score, tags=list(tags))
            for corners, score, class_id in found.entries()
        ]


def _boxes_by_field(split: Split, index: int, make: _BoxMaker) -> dict[str, list[Any]]:
    images, span = split.images, split.images.span(index)
    real = zip(images.boxes[span], images.class_ids[span], images.crowd[span].tolist(), strict=True)
    boxes = {"ground_truth": [make.one(corners, class_id, iscrowd=crowd) for corners, class_id, crowd in real]}
    for name in _PREDICTIONS:
        if (found := getattr(split, name)) is not None:
            boxes[name] = make.scored(found[index].above(MIN_SCORE))
    if split.forgotten is not None:
        boxes["forgotten"] = make.scored(split.forgotten[index])
    if pseudo := split.pseudo_labels:
        uncertain = make.scored(pseudo.uncertain[index], MODEL_LABELLED, "doubtful")
        boxes["model_labelled"] = make.scored(pseudo.confident[index], MODEL_LABELLED) + uncertain
    return boxes


def free_the_port(port: int) -> None:
    """Close this process's earlier App. Raise if another program has the port, as FiftyOne would take it over."""
    require("fiftyone").close_app()
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DinoExtendError(f"The App cannot use port {port}: {cause}. Choose another with --port.") from error


def launch_app(view: Any, port: int) -> Any:
    try:
        return require("fiftyone").launch_app(view, address=LOOPBACK, port=port)
    except require("fiftyone.core.service").ServiceListenTimeout as error:
        raise DinoExtendError(
            f"FiftyOne's App did not start on port {port} within a minute. "
            "If it printed no cause above, the machine may be too busy: try again."
        ) from error


def serve_until_interrupted(session: Any) -> None:
    try:
        with suppress(KeyboardInterrupt):
            session.wait(-1)  # by default, reloading the page could end it
    finally:
        require("fiftyone").close_app()
