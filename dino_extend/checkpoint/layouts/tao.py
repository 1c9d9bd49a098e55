"""NVIDIA TAO's and IDEA's DINO, which share their keys, and the conversion of those keys to ours and back."""

import re
from pathlib import Path
from types import MappingProxyType

from dino_extend.checkpoint.layouts.base import Extras, Role, Tensors
from dino_extend.checkpoint.layouts.keys import BACKBONE_RENAMES, DinoLayout, Keys
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.architecture import SwinConfig

BODY = "backbone.0.body."
_IDEAS_SWIN = "backbone.0."

_DETECTOR = (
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
    (r"^head\.decoder\.auxiliary\.\d+\.class_head", "head.class_head"),  # MMDetection's, for train.freeze
    (r"^head\.decoder\.auxiliary\.\d+\.box_head", "head.decoder.box_head"),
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

LIGHTNING_PREFIX = "model.model."

_SETTINGS_IN_ARGS = {
    "pe_temperature_h": "pe_temperatureH",
    "pe_temperature_w": "pe_temperatureW",
    "num_heads": "nheads",
    "encoder_points": "enc_n_points",
    "decoder_points": "dec_n_points",
}
_STANDARD_ARGS = {"dilation": False, "transformer_activation": "relu", "decoder_module_seq": ["sa", "ca", "ffn"]}


class DinoKeys(Keys):
    backbones = MappingProxyType({kind: (*own, (r"^backbone\.", BODY)) for kind, own in BACKBONE_RENAMES.items()})
    detector = _DETECTOR
    swapped = ("backbone.", "input_proj.")

    def placed(self, key: str) -> list[str]:
        if shared := re.fullmatch(r"(class_embed|bbox_embed)\.0\.(.+)", key):
            owners, layers = ("transformer.decoder.", ""), range(self.architecture.decoder_layers)
            return [f"{owner}{shared[1]}.{layer}.{shared[2]}" for owner in owners for layer in layers]
        return [key]


class IdeaKeys(DinoKeys):
    backbones = MappingProxyType(
        {**DinoKeys.backbones, SwinConfig: (*BACKBONE_RENAMES[SwinConfig], (r"^backbone\.", _IDEAS_SWIN))}
    )


class Tao(DinoLayout):
    name = "tao"
    title = "TAO DINO"
    keys = DinoKeys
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


class Idea(DinoLayout):
    name = "idea"
    framework = "IDEA's code"
    title = "IDEA DINO"
    keys = IdeaKeys
    weights_key = "model"
    marker = Tao.marker
    head = Tao.head
    queries = Tao.queries
    background_first = True
    class_tensors = Tao.class_tensors

    def claims(self, container: str | None, prefix: str, tensors: Tensors) -> bool:
        is_taos = any(key.startswith(f"{BODY}patch_embed.") for key in tensors)  # FAN, or Swin where TAO keeps it
        is_ideas = f"{_IDEAS_SWIN}patch_embed.proj.weight" in tensors
        is_saved_as_ideas = container in ("model", "ema_model") and "model." not in prefix
        return self.head in tensors and (is_ideas or (is_saved_as_ideas and not is_taos))

    def settings(self, extras: Extras) -> dict[str, int | float | list[int]]:
        args = _args(extras)
        stored = {ours: args[key] for ours, key in _SETTINGS_IN_ARGS.items() if isinstance(args.get(key), int | float)}
        return {"inverse_sigmoid_eps": 1e-3, **stored}

    def check_variant(self, extras: Extras, path: Path | None) -> None:
        backbone = str(_args(extras).get("backbone", "resnet50"))
        standards = _STANDARD_ARGS | ({} if backbone.startswith(("resnet", "swin")) else {"backbone": "resnet50"})
        for key, standard in standards.items():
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
