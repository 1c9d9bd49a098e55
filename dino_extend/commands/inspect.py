"""`dino-extend inspect`, and `load`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dino_extend.checkpoint.detector import architecture_of, build_detector
from dino_extend.checkpoint.store import Checkpoint, open_checkpoint
from dino_extend.core.classes import display_names, is_background
from dino_extend.core.display import Displayed, Table
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing, SizeSource
from dino_extend.deploy import tasks
from dino_extend.deploy.model import Model, as_model
from dino_extend.deploy.runtime import is_deployed, open_model
from dino_extend.prepare.stored_size import stored_size
from dino_extend.spec import ModelSpec, Spec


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

    def _paragraphs(self) -> list[object]:
        facts = {"family": self.family, **self.architecture, "classes": str(len(self.classes))}
        unknown = "not stored; `remap --input-size` stores one"
        facts["input size"] = self.preprocessing.size_text if self.preprocessing else unknown
        facts["fingerprint"] = self.fingerprint[:16]
        if self.source_fingerprint:
            facts["made from"] = self.source_fingerprint[:16]
        facts["trains here"] = "yes" if self.why_not_trainable is None else f"no. {self.why_not_trainable}"
        rows = [(class_id, name, self._note(class_id)) for class_id, name in enumerate(display_names(self.classes))]
        parts: list[object] = [
            "\n".join([str(self.path), *(f"  {label + ':':<16} {value}" for label, value in facts.items())]),
            Table(("Id", "Class", "Note"), rows),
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
        return architecture_of(checkpoint).summary(), None
    except DinoExtendError as refusal:
        return checkpoint.layout.summary(checkpoint.tensors, checkpoint.extras), str(refusal)


def load(
    path: str | Path,
    *,
    classes: str | Path | Sequence[str] | None = None,
    backbone: str | Path | None = None,
    input_size: SizeSource | None = None,
) -> Model:
    """Load a detector as an ordinary `nn.Module`, in fp32, on the CPU and in evaluation mode.

    `model.predict(image)` detects objects, and `model.predict_video(path)` does so frame by frame.
    `model(images, padding_mask=None)` takes normalised (B, 3, H, W) images and a boolean (B, H, W) mask that is
    true on padding, and returns `.pred_logits` and `.pred_boxes`. `model.classes` names the logits' columns.

    Args:
        path: A checkpoint of ours or of a supported family, a transformers detector's folder or hub id, or an
            ONNX file or an engine.
        classes: Names for a file that stores none: a labels file, a list, a comma list or a preset. By default
            they come from a `labels.txt` beside it; classes left without a name are called `class_0` and so on.
        backbone: The factory (`mine.py:name`, `package.module:name`) or Keras file that the checkpoint was trained
            with. Such a backbone is never opened unless it is named here.
        input_size: For `predict`, in place of the stored one: a short side, "SHORT,LONG" or "WIDTHxHEIGHT".
    """
    path, named = Path(path), ModelSpec(old_backbone=None if backbone is None else str(backbone))
    opened = (
        tasks.with_known_names(open_model(path), Spec(), classes)
        if is_deployed(path)
        else open_checkpoint(path, classes)
    )
    size = tasks.own_size(opened)
    if input_size is not None:
        size = (size or Preprocessing()).with_size(input_size)
        if not isinstance(opened, Checkpoint) and opened.input_size not in (None, size.stretch_to):
            raise DinoExtendError(f"{path} takes only the size that it was exported at. Leave out input_size.")
    built = build_detector(opened, named) if isinstance(opened, Checkpoint) else opened
    return as_model(built, size, opened.metadata.thresholds)
