"""Checkpoints with the keys of MMDetection's, TAO's and IDEA's own models. `tests/record_cases.py` records them.

`NAME.tsv` lists the keys and shapes. `NAME.npz` holds what the framework computed from the weights of `fill` on the
input of `case_batch`, so the numbers in those two must not change.
"""

import json
from argparse import Namespace

import numpy as np
import torch

from tests.tao_cases import CASES, make_batch, reproducible_weight

RECORDED = CASES / "recorded"
CLASSES = ("Person", "Face", "Bag")
INDEX = "relative_position_index"
# `reproducible_weight` scales a tensor by its name in TAO.
_NAMES_IN_TAO = {"reg_branches": "bbox_embed", "cls_branches": "class_embed", "query_embedding": "tgt_embed"}


def case_batch():
    """No side is a multiple of a patch or a window, and Swin's coarsest map is lower than one window."""
    return make_batch(height=75, width=133)[:2]


def fill(key, shape):
    for theirs, taos in _NAMES_IN_TAO.items():
        key = key.replace(theirs, taos)
    weight = reproducible_weight(key, shape, seed=0)
    if key == "bbox_head.bbox_embed.2.4.bias":  # flat boxes, which reach both of the inverse sigmoid's clamps
        weight[3] -= 5
    return weight


def recorded(case):
    return np.load(RECORDED / f"{case}.npz")


def recorded_keys(case):
    """Each key, its shape, and the earlier key whose tensor it shares, if any."""
    rows = (line.split("\t") for line in (RECORDED / f"{case}.tsv").read_text().splitlines()[1:])
    return [(key, tuple(map(int, shape.replace("x", " ").split())), twin) for key, shape, twin in rows]


def case_contents(case):
    """The file as its framework saves it."""
    state, values = {}, recorded(case)
    for key, shape, twin in recorded_keys(case):
        state[key] = state[twin] if twin else torch.tensor(values[INDEX]) if key.endswith(INDEX) else fill(key, shape)
    if "arguments" in values:
        return {"model": state, "args": Namespace(**json.loads(str(values["arguments"])))}
    if "cfg" not in values:
        return {"state_dict": state}
    return {"state_dict": state, "meta": {"cfg": str(values["cfg"]), "dataset_meta": {"classes": CLASSES}, "epoch": 12}}
