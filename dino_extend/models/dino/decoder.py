"""DINO's query head: proposals, denoising queries, the decoder, and the class and box heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from dino_extend.core.free_sizes import at_most, sizes_are_free
from dino_extend.models.architecture import Architecture
from dino_extend.models.dino.encoder import DeformableAttention, Memory, QueryAttention, TokenGrid
from dino_extend.models.layers import MLP, FeedForward, Recomputable, box_encoding, in_full_precision, inverse_sigmoid

PRIOR_LOGIT = -math.log(99)  # a score of 0.01, so that background does not swamp the first steps


class NoisyQueries(NamedTuple):
    """`groups` groups, each T positives and then T negatives, T being the largest box count in any image."""

    labels: Tensor  # (B, D)
    boxes: Tensor  # (B, D, 4)
    present: Tensor  # (B, D), false in the slots of images with fewer than T boxes
    groups: int

    def visibility(self, num_queries: int) -> Tensor:
        """The attention mask, denoising queries first. Only a group sees itself, since it leaks the ground truth."""
        size = self.labels.shape[1]
        index = torch.arange(size + num_queries, device=self.labels.device)
        group = index // (size // self.groups)
        return (group[:, None] == group) | (index >= size)


@dataclass(frozen=True)
class Denoising:
    number: int = 100
    label_noise: float = 0.5
    box_noise: float = 1.0
    max_groups: int | None = None

    def queries(self, labels: Tensor, boxes: Tensor, present: Tensor, num_classes: int) -> NoisyQueries | None:
        """From targets padded to (B, T); None if there are none."""
        max_boxes = labels.shape[1]
        if max_boxes == 0 or self.number == 0:
            return None
        groups = max(1, self.number // max_boxes) if self.number >= 50 else 2 * self.number  # TAO's rule
        groups = min(groups, self.max_groups or groups)
        labels = labels.repeat(1, 2 * groups)
        replaced = torch.rand(labels.shape, device=labels.device) < self.label_noise / 2
        labels = torch.where(replaced, torch.randint_like(labels, num_classes), labels)
        boxes = self._jitter(boxes[:, None, None].repeat(1, groups, 2, 1, 1))
        return NoisyQueries(labels, boxes.flatten(1, 3), present.repeat(1, 2 * groups), groups)

    def _jitter(self, boxes: Tensor) -> Tensor:
        """(B, groups, 2, T, 4): corners move by up to half the box's size, or for negatives by half to all of it."""
        if self.box_noise == 0:
            return boxes
        distance = torch.rand_like(boxes)
        distance[:, :, 1] += 1
        direction = torch.randint_like(boxes, 2) * 2 - 1
        half_size = boxes[..., 2:].tile(2) / 2
        corners = box_convert(boxes, "cxcywh", "xyxy") + direction * distance * half_size * self.box_noise
        return box_convert(corners.clamp(0, 1), "xyxy", "cxcywh")


class ClassHead(nn.Linear):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__(width, num_classes)
        nn.init.constant_(self.bias, PRIOR_LOGIT)


class BoxHead(MLP):
    """A correction to a box's logits, which starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, width, 4)
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)


class Proposals(nn.Module):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.class_head = ClassHead(width, num_classes)
        self.box_head = BoxHead(width)

    def forward(self, memory: Memory, count: int, chosen: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The class logits (B, count, C) and boxes (B, count, 4) of the tokens `chosen`, or else of the best."""
        priors, unusable = token_boxes(memory.grid)
        tokens = memory.tokens.masked_fill(unusable, 0)
        with torch.no_grad():  # only the chosen tokens reach the loss, so only they need a backward pass
            chosen = (self.rank(tokens, count) if chosen is None else chosen)[..., None]
        features = self.features(tokens.take_along_dim(chosen, dim=1))
        prior_logits = priors.logit().masked_fill(unusable, math.inf).expand(len(tokens), -1, -1)
        box_logits = prior_logits.take_along_dim(chosen, dim=1) + in_full_precision(self.box_head, features)
        return in_full_precision(self.class_head, features), box_logits.sigmoid()

    def choose(self, memory: Memory, count: int) -> Tensor:
        """(B, count) indices of the tokens that `forward` would take."""
        return self.rank(memory.tokens.masked_fill(token_boxes(memory.grid)[1], 0), count)

    def features(self, tokens: Tensor) -> Tensor:
        # Autocast may also cache the weight that it cast for `rank`, which has no gradient.
        return self.norm(in_full_precision(self.projection, tokens))

    def rank(self, tokens: Tensor, count: int) -> Tensor:
        """(B, count) indices of the tokens with the highest class logit."""
        scores = in_full_precision(self.class_head, self.features(tokens)).amax(-1)
        available = scores.shape[1]
        if not sizes_are_free() and available >= count:
            return scores.topk(count).indices
        return scores.topk(at_most(available, count)).indices[:, torch.arange(count, device=scores.device) % available]


def token_boxes(grid: TokenGrid) -> tuple[Tensor, Tensor]:
    """A square (B, S, 4) on each token, and (B, S, 1) whether it is padding or too near the edge to use."""
    sides = [grid.centres.new_full((h * w, 2), 0.05 * 2**level) for level, (h, w) in enumerate(grid.level_shapes)]
    boxes = torch.cat([grid.centres, torch.cat(sides).expand_as(grid.centres)], dim=-1)
    unusable = ((boxes <= 0.01) | (boxes >= 0.99)).any(-1)
    if grid.padding is not None:
        unusable = unusable | grid.padding
    return boxes, unusable[..., None]


