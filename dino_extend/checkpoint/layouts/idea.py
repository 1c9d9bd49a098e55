"""IDEA Research's DINO, from which TAO's derives: the same tensor names, in another container."""

from pathlib import Path

from dino_extend.checkpoint.layouts.base import Extras, Layout, Tensors
from dino_extend.checkpoint.layouts.tao import Tao
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.errors import DinoExtendError

_SETTINGS_IN_ARGS = {
    "pe_temperature_h": "pe_temperatureH",
    "pe_temperature_w": "pe_temperatureW",
    "num_heads": "nheads",
    "encoder_points": "enc_n_points",
    "decoder_points": "dec_n_points",
}
_STANDARD_ARGS = {"dilation": False, "transformer_activation": "relu", "decoder_module_seq": ["sa", "ca", "ffn"]}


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
