"""The spec that `add` trains with, and leaves for the user to edit."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import published_size
from dino_extend.core.classes import display_names, find_class, name_key, short_list, with_gaps_freed
from dino_extend.core.display import notice, quiet
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import write_text
from dino_extend.core.findings import Findings, counted
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.scaffold.add_folder import SPEC, Request
from dino_extend.scaffold.crops import crops_by_class, look_like_crops, write_pasted
from dino_extend.scaffold.draft import relative_path, source_entry
from dino_extend.scaffold.joining import count_images, join_datasets
from dino_extend.scaffold.parts import Splits, save_sources
from dino_extend.scaffold.splits import find_splits
from dino_extend.scaffold.tree import NoAnnotationsError
from dino_extend.spec import Spec, load_spec
from dino_extend.spec.overrides import MISSING, merge
from dino_extend.spec.yaml_io import Reference, dump_commented
from dino_extend.training.cross_validation import PASTED_FILE

FOLDS = 3
CACHE_SIZE_GB = 10
HALF_SIZE_SHARE = 0.6  # of the base's short side; images up to this size lose nothing at half the base's size

_HEADER = """\
# Written by `dino-extend add`, which trained with it. Relative paths start from this file's folder.
# To train with changes: dino-extend train -e train.yaml. `dino-extend spec -e train.yaml` shows every key.
"""
_COMMENTS = {
    "dataset.augmentation.test_random_resize": "the add-on's input size",
    "train.folds": "there are too few images to hold some out",
    "train.validation_interval": "so only the result is validated",
    "train.retention.add_on": "accurate or fast",
}


def draft_of(
    request: Request,
    start: Checkpoint,
    model: Path,
    add_ons: Sequence[Path],
    model_classes: Sequence[str],
    pasted_folder: Path,
    findings: Findings,
) -> "AddDraft":
    """Reads the data. A folder of it that has no labels is taken as example crops, if its images look like that."""
    datasets, crops = [], dict[str, list[Path]]()
    for data in map(Path, (*request.crops, *request.data)):
        try:
            datasets += [] if str(data) in request.crops else [find_splits(data, findings)]
            is_crops = str(data) in request.crops
        except NoAnnotationsError as error:
            if not (is_crops := data.is_dir() and look_like_crops(data)):
                raise DinoExtendError(
                    f"{error} If each image is cut to one object, give the folder with --crops."
                ) from None
            notice(f"{data} has no labels and only small images, so each is taken as an example crop of one object.")
        for name, paths in (
            crops_by_class(data, list(request.phrases), pasted_folder.parent).items() if is_crops else ()
        ):
            crops.setdefault(name, []).extend(paths)
    return AddDraft(
        request, start, model, add_ons, model_classes, join_datasets(datasets, findings), crops, pasted_folder
    )


@dataclass(frozen=True)
class AddDraft:
    request: Request
    start: Checkpoint  # with `add_ons` applied
    model: Path  # absolute, or a hub id
    add_ons: Sequence[Path]
    model_classes: Sequence[str]  # only if the user named them
    splits: Splits
    crops: Mapping[str, Sequence[Path]]  # by class
    pasted_folder: Path  # for the images that are made of those

    @cached_property
    def spec(self) -> Spec:
        """Only the user's own settings."""
        with quiet():  # training reports on them
            return load_spec(merge({"train": {"retention": {"add_on": "accurate"}}}, self.request.settings))

    @cached_property
    def known_classes(self) -> tuple[str | None, ...]:
        """By class id, those that the model can detect."""
        return with_gaps_freed(self.start.metadata.classes)

    @cached_property
    def data_classes(self) -> list[str]:
        """Those that have boxes, as the model spells them if it has them."""
        vocabulary = Vocabulary.of(self.spec)
        names = vocabulary.lacking([part.source for part in self.splits.get("train", [])], [])
        names += [vocabulary.meaning(name) for name in self.crops if not vocabulary.is_ignored(name)]
        spelt = vocabulary.as_in_model(names, display_names(self.known_classes))
        return list({name_key(name): name for name in reversed(spelt)}.values())[::-1]

    @property
    def new_classes(self) -> list[str]:
        return [name for name in self.data_classes if name not in self.known_classes]

    @property
    def continued_classes(self) -> list[str]:
        metadata = self.start.metadata
        return [name for name in self.data_classes if find_class(self.known_classes, name) in metadata.continuable_ids]

    @property
    def learnt_classes(self) -> list[str]:
        metadata = self.start.metadata
        open_ids = (None, *metadata.continuable_ids, *metadata.untrained_rows)
        return [name for name in self.data_classes if find_class(self.known_classes, name) in open_ids]

    @cached_property
    def phrases(self) -> dict[str, str]:
        """By class name, as the data spells it if it has that class."""
        vocabulary = Vocabulary.of(self.spec)
        given = {name: text for name, text in self.request.phrases.items() if not vocabulary.is_ignored(name)}
        return dict(zip(vocabulary.as_in_model(list(given), self.data_classes), given.values(), strict=True))

    @property
    def named_only(self) -> dict[str, str]:
        """The phrases of the classes that have no boxes."""
        return {name: text for name, text in self.phrases.items() if name not in self.data_classes}

    def summary(self) -> str:
        """What was found, and what comes of it."""
        counts = {"labelled image": sum(count_images(self.splits.get(role, [])) for role in ("train", "val"))}
        counts["example crop"] = sum(map(len, self.crops.values()))
        found = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        found += ", with the decisions of your review" * bool(self.request.decisions)
        unused = [name for name in self.data_classes if name not in self.learnt_classes]
        sentences = {
            f"Trained {{}} on {found}.": self.learnt_classes,
            "Added {} by name alone.": list(self.named_only),
            "The model has {} already, so those labels went unused.": unused,
        }
        return " ".join(text.format(short_list(names)) for text, names in sentences.items() if names)

    def write_crops(self) -> None:
        if self.crops:
            write_pasted(self.crops, self.pasted_folder)

    def write(
        self, folder: Path, *, fast: bool, teacher: Path | None = None, more_add_ons: Sequence[Path] = ()
    ) -> Path:
        """The spec, and any lists of images that it needs."""
        sources = save_sources(self.splits, folder / SPEC)
        dataset: dict[str, Any] = {
            f"{role}_data_sources": [source_entry(source, folder) for source in each] for role, each in sources.items()
        }
        if self.crops:
            pasted = relative_path(self.pasted_folder, folder)
            entry = {"image_dir": pasted, "json_file": f"{pasted}/{PASTED_FILE}"}
            dataset.setdefault("train_data_sources", []).append(entry)
        if "val" in sources:
            dataset.setdefault("test_data_sources", Reference("${dataset.val_data_sources}"))
        dataset.setdefault("train_data_sources", MISSING)
        dataset |= _without_empty({"decisions": [relative_path(Path(one), folder) for one in self.request.decisions]})
        add_ons = [relative_path(path, folder) for path in (*self.add_ons, *more_add_ons)]
        train = {
            "pretrained_model_path": relative_path(self.model, folder),
            "add_ons": add_ons,
            "folds": FOLDS if "train" in sources and "val" not in sources else None,
            "validation_interval": 100,
            "keep_checkpoints": 0,
            "retention": self._retention(folder, fast, teacher),
        }
        prompts = {name: text for name, text in self.phrases.items() if name != text and name in self.data_classes}
        model = {"classes": list(self.model_classes), "add_classes": self.new_classes}
        values = {
            "results_dir": "results",
            "model": _without_empty({**model, "class_prompts": {} if fast else prompts}),
            "dataset": dataset | _without_empty({"augmentation": self._half_size() if fast else {}}),
            "train": _without_empty(train),
            "evaluate": {"checkpoint": Reference("${results_dir}/train/dino_model_final.pth")},
        }
        values = merge(values, _without_encoders(self.request.settings) if fast else self.request.settings)
        write_text(
            folder / SPEC,
            _HEADER + "\n".join(dump_commented({key: one}, _COMMENTS) for key, one in values.items() if one),
        )
        return folder / SPEC

    def _retention(self, folder: Path, fast: bool, teacher: Path | None) -> dict[str, Any]:
        replay = [*self.request.replay, *(self.request.unlabelled if teacher else ())]
        keys = {
            "mode": "exact",
            "add_on": "fast" if fast else "accurate",
            "teacher_add_on": teacher and relative_path(teacher, folder),
            "replay_sources": [{"image_dir": relative_path(Path(path), folder)} for path in replay],
            "cache_dir": str(user_cache()),
            "cache_size_gb": CACHE_SIZE_GB,
        }
        return _without_empty(keys)

    def _half_size(self) -> dict[str, int]:
        """For small images. Training then takes a quarter of the time, and a second pass of the backbone little."""
        size, parts = published_size(self.start), self.splits.get("train", [])
        if not (size and parts) or size.stretch_to or self.start.layout.takes_only_add_ons:
            return {}
        short_side = np.median(np.concatenate([part.source.files.sizes.min(1) for part in parts]))
        halves = {"test_random_resize": size.short_side // 2, "random_resize_max_size": size.max_side // 2}
        return halves if short_side <= HALF_SIZE_SHARE * size.short_side and size.short_side >= 640 else {}


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "dino-extend"


def _without_empty(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value or value == 0}


def _without_encoders(settings: Mapping[str, Any]) -> dict[str, Any]:
    """They are for the teacher."""
    return {
        key: _without_encoders(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key != "encoders"
    }
