"""`dino-extend inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dino_extend.checkpoint.architecture import stored_architecture
from dino_extend.checkpoint.store import Checkpoint, open_checkpoint
from dino_extend.core.classes import display_names, is_background
from dino_extend.core.display import Displayed, Table, plain_text
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.prepare.stored_size import stored_size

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

    def full_text(self) -> str:
        """As `str()`, with every class however many there are."""
        return plain_text(self._paragraphs(shorten=False))

    def _paragraphs(self, shorten: bool = True) -> list[object]:
        facts = {"family": self.family, **self.architecture, "classes": str(len(self.classes))}
        unknown = "not stored; `remap --input-size` stores one"
        facts["input size"] = self.preprocessing.size_text if self.preprocessing else unknown
        facts["fingerprint"] = self.fingerprint[:16]
        if self.source_fingerprint:
            facts["made from"] = self.source_fingerprint[:16]
        facts["trains here"] = "yes" if self.why_not_trainable is None else f"no. {self.why_not_trainable}"
        rows = [(class_id, name, self._note(class_id)) for class_id, name in enumerate(display_names(self.classes))]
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
        if threshold := self.thresholds.get(self.classes[class_id] or ""):
            return f"suggested threshold {threshold:.3f}"
        return "not an object" if is_background(self.classes[class_id]) else ""


@working("Reading the checkpoint")
def inspect(checkpoint: str | Path, *, classes: str | Path | Sequence[str] | None = None) -> InspectResult:
    """Show a checkpoint's family, architecture, input size and classes.

    Args:
        checkpoint: A TAO, IDEA or MMDetection DINO checkpoint, or a transformers detector's folder or hub id.
        classes: Its class names, from class id 0: a file, a comma list, a list, "peoplenet" or "coco".
    """
    opened = open_checkpoint(checkpoint, classes)
    architecture, obstacle = _architecture(opened)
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
    )


def _architecture(checkpoint: Checkpoint) -> tuple[dict[str, str], str | None]:
    """What is known of the architecture, and why it does not run here, if so."""
    try:
        return stored_architecture(checkpoint).summary(), None
    except DinoExtendError as refusal:
        return checkpoint.layout.summary(checkpoint.tensors, checkpoint.extras), str(refusal)