class DecoderLayer(Recomputable):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, heads = architecture.width, architecture.num_heads
        self.self_attention = QueryAttention(width, heads)
        self.self_attention_norm = nn.LayerNorm(width)
        self.cross_attention = DeformableAttention(width, heads, architecture.num_levels, architecture.decoder_points)
        self.cross_attention_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, architecture.feedforward_width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor, position: Tensor, anchors: Tensor, memory: Memory, visible: Tensor | None) -> Tensor:
        x = self.self_attention_norm(x + self.dropout(self.self_attention(x, position, visible)))
        x = self.cross_attention_norm(x + self.dropout(self.cross_attention(x + position, anchors, *memory)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class AuxiliaryHeads(nn.Module):
    """Those of a decoder layer before the last, where the layers do not share theirs."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.class_head = ClassHead(architecture.width, architecture.num_classes)
        self.box_head = BoxHead(architecture.width)


def _by_layer(heads: Sequence[nn.Module], features: Tensor) -> Tensor:
    """`features` (layers, B, Q, C) through one head for all layers, or through one for each."""
    if len(heads) == 1:
        return in_full_precision(heads[0], features)
    return torch.stack([in_full_precision(head, features[layer]) for layer, head in enumerate(heads)])


class Decoder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.width = width = architecture.width
        self.points = architecture.decoder_points
        self.eps = architecture.inverse_sigmoid_eps
        self.prediction_eps = architecture.prediction_eps or self.eps
        self.layers = nn.ModuleList(DecoderLayer(architecture) for _ in range(architecture.decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.position = MLP(2 * width, width, width)
        self.box_head = BoxHead(width)
        own_heads = architecture.decoder_layers - 1 if architecture.head_per_layer else 0
        self.auxiliary = nn.ModuleList(AuxiliaryHeads(architecture) for _ in range(own_heads))

    def forward(self, x: Tensor, boxes: Tensor, memory: Memory, visible: Tensor | None) -> tuple[Tensor, Tensor]:
        """Every layer's features (layers, B, Q, C) and predicted boxes (layers, B, Q, 4)."""
        valid_ratios = memory.grid.valid_ratios.repeat(1, 1, 2)[:, None]  # (B, 1, L, 4)
        outputs: list[Tensor] = []
        references = [boxes]
        heads = [*(cast(BoxHead, each.box_head) for each in self.auxiliary), self.box_head]
        for index, layer in enumerate(self.layers):
            if index:
                head = heads[index - 1] if self.auxiliary else self.box_head
                box_logits = inverse_sigmoid(references[-1].detach(), self.eps) + in_full_precision(head, x)
                references.append(box_logits.sigmoid())
            on_levels = references[-1].detach()[:, :, None] * valid_ratios  # (B, Q, L, 4)
            position = self.position(box_encoding(on_levels[:, :, 0], self.width // 2))
            anchors = torch.cat([on_levels[..., :2], on_levels[..., 2:] * (0.5 / self.points)], dim=-1)
            x = layer(x, position, anchors, memory, visible)
            outputs.append(x)
        features = self.norm(torch.stack(outputs))
        # The references are not detached here, so a layer's loss also trains the one before ("look forward twice").
        box_logits = inverse_sigmoid(torch.stack(references), self.prediction_eps) + _by_layer(heads, features)
        return features, box_logits.sigmoid()


class Stages(NamedTuple):
    """Predictions from first to last."""

    logits: Tensor  # (stages, B, Q, C)
    boxes: Tensor  # (stages, B, Q, 4) centre x, centre y, width, height in 0..1


class HeadOutput(NamedTuple):
    matching: Stages  # the proposals, then each decoder layer
    denoising: Stages | None  # each decoder layer


class QueryHead(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.proposals = Proposals(width, architecture.num_classes)
        self.query_embedding = nn.Embedding(architecture.num_queries, width)
        self.label_embedding = nn.Embedding(architecture.num_labels, width)
        self.decoder = Decoder(architecture)
        self.class_head = ClassHead(width, architecture.num_classes)

    @property
    def class_heads(self) -> list[ClassHead]:
        """The decoder layers': the one that they share, or one for each."""
        return [*(cast(ClassHead, each.class_head) for each in self.decoder.auxiliary), self.class_head]

    def forward(self, memory: Memory, noisy: NoisyQueries | None = None, chosen: Tensor | None = None) -> HeadOutput:
        count = self.query_embedding.num_embeddings
        proposal_logits, proposal_boxes = self.proposals(memory, count, chosen)
        content = self.query_embedding.weight.expand(len(memory.tokens), -1, -1)
        start, visible = proposal_boxes.detach(), None
        if noisy is not None:
            present = noisy.present[..., None]
            content = torch.cat([self.label_embedding(noisy.labels) * present, content], dim=1)
            start = torch.cat([(inverse_sigmoid(noisy.boxes, self.decoder.eps) * present).sigmoid(), start], dim=1)
            visible = noisy.visibility(count)
        features, boxes = self.decoder(content, start, memory, visible)
        logits = _by_layer(self.class_heads, features)
        matching = Stages(
            torch.cat([proposal_logits[None], logits[:, :, -count:]]),
            torch.cat([proposal_boxes[None], boxes[:, :, -count:]]),
        )
        return HeadOutput(matching, None if noisy is None else Stages(logits[:, :, :-count], boxes[:, :, :-count]))
