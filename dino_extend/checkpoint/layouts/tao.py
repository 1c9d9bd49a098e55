"""NVIDIA TAO's DINO."""

from pathlib import Path
from types import MappingProxyType

from dino_extend.checkpoint.layouts.base import Extras, Layout, Role, Tensors
from dino_extend.checkpoint.metadata import Metadata

LIGHTNING_PREFIX = "model.model."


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
