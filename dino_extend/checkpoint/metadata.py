"""What our checkpoints record beside the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dino_extend.core.classes import display_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import ForeignConfig

METADATA_KEY = "dino_extend"
FORMAT_VERSION = 3
# The version that added each field. A file is written in the lowest that holds it, so that older releases open it.
_ADDED_IN = {"backbone": 2, "deep_branches": 3}
_OPTIONAL = ("thresholds",)  # written only if set. The model is whole without them, so older releases skip them


@dataclass(frozen=True)
class Metadata:
    classes: tuple[str | None, ...]  # by class id; None where the name is not known
    untrained_rows: tuple[int, ...] = ()  # always the last class ids; the teacher is the checkpoint without them
    preprocessing: Preprocessing | None = None  # None for a file that we did not write
    source_fingerprint: str | None = None  # of the trained weights that this file was made from
    settings: dict[str, int | float | list[int]] = field(default_factory=dict)  # what the tensors cannot show
    branches: tuple[tuple[int, ...], ...] = ()  # exact mode: the class ids that each branch predicts
    backbone: ForeignConfig | None = None  # None for a built-in one, which its tensors show
    deep_branches: bool = False  # whether a branch has its own encoder or backbone
    thresholds: dict[str, float] = field(default_factory=dict)  # by class name: the scores that the report suggests

    def renamed(self, names: Sequence[str | None]) -> "Metadata":
        """With one new name for each class id."""
        return self.of_classes(dict(enumerate(names)))

    def of_classes(self, names: Mapping[int, str | None]) -> "Metadata":
        """With only these classes, under these names, by their present ids. Each keeps its threshold."""
        classes, old = tuple(names.values()), display_names(self.classes)
        pairs = zip((old[class_id] for class_id in names), display_names(classes), strict=True)
        thresholds = {name: self.thresholds[was] for was, name in pairs if was in self.thresholds}
        return replace(self, classes=classes, thresholds=thresholds)

    def to_stored(self) -> dict[str, Any]:
        """Plain values, which both `torch.load(weights_only=True)` and JSON take."""
        version = max((added for name, added in _ADDED_IN.items() if getattr(self, name)), default=1)
        later = {name for name, added in _ADDED_IN.items() if added > version}
        later |= {name for name in _OPTIONAL if not getattr(self, name)}
        return {"format_version": version, **_ADAPTER.dump_python(self, mode="json", exclude=later)}

    @staticmethod
    def from_stored(stored: Any, source: object) -> "Metadata":
        """The reverse of `to_stored`. `source` is the file, for messages."""
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DinoExtendError(
                f"{source} has format version {version}, and this dino-extend reads up to version {FORMAT_VERSION}: "
                "upgrade dino-extend."
            )
        try:
            metadata = _ADAPTER.validate_python(stored)
        except ValidationError as error:
            first = error.errors()[0]
            raise _damaged(source, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
        class_ids = range(len(metadata.classes))
        if metadata.untrained_rows != tuple(class_ids[len(class_ids) - len(metadata.untrained_rows) :]):
            raise _damaged(source, "untrained_rows are not the last rows")
        if any(class_id not in class_ids for branch in metadata.branches for class_id in branch):
            raise _damaged(source, "branches name a class id that does not exist")
        if metadata.backbone and not _is_sound(metadata.backbone):
            raise _damaged(source, "backbone has an impossible name or size")
        return metadata


_ADAPTER = TypeAdapter(Metadata)


def _is_sound(backbone: ForeignConfig) -> bool:
    sizes = [backbone.size_multiple, *(min(found.channels, found.stride) for found in backbone.maps)]
    return backbone.source.isprintable() and bool(backbone.maps) and min(sizes) > 0


def _damaged(source: object, detail: str) -> DinoExtendError:
    return DinoExtendError(f"The {METADATA_KEY!r} entry of {source} is damaged ({detail}): make the file again.")
