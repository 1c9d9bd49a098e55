"""From a checkpoint of any family to its model, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor, nn

from dino_extend.checkpoint import dino, opaque, transformers
from dino_extend.checkpoint.architecture import AnyArchitecture
from dino_extend.checkpoint.embedded import open_embedded
from dino_extend.checkpoint.encoders import embed_phrases, load_encoders
from dino_extend.checkpoint.layouts.opaque import Opaque
from dino_extend.checkpoint.layouts.transformers import Transformers
from dino_extend.checkpoint.metadata import Metadata, add_on_tensors
from dino_extend.checkpoint.pretrained import load_backbone
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import published_part
from dino_extend.checkpoint.surgery import add_ons_of, drop_rows, restore_bias, with_add_ons
from dino_extend.core.classes import display_names, find_class, name_key
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.add_ons.config import (
    AccurateConfig,
    AddOnConfig,
    DenseConfig,
    DetectorConfig,
    HeadConfig,
    PretrainedConfig,
)
from dino_extend.models.add_ons.decoder import DecoderAddOn
from dino_extend.models.add_ons.detector import DetectorAddOn
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.add_ons.kinds import build_add_on
from dino_extend.models.dino.detector import Dino
from dino_extend.models.extended import Extended
from dino_extend.models.opaque.base import OpaqueBase
from dino_extend.models.opaque.extended import ExtendedOpaque
from dino_extend.models.opaque.graph import GraphBase
from dino_extend.models.protocol import Base, Network, Student
from dino_extend.spec import ModelSpec


def _family(of: Checkpoint | Base | Student) -> ModuleType:
    """The module that converts this family. They have the same functions, but an opaque base has none to train it."""
    if isinstance(of.layout if isinstance(of, Checkpoint) else of, Opaque | OpaqueBase):
        return opaque
    is_dino = not isinstance(of.layout, Transformers) if isinstance(of, Checkpoint) else isinstance(of, Dino)
    return dino if is_dino else transformers


def architecture_of(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> AnyArchitecture:
    """Raises if the checkpoint does not run here."""
    return _family(checkpoint).read_architecture(checkpoint, model_spec)


def contradictions(checkpoint: Checkpoint, model_spec: ModelSpec) -> list[str]:
    """Messages for the spec's keys that the checkpoint overrides."""
    return _family(checkpoint).contradictions(checkpoint, model_spec)


def build_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Base | Extended:
    """In fp32, on the CPU and in evaluation mode."""
    if joined := opaque.joined_detector(checkpoint):
        return joined
    return (build_extended if checkpoint.metadata.add_ons else _build_base)(checkpoint, model_spec)


def teacher_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Base | Extended:
    """The detector as it was before its untrained classes were added."""
    return build_detector(published_part(checkpoint), model_spec)


