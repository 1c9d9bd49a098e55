"""The `model` section."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from dino_extend.spec.base import AbsolutePath, ClassNames, CommaList, Fraction, Section
from dino_extend.spec.target import TARGET_KEY, Target, anchor_backbone

_SWIN_ALIASES = {  # TAO takes either name
    "swin_tiny_patch4_window7_224": "swin_tiny_224_1k",
    "swin_base_patch4_window7_224": "swin_base_224_22k",
    "swin_base_patch4_window12_384": "swin_base_384_22k",
    "swin_large_patch4_window7_224": "swin_large_224_22k",
    "swin_large_patch4_window12_384": "swin_large_384_22k",
}


class ModelSpec(Section):
    """The detector and its losses. An architecture key that is unset comes from the checkpoint."""

    classes: ClassNames | None = None
    """The checkpoint's class names from class id 0: a file, a list, a comma list, `peoplenet` or `coco`."""
    add_classes: CommaList[str] = Field(default=[])
    """New classes for `train` to add, in place of running `remap`. One that the checkpoint has is left as it is."""
    class_prompts: dict[str, str] = Field(default={})
    """Maps a new class to the words that describe it to an accurate add-on. Unset: its name."""
    class_replaces: dict[str, CommaList[str]] = Field(default={})
    """Maps an add-on's class to the classes whose label it removes from the same object."""
    class_parents: dict[str, str] = Field(default={})
    """Maps a class to the old class that it is a subclass of. Its boxes then count for that class too."""
    pretrained_backbone_path: AbsolutePath | None = None
    """Backbone weights to start from, when there is no starting detector or its backbone is swapped."""

    backbone: str | None = None
    """`fan_tiny`, `fan_small`, `fan_base`, `fan_large`, `resnet_34`, `resnet_50`, `swin_tiny_224_1k` or another of
    TAO's Swins, `timm:NAME`, a factory (`package.module:name` or `mine.py:name`) or a Keras file."""
    backbone_args: dict[str, Any] = Field(default={})
    """Keyword arguments for a factory or a timm model."""
    backbone_layers: CommaList[str] = Field(default=[])
    """The feature maps to read: a Keras file's layer names, or the keys or positions of a module's outputs."""
    backbone_preprocessing: Literal["torch", "caffe", "tf", "unit", "raw"] | None = None
    """The pixel values that a timm, factory or Keras backbone expects. Unset: timm's own, else the detector's."""
    swap_backbone: bool = False
    """Replace the starting detector's backbone even if `backbone` is a built-in one, or has the same name."""
    old_backbone: str | None = None
    """The checkpoint's own factory or Keras file, when `backbone` names another."""
    num_queries: PositiveInt | None = None
    """Object queries."""
    num_feature_levels: PositiveInt | None = None
    """Feature scales."""
    return_interm_indices: CommaList[NonNegativeInt] | None = None
    """The backbone levels that the detector reads."""
    hidden_dim: PositiveInt | None = None
    """Width of the transformer."""
    nheads: PositiveInt | None = None
    """Attention heads."""
    enc_layers: PositiveInt | None = None
    """Encoder layers."""
    dec_layers: PositiveInt | None = None
    """Decoder layers."""
    dim_feedforward: PositiveInt | None = None
    """Width of the feed-forward layers."""
    enc_n_points: PositiveInt | None = None
    """Sampling points per head and level, in the encoder."""
    dec_n_points: PositiveInt | None = None
    """Sampling points per head and level, in the decoder."""
    pe_temperatureH: PositiveFloat | None = None
    """Temperature of the vertical positional encoding."""
    pe_temperatureW: PositiveFloat | None = None
    """Temperature of the horizontal positional encoding."""

    max_queries: PositiveInt | None = None
    """Use only the first this many of the checkpoint's queries. Unset: all."""
    num_select: PositiveInt = 300
    """Detections kept per image."""
    train_backbone: bool = True
    """Whether the backbone is trained. Setting it to true asks mode `auto` to train the network. Unset: the mode
    decides."""
    dropout_ratio: Fraction = 0.0
    """Dropout in the transformer."""
    drop_path_rate: Fraction | None = None
    """Stochastic depth in a FAN or Swin backbone. Unset: 0 when fine-tuning, else TAO's."""

    cls_loss_coef: NonNegativeFloat = 2.0
    """Weight of the focal class loss."""
    bbox_loss_coef: NonNegativeFloat = 5.0
    """Weight of the L1 box loss."""
    giou_loss_coef: NonNegativeFloat = 2.0
    """Weight of the GIoU loss."""
    interm_loss_coef: NonNegativeFloat = 1.0
    """Weight of the losses on the encoder's proposals."""
    no_interm_box_loss: bool = False
    """Leave out the box losses on the proposals."""
    aux_loss: bool = True
    """Apply the losses to every decoder layer, not only the last."""
    focal_alpha: Fraction = 0.25
    """Weight of positives in the focal loss."""

    use_dn: bool = True
    """Train with contrastive denoising."""
    dn_number: NonNegativeInt = 100
    """Sets the number of denoising queries."""
    dn_box_noise_scale: NonNegativeFloat = 1.0
    """Scale of the box noise in denoising."""
    dn_label_noise_ratio: NonNegativeFloat = 0.5
    """Twice the probability that denoising replaces a label."""

    @field_validator("backbone", "old_backbone", mode="before")
    @classmethod
    def _with_absolute_path(cls, name: Any) -> Any:
        if isinstance(name, dict):
            raise ValueError("should be one name, such as mine.py:make. Its arguments go in model.backbone_args")
        if not isinstance(name, str | Path):
            return name
        return _SWIN_ALIASES.get(str(name)) or anchor_backbone(str(name), Path.cwd())

    @field_validator("backbone_args")
    @classmethod
    def _plain_values(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if _names_code(arguments):
            raise ValueError(f"cannot hold a {TARGET_KEY}, as checkpoints store it. Build that object in the factory")
        return Target({TARGET_KEY: "backbone", **arguments}).arguments  # which reads "32" as a number


def _names_code(value: Any) -> bool:
    if isinstance(value, dict):
        return TARGET_KEY in value or any(map(_names_code, value.values()))
    return isinstance(value, list | tuple) and any(map(_names_code, value))
