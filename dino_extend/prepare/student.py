"""The student: the detector that training starts from, and which of its weights learn."""

from dataclasses import dataclass

import torch

from dino_extend.checkpoint.detector import parameters_in
from dino_extend.checkpoint.new_backbone import SWAPPED_PARTS, detector_from_spec, with_new_backbone
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.models import Detector
from dino_extend.models.backbones.opening import FOREIGN_KEYS
from dino_extend.models.backbones.trust import swaps
from dino_extend.models.layers import batch_norms
from dino_extend.models.protocol import Student
from dino_extend.prepare.training import Experiment
from dino_extend.spec import Spec
from dino_extend.spec.target import Kind, kind_of, short_name


def build_student(spec: Spec, experiment: Experiment, seed: int) -> Student:
    model, size = spec.model, experiment.training_size
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if experiment.checkpoint is None:
            student: Student = detector_from_spec(model, experiment.classes, size)
        else:
            student = experiment.retention.student(size, experiment.preprocessing)
        if is_swap(spec, experiment):
            student = with_new_backbone(student, spec, size)
        elif experiment.checkpoint and model.pretrained_backbone_path:
            notice("model.pretrained_backbone_path has no effect, as train.pretrained_model_path has its own backbone.")
    for name, weight in student.named_parameters():
        weight.requires_grad &= "label_embedding." not in name or bool(model.use_dn and model.dn_number)
    for part in (*["backbone"] * (not model.train_backbone), *spec.train.freeze):
        for weight in parameters_in(student, part):
            weight.requires_grad = False
    if not any(parameter.requires_grad for parameter in student.parameters()):
        raise DinoExtendError(f"train.freeze is {spec.train.freeze}, which leaves nothing to train. Remove an entry.")
    return student


@dataclass(frozen=True)
class FreshParts:
    """The names of the parts that a backbone swap added to a trained detector."""

    parameters: frozenset[str] = frozenset()  # not initialised from the teacher
    norms: frozenset[str] = frozenset()  # batch norms that have no statistics yet, and must learn them


def is_swap(spec: Spec, experiment: Experiment) -> bool:
    return experiment.checkpoint is not None and swaps(experiment.checkpoint.metadata.backbone, spec.model)


def fresh_parts(student: Detector, spec: Spec, experiment: Experiment) -> FreshParts:
    """Call before the student trains or resumes."""
    if not is_swap(spec, experiment):
        return FreshParts()
    blank = {norm for norm in batch_norms(student) if norm.running_mean is None or not norm.running_mean.any()}
    return FreshParts(
        frozenset(name for name, _ in student.named_parameters() if name.startswith(SWAPPED_PARTS)),
        frozenset(name for name, module in student.named_modules() if module in blank),
    )


def backbone_identity(spec: Spec, experiment: Experiment) -> str | None:
    """What must not change when a run resumes. None if the backbone is the checkpoint's, or a new built-in one."""
    model = spec.model
    if not is_swap(spec, experiment) and (experiment.checkpoint or kind_of(model.backbone) is Kind.BUILT_IN):
        return None
    weights = model.pretrained_backbone_path
    settings = model.model_dump_json(include={*FOREIGN_KEYS, "return_interm_indices"})
    return f"{short_name(model.backbone or '')} {weights and weights.name} {settings}"
