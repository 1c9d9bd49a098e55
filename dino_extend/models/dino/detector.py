"""DINO (Zhang et al., 2023): a backbone, a deformable encoder and a query head."""

from collections.abc import Sequence
from typing import cast

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from dino_extend.core.batch import Batch
from dino_extend.core.detections import DetectorOutput, QuerySet
from dino_extend.models.architecture import Architecture
from dino_extend.models.backbones import backbone_of
from dino_extend.models.backbones.foreign import ForeignBackbone
from dino_extend.models.defaults import DINO
from dino_extend.models.dino.decoder import QueryHead
from dino_extend.models.dino.encoder import Encoder, Memory, Pyramid
from dino_extend.models.dino.loss import DinoLoss, head_loss
from dino_extend.models.distillation import Response, distillation_loss
from dino_extend.models.layers import Recomputable, guard_layer_norms
from dino_extend.models.protocol import (
    Distillation,
    Losses,
    LossOptions,
    Network,
    ParameterGroup,
    Stage,
    check_inputs,
)
from dino_extend.spec import ModelSpec


class Dino(Network):
    def __init__(self, architecture: Architecture, classes: Sequence[str]) -> None:
        super().__init__()
        self.architecture, self.classes = architecture, list(classes)
        self.query_sets = (QuerySet(architecture.num_queries, tuple(range(architecture.num_classes))),)
        self.may_skip_weights = architecture.may_skip_weights
        self.backbone = backbone_of(architecture)
        self.pyramid = Pyramid(architecture, self.backbone.widths)
        self.encoder = Encoder(architecture)
        self.head = QueryHead(architecture)
        guard_layer_norms(self)

    def forward_with_maps(
        self, images: Tensor, padding_mask: Tensor | None = None
    ) -> tuple[DetectorOutput, dict[Stage, list[Tensor]]]:
        check_inputs(images, padding_mask)
        maps = self.backbone(images)
        memory = self.encoder(*self.pyramid(maps, padding_mask))
        output = DetectorOutput(*(stages[-1] for stages in self.head(memory).matching))
        return output, {"backbone": maps, "encoder": memory.maps()}

    def feature_maps(self, images: Tensor, stage: Stage) -> list[Tensor]:
        return self.backbone(images) if stage == "backbone" else self.encode(images).maps()

    def encode(self, images: Tensor, padding_mask: Tensor | None = None) -> Memory:
        return self.encoder(*self.pyramid(self.backbone(images), padding_mask))

    def loss(self, batch: Batch, settings: ModelSpec, options: LossOptions) -> Losses:
        memory = self.encode(batch.images, batch.padding_mask)
        losses = head_loss(self.head, memory, batch.targets, DinoLoss.of(settings, options), settings)
        if options.distillation and any(path in options.distillation.classes for path in batch.paths):
            return losses._replace(total=losses.total + self._distil(memory, batch, options.distillation))
        return losses

    def _distil(self, memory: Memory, batch: Batch, distillation: Distillation) -> Tensor:
        """A two-stage student picks other proposals than its teacher, so it decodes the teacher's as well."""
        teacher = cast(Dino, distillation.teacher)
        with torch.no_grad():
            teacher_memory = teacher.encode(batch.images, batch.padding_mask)
            chosen = teacher.head.proposals.choose(teacher_memory, self.architecture.num_queries)
            wanted = teacher._respond(teacher_memory, chosen)
        return distillation_loss(self._respond(memory, chosen), wanted, batch, distillation, DINO.distillation)

    def _respond(self, memory: Memory, chosen: Tensor) -> Response:
        tokens, padding = memory.tokens, memory.grid.padding
        features = tokens if padding is None else tokens.masked_fill(padding[..., None], 0)
        logits, boxes = self.head(memory, chosen=chosen).matching
        return Response(logits, boxes, features.flatten(1))

    def parameter_group(self, name: str) -> ParameterGroup:
        return "backbone" if name.startswith("backbone.") else "class_heads" if "class_head." in name else "detector"

    def configure_training(
        self, *, dropout: float = 0.0, drop_path: float = 0.0, recompute: bool = False, compiled: bool = False
    ) -> None:
        configure_layers(self, dropout, drop_path, recompute, compiled)

    @torch.no_grad()
    def shift_class_bias(self, class_ids: Sequence[int], final: float, proposal: float) -> None:
        for class_head in self.head.class_heads:
            class_head.bias[list(class_ids)] += final
        self.head.proposals.class_head.bias[list(class_ids)] += proposal


def configure_layers(model: nn.Module, dropout: float, drop_path: float, recompute: bool, compiled: bool) -> None:
    """For a DINO, or a copy of its parts. A backbone that is the user's own is left as they made it."""
    foreign = (module for module in model.modules() if isinstance(module, ForeignBackbone))
    users_own = {module for backbone in foreign for module in backbone.body.modules()}
    for name, module in model.named_modules():
        if module in users_own:
            continue
        if isinstance(module, nn.Dropout) and not name.startswith("backbone."):
            module.p = dropout
        elif isinstance(module, DropPath):
            module.drop_prob = drop_path
        elif isinstance(module, Recomputable):
            module.recompute, module.compiled = recompute, compiled
