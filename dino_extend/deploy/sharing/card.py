"""An add-on's model card."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml

from dino_extend.checkpoint.add_on_file import Header
from dino_extend.checkpoint.hub import license_of
from dino_extend.core.classes import short_list
from dino_extend.core.findings import counted
from dino_extend.deploy.sharing.metrics import Metrics
from dino_extend.evaluation.metrics import points
from dino_extend.models.add_ons.config import AccurateConfig, PretrainedConfig
from dino_extend.spec.base import HUB_ID, split_hub_id

LIBRARY = "dino-extend"
# What Markdown, HTML or the hub's mathematics could read as markup. An underscore inside a word is none.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$!{}]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Source:
    """A model that the add-on needs."""

    name: str  # a hub id, or a file's name
    is_on_hub: bool
    license: str | None

    @staticmethod
    def named(name: str) -> "Source":
        is_on_hub = HUB_ID.fullmatch(name) is not None
        return Source(name, is_on_hub, license_of(Path(name)) if is_on_hub else None)

    @property
    def repository(self) -> str:
        return split_hub_id(Path(self.name))[0]

    def __str__(self) -> str:
        return (
            f"[{as_text(self.name)}](https://huggingface.co/{self.repository})"
            if self.is_on_hub
            else as_text(self.name)
        )


@dataclass(frozen=True)
class Card:
    header: Header
    base: Source
    encoders: tuple[Source, ...]
    metrics: Metrics | None
    data_credit: str | None
    license: str | None  # the add-on's own
    hub_id: str | None

    def text(self) -> str:
        title = f"# An add-on for {as_text(short_list(self.header.classes, 5))}"
        sections = [title, *self._summary(), *self._usage(), *self._classes(), *self._data(), *self._licences()]
        return f"---\n{yaml.safe_dump(self._settings(), sort_keys=False)}---\n\n" + "\n\n".join(sections) + "\n"

    def _settings(self) -> dict[str, object]:
        needed = [self.base] if self.header.reads_base else []
        on_hub = list(dict.fromkeys(each.repository for each in (*needed, *self.encoders) if each.is_on_hub))
        lineage: dict[str, object] = {"base_model": on_hub, "base_model_relation": "adapter"} if on_hub else {}
        return {
            "library_name": LIBRARY,
            "pipeline_tag": "object-detection",
            "license": self.license or "unknown",
        } | lineage

    def _summary(self) -> list[str]:
        header = self.header
        base = f"{self.base} ({as_text(header.base.family)})"
        needs = f"It reads the features of {base}, and works only with those weights."
        if not header.reads_base:
            needs = f"It was made beside {base}, and works beside any detector that {LIBRARY} opens."
        if self.encoders:
            needs += f" It runs the frozen encoders {' and '.join(map(str, self.encoders))}, which load on first use."
        failures = [f"**Training's verdict:** {as_text(each)}" for each in header.failures]
        return [f"This add-on gives a detector {counted(len(header.classes), 'more class')}. {needs}", *failures]

    def _usage(self) -> list[str]:
        base, own = self.base.name if self.base.is_on_hub else "BASE", self.hub_id or "THIS_FOLDER"
        command = shlex.join(["dino-extend", "inference", base, "photo.jpg", "--add-on", own])
        python = f'import dino_extend\n\nprint(dino_extend.load("{base}", add_ons=["{own}"]).predict("photo.jpg"))'
        return ["## Use", f"```sh\n{command}\n```", f"```python\n{python}\n```"]

    def _classes(self) -> list[str]:
        header, metrics = self.header, self.metrics
        measured = {one.name: one for one in metrics.per_class} if metrics else {}
        rows = [["Class", "Threshold", "Replaces", "AP", "AP50", "Boxes"], ["---"] * 6]
        for name in header.classes:
            threshold, one = header.thresholds.get(name), measured.get(name)
            own = [as_text(name), f"{threshold or 0.5:.3g}", as_text(", ".join(header.replaces.get(name, ())))]
            rows.append([*own, *((points(one.after.AP), points(one.after.AP50), str(one.boxes)) if one else [""] * 3)])
        return ["## Classes and metrics", "\n".join(f"| {' | '.join(row)} |" for row in rows), self._basis()]

    def _basis(self) -> str:
        if (metrics := self.metrics) is None:
            return "Its accuracy is not reported."
        if folds := metrics.cross_validation_folds:
            return f"COCO AP, from {folds}-fold cross-validation on {counted(metrics.images, 'training image')}."
        if metrics.measured_on_training_images:
            return (
                f"COCO AP on {counted(metrics.images, 'image')} that it was trained on, so it will be lower on others."
            )
        return f"COCO AP on {counted(metrics.images, 'validation image')}."

    def _data(self) -> list[str]:
        credit = f"Credit: {as_text(self.data_credit)}" if self.data_credit else "The data's source is not stated."
        return ["## Training data", credit]

    def _licences(self) -> list[str]:
        parts = [
            ("This add-on", self.license),
            (f"The base, {self.base}", self.base.license or self.header.base.licence),
        ]
        parts += [(f"The encoder {each}", each.license) for each in self.encoders]
        lines = "\n".join(f"- {part}: {as_text(license) if license else 'not stated here'}" for part, license in parts)
        rule = (
            "A model that is extended with this add-on keeps its base's licence, and any terms of the data apply too."
        )
        return ["## Licences", lines, rule]


def encoders_of(header: Header) -> list[str]:
    heads = [part.head for part in header.parts]
    names = [name for head in heads if isinstance(head, AccurateConfig) for name in (head.detector, head.backbone)]
    return list(dict.fromkeys([*names, *(head.backbone for head in heads if isinstance(head, PretrainedConfig))]))


def as_text(text: str) -> str:
    """On one line, and shown as it was typed. It must not start a line, where digits and dashes make lists."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(printable.split()))
