"""One set of queries, from the encoder's memory to classes and boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dino_extend.model.architecture import Architecture
from dino_extend.model.decoder import Decoder
from dino_extend.model.denoising import NoisyQueries
from dino_extend.model.encoder import Memory
from dino_extend.model.layers import in_full_precision, inverse_sigmoid
from dino_extend.model.predictors import ClassHead
from dino_extend.model.proposals import Proposals


class Stages(NamedTuple):
    """Predictions from first to last."""

    logits: Tensor  # (stages, B, Q, C)
    boxes: Tensor  # (stages, B, Q, 4) centre x, centre y, width, height in 0..1


class HeadOutput(NamedTuple):
    matching: Stages  # the proposals, then each decoder layer
    denoising: Stages | None  # each decoder layer


class QueryHead(nn.Module):
    def __init__(self, architecture: Architecture, active_rows: Sequence[int] | None = None) -> None:
        super().__init__()
        width = architecture.width
        self.proposals = Proposals(width, architecture.num_classes, active_rows)
        self.query_embedding = nn.Embedding(architecture.num_queries, width)
        self.label_embedding = nn.Embedding(architecture.num_labels, width)
        self.decoder = Decoder(architecture)
        self.class_head = ClassHead(width, architecture.num_classes, active_rows)

    def forward(self, memory: Memory, noisy: NoisyQueries | None = None) -> HeadOutput:
        count = self.query_embedding.num_embeddings
        proposal_logits, proposal_boxes = self.proposals(memory, count)
        content = self.query_embedding.weight.expand(len(memory.tokens), -1, -1)
        start, visible = proposal_boxes.detach(), None
        if noisy is not None:
            present = noisy.present[..., None]
            content = torch.cat([self.label_embedding(noisy.labels) * present, content], dim=1)
            start = torch.cat([(inverse_sigmoid(noisy.boxes, self.decoder.eps) * present).sigmoid(), start], dim=1)
            visible = noisy.visibility(count)
        features, boxes = self.decoder(content, start, memory, visible)
        logits = in_full_precision(self.class_head, features)
        matching = Stages(
            torch.cat([proposal_logits[None], logits[:, :, -count:]]),
            torch.cat([proposal_boxes[None], boxes[:, :, -count:]]),
        )
        return HeadOutput(matching, None if noisy is None else Stages(logits[:, :, :-count], boxes[:, :, :-count]))
