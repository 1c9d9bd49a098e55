"""What the output layers see of a training picture, when it is shown as it would be in use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert

from dino_extend.data.batch import Labels
from dino_extend.data.dataset import Supervision
from dino_extend.data.images import open_image
from dino_extend.model import Detector
from dino_extend.preprocessing import Preprocessing

MOST_PICTURES = 256
BEST_QUERIES = 50  # of a picture: as many by their score for a new class, and by that for any class


class Sighting(NamedTuple):
    """K queries of one picture. Each layer's input has a last column of ones, for the bias."""

    logits: Tensor  # (K, C)
    boxes: Tensor  # (K, 4) centre x, centre y, width, height in 0..1
    class_inputs: Tensor  # (K, width + 1)
    box_inputs: Tensor  # (layers, K, width + 1): for each reference box that is refined, then for the final box
    labels: Labels  # with boxes as above
    exhaustive: Tensor  # (C,) whether what has no box is background


def choose_pictures(supervision: Supervision, rows: Sequence[int]) -> list[int]:
    """Those that are labelled for any of `rows`. The classes take turns to pick one that shows them, while they can."""
    images = supervision.images
    order = np.random.default_rng(0).permutation(np.flatnonzero(supervision.exhaustive[:, list(rows)].any(1)))
    owners = np.arange(len(images)).repeat(np.diff(images.starts))
    turns = np.full(len(order), len(order))
    for row in rows:
        showing = np.isin(order, owners[(images.rows == row) & ~images.crowd])
        turns[showing] = np.minimum(turns[showing], np.arange(showing.sum()))
    return order[turns.argsort(kind="stable")][:MOST_PICTURES].tolist()


@torch.no_grad()
def sight(
    detector: Detector, supervision: Supervision, index: int, preprocessing: Preprocessing, rows: Sequence[int]
) -> Sighting:
    """`detector` must be in evaluation mode."""
    head, image = detector.newest_head, open_image(supervision.images.path(index))
    memory = detector.encode(preprocessing(image)[None].to(head.class_head.weight.device))
    inputs: list[Tensor] = []

    def keep(_: object, arguments: tuple[Tensor, ...]) -> None:
        inputs.append(arguments[0].flatten(0, -3)[-1].cpu())  # (Q, width); of stacked layers, the last

    with (
        head.decoder.box_head.layers[-1].register_forward_pre_hook(keep),
        head.class_head.register_forward_pre_hook(keep),
    ):
        logits, boxes = (stages[-1, 0].cpu() for stages in head(memory).matching)
    rankings = torch.stack([logits[:, list(rows)].amax(1), logits.amax(1)])
    kept = rankings.topk(min(BEST_QUERIES, len(logits))).indices.unique()
    with_ones = F.pad(torch.stack(inputs)[:, kept], (0, 1), value=1)
    labels = supervision.labels(index)
    true_boxes = box_convert(labels.boxes / torch.tensor(image.size).tile(2), "xyxy", "cxcywh")
    exhaustive = torch.tensor(supervision.exhaustive[index])
    return Sighting(
        logits[kept], boxes[kept], with_ones[-1], with_ones[:-1], labels._replace(boxes=true_boxes), exhaustive
    )
