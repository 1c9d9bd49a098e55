"""The run that made a model, whose settings a review shares, and the command that trains on from it."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dino_extend.core.display import quiet
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import shortest
from dino_extend.core.findings import Findings
from dino_extend.prepare.alignment import load_sources
from dino_extend.scaffold.add_folder import RECORD, SPEC, AddFolder, Request
from dino_extend.spec import Spec, load_spec
from dino_extend.training.run_folder import SPEC_FILE


@dataclass(frozen=True)
class Origin:
    """Empty for a model that is in no folder of `add` or `train`."""

    spec: Spec | None = None
    request: Request | None = None  # only of `add`

    @staticmethod
    def of(model: Path, add_ons: Sequence[Path]) -> "Origin":
        newest = add_ons[-1] if add_ons else model
        if newest.is_absolute() and newest.suffix in (".pth", ".safetensors", ".onnx"):
            with suppress(DinoExtendError), quiet():  # a model can be reviewed without it
                if (newest.parent / RECORD).is_file():
                    request = AddFolder(newest.parent).earlier_request(str(model), None)
                    return Origin(load_spec(newest.parent / SPEC), request)
                if (newest.parent / SPEC_FILE).is_file():
                    return Origin(load_spec(newest.parent / SPEC_FILE))
        return Origin()

    @property
    def decisions(self) -> list[Path]:
        return self.spec.dataset.decisions if self.spec else []

    def settings(self) -> dict[str, Any]:
        """The keys that decide what the labels mean and where the features are."""
        if self.spec is None:
            return {}
        shared: dict[str, Any] = {
            "model": {"class_parents", "class_prompts"},
            "dataset": {"class_aliases", "ignore_classes", "skip_broken"},
            "train": {"precision": True, "retention": {"encoders", "cache_dir", "cache_size_gb"}},
        }
        stated = self.spec.model_dump(mode="json", include=shared, exclude_unset=True, exclude_none=True)
        return _merged_encoders(stated, self.request)

    def images(self) -> dict[str, set[str]]:
        """The paths of its "train" and its "val" images."""
        dataset = (self.spec or Spec()).dataset
        by_role = {"train": dataset.train_data_sources, "val": dataset.val_data_sources}
        paths: dict[str, set[str]] = {role: set() for role in by_role}
        for source in load_sources(by_role, Findings(), skip_broken=True):
            paths[source.role].update(map(os.path.normpath, source.files.paths))
        return paths


def _merged_encoders(settings: dict[str, Any], request: Request | None) -> dict[str, Any]:
    """The spec of a fast add-on lacks those of its teacher."""
    if request and (encoders := request.settings.get("train", {}).get("retention", {}).get("encoders")):
        settings.setdefault("train", {}).setdefault("retention", {}).setdefault("encoders", encoders)
    return settings


@dataclass(frozen=True)
class Given:
    """The arguments of a review that training needs again."""

    model: Path
    data: Sequence[Path]
    output: Path
    decisions: Sequence[Path]  # oldest first, and the last is yet to be saved
    model_options: Sequence[str] = ()  # --classes and --add-on
    data_options: Sequence[str] = ()  # --merge and --ignore
    overrides: Sequence[str] = ()


def next_command(origin: Origin, given: Given, *, is_checkpoint: bool, can_add: bool) -> str | None:
    """None if only the user can know how the model was made."""
    model, data = shortest(given.model), [shortest(path) for path in given.data]
    sets, decided = options("--set", given.overrides), options("--decisions", map(shortest, given.decisions))
    if origin.spec and origin.request and origin.spec.path and (base := origin.spec.train.pretrained_model_path):
        folder, spec = origin.spec.path.parent, origin.spec
        # `add` remembers its data. Other data here may be for testing, and is not to be trained on unasked.
        words = [shortest(base), *([] if origin.request.data else data)]
        words += options("--add-on", (shortest(path) for path in spec.train.add_ons if path.parent != folder))
        words += options("--classes", [",".join(spec.model.classes)] if isinstance(spec.model.classes, list) else [])
        words += ["--fast"] * (spec.train.retention.add_on == "fast")
        return _command("add", *words, *given.data_options, *sets, *decided, "-o", shortest(folder))
    key = _paths_key("dataset.decisions", [*origin.decisions, *given.decisions])
    if origin.spec and origin.spec.path and not given.data_options:
        # A folder of its own, or the stored spec would not come to list these decisions.
        results = given.output / given.decisions[-1].stem.replace("decisions", "trained")
        return _command("train", "-e", shortest(origin.spec.path), key, _paths_key("train.results_dir", [results]))
    if is_checkpoint and can_add:
        more = [*given.model_options, *given.data_options, *sets, *decided]
        return _command("add", model, *data, *more, "-o", shortest(given.output / "added"))
    if is_checkpoint and len(data) == 1 and not given.data_options and not (given.output / SPEC).exists():
        spec_file = shortest(given.output / SPEC)
        init = _command("init", model, *data, *given.model_options, "-o", spec_file)
        return f"{init} && {_command('train', '-e', spec_file, key)}"
    return None


def options(name: str, values: Iterable[object]) -> list[str]:
    return [word for value in values for word in (name, str(value))]


def _paths_key(key: str, paths: Sequence[Path]) -> str:
    """An override, whose value is read as YAML."""
    names = [shortest(path) for path in paths]
    if len(names) > 1:
        return f"{key}={json.dumps(names, ensure_ascii=False)}"
    return (
        f"{key}={names[0] if re.fullmatch(r'[A-Za-z0-9_./-]+', names[0]) else json.dumps(names[0], ensure_ascii=False)}"
    )


def _command(*words: str) -> str:
    return shlex.join(["dino-extend", *words])
