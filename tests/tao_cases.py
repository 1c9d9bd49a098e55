"""Checkpoints to test with: TAO's reference cases, and a tiny one.

`cases/NAME.tsv` lists the keys and shapes of a TAO model. `cases/NAME.npz` holds what TAO computes from the
weights of `make_state_dict` on the input of `make_batch`, so the numbers in those two must not change.
"""

import math
import zlib
from pathlib import Path

import numpy as np
import torch

from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import save_checkpoint
from dino_extend.core.batch import Labels, join_labels
from dino_extend.models.architecture import Architecture, FanConfig
from dino_extend.models.dino.detector import Dino

CASES = Path(__file__).parent / "cases"
TINY_FAN = FanConfig(
    width=16, blocks=1, heads=2, tapped_block=0, stage_depths=(1, 1), stage_widths=(8, 16), last_width=16
)


def reproducible_weight(key, shape, seed):
    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    draw = np.random.RandomState(seed ^ zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith(("running_var", "temperature")):
        centre, spread, draw = 1, 0.2, np.abs(draw)
    elif "gamma" in key or key.endswith(("bn2.weight", "bn3.weight")):
        centre, spread = 0.3, 0.05
    elif key.endswith(("tgt_embed.weight", "label_enc.weight", "level_embed", "sampling_offsets.bias")):
        centre, spread = 0, 1
    elif len(shape) > 1:
        damped = "bbox_embed" in key or "sampling_offsets" in key
        centre, spread = 0, (0.3 if damped else 1) / math.sqrt(math.prod(shape[1:]))
    elif key.endswith("weight"):
        centre, spread = 1, 0.1
    else:
        centre, spread = (-2 if "class_embed" in key else 0), 0.1
    return torch.tensor(centre + spread * draw, dtype=torch.float32)


def make_state_dict(case, seed=0):
    state = {}
    for line in (CASES / f"{case}.tsv").read_text().splitlines()[1:]:
        key, shape, twin = line.split("\t")
        state[key] = (
            state[twin] if twin else reproducible_weight(key, tuple(map(int, shape.replace("x", " ").split())), seed)
        )
    return state


def make_batch(seed=0, height=203, width=270):
    """Two images, the second of them padded; their padding mask; and each one's labels and boxes."""
    padding = torch.ones(2, height, width, dtype=torch.bool)
    padding[0] = padding[1, : height - 29, : width - 45] = False
    images = torch.tensor(np.random.RandomState(seed).standard_normal((2, 3, height, width)), dtype=torch.float32)
    labels = [[1, 3, 1], [2]]
    boxes = [[[0.3, 0.4, 0.2, 0.5], [0.62, 0.7, 0.1, 0.12], [0.8, 0.3, 0.25, 0.4]], [[0.5, 0.45, 0.3, 0.2]]]
    targets = [
        {"labels": torch.tensor(class_ids), "boxes": torch.tensor(b)}
        for class_ids, b in zip(labels, boxes, strict=True)
    ]
    return images.masked_fill(padding[:, None], 0), padding, targets


def padded_targets(images, num_classes):
    """Ground truth as the loss takes them, from a dictionary of labels and boxes for each image."""
    labels = []
    for image in images:
        unset = torch.zeros_like(image["labels"], dtype=torch.bool)
        labels.append(Labels(image["boxes"], image["labels"], torch.ones(len(unset)), is_pseudo=unset, ignored=unset))
    return join_labels(labels, torch.ones(len(images), num_classes, dtype=torch.bool))


def tiny_architecture(num_classes=3):
    sizes = {"width": 64, "feedforward_width": 64, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 20}
    return Architecture(TINY_FAN, num_classes, num_classes + 1, **sizes)


def tiny_checkpoint(path, classes=3, seed=0):
    """Write a small random detector in TAO's layout. `classes` is a list of names, or a number of unnamed classes."""
    names = (None,) * classes if isinstance(classes, int) else tuple(classes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        detector = Dino(tiny_architecture(len(names)), names)
        with torch.no_grad():  # some weights start at zero, which would hide mistakes
            for parameter in detector.parameters():
                parameter += 0.02 * torch.randn_like(parameter)
    save_checkpoint(checkpoint_of(detector, None, Metadata(classes=names)), Path(path))
    return Path(path)
