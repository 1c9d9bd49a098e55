"""A transformers detector as a `Network`."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from dino_extend.core.batch import Batch
from dino_extend.core.detections import DetectorOutput, QuerySet
from dino_extend.core.errors import require
from dino_extend.models.defaults import TRANSFORMERS
from dino_extend.models.distillation import Response, distillation_loss
from dino_extend.models.layers import evaluating
from dino_extend.models.protocol import (
    Distillation,
    Losses,
    LossOptions,
    Network,
    ParameterGroup,
    Stage,
    check_inputs,
)
from dino_extend.models.transformers.families import CLASS_HEADS, PROPOSAL_HEADS, TransformersArchitecture
from dino_extend.models.transformers.forward import (
    GivenMaps,
    Inputs,
    backbone_maps,
    log_odds,
    run,
    size_step,
    stretched,
)
from dino_extend.models.transformers.loss import aligned, own_loss
from dino_extend.models.transformers.padding import image_shares, on_canvas, padded
from dino_extend.spec import ModelSpec

NEW_CLASS_MARGIN = 4.0  # in logits
_ANY_HEAD = re.compile(rf"(^|\.)({CLASS_HEADS}|{PROPOSAL_HEADS})(\.weight|\.bias)?$")
_CAPTURING = "transformers.utils.output_capturing"


class TransformersDetector(Network):
    def __init__(self, architecture: TransformersArchitecture, classes: Sequence[str], model: Any) -> None:
        """Takes `model`, a `...ForObjectDetection`, apart."""
        super().__init__()
        self.architecture, self.family, self.classes = architecture, architecture.family, list(classes)
        self.query_sets = (QuerySet(architecture.num_queries, tuple(range(len(classes)))),)
        self.backbone = model.get_submodule(self.family.backbone)
        model.set_submodule(self.family.backbone, GivenMaps())
        self.transformer = model

    def __getstate__(self) -> dict[str, Any]:
        """transformers' hooks are closures, which do not pickle. It installs them again when it needs them."""
        for module in self.modules():
            vars(module).pop("_output_capturing_hooks_installed", None)
            for key, hook in list(module._forward_hooks.items()):
                if getattr(hook, "__module__", None) == _CAPTURING:
                    del module._forward_hooks[key]
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It finds those hooks in a registry that only a constructor fills, which a new process has not run."""
        super().__setstate__(state)
        for module in self.modules():
            if outputs := getattr(module, "_can_record_outputs", None):
                require(_CAPTURING)._CAN_RECORD_REGISTRY[module] = outputs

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

    def forward_with_maps(
        self, images: Tensor, padding_mask: Tensor | None = None
    ) -> tuple[DetectorOutput, dict[Stage, list[Tensor]]]:
        check_inputs(images, padding_mask)
        inputs = self._inputs(images, padding_mask)
        output = run(self.transformer, inputs)
        detections = DetectorOutput(self._log_odds(output.logits), inputs.in_images(output.pred_boxes))
        if self.architecture.pad_to:  # these maps are the canvas's, and an add-on reads the image's
            return detections, {}
        return detections, {"backbone": [level.permute(0, 2, 3, 1) for level in inputs.maps]}

    def feature_maps(self, images: Tensor, stage: Stage) -> list[Tensor]:
        return [level.permute(0, 2, 3, 1) for level in self._maps(self.fitted(images))]

    def encode(self, images: Tensor) -> list[Tensor]:
        return self._inputs(images, None).maps

    def fitted(self, images: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        return images if self.family.takes_padding else stretched(images, padding_mask, self._size_step())

    def _size_step(self) -> int:
        return 1 if self.family.takes_padding else size_step(self.transformer.config.backbone_config)

    def _inputs(self, images: Tensor, padding_mask: Tensor | None) -> Inputs:
        if self.architecture.pad_to is None:
            images = self.fitted(images, padding_mask)
            return Inputs(images, padding_mask if self.family.takes_padding else None, self._maps(images))
        images, padding_mask = padded(images, padding_mask, self.architecture.pad_to, self._size_step())
        if self.family.reads_mask:
            return Inputs(images, padding_mask, self._maps(images))
        return Inputs(images, None, self._maps(images), image_shares(padding_mask))

    def _maps(self, images: Tensor) -> list[Tensor]:
        maps = backbone_maps(self.backbone, images)
        # These families read only the last map. An add-on reads three, and the finest would take most of its cache.
        return maps[-3:] if self.family.fixed_queries else maps

    def _log_odds(self, logits: Tensor) -> Tensor:
        return log_odds(logits) if self.family.softmax else logits

    def loss(self, batch: Batch, settings: ModelSpec, options: LossOptions) -> Losses:
        inputs, distillation = self._inputs(batch.images, batch.padding_mask), options.distillation
        targets = on_canvas(batch.targets, inputs.shares)
        distilled = [index for index, path in enumerate(batch.paths) if distillation and path in distillation.classes]
        # Where there are only pseudo-labels, the teacher's own outputs are the better target.
        is_labelled = (targets.objects.present & ~targets.objects.is_pseudo).any(1).tolist()
        supervised = [index for index, labelled in enumerate(is_labelled) if labelled or index not in distilled]
        losses = Losses(batch.images.new_zeros(()), batch.images.new_zeros(1, 3))
        if supervised:
            forward = partial(run, self.transformer, inputs.of_images(supervised))
            losses = own_loss(forward, self._class_heads(), targets.of_images(supervised), self.family.softmax)
        if distillation and distilled:
            term = self._distil(inputs.of_images(distilled), batch.of_images(distilled), distillation)
            losses = losses._replace(total=losses.total + term * len(distilled) / len(batch.paths))
        return losses

    def _distil(self, inputs: Inputs, batch: Batch, distillation: Distillation) -> Tensor:
        teacher = cast(TransformersDetector, distillation.teacher)
        with torch.no_grad():
            has_own_maps = any(weight.requires_grad for weight in self.backbone.parameters())
            wanted = teacher._respond(inputs._replace(maps=teacher._maps(inputs.images)) if has_own_maps else inputs)
        response = self._respond(inputs)
        with torch.autocast(inputs.images.device.type, enabled=False):
            response = response if self.family.fixed_queries else aligned(response, wanted)
            loss = distillation_loss(response, wanted, batch, distillation, TRANSFORMERS.distillation)
        if not loss.isfinite():
            raise FloatingPointError
        return loss

    def _respond(self, inputs: Inputs) -> Response:
        with evaluating(self.transformer):  # in training, some families have further queries
            output = run(self.transformer, inputs)
        memory = getattr(output, "encoder_last_hidden_state", None)  # RF-DETR has no encoder
        levels = inputs.maps if memory is None else [memory] if isinstance(memory, Tensor) else memory
        features = torch.cat([level.float().flatten(1) for level in levels], dim=1)
        logits, boxes = self._log_odds(output.logits), inputs.in_images(output.pred_boxes)
        return Response(logits[None], boxes[None], features, output.last_hidden_state)

    def parameter_group(self, name: str) -> ParameterGroup:
        return "backbone" if name.startswith("backbone.") else "class_heads" if _ANY_HEAD.search(name) else "detector"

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
            (head,) = self._class_heads()
            head.weight.data[list(class_ids)] = head.weight.data[-1].clone()
            head.bias.data[list(class_ids)] = head.bias.data[-1] - NEW_CLASS_MARGIN

    def projected_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        return {
            name: layer
            for name, layer in self.transformer.named_modules()
            if (isinstance(layer, nn.Linear) and not _ANY_HEAD.search(name))
            or (isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1)
        }


def _only_rows(rows: list[int], gradient: Tensor) -> Tensor:
    kept = torch.zeros_like(gradient)
    kept[rows] = gradient[rows]
    return kept
