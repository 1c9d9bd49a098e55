"""The base class of layouts, which describe how a model family stores its checkpoints."""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from dino_extend.checkpoint.files import save_contents
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.defaults import DINO, FamilyDefaults

Tensors = Mapping[str, Tensor]
Extras = dict[str, Any]


def entries(tree: dict[Any, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not itself a dictionary, with its dotted path."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from entries(value, f"{parent}{key}.")
        else:
            yield f"{parent}{key}", value


def map_entries(tree: dict[Any, Any], edit: Callable[[str, Any], Any], parent: str = "") -> dict[Any, Any]:
    """A copy in which each of `entries(tree)` is replaced by `edit(path, value)`."""
    return {
        key: map_entries(value, edit, f"{parent}{key}.") if isinstance(value, dict) else edit(f"{parent}{key}", value)
        for key, value in tree.items()
    }


class Role(Enum):
    """What a tensor's class rows are for. They come first; any spare rows after them stay last."""

    HEAD = "scores the final detections"
    PROPOSAL_HEAD = "picks the queries"
    OBJECTNESS_HEAD = "picks the queries by its first row alone, whichever class that is"
    LABEL_TABLE = "embeds labels for denoising"


class Layout:
    name: ClassVar[str]
    title: ClassVar[str]
    framework: ClassVar[str] = "TAO"  # that loads such a file
    defaults: ClassVar[FamilyDefaults] = DINO
    has_folder_form: ClassVar[bool] = False  # whether that framework loads a folder, and not training's .pth
    trainable: ClassVar[bool] = False
    takes_only_add_ons: ClassVar[bool] = False  # its own weights cannot train, and its add-ons share its input
    cache_salt = ""  # as a `Base` has it
    has_fixed_size: ClassVar[bool] = False
    suffix: ClassVar[str | None] = ".pth"  # of one file with the base and its add-ons; None if no file can hold it
    weights_key: ClassVar[str] = "state_dict"  # where the family's own loader looks
    marker: ClassVar[str]  # a key that shows the family, and the prefix that the keys carry
    head: ClassVar[str]  # the class head whose rows are counted
    queries: ClassVar[str]  # the table with one row for each query
    spare_head_rows: ClassVar[int] = 0
    background_first: ClassVar[bool] = False  # whether class id 0 is by convention the background
    # By name, never by size: with four classes, the box heads have four rows too. The first match counts.
    class_tensors: ClassVar[Mapping[str, Role]]

    def claims(self, container: str | None, prefix: str, tensors: Tensors) -> bool:
        """Whether weights that hold `marker`, found under the file's key `container`, are of this family."""
        return self.head in tensors

    def role_of(self, key: str) -> Role | None:
        """The role of a tensor under any prefix, or None if it does not depend on the classes."""
        return next((role for name, role in self.class_tensors.items() if re.search(rf"(^|\.){name}$", key)), None)

    def role_among(self, key: str, tensors: Tensors) -> Role | None:
        """As `role_of`, for a family in which only the other tensors show which head picks the queries."""
        return self.role_of(key)

    def count_classes(self, tensors: Tensors) -> int:
        return len(tensors[self.head]) - self.spare_head_rows

    def stored_names(self, extras: Extras) -> list[str] | None:
        """The class names that the family's own framework keeps."""
        return None

    def stored_counts(self, extras: Extras) -> dict[str, int]:
        """Each place where the file states its number of classes."""
        return {path: value for path, value in entries(extras) if _is_class_count(path, value)}

    def settings(self, extras: Extras) -> dict[str, int | float | list[int]]:
        """Where the family computes differently from TAO's defaults."""
        return {}

    def stored_preprocessing(self, extras: Extras) -> Preprocessing | None:
        """The input size and normalisation that the family's own framework keeps."""
        return None

    def states_size(self, extras: Extras) -> bool:
        """False if the file's size is only its family's usual one."""
        return True

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        """The rest of the file, brought into line with the weights."""
        return map_entries(extras, lambda path, value: len(metadata.classes) if _is_class_count(path, value) else value)

    def summary(self, tensors: Tensors, extras: Extras) -> dict[str, str]:
        """What can be told of the architecture of a model that does not run here."""
        layers = ", ".join(f"{count_layers(tensors, part)} {part}" for part in ("encoder", "decoder"))
        facts = {"layers": layers, "width": str(tensors[self.head].shape[-1])}
        if self.queries in tensors:
            facts["queries"] = str(len(tensors[self.queries]))
        return facts

    def check_variant(self, extras: Extras, path: Path | None) -> None:
        """Raise if the file was trained with an option that its tensors do not show and our model does not have."""

    def usage(self, tensors: Tensors, path: Path) -> str:
        """How to use a remapped file in the family's own framework."""
        raise NotImplementedError

    def write(self, contents: dict[str, Any], path: Path, source: Path | None) -> None:
        save_contents(contents, path)


def _is_class_count(path: str, value: object) -> bool:
    return path.split(".")[-1] == "num_classes" and "backbone" not in path and isinstance(value, int)


def count_layers(tensors: Tensors, part: str) -> int:
    return len({found[1] for key in tensors if (found := re.search(rf"\b{part}\.layers\.(\d+)\.", key))})
