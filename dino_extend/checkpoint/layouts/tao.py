"""NVIDIA TAO's and IDEA's DINO, which share their keys, and the conversion of those keys to ours and back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from torch import Tensor

from dino_extend.checkpoint.layouts.base import Extras, Layout, Role, Tensors
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.architecture import Architecture, FanConfig, ForeignConfig

BODY = "backbone.0.body."
QUERIES = "transformer.tgt_embed.weight"  # row i goes with the proposal of rank i

# (our pattern, TAO's name) pairs, applied in turn.
_FAN = (
    (r"^backbone\.stages\.0\.entry", "backbone.patch_embed.backbone.stem"),
    (r"^backbone\.stages", "backbone.patch_embed.backbone.stages"),
    (r"\.entry\.", ".downsample."),
    (r"\.depthwise\.", ".conv_dw."),
    (r"^(backbone.*)\.expand\.", r"\1.mlp.fc1."),
    (r"^(backbone.*)\.reduce\.", r"\1.mlp.fc2."),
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
_DETECTOR = (
    (r"^backbone\.", BODY),
    (r"^pyramid\.projections\.(\d+)\.conv", r"input_proj.\1.0"),
    (r"^pyramid\.projections\.(\d+)\.norm", r"input_proj.\1.1"),
    (r"^pyramid\.level_embedding", "transformer.level_embed"),
    (r"^(encoder.*)\.attention\.", r"\1.self_attn."),
    (r"^(encoder.*)\.attention_norm\.", r"\1.norm1."),
    (r"^(encoder.*)\.feed_forward_norm\.", r"\1.norm2."),
    (r"^encoder", "transformer.encoder"),
    (r"\.(self|cross)_attention\.", r".\1_attn."),
    (r"\.cross_attention_norm\.", ".norm1."),
    (r"\.self_attention_norm\.", ".norm2."),
    (r"\.feed_forward_norm\.", ".norm3."),
    (r"\.feed_forward\.expand\.", ".linear1."),
    (r"\.feed_forward\.reduce\.", ".linear2."),
    (r"^head\.decoder\.position", "transformer.decoder.ref_point_head"),
    (r"^head\.decoder\.box_head", "bbox_embed.0"),
    (r"^head\.decoder", "transformer.decoder"),
    (r"^head\.class_head", "class_embed.0"),
    (r"^head\.label_embedding", "label_enc"),
    (r"^head\.query_embedding", "transformer.tgt_embed"),
    (r"^head\.proposals\.projection", "transformer.enc_output"),
    (r"^head\.proposals\.norm", "transformer.enc_output_norm"),
    (r"^head\.proposals\.class_head", "transformer.enc_out_class_embed"),
    (r"^head\.proposals\.box_head", "transformer.enc_out_bbox_embed"),
)
# Stored, but with no path to the outputs: FAN's class token, classifiers, and batch norms' counters.
_UNUSED = re.compile(
    re.escape(BODY)
    + r"(cls_token|cls_attn_blocks\.\d+\.(gamma2|attn\..+|mlp\..+)|(fc|head|norm)\..+|.+\.num_batches_tracked)"
)

LIGHTNING_PREFIX = "model.model."

_SETTINGS_IN_ARGS = {
    "pe_temperature_h": "pe_temperatureH",
    "pe_temperature_w": "pe_temperatureW",
    "num_heads": "nheads",
    "encoder_points": "enc_n_points",
    "decoder_points": "dec_n_points",
}
_STANDARD_ARGS = {"dilation": False, "transformer_activation": "relu", "decoder_module_seq": ["sa", "ca", "ffn"]}


@dataclass(frozen=True)
class DinoKeys:
    """Converts between our modules' tensor names and the keys of TAO's and IDEA's checkpoints."""

    architecture: Architecture

    def stored_keys(self, name: str) -> list[str]:
        """There are several for the decoder's shared heads."""
        backbone = self.architecture.backbone
        if name.startswith("branches.") or (name.startswith("backbone.") and isinstance(backbone, ForeignConfig)):
            return [name]  # TAO has no names for these
        for pattern, replacement in (*(_FAN if isinstance(backbone, FanConfig) else _RESNET), *_DETECTOR):
            name = re.sub(pattern, replacement, name)
        if shared := re.fullmatch(r"(class_embed|bbox_embed)\.0\.(.+)", name):
            owners, layers = ("transformer.decoder.", ""), range(self.architecture.decoder_layers)
            return [f"{owner}{shared[1]}.{layer}.{shared[2]}" for owner in owners for layer in layers]
        return [name]

    def to_stored(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies on the CPU."""
        tensors: dict[str, Tensor] = {}
        for name, tensor in state.items():
            tensors |= dict.fromkeys(self.stored_keys(name), tensor.to("cpu", copy=True))
        return tensors

    def to_model(
        self, tensors: Mapping[str, Tensor], like: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], list[str]]:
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
                state[name] = copies[0]
        return state, problems + [f"{key} has no place in the model" for key in sorted(unclaimed)]

    def is_in_module(self, name: str, module: str) -> bool:
        """Whether our tensor `name` lies in `module`, which may be named as TAO or as we name it."""
        return any(f"{key}.".startswith(f"{module}.") for key in (name, *self.stored_keys(name)))


def is_unused(key: str) -> bool:
    return _UNUSED.fullmatch(key) is not None


def unused_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """The class token's tensors, which TAO expects in a file although detection never reads them."""
    if not isinstance(architecture.backbone, FanConfig):
        return {}
    width = architecture.backbone.width
    linears = {f"attn.{name}": (width, width) for name in ("q", "k", "v", "proj")}
    linears |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    shapes: dict[str, tuple[int, ...]] = {f"{BODY}cls_token": (1, 1, width)}
    for block in (f"{BODY}cls_attn_blocks.0", f"{BODY}cls_attn_blocks.1"):
        shapes[f"{block}.gamma2"] = (width,)
        for name, shape in linears.items():
            shapes |= {f"{block}.{name}.weight": shape, f"{block}.{name}.bias": shape[:1]}
    return shapes


class Tao(Layout):
    name = "tao"
    title = "TAO DINO"
    trainable = True
    marker = "label_enc.weight"
    head = "class_embed.0.weight"
    queries = "transformer.tgt_embed.weight"
    background_first = True
    class_tensors = MappingProxyType(
        {
            r"class_embed\.\d+\.(weight|bias)": Role.HEAD,
            r"enc_out_class_embed\.(weight|bias)": Role.PROPOSAL_HEAD,
            r"label_enc\.weight": Role.LABEL_TABLE,
        }
    )

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        # TAO evaluates through Lightning, which refuses a file that gives no version.
        defaults = {"pytorch-lightning_version": "2.2.0"}
        if prefix == LIGHTNING_PREFIX:
            # Without this tag, TAO 7 takes the file for a public one and fine-tunes from a random backbone.
            defaults["tao_model"] = "dino"
        return defaults | super().updated_extras(extras, tensors, prefix, metadata)

    def usage(self, tensors: Tensors, path: Path) -> str:
        return f"In TAO, set dataset.num_classes to {self.count_classes(tensors)}."


class Idea(Layout):
    name = "idea"
    title = "IDEA DINO"
    trainable = True
    weights_key = "model"
    marker = Tao.marker
    head = Tao.head
    queries = Tao.queries
    background_first = True
    class_tensors = Tao.class_tensors

    def claims(self, container: str | None, prefix: str, tensors: Tensors) -> bool:
        has_fan_backbone = any(key.startswith("backbone.0.body.patch_embed.") for key in tensors)  # only TAO has FAN
        return self.head in tensors and container == "model" and "model." not in prefix and not has_fan_backbone

    def settings(self, extras: Extras) -> dict[str, int | float | list[int]]:
        args = _args(extras)
        stored = {ours: args[key] for ours, key in _SETTINGS_IN_ARGS.items() if isinstance(args.get(key), int | float)}
        return {"inverse_sigmoid_eps": 1e-3, **stored}

    def check_variant(self, extras: Extras, path: Path | None) -> None:
        for key, standard in _STANDARD_ARGS.items():
            if (value := _args(extras).get(key, standard)) != standard:
                raise DinoExtendError(
                    f"{path} was trained with {key} = {value!r}, a variant of DINO that does not run here: "
                    "add classes to it with `remap`, and train the result with IDEA's code."
                )

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        extras = super().updated_extras(extras, tensors, prefix, metadata)
        if "dn_labelbook_size" in _args(extras):
            extras["args"]["dn_labelbook_size"] = len(tensors[self.marker]) - 1
        return extras

    def usage(self, tensors: Tensors, path: Path) -> str:
        return (
            f"In IDEA's config, set num_classes = {self.count_classes(tensors)} "
            f"and dn_labelbook_size = {len(tensors[self.marker]) - 1}."
        )


def _args(extras: Extras) -> Extras:
    return extras["args"] if isinstance(extras.get("args"), dict) else {}
