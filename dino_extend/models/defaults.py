"""How each family's own weights are trained, where the spec does not say. The spec's own defaults are TAO's."""

from collections.abc import Mapping
from typing import NamedTuple


class DistillationWeights(NamedTuple):
    scores: float  # KL divergence of the old classes' scores
    boxes: float  # L1, in units of the box's own size
    features: float  # squared error of the encoder's output
    queries: float  # and of the decoder's
    negatives: float  # the new classes' scores, for a family whose own loss skips the distilled images


class FamilyDefaults(NamedTuple):
    distillation: DistillationWeights
    off: Mapping[str, object]  # this and the next two are spec values, by key
    distill: Mapping[str, object]
    projected: Mapping[str, object] | None  # `distill` with replay, if the family's updates are projected there


DINO = FamilyDefaults(DistillationWeights(scores=4, boxes=30, features=100, queries=0, negatives=0), {}, {}, None)
TRANSFORMERS = FamilyDefaults(
    DistillationWeights(scores=4, boxes=10, features=30, queries=30, negatives=4),
    off={"train.optim.lr": 5e-5, "train.optim.lr_backbone": 5e-6},
    # A frozen backbone forgets nothing, and the teacher can share its pass.
    distill={"train.optim.lr": 5e-5, "model.train_backbone": False},
    projected={"train.optim.lr": 3e-4, "model.train_backbone": False},
)