def build_network(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Network:
    """Without any add-ons, whose classes are then as silent as untrained ones."""
    network = _family(checkpoint).build_detector(with_add_ons(checkpoint, []), model_spec)
    network.add_nms(at for at, name in enumerate(network.classes) if name in checkpoint.metadata.nms_classes)
    return network


def _build_base(checkpoint: Checkpoint, model_spec: ModelSpec | None) -> Base:
    return opaque.build_detector(checkpoint) if _family(checkpoint) is opaque else build_network(checkpoint, model_spec)


def build_extended(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Extended:
    """An add-on that has no tensors gets random ones."""
    metadata, names = checkpoint.metadata, display_names(checkpoint.metadata.classes)
    base = _build_base(drop_rows(checkpoint, metadata.add_on_ids), model_spec)
    heads = dict.fromkeys(config.head for config in metadata.add_ons)
    encoders: dict[HeadConfig, nn.Module] = {
        head: load_encoders(head) if isinstance(head, AccurateConfig) else load_backbone(head)
        for head in heads
        if isinstance(head, AccurateConfig | PretrainedConfig)
    }
    if isinstance(base, GraphBase):
        base.show_maps([head.maps for head in heads if isinstance(head, DenseConfig)])
    add_ons = [(config, _add_on(config, own, base, encoders, checkpoint)) for config, own in add_ons_of(checkpoint)]
    replaces = {
        class_id: [other for label in labels if (other := find_class(names, label)) is not None]
        for name, labels in metadata.replaces.items()
        if (class_id := find_class(names, name)) is not None
    }
    kind = ExtendedOpaque if isinstance(base, OpaqueBase) else Extended
    return kind(base, add_ons, names, metadata.preprocessing or Preprocessing(), replaces, encoders).eval()


def extended_to_train(checkpoint: Checkpoint, model_spec: ModelSpec) -> Extended:
    """A new accurate add-on starts from its classes' names, and a new copy of the decoder from the base."""
    model = build_extended(checkpoint, model_spec)
    for (config, add_on), (_, tensors) in zip(model.parts(), add_ons_of(checkpoint), strict=True):
        if isinstance(add_on, DecoderAddOn) and not tensors:
            source = dino.build_detector(with_add_ons(checkpoint, []), model_spec)
            restore_bias(source, config.columns)
            add_on.start_from(source, config.columns)
        elif isinstance(add_on, AccurateAddOn) and isinstance(config.head, AccurateConfig) and not tensors:
            prompts = {name_key(name): text for name, text in model_spec.class_prompts.items()}
            names = (model.classes[class_id] for class_id in config.columns)
            add_on.probe.text.copy_(embed_phrases(config.head, [prompts.get(name_key(name), name) for name in names]))
    return model


def _add_on(
    config: AddOnConfig,
    tensors: Mapping[str, Tensor],
    base: Base,
    encoders: Mapping[HeadConfig, nn.Module],
    checkpoint: Checkpoint,
) -> AddOn:
    title = f"The add-on {config.name} of {checkpoint.path}"
    if isinstance(config.head, DetectorConfig):
        detector = build_detector(open_embedded(tensors, title))
        if len(detector.classes) != len(config.class_ids):
            raise DinoExtendError(f"{title} is damaged: its classes do not fit it. Combine the models again.")
        return DetectorAddOn(detector, config.input_size)
    with torch.random.fork_rng(devices=[], enabled=bool(tensors)):  # weights that are thrown away move no seeded run
        add_on = build_add_on(config.head, len(config.class_ids), base, encoders)
    if tensors:
        _load_add_on(add_on, tensors, title)
    return add_on


def _load_add_on(add_on: AddOn, tensors: Mapping[str, Tensor], title: str) -> None:
    try:
        add_on.load_state_dict(tensors)
    except RuntimeError as error:
        raise DinoExtendError(f"{title} is damaged: its tensors do not fit it. Use an earlier file.") from error
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise DinoExtendError(f"{title} is damaged: {broken[0]} holds NaN or infinity. Use an earlier file.")


def load_tensors(
    student: Student, tensors: Mapping[str, Tensor], source: str, metadata: Metadata | None = None
) -> None:
    """Fill every weight that can train, and any calibration, from a checkpoint, or raise with what does not fit."""
    if not isinstance(student, Extended):
        return _family(student).load_tensors(student, tensors, source)
    for index, (_, add_on) in enumerate(student.parts()):
        if not isinstance(add_on, DetectorAddOn):
            _load_add_on(add_on, add_on_tensors(tensors, index), source)
    for index, stored in enumerate(metadata.add_ons if metadata else ()):
        student.configs[index] = replace(student.configs[index], offsets=stored.offsets)


def checkpoint_of(
    student: Student, like: Checkpoint | None, metadata: Metadata, weights: Mapping[str, Tensor] | None = None
) -> Checkpoint:
    """The model's weights, or these in their place, in the layout of the checkpoint that it was built from."""
    metadata = replace(metadata, nms_classes=tuple(student.classes[at] for at in student.query_sets[0].nms_columns))
    if not isinstance(student, Extended):
        return _family(student).checkpoint_of(student, like and with_add_ons(like, []), metadata, weights)
    assert like is not None
    state, add_ons = weights or student.state_dict(), []
    for index, (config, add_on) in enumerate(student.parts()):
        own = ((name, state[f"add_ons.{index}.{name}"].to("cpu", copy=True)) for name in add_on.state_dict())
        add_ons.append(
            (config, add_on_tensors(like.tensors, index) if isinstance(add_on, DetectorAddOn) else dict(own))
        )
    names, untrained = student.classes, like.metadata.untrained_rows  # a class that had no boxes stays so
    replaces = {names[own]: tuple(names[other] for other in others) for own, others in student.replaces.items()}
    metadata = replace(metadata, untrained_rows=untrained, replaces=replaces, origin=like.metadata.origin)
    return with_add_ons(_family(like).frozen_checkpoint_of(student.base, like, metadata), add_ons)


def parameters_in(student: Student, part: str) -> Sequence[torch.nn.Parameter]:
    """Those of a part that `train.freeze` names. An add-on's copy of a backbone or an encoder counts as that."""
    network = student.base if isinstance(student, Extended) else student
    named = list(network.named_parameters())
    for add_on in student.add_ons if isinstance(student, Extended) else ():
        named += [each for each in add_on.named_parameters() if each[0].startswith(("backbone", "pyramid", "encoder"))]
    family = _family(network)
    if family is opaque:  # it has none that train
        return []
    if chosen := [weight for name, weight in named if family.is_in_part(network, name, part)]:
        return chosen
    raise DinoExtendError(f"train.freeze names {part!r}, which is no part of the model. Parts include {family.PARTS}.")
