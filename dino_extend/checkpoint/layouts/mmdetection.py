"""MMDetection 3's DINO, and the conversion of its keys to ours and back."""

import re
from pathlib import Path
from types import MappingProxyType

from torch import Tensor

from dino_extend.checkpoint.layouts import mmdetection_config as configs
from dino_extend.checkpoint.layouts.base import Extras, Role, Tensors, count_layers, entries
from dino_extend.checkpoint.layouts.keys import BACKBONE_RENAMES, DinoLayout, Keys
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.classes import display_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import SwinConfig

_SWIN = (
    (r"^backbone\.stem\.0", "backbone.patch_embed.projection"),
    (r"^backbone\.stem\.1", "backbone.patch_embed.norm"),
    (r"\.attn\.", ".attn.w_msa."),
    (r"\.mlp\.fc1\.", ".ffn.layers.0.0."),
    (r"\.mlp\.fc2\.", ".ffn.layers.1."),
    (r"^backbone\.out_norms\.", "backbone.norm"),
)
_DETECTOR = (
    (r"^pyramid\.projections\.(\d+)\.conv", r"neck.convs.\1.conv"),
    (r"^pyramid\.projections\.(\d+)\.norm", r"neck.convs.\1.gn"),
    (r"^pyramid\.level_embedding", "level_embed"),
    (r"^(encoder.*)\.attention\.", r"\1.self_attn."),
    (r"^(encoder.*)\.feed_forward_norm\.", r"\1.norms.1."),
    (r"\.(self_)?attention_norm\.", ".norms.0."),
    (r"\.cross_attention_norm\.", ".norms.1."),
    (r"\.feed_forward_norm\.", ".norms.2."),
    (r"\.self_attention\.", ".self_attn.attn."),
    (r"\.cross_attention\.", ".cross_attn."),
    (r"\.feed_forward\.expand\.", ".ffn.layers.0.0."),
    (r"\.feed_forward\.reduce\.", ".ffn.layers.1."),
    # The heads are numbered by decoder layer, and the encoder's come after those.
    (r"^head\.decoder\.auxiliary\.(\d+)\.(class|box)_head", r"bbox_head.\2.\1"),
    (r"^head\.(?:decoder\.)?(class|box)_head", r"bbox_head.\1.{last}"),
    (r"^head\.proposals\.(class|box)_head", r"bbox_head.\1.{encoder}"),
    (r"^bbox_head\.class", "bbox_head.cls_branches"),
    *((rf"^bbox_head\.box\.(.+)\.layers\.{layer}", rf"bbox_head.reg_branches.\1.{2 * layer}") for layer in range(3)),
    (r"^head\.decoder\.position", "decoder.ref_point_head"),
    (r"^head\.decoder", "decoder"),
    (r"^head\.label_embedding", "dn_query_generator.label_embedding"),
    (r"^head\.query_embedding", "query_embedding"),
    (r"^head\.proposals\.projection", "memory_trans_fc"),
    (r"^head\.proposals\.norm", "memory_trans_norm"),
)
_PATCH_MERGING = re.compile(r"backbone\.stages\.\d\.downsample\.(norm|reduction)\.\w+")


class MMDetectionKeys(Keys):
    backbones = MappingProxyType(BACKBONE_RENAMES | {SwinConfig: _SWIN})
    detector = _DETECTOR
    swapped = ("backbone.", "neck.")
    traits = MappingProxyType({"head_per_layer": True, "projection_bias": False, "prediction_eps": 1e-5})

    @classmethod
    def projections(cls, tensors: Tensors, num_levels: int) -> list[Tensor | None]:
        return [weight for weight in super().projections(tensors, num_levels) if weight is not None]

    def placed(self, key: str) -> list[str]:
        layers, levels = self.architecture.decoder_layers, len(self.architecture.backbone_levels)
        if (projection := re.fullmatch(r"neck\.convs\.(\d+)\.(.+)", key)) and int(projection[1]) >= levels:
            return [f"neck.extra_convs.{int(projection[1]) - levels}.{projection[2]}"]
        return [key.format(last=layers - 1, encoder=layers)]

    def reordered(self, name: str, tensor: Tensor, *, to_stored: bool) -> Tensor:
        """Swin merges 2 x 2 patches by column, row and channel. MMDetection unfolds them by channel, row and column."""
        if not (isinstance(self.architecture.backbone, SwinConfig) and _PATCH_MERGING.fullmatch(name)):
            return tensor
        return tensor.unflatten(-1, (2, 2, -1) if to_stored else (-1, 2, 2)).transpose(-3, -1).flatten(-3)


