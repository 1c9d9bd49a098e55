"""The output folder of `add`, which remembers what it was made from."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dino_extend.core.classes import name_key
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import write_json
from dino_extend.spec.overrides import merge

FORMAT_VERSION = 1
RECORD, SPEC, WORK = "add.json", "train.yaml", "unfinished"
_ELSEWHERE = "Choose a new or empty folder with -o."


@dataclass(frozen=True)
class Request:
    """What `add` was given. Paths are absolute."""

    model: str = ""  # its fingerprint
    data: tuple[str, ...] = ()
    crops: tuple[str, ...] = ()
    replay: tuple[str, ...] = ()
    unlabelled: tuple[str, ...] = ()
    phrases: dict[str, str] = field(default_factory=dict)  # by class name
    settings: dict[str, Any] = field(default_factory=dict)  # a part of a spec
    decisions: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION

    @property
    def paths(self) -> tuple[str, ...]:
        return *self.data, *self.crops, *self.replay, *self.unlabelled, *self.decisions

    def after(self, earlier: "Request") -> "Request":
        """Both together. The newest path comes last."""
        paths: dict[str, Any] = {
            key: (*(path for path in getattr(earlier, key) if path not in getattr(self, key)), *getattr(self, key))
            for key in ("data", "crops", "replay", "unlabelled", "decisions")
        }
        by_key = {name_key(name): (name, text) for name, text in earlier.phrases.items()}
        for name, text in self.phrases.items():  # a bare name does not erase an earlier phrase
            if text != name or name_key(name) not in by_key:
                by_key[name_key(name)] = name, text
        phrases = dict(by_key.values())
        return replace(self, **paths, phrases=phrases, settings=merge(earlier.settings, self.settings))


_ADAPTER = TypeAdapter(Request)


@dataclass(frozen=True)
class AddFolder:
    path: Path

    @property
    def work(self) -> Path:
        """Holds a run until it has finished, so that the same command resumes it."""
        return self.path / WORK

    def earlier_request(self, model: str, fingerprint: str | None) -> Request:
        """That of the result which it holds, if any. Raises unless the folder may be used for this model, if given."""
        record = self.path / RECORD
        if not record.is_file():
            if self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir())):
                raise DinoExtendError(f"{self.path} holds files that `add` did not write. {_ELSEWHERE}")
            return Request()
        try:
            earlier = _ADAPTER.validate_json(record.read_bytes())
        except ValidationError as error:
            raise DinoExtendError(f"{record} is damaged. {_ELSEWHERE}") from error
        if earlier.format_version > FORMAT_VERSION:
            raise DinoExtendError(f"{record} was written by a later version: upgrade dino-extend.")
        if fingerprint and earlier.model not in ("", fingerprint):
            raise DinoExtendError(
                f"{self.path} holds classes that were added to another model than {model}. {_ELSEWHERE}"
            )
        return earlier

    def protect(self, inputs: Iterable[Path]) -> None:
        for path in inputs:
            if path.is_absolute() and path.resolve().parent == self.path.resolve():
                raise DinoExtendError(
                    f"{path} is an input, and inputs are never overwritten. To train on, give the model that it was "
                    "made from with this output folder, which remembers its data. Or choose another folder with -o."
                )

    def claim(self) -> None:
        if not (self.path / RECORD).exists():
            self._record(Request())

    def add_ons(self) -> list[Path]:
        return sorted(self.path.glob("*.safetensors"))

    def archive_earlier(self) -> Path | None:
        """Keep an earlier result in a folder of its own. Its weights are left out, as `combine` makes them again."""
        if not self.add_ons():
            return None
        folder = next(path for number in count(1) if not (path := self.path / f"earlier_{number}").exists())
        folder.mkdir()
        for pattern in ("report.*", SPEC, "train.*.list", "teacher", "*.safetensors"):
            for path in self.path.glob(pattern):
                path.rename(folder / path.name)
        return folder

    def take(self, files: Mapping[str, Path]) -> None:
        """Move the result's files out of `work`, under these names."""
        for name, path in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            path.replace(self.path / name)

    def finish(self, request: Request) -> None:
        self._record(request)
        shutil.rmtree(self.work, ignore_errors=True)

    def _record(self, request: Request) -> None:
        write_json(self.path / RECORD, _ADAPTER.dump_python(request, mode="json"))
