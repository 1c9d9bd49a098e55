"""The detector that training starts from, and which of its weights learn."""

from collections.abc import Sequence
from itertools import chain
from typing import cast

import torch

from dino_extend.backbones.consent import swaps
from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.keys import is_in_module
from dino_extend.checkpoint.layouts import Role
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import BIAS_DROP
from dino_extend.errors import DinoExtendError
from dino_extend.experiment import Experiment
from dino_extend.messages import notice
from dino_extend.model import Detector
from dino_extend.model.head import QueryHead
from dino_extend.retention.branch import with_new_branch, without_branches
from dino_extend.spec import Spec
from dino_extend.training.new_backbone import is_swap, start_backbone, with_new_backbone


def build_student(spec: Spec, experiment: Experiment, seed: int) -> Detector:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        checkpoint = experiment.checkpoint
        detector = _from_checkpoint(spec, checkpoint) if checkpoint else _from_nothing(spec, experiment)
        if is_swap(spec, experiment):
            detector = with_new_backbone(detector, spec, experiment)
    if not spec.model.train_backbone:
        detector.backbone.requires_grad_(False)
    if not (spec.model.use_dn and spec.model.dn_number):
        for head in (detector.head, *detector.branches):
            head.label_embedding.requires_grad_(False)
    for module in spec.train.freeze:
        _freeze(detector, module)
    if not any(parameter.requires_grad for parameter in detector.parameters()):
        raise DinoExtendError(f"train.freeze is {spec.train.freeze}, which leaves nothing to train. Remove an entry.")
    return detector


def _from_checkpoint(spec: Spec, checkpoint: Checkpoint) -> Detector:
    if spec.model.pretrained_backbone_path and not swaps(checkpoint.metadata.backbone, spec.model):
        notice("model.pretrained_backbone_path has no effect, as train.pretrained_model_path has its own backbone.")
    detector = build_detector(checkpoint, spec.model)
    untrained = checkpoint.metadata.untrained_rows
    if spec.train.retention.mode == "exact":
        extended = with_new_branch(detector, untrained)
        _wake(cast(QueryHead, extended.branches[-1]), range(len(untrained)))
        return extended
    _wake(detector.head, [*untrained, *chain(*checkpoint.metadata.branches)])
    if detector.branches:
        names = ", ".join(detector.classes[row] for rows in checkpoint.metadata.branches for row in rows)
        notice(
            f"{names} had an exact branch. The result is an ordinary detector without one, which learns them again "
            "from these pictures. To keep the branch as it is, set train.retention.mode to exact."
        )
    return without_branches(detector)


@torch.no_grad()
def _wake(head: QueryHead, rows: Sequence[int]) -> None:
    """Undo the low bias that kept new rows silent. A bias moves too slowly to climb back within a short run."""
    head.class_head.bias[list(rows)] += BIAS_DROP[Role.HEAD]
    head.proposals.class_head.bias[list(rows)] += BIAS_DROP[Role.PROPOSAL_HEAD]


def _from_nothing(spec: Spec, experiment: Experiment) -> Detector:
    classes = experiment.classes
    detector = Detector(architecture_from_spec(spec.model, len(classes), experiment.preprocessing), classes)
    if not start_backbone(detector, spec.model, "the transformer and the heads"):
        notice("The spec names no starting detector and no backbone weights, so all weights start random.")
    return detector


def _freeze(detector: Detector, module: str) -> None:
    chosen = [value for name, value in detector.named_parameters() if is_in_module(name, module, detector.architecture)]
    if not chosen:
        raise DinoExtendError(
            f"train.freeze names {module!r}, which is no part of the model. "
            "Parts include backbone, input_proj, transformer.encoder, transformer.decoder and bbox_embed."
        )
    for parameter in chosen:
        parameter.requires_grad_(False)
