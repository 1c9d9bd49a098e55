"""The hyperparameters that define a detector. The defaults are TAO's."""

from dataclasses import dataclass, field
from typing import Any

LAST_LEVEL = 3


@dataclass(frozen=True)
class FanConfig:
    width: int
    blocks: int
    heads: int
    tapped_block: int  # its output is level 2
    stage_depths: tuple[int, ...] = (3, 3)
    stage_widths: tuple[int, ...] = (128, 256)
    last_width: int = 768


@dataclass(frozen=True)
class ResNetConfig:
    bottleneck: bool
    stage_depths: tuple[int, ...] = (3, 4, 6, 3)


@dataclass(frozen=True)
class SwinConfig:
    width: int  # of the first stage
    stage_depths: tuple[int, ...]
    stage_heads: tuple[int, ...]
    window: int

    @property
    def stage_widths(self) -> tuple[int, ...]:
        return tuple(self.width * 2**stage for stage in range(len(self.stage_depths)))


@dataclass(frozen=True)
class FeatureMap:
    name: str  # its key or position among the module's outputs
    channels: int
    stride: int
    channels_last: bool

    def __str__(self) -> str:
        return f"{self.name} ({self.channels} channels, stride {self.stride})"


@dataclass(frozen=True)
class PixelChange:
    """From the detector's normalised red, green and blue to the values that a backbone was trained on."""

    scale: tuple[float, float, float]
    shift: tuple[float, float, float]
    blue_first: bool


@dataclass(frozen=True)
class ForeignConfig:
    """A backbone from timm, a factory or a Keras file, as measured by running it. Checkpoints store this."""

    source: str  # as in model.backbone
    arguments: dict[str, Any] = field(hash=False)
    maps: tuple[FeatureMap, ...]  # those that the detector reads, finest first
    size_multiple: int = 1  # of the sides that it can take
    pixels: PixelChange | None = None


BuiltInConfig = FanConfig | ResNetConfig | SwinConfig
BackboneConfig = BuiltInConfig | ForeignConfig

BACKBONES: dict[str, BuiltInConfig] = {
    "fan_tiny": FanConfig(width=192, blocks=8, heads=8, tapped_block=7),
    "fan_small": FanConfig(width=384, blocks=10, heads=8, tapped_block=9),
    "fan_base": FanConfig(width=448, blocks=16, heads=8, tapped_block=15),
    "fan_large": FanConfig(width=480, blocks=22, heads=10, tapped_block=18, stage_depths=(3, 5)),
    "resnet_34": ResNetConfig(bottleneck=False),
    "resnet_50": ResNetConfig(bottleneck=True),
    "swin_tiny_224_1k": SwinConfig(96, (2, 2, 6, 2), (3, 6, 12, 24), window=7),
    "swin_base_224_22k": SwinConfig(128, (2, 2, 12, 2), (4, 8, 16, 32), window=7),  # TAO's has 12 blocks, not 18
    "swin_base_384_22k": SwinConfig(128, (2, 2, 18, 2), (4, 8, 16, 32), window=12),
    "swin_large_224_22k": SwinConfig(192, (2, 2, 18, 2), (6, 12, 24, 48), window=7),
    "swin_large_384_22k": SwinConfig(192, (2, 2, 18, 2), (6, 12, 24, 48), window=12),
}
_CUSTOM_NAMES = {FanConfig: "fan_custom", ResNetConfig: "resnet_custom", SwinConfig: "swin_custom"}


@dataclass(frozen=True)
class Architecture:
    backbone: BackboneConfig
    num_classes: int
    num_labels: int  # rows of the denoising label table
    backbone_levels: tuple[int, ...] = (1, 2, 3)  # level i has stride 4 * 2**i; a foreign backbone's count from 0
    extra_levels: int = 1  # each halves the one before
    unprojected_levels: tuple[int, ...] = ()  # positions in backbone_levels that are used as they are
    width: int = 256
    feedforward_width: int = 2048
    encoder_layers: int = 6
    decoder_layers: int = 6
    num_queries: int = 300
    num_heads: int = 8
    encoder_points: int = 4
    decoder_points: int = 4
    pe_temperature_h: float = 20
    pe_temperature_w: float = 20
    inverse_sigmoid_eps: float = 1e-5
    # Where MMDetection's DINO differs.
    head_per_layer: bool = False  # whether each decoder layer has its own class and box heads
    projection_bias: bool = True
    pe_offset: float = 0  # added to the positions, which count from 1
    prediction_eps: float | None = None  # replaces inverse_sigmoid_eps for the predicted boxes, not the references
    frozen_stages: int = 0  # of a ResNet or a Swin, with the stem as the first
    frozen_norms: bool = False  # the scales and shifts of the backbone's batch norms

    @property
    def num_levels(self) -> int:
        return len(self.backbone_levels) + self.extra_levels

    @property
    def may_skip_weights(self) -> bool:
        """Whether some weights may get no gradient, as the end of a backbone does when it is not read."""
        return isinstance(self.backbone, ForeignConfig) or LAST_LEVEL not in self.backbone_levels

    @property
    def backbone_name(self) -> str:
        if isinstance(self.backbone, ForeignConfig):
            return self.backbone.source
        named = (name for name, config in BACKBONES.items() if config == self.backbone)
        return next(named, _CUSTOM_NAMES[type(self.backbone)])

    def summary(self) -> dict[str, str]:
        facts = {
            "backbone": self.backbone_name,
            "feature levels": str(self.num_levels),
            "layers": f"{self.encoder_layers} encoder, {self.decoder_layers} decoder",
            "width": f"{self.width}, feed-forward {self.feedforward_width}",
            "queries": str(self.num_queries),
        }
        if isinstance(self.backbone, ForeignConfig):
            facts["backbone maps"] = ", ".join(map(str, self.backbone.maps))
            facts["loads in TAO"] = "no"
        return facts
