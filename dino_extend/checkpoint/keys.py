"""How the names of our modules' tensors relate to TAO's, which IDEA's DINO shares."""

import re

from dino_extend.model import Architecture
from dino_extend.model.architecture import FanShape, ForeignShape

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


def stored_keys(name: str, architecture: Architecture) -> list[str]:
    """The keys under which a checkpoint holds our tensor `name`. There are several for the decoder's shared heads."""
    is_foreign = name.startswith("backbone.") and isinstance(architecture.backbone, ForeignShape)
    if is_foreign or name.startswith("branches."):  # TAO has no names for these
        return [name]
    for pattern, replacement in (*(_FAN if isinstance(architecture.backbone, FanShape) else _RESNET), *_DETECTOR):
        name = re.sub(pattern, replacement, name)
    if shared := re.fullmatch(r"(class_embed|bbox_embed)\.0\.(.+)", name):
        owners, layers = ("transformer.decoder.", ""), range(architecture.decoder_layers)
        return [f"{owner}{shared[1]}.{layer}.{shared[2]}" for owner in owners for layer in layers]
    return [name]


def is_unused(key: str) -> bool:
    return _UNUSED.fullmatch(key) is not None


def unused_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """The class token's tensors, which TAO expects in a file although detection never reads them."""
    if not isinstance(architecture.backbone, FanShape):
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


def is_in_module(name: str, module: str, architecture: Architecture) -> bool:
    """Whether our tensor `name` lies in `module`, which may be named as TAO or as we name it."""
    return any(f"{key}.".startswith(f"{module}.") for key in (name, *stored_keys(name, architecture)))
