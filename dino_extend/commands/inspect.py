"""`dino-extend inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from rich.filesize import decimal

from dino_extend.checkpoint.add_on_file import AddOnFile, AddOnsSource, open_extended, read_add_on
from dino_extend.checkpoint.architecture import stored_architecture
from dino_extend.checkpoint.hub import IsAnAddOnError
from dino_extend.checkpoint.onnx import opens_as_base
from dino_extend.checkpoint.store import Checkpoint, ClassesSource, fingerprint_of
from dino_extend.checkpoint.stored_size import stored_size
from dino_extend.core.classes import (
    class_count,
    display_names,
    is_background,
    is_unused_id,
    short_list,
    with_gaps_freed,
)
from dino_extend.core.display import Displayed, Table, plain_text
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.onnx_files import is_onnx
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.models.add_ons.config import AddOnConfig

MAX_CLASSES_SHOWN = 100  # COCO's are all shown


@dataclass(frozen=True)
class InspectResult(Displayed):
    path: Path
    family: str
    architecture: dict[str, str]  # for people to read
    classes: tuple[str | None, ...]  # by class id; None where the name is not known
    untrained_rows: tuple[int, ...]
    fingerprint: str
    source_fingerprint: str | None
    why_not_trainable: str | None  # None if it trains here
    preprocessing: Preprocessing | None = None  # None if the file does not say at which size it was trained
    thresholds: dict[str, float] = field(default_factory=dict)  # by class name: what training's report suggested
    add_ons: dict[str, str] = field(default_factory=dict)  # for people to read, by their classes
    replaces: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by class name: the labels that it removes

    def full_text(self) -> str:
        """As `str()`, with every class however many there are."""
        return plain_text(self._paragraphs(shorten=False))

    def _paragraphs(self, shorten: bool = True) -> list[object]:
        facts = {"family": self.family, **self.architecture, "classes": class_count(self.classes)}
        unknown = "not stored; `remap --input-size` stores one"
        facts["input size"] = self.preprocessing.size_text if self.preprocessing else unknown
        facts |= {
            f"add-on {number}": f"{names}: {text}" for number, (names, text) in enumerate(self.add_ons.items(), 1)
        }
        facts["fingerprint"] = self.fingerprint[:16]
        if self.source_fingerprint:
            facts["made from"] = self.source_fingerprint[:16]
        facts["trains here"] = "yes" if self.why_not_trainable is None else f"no. {self.why_not_trainable}"
        rows = [(class_id, name, self._note(class_id)) for class_id, name in enumerate(display_names(self.classes))]
        rows = [row for row, name in zip(rows, with_gaps_freed(self.classes), strict=True) if not is_unused_id(name)]
        table = Table(("Id", "Class", "Note"), rows)
        if shorten and len(rows) > MAX_CLASSES_SHOWN:
            table = table.shortened("`inspect --all` lists every class.", [note != "untrained" for *_, note in rows])
        parts: list[object] = [
            "\n".join([str(self.path), *(f"  {label + ':':<16} {value}" for label, value in facts.items())]),
            table,
        ]
        if None in self.classes:
            parts.append("Name the classes with --classes, or with a labels.txt beside the checkpoint.")
        return parts

    def _note(self, class_id: int) -> str:
        if class_id in self.untrained_rows:
            return "untrained"
        if self.classes[class_id] is None:
            return "name not known"
        name = self.classes[class_id] or ""
        notes = [f"suggested threshold {self.thresholds[name]:.3f}"] if name in self.thresholds else []
        notes += [f"replaces {short_list(self.replaces[name])}"] if name in self.replaces else []
        return "not an object" if is_background(name) else "; ".join(notes)


@working("Reading the checkpoint")
def inspect(
    checkpoint: str | Path, *, classes: str | Path | Sequence[str] | None = None, add_ons: AddOnsSource = ()
) -> InspectResult:
    """Show a model's or an add-on's family, architecture, input size and classes.

    Args:
        checkpoint: A TAO, IDEA or MMDetection DINO checkpoint, a transformers detector's folder or hub id, an
            ONNX file, or an add-on file.
        classes: Its class names, from class id 0: a file, a comma list, a list, "peoplenet" or "coco".
        add_ons: Add-on files to apply first.
    """
    if is_onnx(path := Path(checkpoint).expanduser()) and not opens_as_base(path, bool(add_ons)):
        return _of_export(path, classes)
    try:
        opened = open_extended(checkpoint, classes, add_ons)
    except IsAnAddOnError:
        if add_ons:
            raise
        return _of_add_on(read_add_on(checkpoint))
    architecture, obstacle = _architecture(opened)
    if opened.layout.takes_only_add_ons:
        architecture |= {"learns": "by add-ons only"}
    return InspectResult(
        path=Path(checkpoint),
        family=opened.layout.title,
        architecture=architecture,
        classes=opened.metadata.classes,
        untrained_rows=opened.metadata.untrained_rows,
        fingerprint=opened.fingerprint,
        source_fingerprint=opened.metadata.source_fingerprint,
        why_not_trainable=obstacle,
        preprocessing=stored_size(opened),
        thresholds=opened.metadata.thresholds,
        add_ons=_described(opened.metadata.add_ons, display_names(opened.metadata.classes)),
        replaces=opened.metadata.replaces,
    )


def _of_export(path: Path, classes: ClassesSource | None) -> InspectResult:
    from dino_extend.deploy import tasks  # slow to import, and a checkpoint needs none of it
    from dino_extend.spec import Spec

    model = cast(tasks.DeployedModel, tasks.open_any(path, Spec(), "inference", classes))
    form = "an image of any size, to boxes, scores and labels" if model.built_in_preprocessing else "TAO's tensors"
    learns = {} if model.built_in_preprocessing else {"learns": "by add-ons only"}
    return InspectResult(
        path=model.path,
        family="exported model",
        architecture={"interface": form, "precision": model.runtime.precision or "not known"} | learns,
        classes=model.metadata.classes,
        untrained_rows=(),
        fingerprint=model.exported.fingerprint if model.exported else "not stored",
        source_fingerprint=None,
        why_not_trainable="Give `add` the model that it was exported from." if model.built_in_preprocessing else None,
        preprocessing=tasks.own_size(model),
        thresholds=model.metadata.thresholds,
    )


def _of_add_on(file: AddOnFile) -> InspectResult:
    header = file.header
    return InspectResult(
        path=file.path,
        family="add-on",
        architecture={
            "base": str(header.base) if header.reads_base else "any",
            "file size": decimal(file.path.stat().st_size),
        },
        classes=header.classes,
        untrained_rows=(),
        fingerprint=fingerprint_of(
            {f"{at}.{key}": one for at, own in enumerate(file.tensors) for key, one in own.items()}
        ),
        source_fingerprint=None,
        why_not_trainable=None,
        preprocessing=header.parts[-1].input_size,
        thresholds=header.thresholds,
        add_ons=_described(header.parts, header.classes),
        replaces=header.replaces,
    )


def _described(configs: Sequence[AddOnConfig], names: Sequence[str]) -> dict[str, str]:
    return {
        short_list([names[class_id] for class_id in config.columns]): f"{config.head}, at {config.input_size.size_text}"
        for config in configs
    }


def _architecture(checkpoint: Checkpoint) -> tuple[dict[str, str], str | None]:
    """What is known of the architecture, and why it does not run here, if so."""
    try:
        return stored_architecture(checkpoint).summary(), None
    except DinoExtendError as refusal:
        return checkpoint.layout.summary(checkpoint.tensors, checkpoint.extras), str(refusal)
