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

from dino_extend.core.batch import Batch, unpadded
from dino_extend.core.boxes import soft_nms
from dino_extend.core.detections import DetectorOutput, QuerySet, widen
from dino_extend.core.errors import require
from dino_extend.models.architecture import BranchDepth
from dino_extend.models.dino.encoder import pad_maps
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
from dino_extend.models.transformers.branch import DenseBranch, dense_loss, pyramid_inputs
from dino_extend.models.transformers.families import (
    BRANCH_QUERIES,
    CLASS_HEADS,
    PROPOSAL_HEADS,
    DenseBranchConfig,
    TransformersArchitecture,
)
from dino_extend.models.transformers.loss import Response, aligned, distillation_loss, own_loss
from dino_extend.spec import ModelSpec

_ANY_HEAD = re.compile(rf"(^|\.)({CLASS_HEADS}|{PROPOSAL_HEADS})(\.weight|\.bias)?$")
_HEAD_PARTS = re.compile(r"decoder|query|^class_|^bbox_")


class GivenMaps(nn.Module):
    """Takes the backbone's place in the model, so that its maps can be cached, and shared with a branch."""

    def forward(self, images: Any) -> Any:
        return require("transformers.modeling_outputs").BackboneOutput(feature_maps=tuple(images.feature_maps))


