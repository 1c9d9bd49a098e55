"""The accurate add-on's frozen encoders: OWL-ViT's image side for boxes, and DINOv2 for what is in them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.boxes import cell_shares, clipped
from dino_extend.core.errors import require
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.resizing import resized
from dino_extend.models.layers import Linear
from dino_extend.ops.cpu_layers import self_attention

CLIP = Preprocessing(mean=(0.4815, 0.4578, 0.4082), std=(0.2686, 0.2613, 0.2758))
IMAGENET = Preprocessing()
BACKBONE_SCALE = 7 / 12  # of the detector's input size: 448 pixels beside 768
ZOOMS = (0.5, 1.0, 1.6)  # a box's core, the box, and the box with its surroundings


class Features(NamedTuple):
    """Of a batch, for N proposed boxes and a backbone grid of G x G. They do not depend on the classes."""

    boxes: Tensor  # (B, N, 4)
    embeddings: Tensor  # (B, N, text width + 1); a product with a name's embedding and a 1 gives the name's logit
    descriptors: Tensor  # (B, N, descriptor width)
    patches: Tensor  # (B, G, G, patch width)
    pixels: Tensor  # (B, 3, side, side) RGB in 0..1


class Encoders(nn.Module):
    """From transformers' OWL-ViT or OWLv2 detector, and its DINOv2. The text encoder is left out."""

    def __init__(self, detector: Any, backbone: Any) -> None:
        super().__init__()
        vision, patch = detector.config.vision_config, backbone.config.patch_size
        self.vision, self.norm = getattr(detector, detector.config.model_type).vision_model, detector.layer_norm
        self.box_head, self.class_head, self.backbone = detector.box_head, detector.class_head, backbone
        self.side, rows = vision.image_size, vision.image_size // vision.patch_size
        self.grid = round(BACKBONE_SCALE * self.side / patch)
        self.backbone_side, self.num_boxes = self.grid * patch, rows**2
        self.text_width, self.patch_width = self.class_head.dense0.out_features, 2 * backbone.config.hidden_size
        self.descriptor_width = vision.hidden_size + self.patch_width
        self.register_buffer("box_bias", detector.compute_box_bias(rows, rows), persistent=False)
        self.requires_grad_(False).eval()
        _use_fast_layers(self.vision, self.backbone)
        last = (self.box_head.dense2.weight, backbone.layernorm.weight, self.norm.weight)
        self.key = f"encoders {[float(weight.double().abs().sum()) for weight in last]}"  # in the feature cache

    def forward(self, images: Tensor) -> list[Tensor]:
        """`Features` of (B, 3, H, W) RGB in 0..1, which is stretched to a square."""
        pixels = resized(images, (self.backbone_side,) * 2)
        tokens = self.vision(CLIP.standardise(resized(images, (self.side,) * 2))).last_hidden_state
        layers = self.backbone(IMAGENET.standardise(pixels), output_hidden_states=True).hidden_states
        with torch.autocast(images.device.type, enabled=False):  # 16 bits would move a box by whole pixels
            tokens = self.vision.post_layernorm(tokens.float())
            cells = (layers[index][:, -(self.grid**2) :].float() for index in (len(layers) // 2, -1))
            middle, last = (F.layer_norm(each, (self.patch_width // 2,), eps=1e-6) for each in cells)
            patches = torch.cat([middle, last], dim=-1).reshape(-1, self.grid, self.grid, self.patch_width)
            return [*self._proposals(self.norm(tokens[:, 1:] * tokens[:, :1]), last), patches, pixels]

    def _proposals(self, tokens: Tensor, patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes, head = clipped((self.box_head(tokens) + self.box_bias).sigmoid()), self.class_head
        embeddings = torch.cat([F.normalize(head.dense0(tokens), dim=-1), head.logit_shift(tokens)], dim=-1)
        shares = (cell_shares(boxes, self.grid, self.grid, zoom) for zoom in ZOOMS)
        core, whole, around = (F.normalize(each @ patches, dim=-1) for each in shares)
        # The core says what the object is, and the change on zooming out says whether the box holds all of it.
        # Their lengths set how strongly the probe's one ridge penalty holds each.
        descriptors = torch.cat([4 * F.normalize(tokens, dim=-1), 4 * core, 8 * (around - whole)], dim=-1)
        return boxes, embeddings * (F.elu(head.logit_scale(tokens)) + 1), descriptors


def _use_fast_layers(*encoders: Any) -> None:
    """On an AMD processor, ours take half the time of transformers' own."""
    require("transformers").AttentionInterface.register(__name__, _attend)
    for encoder in encoders:
        encoder.config._attn_implementation = __name__
        for layer in encoder.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = Linear


def _attend(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, **_more: Any) -> tuple[Tensor, None]:
    """From (B, heads, tokens, channels). Both encoders see every token, with the usual scale."""
    return self_attention(*(part.transpose(1, 2) for part in (query, key, value))), None
