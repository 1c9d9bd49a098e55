"""Runs the user's function from images to detections, without disturbing the model behind it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from dino_extend.core.classes import is_background, require_class
from dino_extend.core.detections import Detections
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.progress import with_progress
from dino_extend.data.user_dataset import TO_PIXELS, UserDataset, look_like_fractions, read_boxes
from dino_extend.lightning_bases import TRAINERS
from dino_extend.models.layers import evaluating

# From (3, H, W) images to a dict for each, of "boxes" as corners in its pixels, "scores" and "labels".
Detect = Callable[[list[Tensor]], Sequence[Mapping[str, Any]]]
KEYS = {"boxes", "scores", "labels"}


def class_ids(classes: Sequence[str], names: str | Sequence[str | int]) -> list[int]:
    return [require_class(classes, str(name)) for name in ([names] if isinstance(names, str) else names)]


def old_class_ids(classes: Sequence[str], new_classes: str | Sequence[str | int]) -> list[int]:
    new_ids = class_ids(classes, new_classes)
    old_ids = [index for index, name in enumerate(classes) if index not in new_ids and not is_background(name)]
    if not old_ids:
        raise DinoExtendError(
            "Every one of classes is in new_classes, so there is none to keep. List the old ones too."
        )
    return old_ids


@dataclass(frozen=True)
class Predictor:
    function: Detect
    batch_size: int
    is_teacher: bool

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise DinoExtendError(
                f"Expected a function from images to detections, not a {type(self.function).__name__}."
            )
        if self.batch_size < 1:
            raise DinoExtendError(f"batch_size is {self.batch_size}. Make it 1 or more.")

    def run(
        self, items: UserDataset, progress: str | None = None, view: Callable[[Tensor], Tensor] | None = None
    ) -> list[Detections]:
        """Each image's detections, or those of a `view` of it. The ranks share the work, so all must call this."""

        def detect(indices: Sequence[int]) -> list[Detections]:
            found = []
            for start in with_progress(range(0, len(indices), self.batch_size), progress):
                images = [items[index].pixels() for index in indices[start : start + self.batch_size]]
                found += self.detect(list(map(view, images)) if view else images, items.classes)
            return found

        found = map_across_ranks(detect, range(len(items)))
        # Over all images, as one may have only a stray box in its corner.
        if look_like_fractions(boxes := np.concatenate([each.boxes for each in found])):
            raise DinoExtendError(
                f"The detector's boxes look like fractions of the image, such as {boxes[0].tolist()}. {TO_PIXELS}"
            )
        return found

    def detect(self, images: list[Tensor], classes: Sequence[str]) -> list[Detections]:
        with torch.no_grad(), _evaluating_what_runs() as modules:
            results = self.function(images)
        if self.is_teacher:
            _refuse_if_trained(modules)
        is_list = isinstance(results, Sequence) and len(results) == len(images)
        if not is_list or not all(isinstance(result, Mapping) and result.keys() >= KEYS for result in results):
            raise DinoExtendError(
                f"For {len(images)} images, the detector returned {results!r:.200}. Return a list with a dict of "
                '"boxes", "scores" and "labels" for each image.'
            )
        return [_detections(result, classes) for result in results]


def _detections(result: Mapping[str, Any], classes: Sequence[str]) -> Detections:
    boxes, labels = read_boxes(result, classes, "The detector's output")
    scores = torch.as_tensor(result["scores"]).detach().float().cpu().numpy()
    if scores.shape != labels.shape or not ((scores >= 0) & (scores <= 1)).all():
        raise DinoExtendError(
            f'The detector gave {len(labels)} boxes the "scores" {np.array2string(scores, threshold=8)}. '
            "Give each box a probability from 0 to 1."
        )
    return Detections(boxes, scores, labels)[np.argsort(-scores, kind="stable")]


@contextmanager
def _evaluating_what_runs() -> Iterator[set[nn.Module]]:
    """Each module that is called is in evaluation mode until the end, and gets its inputs on its own device.

    The function may close over a model in training, whose batch norms must not learn from this pass. Only a hook on
    all modules can find that model. Yields the modules that were called, with their parts.
    """
    parts: set[nn.Module] = set()
    outermost: dict[nn.Module, Tensor | None] = {}  # with one of its weights

    def prepare(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        if module not in parts:
            stack.enter_context(evaluating(module))
            parts.update(module.modules())
            outermost[module] = next(module.parameters(), None)
        weight = outermost.get(module)
        return inputs if weight is None else apply_to_collection(inputs, Tensor, _like, weight)

    with ExitStack() as stack, register_module_forward_pre_hook(prepare):
        yield parts


def _like(tensor: Tensor, weight: Tensor) -> Tensor:
    return tensor.to(weight if tensor.is_floating_point() and weight.is_floating_point() else weight.device)


def _refuse_if_trained(modules: set[nn.Module]) -> None:
    """Hooks such as `train_dataloader` run after a checkpoint is restored. Only the call stack shows that."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "_run" and isinstance(frame.f_locals.get("self"), TRAINERS)):
        frame = frame.f_back
    if frame is None or not (trainer := frame.f_locals["self"]).global_step:
        return
    trained = {weight for each in trainer.optimizers for group in each.param_groups for weight in group["params"]}
    if any(weight.requires_grad and weight in trained for part in modules for weight in part.parameters(False)):
        raise DinoExtendError(
            f"The teacher is the model in training, which has already taken {trainer.global_step} steps. Make "
            "PseudoLabelDataset and RetentionReport before `fit`, or in `setup`, where it has its starting weights."
        )