class MMDetection(DinoLayout):
    name = "mmdetection"
    framework = "MMDetection"
    title = "MMDetection DINO"
    keys = MMDetectionKeys
    marker = "dn_query_generator.label_embedding.weight"
    head = "bbox_head.cls_branches.0.weight"
    queries = "query_embedding.weight"
    class_tensors = MappingProxyType(
        {
            r"bbox_head\.cls_branches\.\d+\.(weight|bias)": Role.HEAD,
            r"dn_query_generator\.label_embedding\.weight": Role.LABEL_TABLE,
        }
    )

    def role_among(self, key: str, tensors: Tensors) -> Role | None:
        role = self.role_of(key)
        is_encoders = role is Role.HEAD and int(key.split(".")[-2]) == count_layers(tensors, "decoder")
        return Role.PROPOSAL_HEAD if is_encoders else role

    def stored_names(self, extras: Extras) -> list[str] | None:
        places = ("meta.dataset_meta.classes", "meta.classes")  # older releases write CLASSES
        found = {path.lower(): value for path, value in entries(extras) if path.lower() in places and value}
        names = next((found[place] for place in places if place in found), None)
        # ("cat") without its comma is a common slip in configs with one class.
        return [names] if isinstance(names, str) else [str(name) for name in names] if names else None

    def settings(self, extras: Extras) -> dict[str, int | float | list[int]]:
        return {"inverse_sigmoid_eps": 1e-3, **configs.settings_of(_config(extras))}

    def stored_preprocessing(self, extras: Extras) -> Preprocessing | None:
        return configs.preprocessing_of(_config(extras))

    def check_variant(self, extras: Extras, path: Path | None) -> None:
        if option := configs.unsupported_option(_config(extras)):
            raise DinoExtendError(
                f"{path} was trained with {option}, a variant of DINO that does not run here: "
                "add classes to it with `remap`, and train the result in MMDetection."
            )

    def assumption(self, extras: Extras) -> str | None:
        if _config(extras):
            return None
        return (
            "has no config in meta.cfg, so it is taken to have MMDetection's standard positional encoding "
            "(temperature 20, offset 0) and ImageNet's normalisation. If it does not, store its config's text there."
        )

    def trained_extras(self, extras: Extras, new_backbone: bool) -> Extras:
        return {"meta": {key: value for key, value in _meta(extras).items() if key != "cfg" or not new_backbone}}

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        extras = super().updated_extras(extras, tensors, prefix, metadata)
        names = tuple(display_names(metadata.classes))
        meta = {key: value for key, value in _meta(extras).items() if key != "CLASSES"}
        dataset = {key.lower(): value for key, value in (meta.get("dataset_meta") or {}).items()}
        if "palette" in dataset:
            dataset["palette"] = configs.palette_for(names, dataset["palette"])
        meta["dataset_meta"] = dataset | {"classes": names}
        meta |= {counter: 0 for counter in ("epoch", "iter") if counter in meta}
        if isinstance(meta.get("cfg"), str):
            meta["cfg"] = configs.updated_config(meta["cfg"], metadata, len(tensors.get(self.queries, ())))
        return extras | {"meta": meta}

    def usage(self, tensors: Tensors, path: Path) -> str:
        return (
            f"In MMDetection's config, set load_from = {str(path)!r} and model.bbox_head.num_classes = "
            f"{self.count_classes(tensors)}, and list the classes in this order in the dataset's metainfo."
        )


def _meta(extras: Extras) -> Extras:
    return extras["meta"] if isinstance(extras.get("meta"), dict) else {}


def _config(extras: Extras) -> configs.Config:
    return configs.model_config(_meta(extras).get("cfg"))
