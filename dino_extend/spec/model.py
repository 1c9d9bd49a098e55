"""The `model` section."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dino_extend.spec.base import AbsolutePath, ClassNames, CommaList, Fraction, Section


class ModelSpec(Section):
    """The detector and its losses. An architecture key that is unset comes from the checkpoint."""

    classes: ClassNames | None = None
    """The checkpoint's class names from row 0: a file, a list, a comma list, `peoplenet` or `coco`."""
    pretrained_backbone_path: AbsolutePath | None = None
    """Backbone weights to start from, when there is no starting detector."""

    backbone: str | None = None
    """`fan_tiny`, `fan_small`, `fan_base`, `fan_large`, `resnet_34` or `resnet_50`."""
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
    """Sampling points a head and level, in the encoder."""
    dec_n_points: PositiveInt | None = None
    """Sampling points a head and level, in the decoder."""
    pe_temperatureH: PositiveFloat | None = None
    """Temperature of the vertical position code."""
    pe_temperatureW: PositiveFloat | None = None
    """Temperature of the horizontal position code."""

    max_queries: PositiveInt | None = None
    """Use only the first this many of the checkpoint's queries. Unset: all."""
    num_select: PositiveInt = 300
    """Detections kept for each picture."""
    train_backbone: bool = True
    """Whether the backbone learns."""
    dropout_ratio: Fraction = 0.0
    """Dropout in the transformer."""
    drop_path_rate: Fraction | None = None
    """Stochastic depth in a FAN backbone. Unset: 0 when fine-tuning, else TAO's."""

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
    """How far denoising moves a box."""
    dn_label_noise_ratio: NonNegativeFloat = 0.5
    """Twice the chance that denoising replaces a label."""
