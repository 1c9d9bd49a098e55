"""A transformers detector behind the `Detector` protocol."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.batch import Batch, Targets, unpadded
from dino_extend.core.boxes import soft_nms
from dino_extend.core.detections import DetectorOutput, QuerySet, widen
from dino_extend.models.architecture import BranchDepth
from dino_extend.models.layers import evaluating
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
from dino_extend.models.transformers.branch import STRIDES, DenseBranch, dense_loss, pyramid_inputs
from dino_extend.models.transformers.families import (
    BRANCH_QUERIES,
    CLASS_HEADS,
    PROPOSAL_HEADS,
    DenseBranchConfig,
    TransformersArchitecture,
)
from dino_extend.models.transformers.forward import GivenMaps, Inputs, cached_maps, log_odds, run, stretched
from dino_extend.models.transformers.loss import Response, aligned, distillation_loss, own_loss
from dino_extend.spec import ModelSpec

NEW_CLASS_MARGIN = 4.0  # in logits
_ANY_HEAD = re.compile(rf"(^|\.)({CLASS_HEADS}|{PROPOSAL_HEADS})(\.weight|\.bias)?$")
_HEAD_PARTS = re.compile(r"decoder|query|^class_|^bbox_")


class TransformersDetector(Detector):
    def __init__(self, architecture: TransformersArchitecture, classes: Sequence[str], model: Any) -> None:
        """Takes `model`, a `...ForObjectDetection` with a row for every class, apart."""
        super().__init__()
        self.architecture, self.family, self.classes = architecture, architecture.family, list(classes)
        self.backbone = model.get_submodule(self.family.backbone)
        model.set_submodule(self.family.backbone, GivenMaps())
        self.transformer = model
        self.branches = nn.ModuleList()
        self._set_branches(architecture.branches)

    def _set_branches(self, configs: tuple[DenseBranchConfig, ...]) -> None:
        self.architecture = replace(self.architecture, branches=configs)
        del self.branches[len(configs) :]
        for config in configs[len(self.branches) :]:
            with torch.no_grad(), evaluating(self.backbone):
                maps = pyramid_inputs(self.encode(torch.zeros(1, 3, 64, 64)))
            own = deepcopy(self.backbone) if config.depth == "backbone" else None
            self.branches.append(DenseBranch([level.shape[1] for level in maps], len(config.class_ids), own))
        branch_sets = [QuerySet(BRANCH_QUERIES, config.class_ids) for config in configs]
        own_ids = sorted(set(range(len(self.classes))).difference(*(config.class_ids for config in configs)))
        self.query_sets = (QuerySet(self.architecture.num_queries, tuple(own_ids)), *branch_sets)
        for head in self._class_heads():  # the rows of the branches' classes stay in the file, and are not used
            vars(head).pop("forward", None)
            if configs:
                vars(head)["forward"] = partial(_some_rows, head, own_ids + [len(self.classes)] * self.family.softmax)

    def _class_heads(self) -> list[nn.Linear]:
        parts = self.transformer.named_modules()
        return [part for name, part in parts if isinstance(part, nn.Linear) and _ANY_HEAD.search(name)]

    def model_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of a state dict of ours that are the model's, under transformers' names."""
        prefixes = {"backbone.": f"{self.family.backbone}.", "transformer.": ""}
        return {
            theirs + name.removeprefix(ours): tensor
            for ours, theirs in prefixes.items()
            for name, tensor in state.items()
            if name.startswith(ours)
        }

    @property
    def newest_head(self) -> nn.Module:
        if self.branches:
            return self.branches[-1]
        parts = (*self.transformer.named_children(), *self.transformer.model.named_children())
        return nn.ModuleDict({name: part for name, part in parts if _HEAD_PARTS.search(name)})

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        check_inputs(images, padding_mask)
        inputs = self._inputs(images, padding_mask)
        if padding_mask is None or not self.branches:
            return self._predict(inputs)
        # A branch takes no padding.
        each = [self(image[None]) for image in unpadded(images, padding_mask)]
        rest = (torch.cat(part)[:, self.query_sets[0].size :] for part in zip(*each, strict=True))
        return _joined([self._own_output(inputs), DetectorOutput(*rest)])

    def forward_from(self, images: Tensor, frozen: FrozenFeatures | None) -> DetectorOutput:
        return self._predict(self._inputs(images, None, frozen))

    def _predict(self, inputs: Inputs) -> DetectorOutput:
        outputs = [self._own_output(inputs)]
        for branch, queries in zip(self.branches, self.query_sets[1:], strict=True):
            logits, boxes = branch(*self._branch_inputs(branch, inputs.images, inputs.maps))[:2]
            outputs.append(DetectorOutput(widen(soft_nms(logits, boxes), queries.columns, len(self.classes)), boxes))
        return _joined(outputs)

    def _own_output(self, inputs: Inputs) -> DetectorOutput:
        output = run(self.transformer, inputs)
        return DetectorOutput(self._own_logits(output.logits, len(self.classes)), output.pred_boxes)

    def _own_logits(self, logits: Tensor, num_classes: int) -> Tensor:
        """As log-odds, with a column for each of so many classes."""
        logits, columns = log_odds(logits) if self.family.softmax else logits, self.query_sets[0].columns
        return logits if len(columns) == num_classes else widen(logits, columns, num_classes)

    def _inputs(self, images: Tensor, padding_mask: Tensor | None, frozen: FrozenFeatures | None = None) -> Inputs:
        if not self.family.takes_padding and padding_mask is not None:
            images, padding_mask, frozen = self._fit(images, padding_mask), None, None  # cached at other sizes
        images = self._fit(images)
        return Inputs(images, padding_mask, cached_maps(frozen.images) if frozen else self._maps(images))

    def _fit(self, images: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        if self.family.takes_padding:
            return images
        return stretched(images, padding_mask, self.transformer.config.backbone_config)

    def _maps(self, images: Tensor, backbone: nn.Module | None = None) -> list[Tensor]:
        maps = (backbone or self.backbone)(images.contiguous(memory_format=torch.channels_last))
        maps = list(getattr(maps, "feature_maps", maps))
        # These families read only the last, and the finest would take most of the cache.
        return maps[-len(STRIDES) :] if self.family.fixed_queries else maps

    def _branch_inputs(self, branch: Any, images: Tensor, maps: list[Tensor] | None) -> tuple[list[Tensor], int, int]:
        if branch.backbone or maps is None:
            maps = self._maps(images, branch.backbone)
        return maps, int(images.shape[2]), int(images.shape[3])

    def encode(self, images: Tensor, padding_mask: Tensor | None = None) -> list[Tensor]:
        return self._inputs(images, padding_mask).maps

    def frozen_features(self, image: Tensor, depth: BranchDepth) -> list[Tensor]:
        return [level[0].permute(1, 2, 0) for level in self.encode(image[None])]

    def loss(
        self, batch: Batch, settings: ModelSpec, options: LossOptions, frozen: FrozenFeatures | None = None
    ) -> Losses:
        if self.branches:
            return self._branch_loss(batch, frozen)
        inputs, targets = self._inputs(batch.images, batch.padding_mask, frozen), batch.targets
        distillation = options.distillation
        distilled = [index for index, path in enumerate(batch.paths) if distillation and path in distillation.images]
        # Where there are only pseudo-labels, the teacher's own outputs are the better target.
        is_labelled = (targets.objects.present & ~targets.objects.is_pseudo).any(1).tolist()
        taught = [index for index, labelled in enumerate(is_labelled) if labelled or index not in distilled]
        losses = Losses(batch.images.new_zeros(()), batch.images.new_zeros(1, 3))
        if taught:
            forward = partial(run, self.transformer, inputs.of_images(taught))
            losses = own_loss(forward, self._class_heads(), targets.of_images(taught), self.family.softmax)
        if distillation and distilled:
            ours = theirs = inputs.of_images(distilled)
            if any(weight.requires_grad for weight in self.backbone.parameters()):
                theirs = cast(TransformersDetector, distillation.teacher)._inputs(ours.images, ours.padding_mask)
            term = self._distil(ours, theirs, targets.of_images(distilled), distillation)
            losses = losses._replace(total=losses.total + term * len(distilled) / len(batch.paths))
        return losses

    def _branch_loss(self, batch: Batch, frozen: FrozenFeatures | None) -> Losses:
        branch, dense = cast(DenseBranch, self.branches[-1]), []
        for index, image in enumerate(unpadded(batch.images, batch.padding_mask)):
            maps = cached_maps([frozen.images[index]]) if frozen else None
            dense.append(branch.everywhere(*self._branch_inputs(branch, self._fit(image[None]), maps)))
        return dense_loss(dense, batch.targets)

    def distillation_loss(
        self, batch: Batch, distillation: Distillation, frozen: FrozenFeatures, teacher_frozen: FrozenFeatures
    ) -> Tensor:
        ours = self._inputs(batch.images, batch.padding_mask, frozen)
        teacher = cast(TransformersDetector, distillation.teacher)
        theirs = teacher._inputs(batch.images, batch.padding_mask, teacher_frozen)
        return self._distil(ours, theirs, batch.targets, distillation)

    def _distil(self, ours: Inputs, theirs: Inputs, targets: Targets, distillation: Distillation) -> Tensor:
        teacher = cast(TransformersDetector, distillation.teacher)
        with torch.no_grad():
            wanted = teacher._respond(theirs, len(self.classes))
        response = self._respond(ours, len(self.classes))
        # The classes of the teacher's branches count as new: the student has to learn them.
        old_ids = torch.tensor(teacher.query_sets[0].columns, device=response.boxes.device)
        with torch.autocast(old_ids.device.type, enabled=False):
            if not self.family.fixed_queries:
                response = aligned(response, wanted, old_ids)
            loss = distillation_loss(response, wanted, targets, old_ids, distillation.class_weight)
        if not loss.isfinite():
            raise FloatingPointError
        return distillation.weight * loss

    def _respond(self, inputs: Inputs, num_classes: int) -> Response:
        with evaluating(self.transformer):  # in training, some families have further queries
            output = run(self.transformer, inputs)
        memory = getattr(output, "encoder_last_hidden_state", None)  # RF-DETR has no encoder
        levels = inputs.maps if memory is None else [memory] if isinstance(memory, Tensor) else memory
        tokens = torch.cat([level.float().flatten(1) for level in levels], dim=1)
        logits = self._own_logits(output.logits, num_classes)
        return Response(logits, output.pred_boxes, output.last_hidden_state, tokens)

    def parameter_group(self, name: str) -> ParameterGroup:
        if re.match(r"(branches\.\d+\.)?backbone\.", name):
            return "backbone"
        if name.startswith("branches."):
            return "class_heads" if ".class_head." in name else "branch"
        return "class_heads" if _ANY_HEAD.search(name) else "detector"

    def configure_training(
        self, *, dropout: float = 0.0, drop_path: float = 0.0, recompute: bool = False, compiled: bool = False
    ) -> None:
        for module in self.transformer.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
            elif isinstance(getattr(module, "dropout", None), float):
                module.dropout = dropout

    @torch.no_grad()
    def shift_class_bias(self, class_ids: Sequence[int], final: float, proposal: float) -> None:
        if self.branches:  # it starts afresh, and was never silenced
            return
        for name, bias in self.transformer.named_parameters():
            if name.endswith(".bias") and _ANY_HEAD.search(name):
                bias[list(class_ids)] += proposal if re.search(PROPOSAL_HEADS, name) else final

    def train_only_classes(self, class_ids: Sequence[int]) -> None:
        """A few replay images cannot hold the rows of 80 classes, and Adam moves a row however small its gradient."""
        for name, weight in self.transformer.named_parameters():
            if _ANY_HEAD.search(name):
                weight.register_hook(partial(_only_rows, list(class_ids)))
        if self.family.softmax:
            # As a small share of "no object", a class starts at one low score everywhere, as it does under a sigmoid.
            head = self.output_layers().classes
            head.weight.data[list(class_ids)] = head.weight.data[-1].clone()
            head.bias.data[list(class_ids)] = head.bias.data[-1] - NEW_CLASS_MARGIN

    def projected_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        return {
            name: layer
            for name, layer in self.transformer.named_modules()
            if (isinstance(layer, nn.Linear) and not _ANY_HEAD.search(name))
            or (isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1)
        }

    def output_layers(self) -> OutputLayers:
        if self.branches:
            return OutputLayers(cast(DenseBranch, self.branches[-1]).class_head, None)
        config = self.transformer.config
        last = getattr(config, "eval_idx", -1) % config.decoder_layers
        return OutputLayers(self.transformer.get_submodule(self.family.final_head.format(last=last)), None)

    def head_features(self, image: Tensor, frozen: FrozenFeatures | None = None) -> HeadFeatures:
        head = self.output_layers().classes
        inputs = self._inputs(image[None].to(head.weight.device), None, frozen)
        if self.branches:
            branch = self.branches[-1]
            logits, boxes, _, features = branch(*self._branch_inputs(branch, inputs.images, inputs.maps))
            logits = soft_nms(logits, boxes)
        else:
            seen: list[Tensor] = []
            with head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
                logits, boxes = self._own_output(inputs)
            features = seen[-1]
        logits, boxes, features = (part[0].float().cpu() for part in (logits, boxes, features))
        return HeadFeatures(logits, boxes, features, features.new_zeros(0, *features.shape))

    def with_branch(self, class_ids: Sequence[int], depth: BranchDepth = "decoder") -> "TransformersDetector":
        extended = deepcopy(self)
        config = DenseBranchConfig(tuple(class_ids), "backbone" if depth == "backbone" else "decoder")
        extended._set_branches((*self.architecture.branches, config))
        for part in (extended.backbone, extended.transformer, *extended.branches[:-1]):
            part.requires_grad_(False)
        return extended

    def without_branches(self) -> "TransformersDetector":
        if not self.branches:
            return self
        plain = deepcopy(self)
        plain._set_branches(())
        return plain


def _joined(outputs: Sequence[DetectorOutput]) -> DetectorOutput:
    return DetectorOutput(*(torch.cat(parts, dim=1) for parts in zip(*outputs, strict=True)))


def _some_rows(head: nn.Linear, rows: list[int], features: Tensor) -> Tensor:
    """Rows are selected before the product, since a product of another shape may round differently."""
    return F.linear(features, head.weight[rows], head.bias[rows])


def _only_rows(rows: list[int], gradient: Tensor) -> Tensor:
    kept = torch.zeros_like(gradient)
    kept[rows] = gradient[rows]
    return kept
