"""The text of a first spec."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dino_extend.core.classes import short_quoted
from dino_extend.scaffold.size import ChosenSize
from dino_extend.spec import DataSource
from dino_extend.spec.overrides import MISSING
from dino_extend.spec.yaml_io import Reference, comment_text, dump_commented

_HEADER = """\
# Written by `dino-extend init`. Relative paths start from this file's folder.
# `dino-extend spec -e` on this file shows every key.
"""
_COMMENTS = {
    "model.classes": "the checkpoint's, from class id 0",
    "dataset.augmentation.test_random_resize": "should be the size that the model was trained at",
    "dataset.infer_data_sources.image_dir": "what `inference` runs on",
    "train.fresh_classes": "the checkpoint's classes that the data lacks are dropped",
    "train.optim.lr_steps": "the learning rates drop to a tenth after this epoch",
    "train.retention.mode": "exact trains an add-on; distill and off train the network itself",
}


@dataclass(frozen=True)
class Draft:
    checkpoint: Path
    old_classes: list[str]
    new_classes: list[str]
    states_classes: bool  # whether the spec has to name the checkpoint's classes
    backbone_code: str | None  # the factory or Keras file that the checkpoint names
    sources: Mapping[str, Sequence[DataSource]]  # by role
    size: ChosenSize
    has_own_rates: bool = False  # the family's default learning rates are not TAO's
    fresh_classes: bool = False
    add_ons: Sequence[Path] = ()

    def text(self, folder: Path) -> str:
        """For a file in `folder`."""
        values = {
            "results_dir": "results",
            "model": self._model(),
            "dataset": self._dataset(folder),
            "train": {
                "pretrained_model_path": relative_path(self.checkpoint, folder),
                **({"add_ons": [relative_path(path, folder) for path in self.add_ons]} if self.add_ons else {}),
                **({"fresh_classes": True} if self.fresh_classes else {}),
                "num_epochs": 12,
                "optim": ({} if self.has_own_rates else {"lr": 2e-4, "lr_backbone": 2e-5}) | {"lr_steps": [11]},
                "retention": {"mode": "off" if self.fresh_classes else "auto"},
            },
            "evaluate": {"checkpoint": Reference("${results_dir}/train/dino_model_final.pth")},
            "inference": {"checkpoint": Reference("${evaluate.checkpoint}")},
        }
        added = short_quoted(self.new_classes)
        comments = _COMMENTS | {
            "dataset.num_classes": f"the checkpoint's {len(self.old_classes)} class ids, then {added}",
            "model.backbone": f"the checkpoint was made with {self.backbone_code}; naming it here lets its code run",
        }
        header = f"{_HEADER}# {comment_text(str(self.size))}\n"
        return header + "\n".join(dump_commented({name: part}, comments) for name, part in values.items() if part)

    def _model(self) -> dict[str, Any]:
        # Only the user may put the name of code in a spec: a checkpoint could name anything.
        backbone = {"backbone": MISSING} if self.backbone_code else {}
        return backbone | ({"classes": self.old_classes} if self.states_classes else {})

    def _dataset(self, folder: Path) -> dict[str, Any]:
        keys: dict[str, Any] = {
            f"{role}_data_sources": [source_entry(source, folder) for source in sources]
            for role, sources in self.sources.items()
        }
        if "val" in self.sources:
            keys.setdefault("test_data_sources", Reference("${dataset.val_data_sources}"))
        shown = self.sources.get("test") or self.sources.get("val") or self.sources["train"]
        folders = list(dict.fromkeys(source_entry(source, folder)["image_dir"] for source in shown))
        keys["infer_data_sources"] = {"image_dir": folders[0] if len(folders) == 1 else folders}
        if self.new_classes and not self.fresh_classes:
            keys["num_classes"] = len(self.old_classes) + len(self.new_classes)
        sizes = self.size.keys()
        keys["batch_size"] = 2 if max(sizes.get("scales", [800])) > 512 else 4
        return keys | ({"augmentation": sizes} if sizes else {})


def source_entry(source: DataSource, folder: Path) -> dict[str, Any]:
    keys = source.model_dump(exclude_defaults=True)
    keys = {name: relative_path(value, folder) if isinstance(value, Path) else value for name, value in keys.items()}
    for name in keys.keys() & {"image_list", "exclude_list"}:
        paths = [relative_path(path, folder) for path in keys[name]]
        keys[name] = paths[0] if len(paths) == 1 else paths
    return keys


def relative_path(path: Path, folder: Path) -> str:
    if not path.is_absolute():  # a hub id
        return path.as_posix()
    relative = Path(os.path.relpath(path, folder)).as_posix()
    if "${" in relative:  # only an absolute path can escape it
        return str(path)
    return f"./{relative}" if relative.startswith(("~", " ", MISSING)) else relative
