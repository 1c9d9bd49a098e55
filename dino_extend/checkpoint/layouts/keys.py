"""What the DINO layouts share: the conversion between our modules' tensor names and a family's keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor

from dino_extend.checkpoint.layouts.base import Extras, Layout, Tensors
from dino_extend.models.architecture import Architecture, FanConfig, ForeignConfig, ResNetConfig, SwinConfig

Renames = Sequence[tuple[str, str]]  # (our pattern, their name) pairs, applied in turn

_FAN = (
    (r"^backbone\.stages\.0\.entry", "backbone.patch_embed.backbone.stem"),
    (r"^backbone\.stages", "backbone.patch_embed.backbone.stages"),
    (r"\.entry\.", ".downsample."),
    (r"\.depthwise\.", ".conv_dw."),
    (r"\.expand\.", ".mlp.fc1."),
    (r"\.reduce\.", ".mlp.fc2."),
    (r"^backbone\.to_tokens", "backbone.patch_embed.proj"),
    (r"^backbone\.position", "backbone.pos_embed.token_projection"),
    (r"\.token_attention\.", ".attn."),
    (r"\.channel_attention\.", ".mlp."),
    (r"\.mlp_v\.(conv1|bn|conv2)\.", r".mlp_v.dwconv.\1."),
    (r"^backbone\.class_blocks", "backbone.cls_attn_blocks"),
    (r"^backbone\.downsample", "backbone.learnable_downsample"),
    (r"^backbone\.out_norms\.", "backbone.out_norm"),
)
_RESNET = (
    (r"^backbone\.stem\.0", "backbone.conv1"),
    (r"^backbone\.stem\.1", "backbone.bn1"),
    *((rf"^backbone\.stages\.{stage}", f"backbone.layer{stage + 1}") for stage in range(4)),
)
_SWIN = (
    (r"^backbone\.stem\.0", "backbone.patch_embed.proj"),
    (r"^backbone\.stem\.1", "backbone.patch_embed.norm"),
    (r"^backbone\.stages", "backbone.layers"),
    (r"^backbone\.out_norms\.", "backbone.norm"),
)
# To the names that each backbone's authors gave.
BACKBONE_RENAMES: dict[type, Renames] = {FanConfig: _FAN, ResNetConfig: _RESNET, SwinConfig: _SWIN}

# Stored, but never loaded: FAN's class token, classifiers, batch norms' counters, and what Swin's window size implies.
_UNUSED = re.compile(
    r"backbone\.(0\.(body\.)?)?(cls_token|cls_attn_blocks\.\d+\.(gamma2|attn\..+|mlp\..+)|(fc|head|norm)\..+"
    r"|(?!body\.).+\.(num_batches_tracked|relative_position_index|attn_mask))"
)


def is_unused(key: str) -> bool:
    return _UNUSED.fullmatch(key) is not None


@dataclass(frozen=True)
class Keys:
    """A family fills in the tables."""

    architecture: Architecture

    backbones: ClassVar[Mapping[type, Renames]]  # by the type of the backbone's config
    detector: ClassVar[Renames]
    swapped: ClassVar[tuple[str, ...]]  # the prefixes of the keys that a new backbone replaces
    traits: ClassVar[Mapping[str, Any]] = MappingProxyType({})  # the fields of Architecture that the family fixes

    @classmethod
    def key(cls, name: str, backbone: type | None = None) -> str:
        """For a name, or the start of one, whose key does not depend on the number of layers or levels."""
        for pattern, replacement in cls.backbones[backbone] if backbone else cls.detector:
            name = re.sub(pattern, replacement, name)
        return name

    @classmethod
    def projections(cls, tensors: Tensors, num_levels: int) -> list[Tensor | None]:
        """The weights that project the backbone's maps. None where a map is used as it is."""
        weights = (tensors.get(cls.key(f"pyramid.projections.{level}.conv.weight")) for level in range(num_levels))
        return [weight for weight in weights if weight is None or weight.shape[-1] == 1]

    def stored_keys(self, name: str) -> list[str]:
        """There are several for a tensor that modules share."""
        backbone = type(self.architecture.backbone) if name.startswith("backbone.") else None
        if backbone and issubclass(backbone, ForeignConfig):
            return [name]  # no family has names for these
        return self.placed(self.key(name, backbone))

    def placed(self, key: str) -> list[str]:
        """Finish a `key` that does depend on the number of layers or levels."""
        raise NotImplementedError

    def reordered(self, name: str, tensor: Tensor, *, to_stored: bool) -> Tensor:
        """For a family that keeps a tensor's elements in another order."""
        return tensor

    def to_stored(self, state: Tensors) -> dict[str, Tensor]:
        """Copies on the CPU."""
        tensors: dict[str, Tensor] = {}
        for name, tensor in state.items():
            copy = self.reordered(name, tensor.to("cpu", copy=True), to_stored=True)
            tensors |= dict.fromkeys(self.stored_keys(name), copy)
        return tensors

    def to_model(self, tensors: Tensors, like: Tensors) -> tuple[dict[str, Tensor], list[str]]:
        """A state dict with the names and shapes of `like`, and a message for each mismatch."""
        state, problems = {}, []
        unclaimed = {key for key in tensors if not is_unused(key)}
        for name, own in like.items():
            keys = self.stored_keys(name)
            unclaimed -= set(keys)
            copies = [tensors[key] for key in keys if key in tensors]
            if not copies and is_unused(keys[0]):
                state[name] = own
            elif not copies:
                problems.append(f"{keys[0]} is missing")
            elif copies[0].shape != own.shape:
                problems.append(f"{keys[0]} has shape {list(copies[0].shape)}, not {list(own.shape)}")
            elif not copies[0].isfinite().all():
                problems.append(f"{keys[0]} holds NaN or infinity")
            elif not all(copies[0].equal(copy) for copy in copies[1:]):
                problems.append(f"{keys[0]} is not shared by the decoder's layers")
            else:
                state[name] = self.reordered(name, copies[0], to_stored=False)
        return state, problems + [f"{key} has no place in the model" for key in sorted(unclaimed)]

    def unused_tensors(self) -> dict[str, Tensor]:
        """What the family's own loader expects in a file, although our modules do not store it."""
        backbone, tensors = self.architecture.backbone, {}
        if isinstance(backbone, FanConfig):
            tensors = {name: torch.zeros(shape) for name, shape in _class_token_shapes(backbone.width).items()}
        elif isinstance(backbone, SwinConfig):
            from timm.models.swin_transformer import get_relative_position_index  # too slow for `inspect` and `remap`

            index = get_relative_position_index(backbone.window, backbone.window)
            blocks = ((stage, block) for stage, depth in enumerate(backbone.stage_depths) for block in range(depth))
            tensors = {f"stages.{stage}.blocks.{block}.attn.relative_position_index": index for stage, block in blocks}
        return {self.key(f"backbone.{name}", type(backbone)): tensor for name, tensor in tensors.items()}

    def is_in_module(self, name: str, module: str) -> bool:
        """Whether our tensor `name` lies in `module`, which may be named as the family or as we name it."""
        return any(f"{key}.".startswith(f"{module}.") for key in (name, *self.stored_keys(name)))


def _class_token_shapes(width: int) -> dict[str, tuple[int, ...]]:
    linears = {f"attn.{name}": (width, width) for name in ("q", "k", "v", "proj")}
    linears |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    shapes: dict[str, tuple[int, ...]] = {"cls_token": (1, 1, width)}
    for block in ("class_blocks.0", "class_blocks.1"):
        shapes[f"{block}.gamma2"] = (width,)
        for name, shape in linears.items():
            shapes |= {f"{block}.{name}.weight": shape, f"{block}.{name}.bias": shape[:1]}
    return shapes


class DinoLayout(Layout):
    """A family whose checkpoints run on our own DINO."""

    trainable = True
    keys: ClassVar[type[Keys]]

    def trained_extras(self, extras: Extras, new_backbone: bool) -> Extras:
        """The part of the file that still holds after training. An EMA copy, for one, does not."""
        return {}

    def assumption(self, extras: Extras) -> str | None:
        """What had to be guessed, to follow the file's name in a notice."""
        return None
