"""What our checkpoints record beside the weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from dino_extend.core.classes import display_names, file_stem
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.add_ons.config import AddOnConfig, DecoderConfig, DenseConfig, Depth, DetectorConfig, HeadConfig
from dino_extend.models.architecture import ForeignConfig

METADATA_KEY = "dino_extend"
ADD_ON_PREFIX = "branches."  # of the add-ons' tensors, before each one's number
FORMAT_VERSION = 4
# The version that added each field. A file is written in the lowest that holds it, so that older releases open it.
_ADDED_IN = {"backbone": 2, "add_ons": 4, "replaces": 4}
_SINCE_4 = ("deep_pixels", "fit_within", "pad_to", "resample")  # of the preprocessing, where not the default
# Written only if set. The model is whole without them, so older releases skip them.
_OPTIONAL = ("thresholds", "published_preprocessing", "origin", "failures", "nms_classes", "image_size")


@dataclass(frozen=True)
class Metadata:
    classes: tuple[str | None, ...]  # by class id; None where the name is not known
    untrained_rows: tuple[int, ...] = ()  # always the last class ids; the teacher is the checkpoint without them
    preprocessing: Preprocessing | None = None  # None for a file that we did not write
    source_fingerprint: str | None = None  # of the trained weights that this file was made from
    settings: dict[str, int | float | list[int]] = field(default_factory=dict)  # what the tensors cannot show
    backbone: ForeignConfig | None = None  # None for a built-in one, which its tensors show
    add_ons: tuple[AddOnConfig, ...] = ()  # the base has a silent row for each of their classes
    replaces: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by add-on class: the labels that it removes
    thresholds: dict[str, float] = field(default_factory=dict)  # by class name: the scores that the report suggests
    published_preprocessing: Preprocessing | None = None  # the weights' own, if `remap` has changed the size
    origin: str | None = None  # the hub id or the file name of the base
    failures: tuple[str, ...] = ()  # what training's verdict found wrong
    nms_classes: tuple[str, ...] = ()  # those of the base whose duplicates post-processing removes
    image_size: tuple[int, int] | None = None  # (width, height) of the training image with the median aspect ratio

    @property
    def add_on_ids(self) -> list[int]:
        return sorted(class_id for config in self.add_ons for class_id in config.columns)

    @property
    def continuable_ids(self) -> list[int]:
        """The classes of the add-ons that can train on."""
        trainable = (config for config in self.add_ons if not isinstance(config.head, DetectorConfig))
        return sorted(class_id for config in trainable for class_id in config.columns)

    def renamed(self, names: Sequence[str | None]) -> "Metadata":
        """With one new name for each class id."""
        return self.of_classes(dict(enumerate(names)))

    def of_classes(self, names: Mapping[int, str | None]) -> "Metadata":
        """With only these classes, under these names, by their present ids. Each keeps what is stored by its name."""
        classes, old = tuple(names.values()), display_names(self.classes)
        now = dict(zip((old[class_id] for class_id in names), display_names(classes), strict=True))
        thresholds = {name: self.thresholds[was] for was, name in now.items() if was in self.thresholds}
        left = {was: tuple(now[other] for other in others if other in now) for was, others in self.replaces.items()}
        replaces = {now[was]: others for was, others in left.items() if was in now and others}
        nms = tuple(now[was] for was in self.nms_classes if was in now)
        return replace(self, classes=classes, thresholds=thresholds, replaces=replaces, nms_classes=nms)

    def to_stored(self) -> dict[str, Any]:
        """Plain values, which both `torch.load(weights_only=True)` and JSON take."""
        version = max((added for name, added in _ADDED_IN.items() if getattr(self, name)), default=1)
        if (own := self.preprocessing) and any(getattr(own, name) != getattr(Preprocessing, name) for name in _SINCE_4):
            version = 4
        later = {name for name, added in _ADDED_IN.items() if added > version}
        later |= {name for name in _OPTIONAL if not getattr(self, name)}
        fields = _ADAPTER.dump_python(self, mode="json", exclude=later)
        return {"format_version": version, **fields, "branches": [list(config.columns) for config in self.add_ons]}

    @staticmethod
    def from_stored(stored: Any, source: object, tensors: Mapping[str, Tensor] | None = None) -> "Metadata":
        """The reverse of `to_stored`. `source` is the file, for messages. Before version 4, add-ons need `tensors`."""
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DinoExtendError(
                f"{source} has format version {version}, and this dino-extend reads up to version {FORMAT_VERSION}: "
                "upgrade dino-extend."
            )
        try:
            metadata = _ADAPTER.validate_python(stored)
            if tensors and not metadata.add_ons:
                branches = _BRANCHES.validate_python(stored.get("branches", ()))
                metadata = replace(metadata, add_ons=tuple(_described(branches, metadata, tensors)))
        except ValidationError as error:
            first = error.errors()[0]
            raise _damaged(source, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
        class_ids = range(len(metadata.classes))
        if metadata.untrained_rows != tuple(class_ids[len(class_ids) - len(metadata.untrained_rows) :]):
            raise _damaged(source, "untrained_rows are not the last rows")
        if any(class_id not in class_ids for class_id in metadata.add_on_ids):
            raise _damaged(source, "an add-on names a class id that does not exist")
        if metadata.backbone and not _is_sound(metadata.backbone):
            raise _damaged(source, "backbone has an impossible name or size")
        return metadata


_ADAPTER, _BRANCHES = TypeAdapter(Metadata), TypeAdapter(list[tuple[int, ...]])


def add_on_tensors(tensors: Mapping[str, Tensor], index: int) -> dict[str, Tensor]:
    """Under the add-on's own names."""
    prefix = f"{ADD_ON_PREFIX}{index}."
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _described(
    branches: Sequence[tuple[int, ...]], metadata: Metadata, tensors: Mapping[str, Tensor]
) -> Iterator[AddOnConfig]:
    """Versions 1 to 3 stored only each add-on's class ids, and ran it at the model's size."""
    names = dict(enumerate(display_names(metadata.classes)))
    for index, class_ids in enumerate(branches):
        own = add_on_tensors(tensors, index)
        parts = {key.partition(".")[0] for key in own}
        head: HeadConfig = DenseConfig(own_backbone="backbone" in parts)
        if "query_embedding.weight" in own:
            depth: Depth = "backbone" if "backbone" in parts else "encoder" if "encoder" in parts else "decoder"
            layers = {key.split(".")[2] for key in own if key.startswith("decoder.layers.")}
            head = DecoderConfig(depth, len(own["query_embedding.weight"]), len(layers))
        name = file_stem([names.get(class_id, "") for class_id in class_ids])
        yield AddOnConfig(name, head, class_ids, metadata.preprocessing or Preprocessing())


def _is_sound(backbone: ForeignConfig) -> bool:
    sizes = [backbone.size_multiple, *(min(found.channels, found.stride) for found in backbone.maps)]
    return backbone.source.isprintable() and bool(backbone.maps) and min(sizes) > 0


def _damaged(source: object, detail: str) -> DinoExtendError:
    return DinoExtendError(f"The {METADATA_KEY!r} entry of {source} is damaged ({detail}): make the file again.")
