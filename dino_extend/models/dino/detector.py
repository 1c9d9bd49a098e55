"""DINO (Zhang et al., 2023): a backbone, a deformable encoder, and one or more query heads."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from dino_extend.core.batch import Batch
from dino_extend.core.boxes import soft_nms
from dino_extend.core.detections import DetectorOutput, QuerySet, widen
from dino_extend.models.architecture import CLASS_TENSOR, Architecture, BranchConfig, BranchDepth
from dino_extend.models.backbones import backbone_of
from dino_extend.models.backbones.foreign import ForeignBackbone
from dino_extend.models.dino.decoder import Denoising, QueryHead
from dino_extend.models.dino.distillation import distillation_loss
from dino_extend.models.dino.encoder import Encoder, Memory, Pyramid, pad_maps
from dino_extend.models.dino.loss import DinoLoss
from dino_extend.models.layers import Recomputable, guard_layer_norms
from dino_extend.models.protocol import (
    Detector,
    Distillation,
    FrozenFeatures,
    HeadFeatures,
    Losses,
    LossOptions,
    OutputLayers,
    ParameterGroup,
    check_inputs,
)
from dino_extend.spec import ModelSpec

MAX_BRANCH_QUERIES = 100
MAX_BRANCH_LAYERS = 3


class Dino(Detector):
    def __init__(self, architecture: Architecture, classes: Sequence[str]) -> None:
        super().__init__()
        self.architecture = architecture
        self.classes = list(classes)
        branch_sets = [QuerySet(branch.num_queries, branch.class_ids) for branch in architecture.branches]
        own_ids = sorted(set(range(architecture.num_classes)).difference(*(each.columns for each in branch_sets)))
        self.query_sets = (QuerySet(architecture.num_queries, tuple(own_ids)), *branch_sets)
        self.backbone = backbone_of(architecture)
        self.pyramid = Pyramid(architecture, self.backbone.widths)
        self.encoder = Encoder(architecture)
        self.head = QueryHead(architecture, own_ids if branch_sets else None)
        self.branches = nn.ModuleList(
            Branch(architecture, config, self.backbone.widths) for config in architecture.branches
        )
        guard_layer_norms(self)

    @property
    def newest_head(self) -> QueryHead:
        return cast(QueryHead, self.branches[-1]) if self.branches else self.head

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        return self._predict(SharedFeatures(self, images, padding_mask))

    def forward_from(self, images: Tensor, frozen: FrozenFeatures | None) -> DetectorOutput:
        return self._predict(SharedFeatures(self, images, None, frozen))

    def _predict(self, shared: "SharedFeatures") -> DetectorOutput:
        all_logits, all_boxes = [], []
        for head, query_set in zip((self.head, *self.branches), self.query_sets, strict=True):
            logits, boxes = (stages[-1] for stages in head(shared.memory_for(head)).matching)
            logits = logits if head is self.head else soft_nms(logits, boxes)
            all_logits.append(
                widen(logits, query_set.columns, self.architecture.num_classes) if self.branches else logits
            )
            all_boxes.append(boxes)
        return DetectorOutput(torch.cat(all_logits, dim=1), torch.cat(all_boxes, dim=1))

    def encode(self, images: Tensor, padding_mask: Tensor | None = None) -> Memory:
        return SharedFeatures(self, images, padding_mask).memory_for(self.newest_head)

    def frozen_features(self, image: Tensor, depth: BranchDepth) -> list[Tensor]:
        shared = SharedFeatures(self, image[None], None)
        return [level[0] for level in (shared.memory().maps() if depth == "decoder" else shared.maps())]

    def loss(
        self, batch: Batch, settings: ModelSpec, options: LossOptions, frozen: FrozenFeatures | None = None
    ) -> Losses:
        head, objects = self.newest_head, batch.targets.objects
        number = settings.dn_number if settings.use_dn else 0
        noise = (settings.dn_label_noise_ratio, settings.dn_box_noise_scale)
        num_labels = min(head.class_head.out_features, head.label_embedding.num_embeddings)
        denoising = Denoising(number, *noise, options.max_denoising_groups)
        noisy = denoising.queries(objects.class_ids, objects.boxes, objects.present, num_labels)
        memory = SharedFeatures(self, batch.images, batch.padding_mask, frozen).memory_for(head)
        losses = DinoLoss.of(settings, options)(head(memory, noisy), batch.targets)
        if options.distillation:
            losses = losses._replace(total=losses.total + self._distil(memory, batch, options.distillation))
        if noisy is None:  # DDP waits for a gradient of every weight, even from a rank that has no boxes
            return losses._replace(total=losses.total + 0 * head.label_embedding.weight.sum())
        return losses

    def distillation_loss(
        self, batch: Batch, distillation: Distillation, frozen: FrozenFeatures, teacher_frozen: FrozenFeatures
    ) -> Tensor:
        memory = SharedFeatures(self, batch.images, batch.padding_mask, frozen).memory()
        return self._distil(memory, batch, distillation, teacher_frozen)

    def _distil(
        self, memory: Memory, batch: Batch, distillation: Distillation, teacher_frozen: FrozenFeatures | None = None
    ) -> Tensor:
        marks = [path in distillation.images for path in batch.paths]
        if not any(marks):
            return memory.tokens.new_zeros(())
        teacher, device = cast(Dino, distillation.teacher), batch.images.device
        with torch.no_grad():
            teacher_memory = SharedFeatures(teacher, batch.images, batch.padding_mask, teacher_frozen).memory()
        # The classes of the teacher's branches count as new: the student has to learn them.
        old_ids, marked = (
            torch.tensor(x).to(device, non_blocking=True) for x in (teacher.query_sets[0].columns, marks)
        )
        heads = (self.head, memory, teacher.head, teacher_memory)
        loss = distillation_loss(*heads, batch.targets.objects, old_ids, marked, distillation.class_weight)
        return distillation.weight * loss

    def parameter_group(self, name: str) -> ParameterGroup:
        if re.match(r"(branches\.\d+\.)?backbone\.", name):
            return "backbone"
        if "class_head." in name:
            return "class_heads"
        return "branch" if name.startswith("branches.") else "detector"

    @property
    def may_skip_weights(self) -> bool:
        return self.architecture.may_skip_weights

    def configure_training(
        self, *, dropout: float = 0.0, drop_path: float = 0.0, recompute: bool = False, compiled: bool = False
    ) -> None:
        foreign = (module for module in self.modules() if isinstance(module, ForeignBackbone))
        users_own = {module for backbone in foreign for module in backbone.body.modules()}
        for name, module in self.named_modules():
            if module in users_own:
                continue
            if isinstance(module, nn.Dropout) and self.parameter_group(name) != "backbone":
                module.p = dropout
            elif isinstance(module, DropPath):
                module.drop_prob = drop_path
            elif isinstance(module, Recomputable):
                module.recompute, module.compiled = recompute, compiled

    @torch.no_grad()
    def shift_class_bias(self, class_ids: Sequence[int], final: float, proposal: float) -> None:
        for class_head in self.newest_head.class_heads:
            class_head.bias[list(class_ids)] += final
        self.newest_head.proposals.class_head.bias[list(class_ids)] += proposal

    def output_layers(self) -> OutputLayers:
        head = self.newest_head
        return OutputLayers(head.class_head, cast(nn.Linear, head.decoder.box_head.layers[-1]))

    def head_features(self, image: Tensor, frozen: FrozenFeatures | None = None) -> HeadFeatures:
        layers, inputs = self.output_layers(), []
        assert layers.boxes is not None
        images = image[None].to(layers.classes.weight.device)
        memory = SharedFeatures(self, images, None, frozen).memory_for(self.newest_head)

        def keep(_: object, arguments: tuple[Tensor, ...]) -> None:
            inputs.append(arguments[0].flatten(0, -3)[-1].cpu())  # (Q, width); of stacked layers, the last

        with layers.boxes.register_forward_pre_hook(keep), layers.classes.register_forward_pre_hook(keep):
            logits, boxes = (stages[-1, 0].cpu() for stages in self.newest_head(memory).matching)
        return HeadFeatures(logits, boxes, inputs[-1], torch.stack(inputs[:-1]))

    def with_branch(self, class_ids: Sequence[int], depth: BranchDepth = "decoder") -> "Dino":
        """The branch starts as a copy of the detector's own parts, with fewer queries and decoder layers."""
        architecture = self.architecture
        queries = min(architecture.num_queries, MAX_BRANCH_QUERIES)
        config = BranchConfig(tuple(class_ids), queries, min(architecture.decoder_layers, MAX_BRANCH_LAYERS), depth)
        extended = Dino(replace(architecture, branches=(*architecture.branches, config)), self.classes)
        branch, own = extended.branches[-1], self.state_dict()
        own |= self.head.state_dict()
        if config.decoder_layers <= len(self.head.decoder.auxiliary):  # its last layer keeps the heads that fit it
            heads = self.head.decoder.auxiliary[config.decoder_layers - 1]
            own |= heads.state_dict() | heads.state_dict(prefix="decoder.")
        start = {
            name: own[name][list(class_ids)] if CLASS_TENSOR.fullmatch(name) else own[name]
            for name in branch.state_dict()
        }
        start["query_embedding.weight"] = start["query_embedding.weight"][:queries]
        prefix = f"branches.{len(self.branches)}."
        extended.load_state_dict(self.state_dict() | {prefix + name: tensor for name, tensor in start.items()})
        for name, weight in extended.named_parameters():
            weight.requires_grad &= name.startswith(prefix)
        return extended

    def without_branches(self) -> "Dino":
        if not self.branches:
            return self
        plain = Dino(replace(self.architecture, branches=()), self.classes)
        plain.load_state_dict(
            {key: value for key, value in self.state_dict().items() if not key.startswith("branches.")}
        )
        return plain


