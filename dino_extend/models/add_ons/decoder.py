"""A DINO's own add-on: a smaller copy of its query head, and of the parts before that if they must learn too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from dino_extend.core.batch import Batch
from dino_extend.core.detections import DetectorOutput
from dino_extend.models.add_ons.config import DecoderConfig
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.backbones import backbone_of
from dino_extend.models.dino.decoder import QueryHead
from dino_extend.models.dino.detector import Dino
from dino_extend.models.dino.encoder import Encoder, Memory, Pyramid, pad_maps
from dino_extend.models.dino.loss import DinoLoss, head_loss
from dino_extend.models.layers import guard_layer_norms
from dino_extend.models.protocol import Base, Losses, LossOptions
from dino_extend.spec import ModelSpec

MAX_DENOISING_GROUPS = 10  # on cached features, more would take most of a step


class DecoderAddOn(QueryHead, AddOn):
    takes_padding = True

    def __init__(self, config: DecoderConfig, num_classes: int, base: Dino) -> None:
        architecture, self.depth, self.num_queries = base.architecture, config.depth, config.num_queries
        smaller = replace(architecture, num_queries=config.num_queries, decoder_layers=config.decoder_layers)
        super().__init__(replace(smaller, num_classes=num_classes, num_labels=num_classes))
        self.stage = "encoder" if self.depth == "decoder" else "backbone" if self.depth == "encoder" else None
        if self.depth == "backbone":
            self.backbone = backbone_of(architecture)
        if self.depth != "decoder":
            self.pyramid, self.encoder = Pyramid(architecture, cast(Any, base.backbone).widths), Encoder(architecture)
        guard_layer_norms(self)

    def start_from(self, detector: Dino, class_ids: Sequence[int]) -> None:
        """Copy the weights of a detector that has rows for these classes."""
        source, layers = detector.state_dict() | detector.head.state_dict(), len(self.decoder.layers)
        if layers <= len(detector.head.decoder.auxiliary):  # the last layer keeps the heads that fit it
            heads = detector.head.decoder.auxiliary[layers - 1]
            source |= heads.state_dict() | heads.state_dict(prefix="decoder.")
        start = {
            name: source[name][list(class_ids)] if "class_head." in name or "label_embedding" in name else source[name]
            for name in self.state_dict()
        }
        self.load_state_dict(start | {"query_embedding.weight": start["query_embedding.weight"][: self.num_queries]})

    def detect(self, images: Tensor, features: Sequence[Tensor], padding_mask: Tensor | None = None) -> DetectorOutput:
        if self.depth == "decoder":
            memory = Memory.of_maps(features, padding_mask, self.class_head.weight.dtype)
        else:
            memory = self._encode(images, list(features), padding_mask)
        return DetectorOutput(*(stages[-1] for stages in self(memory).matching))

    def loss(self, batch: Batch, features: Sequence[Sequence[Tensor]], settings: ModelSpec, base: Base) -> Losses:
        if self.depth == "decoder":
            memory = Memory.of_images(features, batch.padding_mask is not None)
        else:
            memory = self._encode(batch.images, pad_maps(features), batch.padding_mask)
        loss = DinoLoss.of(settings, LossOptions())
        return head_loss(self, memory, batch.targets, loss, settings, MAX_DENOISING_GROUPS)

    def _encode(self, images: Tensor, maps: list[Tensor], padding_mask: Tensor | None) -> Memory:
        return self.encoder(*self.pyramid(self.backbone(images) if self.depth == "backbone" else maps, padding_mask))
