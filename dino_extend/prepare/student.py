"""The student: the detector that training starts from, and which of its weights learn."""

import re
from dataclasses import dataclass

import torch

from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.checkpoint.backbone import load_backbone
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.layouts.tao import DinoKeys
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.models import Detector
from dino_extend.models.backbones.foreign import ForeignBackbone
from dino_extend.models.backbones.opening import FOREIGN_KEYS, PRETRAINED, pretrained_timm, swapped_architecture
from dino_extend.models.backbones.trust import swaps
from dino_extend.models.dino.detector import Dino
from dino_extend.models.layers import batch_norms
from dino_extend.prepare.training import Experiment
from dino_extend.spec import ModelSpec, Spec
from dino_extend.spec.target import Kind, is_code, kind_of, short_name

SWAPPED_PARTS = ("backbone.", "pyramid.projections.")
_BRANCH_COPY = re.compile(r"^branches\.\d+\.(?=backbone|pyramid|encoder)")  # frozen under its original's name


def build_student(spec: Spec, experiment: Experiment, seed: int) -> Detector:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        checkpoint = experiment.checkpoint
        detector = _from_checkpoint(spec, checkpoint, experiment) if checkpoint else _from_scratch(spec, experiment)
        if is_swap(spec, experiment):
            assert isinstance(detector, Dino)
            detector = with_new_backbone(detector, spec, experiment)
    if not spec.model.train_backbone:
        detector.backbone.requires_grad_(False)
    if isinstance(detector, Dino) and not (spec.model.use_dn and spec.model.dn_number):
        for head in (detector.head, *detector.branches):
            head.label_embedding.requires_grad_(False)
    for module in spec.train.freeze:
        _freeze(detector, module)
    if not any(parameter.requires_grad for parameter in detector.parameters()):
        raise DinoExtendError(f"train.freeze is {spec.train.freeze}, which leaves nothing to train. Remove an entry.")
    return detector


def _from_checkpoint(spec: Spec, checkpoint: Checkpoint, experiment: Experiment) -> Detector:
    if spec.model.pretrained_backbone_path and not swaps(checkpoint.metadata.backbone, spec.model):
        notice("model.pretrained_backbone_path has no effect, as train.pretrained_model_path has its own backbone.")
    return experiment.retention.prepare_model(build_detector(checkpoint, spec.model))


def _from_scratch(spec: Spec, experiment: Experiment) -> Dino:
    classes = experiment.classes
    detector = Dino(architecture_from_spec(spec.model, len(classes), experiment.preprocessing), classes)
    if not start_backbone(detector, spec.model, "the transformer and the heads"):
        notice("The spec names no starting detector and no backbone weights, so all weights start random.")
    return detector


def _freeze(detector: Detector, module: str) -> None:
    names = [(_BRANCH_COPY.sub("", name), value) for name, value in detector.named_parameters()]
    if isinstance(detector, Dino):
        chosen = [value for name, value in names if DinoKeys(detector.architecture).is_in_module(name, module)]
        parts = "backbone, input_proj, transformer.encoder, transformer.decoder and bbox_embed"
    else:
        chosen = [value for name, value in names if f".{module}." in f".{name}."]
        parts = "backbone, model.encoder and model.decoder"
    if not chosen:
        raise DinoExtendError(f"train.freeze names {module!r}, which is no part of the model. Parts include {parts}.")
    for parameter in chosen:
        parameter.requires_grad_(False)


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


def with_new_backbone(trained: Dino, spec: Spec, experiment: Experiment) -> Dino:
    """A detector with the spec's backbone, new input projections, and all the rest of `trained`."""
    swapped = Dino(swapped_architecture(trained.architecture, spec, experiment.preprocessing), trained.classes)
    kept = {name: tensor for name, tensor in trained.state_dict().items() if not name.startswith(SWAPPED_PARTS)}
    swapped.load_state_dict(swapped.state_dict() | kept)
    notice(
        f"{swapped.architecture.backbone_name} replaces the backbone {trained.architecture.backbone_name}. "
        "The transformer and the heads are kept, but every class has to be learnt again from the new features."
    )
    if not start_backbone(swapped, spec.model, "the input projections"):
        warn("The new backbone starts from random weights. Give model.pretrained_backbone_path, or train for long.")
    return swapped


def start_backbone(detector: Dino, model_spec: ModelSpec, other_random_parts: str) -> bool:
    """Give a new backbone its starting weights, and report them. False if there are none."""
    backbone, path = detector.backbone, model_spec.pretrained_backbone_path
    if isinstance(backbone, ForeignBackbone):
        _describe(backbone, model_spec)
    if path and kind_of(model_spec.backbone) is not Kind.KERAS:
        origin, random_parts = str(path), load_backbone(detector, path)
    elif isinstance(backbone, ForeignBackbone) and _take_own_weights(backbone):
        origin, random_parts = backbone.config.source, []
    else:
        detector.requires_grad_(True)  # a ResNet's first convolution, too
        return False
    untrained = ", ".join([*random_parts, other_random_parts])
    notice(f"The backbone starts from {origin}. These start from random weights: {untrained}.")
    return True


def _take_own_weights(backbone: ForeignBackbone) -> bool:
    """Load timm's pretrained weights. A factory or a Keras file brings its own. False if there are none."""
    source, arguments = backbone.config.source, backbone.config.arguments
    if is_code(source):
        return True
    if wanted := bool(arguments.get(PRETRAINED, True)):
        backbone.body.load_state_dict(pretrained_timm(source, arguments).state_dict())
    return wanted


def _describe(backbone: ForeignBackbone, model_spec: ModelSpec) -> None:
    maps = ", ".join(map(str, backbone.config.maps))
    notice(f"The detector reads these maps of {backbone.config.source}: {maps}. TAO cannot load the result.")
    if kind_of(backbone.config.source) is not Kind.KERAS:
        return
    if model_spec.pretrained_backbone_path:
        notice("model.pretrained_backbone_path has no effect, as a Keras file has its own weights.")
    if model_spec.backbone_preprocessing is None:
        warn(
            "A Keras file does not say what pixel values it expects, so it gets the detector's. If it is pretrained, "
            "set model.backbone_preprocessing to caffe, tf, torch, unit (0 to 1) or raw (0 to 255)."
        )