class Branch(QueryHead):
    """A query head for some classes, with its own copy of the detector from `depth` on."""

    def __init__(self, architecture: Architecture, config: BranchConfig, backbone_widths: Sequence[int]) -> None:
        count = len(config.class_ids)
        smaller = replace(architecture, num_queries=config.num_queries, decoder_layers=config.decoder_layers)
        super().__init__(replace(smaller, num_classes=count, num_labels=count))
        self.depth = config.depth
        if self.depth == "backbone":
            self.backbone = backbone_of(architecture)
        if self.depth != "decoder":
            self.pyramid, self.encoder = Pyramid(architecture, backbone_widths), Encoder(architecture)


class SharedFeatures:
    """The detector's own features of a batch. Each is computed when a head first needs it, unless it is given."""

    def __init__(
        self, detector: Dino, images: Tensor, padding_mask: Tensor | None, given: FrozenFeatures | None = None
    ) -> None:
        check_inputs(images, padding_mask)
        self.detector, self.images, self.padding_mask = detector, images, padding_mask
        self._maps = pad_maps(given.images) if given and given.depth == "encoder" else None
        is_memory = given and given.depth == "decoder"
        self._memory = Memory.of_images(given.images, padding_mask is not None) if given and is_memory else None

    def maps(self) -> list[Tensor]:
        if self._maps is None:
            self._maps = self.detector.backbone(self.images)
        return self._maps

    def memory(self) -> Memory:
        if self._memory is None:
            self._memory = self.detector.encoder(*self.detector.pyramid(self.maps(), self.padding_mask))
        return self._memory

    def memory_for(self, head: nn.Module) -> Memory:
        if not isinstance(head, Branch) or head.depth == "decoder":
            return self.memory()
        maps = head.backbone(self.images) if head.depth == "backbone" else self.maps()
        return head.encoder(*head.pyramid(maps, self.padding_mask))
