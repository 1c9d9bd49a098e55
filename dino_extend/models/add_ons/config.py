"""What is stored of an add-on beside its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field

from dino_extend.core.preprocessing import MAX_SIDE, MIN_SIDE, Preprocessing

# The first part of the base of which an add-on has its own copy. It reads what the frozen parts before that give.
Depth = Literal["decoder", "encoder", "backbone"]
STRIDES = (8, 16, 32)  # of the maps that a dense head reads
QueryCount = Annotated[int, Field(ge=1, le=10_000)]


@dataclass(frozen=True)
class DenseConfig:
    own_backbone: bool = False
    num_queries: QueryCount = 300  # before NMS, so an object takes up to ten
    has_stem: bool = False  # and so prototypes, a refiner and matrix NMS. Checkpoint entries 1 to 3 have none
    maps: tuple[str, ...] = ()  # the tensors that it reads, if the base is a graph
    kind: Literal["dense"] = "dense"

    @property
    def depth(self) -> Depth:
        return "backbone" if self.own_backbone else "decoder"

    def __str__(self) -> str:
        return f"a dense head on {'its own copy of ' * self.own_backbone}the base's backbone"


@dataclass(frozen=True)
class PretrainedConfig:
    backbone: str  # one of timm's: OWNER/NAME@COMMIT on the Hugging Face Hub, or a folder
    side: Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]  # of the square that it sees
    kind: Literal["pretrained"] = "pretrained"

    @property
    def input_size(self) -> Preprocessing:
        return Preprocessing().with_size((self.side, self.side))

    def __str__(self) -> str:
        return f"a dense head on {self.backbone}"


@dataclass(frozen=True)
class DecoderConfig:
    depth: Depth
    num_queries: QueryCount
    decoder_layers: Annotated[int, Field(ge=1, le=100)]
    kind: Literal["decoder"] = "decoder"

    def __str__(self) -> str:
        return f"a copy of the base from its {self.depth} on"


@dataclass(frozen=True)
class AccurateConfig:
    detector: str  # this and the next are OWNER/NAME@COMMIT on the Hugging Face Hub, or a folder
    backbone: str
    side: Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]  # of the square that the detector sees
    kind: Literal["accurate"] = "accurate"

    @property
    def input_size(self) -> Preprocessing:
        return Preprocessing().with_size((self.side, self.side))

    def __str__(self) -> str:
        return f"the accurate add-on, on {self.detector} and {self.backbone}"


@dataclass(frozen=True)
class DetectorConfig:
    origin: str  # its hub id or file name
    kind: Literal["detector"] = "detector"

    def __str__(self) -> str:
        return f"the detector {self.origin}"


HeadConfig = Annotated[
    DenseConfig | PretrainedConfig | DecoderConfig | AccurateConfig | DetectorConfig, Field(discriminator="kind")
]


@dataclass(frozen=True)
class AddOnConfig:
    """After training on some of its classes, an add-on has two parts with one name, so that the rest cannot drift."""

    name: str  # of its file, without the suffix
    head: HeadConfig
    class_ids: tuple[int | None, ...]  # of each output; None for a class that was dropped, or trained on elsewhere
    input_size: Preprocessing  # to which the model's input is resized for it
    offsets: tuple[float, ...] = ()  # added to each output's logits, so that 0.5 is its best threshold
    trained_on: tuple[str, ...] = ()  # this and the next are samples of its images' digests
    validated_on: tuple[str, ...] = ()

    @property
    def reads_base(self) -> bool:
        """If not, it works beside any base."""
        return isinstance(self.head, DenseConfig | DecoderConfig)

    @property
    def is_from_names(self) -> bool:
        """Whether it has never seen an image."""
        return isinstance(self.head, AccurateConfig) and not self.trained_on

    @property
    def columns(self) -> tuple[int, ...]:
        """The classes that it detects."""
        return tuple(sorted({class_id for class_id in self.class_ids if class_id is not None}))

    def outputs_of(self, class_id: int) -> list[int]:
        """There are several if classes were merged."""
        return [output for output, own in enumerate(self.class_ids) if own == class_id]

    def shifted(self, by_class: Mapping[int, float]) -> Self:
        """With these added to the classes' offsets."""
        pairs = zip(self.offsets or [0.0] * len(self.class_ids), self.class_ids, strict=True)
        offsets = tuple(round(offset + (0 if own is None else by_class.get(own, 0)), 4) for offset, own in pairs)
        return replace(self, offsets=offsets if any(offsets) else ())

    def renumbered(self, new_ids: Mapping[int, int]) -> Self:
        """An output whose class `new_ids` lacks is muted, so that the others stay as they are."""
        return replace(self, class_ids=tuple(None if old is None else new_ids.get(old) for old in self.class_ids))