class TransformersDetector(Detector):
    """Only the backbone and the branches run in half precision under autocast, as the models' heads are not guarded."""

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
                maps = pyramid_inputs(self._maps(self._fit(torch.zeros(1, 3, 64, 64))[0]))
            own = deepcopy(self.backbone) if config.depth == "backbone" else None
            self.branches.append(DenseBranch([level.shape[1] for level in maps], len(config.class_ids), own))
        branch_sets = [QuerySet(BRANCH_QUERIES, config.class_ids) for config in configs]
        own_ids = sorted(set(range(len(self.classes))).difference(*(config.class_ids for config in configs)))
        self.query_sets = (QuerySet(self.architecture.num_queries, tuple(own_ids)), *branch_sets)
        for head in self._class_heads():
            vars(head).pop("forward", None)
            if configs:
                head.forward = partial(_some_rows, head, own_ids + [len(self.classes)] * self.family.softmax)  # type: ignore[method-assign]

    def _class_heads(self) -> list[nn.Linear]:
        parts = self.transformer.named_modules()
        return [part for name, part in parts if isinstance(part, nn.Linear) and _ANY_HEAD.search(name)]

    def model_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of a state dict of ours that are the model's, under transformers' names."""
        names = {"backbone": f"{self.family.backbone}.", "transformer": ""}
        parts = ((*name.split(".", 1), tensor) for name, tensor in state.items())
        return {names[owner] + name: tensor for owner, name, tensor in parts if owner in names}

    @property
    def newest_head(self) -> nn.Module:
        if self.branches:
            return self.branches[-1]
        parts = (*self.transformer.named_children(), *self.transformer.model.named_children())
        return nn.ModuleDict({name: part for name, part in parts if _HEAD_PARTS.search(name)})

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        check_inputs(images, padding_mask)
        if padding_mask is not None and self.branches:  # a branch takes no padding
            own = self._own_output(*self._inputs(images, padding_mask, None))
            each = [self(image[None]) for image in unpadded(images, padding_mask)]
            rest = (torch.cat(part)[:, self.query_sets[0].size :] for part in zip(*each, strict=True))
            return DetectorOutput(*(torch.cat(pair, dim=1) for pair in zip(own, rest, strict=True)))
        return self._predict(*self._inputs(images, padding_mask, None))

    def forward_from(self, images: Tensor, frozen: FrozenFeatures | None) -> DetectorOutput:
        return self._predict(*self._inputs(images, None, frozen))

    def _predict(self, images: Tensor, padding_mask: Tensor | None, maps: list[Tensor]) -> DetectorOutput:
        outputs = [self._own_output(images, padding_mask, maps)]
        for branch, queries in zip(self.branches, self.query_sets[1:], strict=True):
            logits, boxes = branch(*self._branch_inputs(branch, images, maps))[:2]
            outputs.append(DetectorOutput(widen(soft_nms(logits, boxes), queries.columns, len(self.classes)), boxes))
        return DetectorOutput(*(torch.cat(parts, dim=1) for parts in zip(*outputs, strict=True)))

    def _own_output(self, images: Tensor, padding_mask: Tensor | None, maps: list[Tensor]) -> DetectorOutput:
        output = self._run(images, padding_mask, maps)
        logits = self._log_odds(output.logits)
        if self.branches:
            logits = widen(logits, self.query_sets[0].columns, len(self.classes))
        return DetectorOutput(logits, output.pred_boxes)

    def _inputs(
        self, images: Tensor, padding_mask: Tensor | None, frozen: FrozenFeatures | None
    ) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """The images and the mask as the model takes them, and the backbone's maps."""
        is_usable = self.family.takes_padding or padding_mask is None
        images, padding_mask = self._fit(images, padding_mask)
        return images, padding_mask, _as_batch(frozen.images) if frozen and is_usable else self._maps(images)

    def _fit(self, images: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """A model that takes no padding was trained on stretched images, whose sides are multiples of its stride."""
        if self.family.takes_padding:
            return images, padding_mask
        config = self.transformer.config.backbone_config
        step = config.patch_size * config.num_windows if hasattr(config, "num_windows") else 32
        size = tuple(max(1, round(int(side) / step)) * step for side in images.shape[2:])
        if padding_mask is None:
            return (images if size == images.shape[2:] else F.interpolate(images, size, mode="bilinear")), None
        each = (F.interpolate(image[None], size, mode="bilinear") for image in unpadded(images, padding_mask))
        return torch.cat(list(each)), None

    def _maps(self, images: Tensor, backbone: nn.Module | None = None) -> list[Tensor]:
        maps = (backbone or self.backbone)(images.contiguous(memory_format=torch.channels_last))
        maps = list(getattr(maps, "feature_maps", maps))
        # These read only the last, and the finest would take most of the cache.
        return maps[-3:] if self.family.fixed_queries else maps

    def _run(self, images: Tensor, padding_mask: Tensor | None, maps: Sequence[Tensor], **arguments: Any) -> Any:
        carrier: Any = images.view_as(images)
        carrier.feature_maps = [level.to(images.dtype) for level in maps]
        with torch.autocast(images.device.type, enabled=False):
            return self.transformer(carrier, None if padding_mask is None else (~padding_mask).long(), **arguments)

    def _branch_inputs(self, branch: Any, images: Tensor, maps: list[Tensor] | None) -> tuple[list[Tensor], int, int]:
        if branch.backbone or maps is None:
            maps = self._maps(images, branch.backbone)
        return maps, int(images.shape[2]), int(images.shape[3])

    def _log_odds(self, logits: Tensor) -> Tensor:
        return log_odds(logits) if self.family.softmax else logits

    def encode(self, images: Tensor, padding_mask: Tensor | None = None) -> Any:
        return self(images, padding_mask)

    def frozen_features(self, image: Tensor, depth: BranchDepth) -> list[Tensor]:
        return [level[0].permute(1, 2, 0) for level in self._maps(self._fit(image[None])[0])]

    def loss(
        self, batch: Batch, settings: ModelSpec, options: LossOptions, frozen: FrozenFeatures | None = None
    ) -> Losses:
        if self.branches:
            branch, dense = cast(DenseBranch, self.branches[-1]), []
            for index, image in enumerate(unpadded(batch.images, batch.padding_mask)):
                maps = _as_batch([frozen.images[index]]) if frozen else None
                dense.append(branch.everywhere(*self._branch_inputs(branch, self._fit(image[None])[0], maps)))
            return dense_loss(dense, batch.targets)
        inputs, distillation = self._inputs(batch.images, batch.padding_mask, frozen), options.distillation
        # Where there are only pseudo-labels, the teacher's own outputs are the better target.
        objects = batch.targets.objects
        is_labelled = (objects.present & ~objects.is_pseudo).any(1).tolist()
        distilled = [index for index, path in enumerate(batch.paths) if distillation and path in distillation.images]
        taught = [index for index, labelled in enumerate(is_labelled) if labelled or index not in distilled]
        losses = Losses(batch.images.new_zeros(()), batch.images.new_zeros(1, 3))
        if taught:
            self.transformer.config.auxiliary_loss = settings.aux_loss
            run = partial(self._run, *_of_images(inputs, taught))
            losses = own_loss(run, self._class_heads(), batch.targets.of_images(taught), self.family.softmax)
        if distillation and distilled:
            ours = _of_images(inputs, distilled)
            is_shared = not any(weight.requires_grad for weight in self.backbone.parameters())
            with torch.no_grad():
                maps = ours[2] if is_shared else cast(TransformersDetector, distillation.teacher)._maps(ours[0])
            term = self._distil(ours, maps, batch.targets.of_images(distilled), distillation)
            losses = losses._replace(total=losses.total + term * len(distilled) / len(batch.paths))
        return losses

    def distillation_loss(
        self, batch: Batch, distillation: Distillation, frozen: FrozenFeatures, teacher_frozen: FrozenFeatures
    ) -> Tensor:
        teacher = cast(TransformersDetector, distillation.teacher)
        maps = teacher._inputs(batch.images, batch.padding_mask, teacher_frozen)[2]
        return self._distil(self._inputs(batch.images, batch.padding_mask, frozen), maps, batch.targets, distillation)

    def _distil(self, inputs: Any, teacher_maps: list[Tensor], targets: Any, distillation: Distillation) -> Tensor:
        teacher = cast(TransformersDetector, distillation.teacher)
        with torch.no_grad():
            wanted = teacher._respond(*inputs[:2], teacher_maps)
        response = self._respond(*inputs)
        # The classes of the teacher's branches count as new: the student has to learn them.
        old_ids = torch.tensor(teacher.query_sets[0].columns, device=response.boxes.device)
        wanted = wanted._replace(logits=widen(wanted.logits, teacher.query_sets[0].columns, len(self.classes)))
        with torch.autocast(old_ids.device.type, enabled=False):
            if not self.family.fixed_queries:
                response = aligned(response, wanted, old_ids)
            loss = distillation_loss(response, wanted, targets, old_ids, distillation.class_weight)
        if not loss.isfinite():
            raise FloatingPointError
        return distillation.weight * loss

    def _respond(self, images: Tensor, padding_mask: Tensor | None, maps: list[Tensor]) -> Response:
        with evaluating(self.transformer):  # in training, some families have further queries
            output = self._run(images, padding_mask, maps)
        memory = getattr(output, "encoder_last_hidden_state", None)
        levels = maps if memory is None else [memory] if isinstance(memory, Tensor) else memory
        memory = torch.cat([level.float().flatten(1) for level in levels], dim=1)
        return Response(self._log_odds(output.logits), output.pred_boxes, output.last_hidden_state, memory)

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

    def output_layers(self) -> OutputLayers:
        if self.branches:
            return OutputLayers(cast(DenseBranch, self.branches[-1]).class_head, None)
        config = self.transformer.config
        last = getattr(config, "eval_idx", -1) % config.decoder_layers
        return OutputLayers(self.transformer.get_submodule(self.family.final_head.format(last=last)), None)

    def head_features(self, image: Tensor, frozen: FrozenFeatures | None = None) -> HeadFeatures:
        head = self.output_layers().classes
        images, _, maps = self._inputs(image[None].to(head.weight.device), None, frozen)
        if self.branches:
            logits, boxes, _, features = self.branches[-1](*self._branch_inputs(self.branches[-1], images, maps))
            logits = soft_nms(logits, boxes)
        else:
            inputs: list[Tensor] = []
            with head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
                logits, boxes = self._own_output(images, None, maps)
            features = inputs[-1]
        return HeadFeatures(
            logits[0].cpu(),
            boxes[0].cpu(),
            features[0].float().cpu(),
            features.new_zeros(0, *features.shape[1:]).float().cpu(),
        )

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


def log_odds(logits: Tensor) -> Tensor:
    """(..., C + 1) logits of a softmax -> (..., C), whose sigmoids are the classes' probabilities."""
    log_shares = logits.log_softmax(-1)
    leads = log_shares.exp() > 0.5
    # 1 - p would round to 0 for a confident query, so its leading class takes the sum of the others instead.
    others = log_shares.masked_fill(leads, -1e4).logsumexp(-1, keepdim=True)
    return (log_shares - torch.where(leads, others, (1 - log_shares.exp().clamp(max=0.5)).log()))[..., :-1]


def _some_rows(head: nn.Linear, rows: list[int], features: Tensor) -> Tensor:
    """Rows are selected before the product, since a product of another shape may round differently."""
    return F.linear(features, head.weight[rows], head.bias[rows])


def _only_rows(rows: list[int], gradient: Tensor) -> Tensor:
    kept = torch.zeros_like(gradient)
    kept[rows] = gradient[rows]
    return kept


def _as_batch(images: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [level.permute(0, 3, 1, 2) for level in pad_maps(images)]


def _of_images(inputs: Any, chosen: list[int]) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    images, padding_mask, maps = inputs
    if len(chosen) == len(images):
        return inputs
    return images[chosen], None if padding_mask is None else padding_mask[chosen], [level[chosen] for level in maps]
