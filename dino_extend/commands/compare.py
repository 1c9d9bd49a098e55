"""`dino-extend compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import add_classes, drop_rows
from dino_extend.classes import display_names, find_row, is_background, short_list
from dino_extend.display import Displayed, Figure
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation import task
from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.figures import gains_and_losses
from dino_extend.evaluation.paths import printable
from dino_extend.evaluation.predict import predict
from dino_extend.evaluation.report import write_report
from dino_extend.experiment.evaluation import LabelledPictures
from dino_extend.messages import notice, warn
from dino_extend.results import StatusLog
from dino_extend.spec import Spec, SpecSource, load_spec


@dataclass(frozen=True)
class CompareResult(Displayed):
    comparison: Comparison
    report_file: Path
    max_drop: float | None

    @property
    def ok(self) -> bool:
        """False if an old class lost more than `max_drop` points."""
        return self.max_drop is None or self.comparison.worst_drop <= self.max_drop

    def _paragraphs(self) -> list[object]:
        return [self.comparison, f"Report: {self.report_file}{self._verdict()}"]

    def _figures(self) -> list[Figure]:
        return gains_and_losses(self.comparison)

    def _verdict(self) -> str:
        if self.max_drop is None:
            return ""
        if self.ok or not (worst := self.comparison.worst):
            return f"\nPassed: no old class lost more than {self.max_drop:g} points."
        return f"\nFailed: {worst.name} lost {worst.drop:.2f} {worst.loss_unit}. The limit is {self.max_drop:g}."


def compare(
    old: str | Path, new: str | Path, spec: SpecSource, overrides: Sequence[str] = (), *, max_drop: float | None = None
) -> CompareResult:
    """Show what each class gained or lost between two checkpoints. Classes are matched by name.

    Runs both on `dataset.test_data_sources` (else the validation sources), and writes `report.html` and
    `report.json` in `<results_dir>/compare/`.

    Args:
        old: The checkpoint from before. Like `new`, it may be an ONNX file or an engine.
        new: The checkpoint from after.
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        max_drop: The most that an old class may lose, in points of AP (of agreement, if it has no boxes).
            A class that `new` lacks has lost everything.

    Returns:
        `.ok`, `.report_file`, and `.comparison` with `.worst_drop` and `.to_json()`.
    """
    if max_drop is not None and not max_drop >= 0:
        raise DinoExtendError(f"max_drop is {max_drop}. Give the points of AP that a class may lose, 0 or more.")
    spec = load_spec(spec, overrides, task="compare")
    folder = spec.task_dir("compare")
    task.protect_inputs([folder / "report.json", folder / "report.html"], spec, Path(old), Path(new))
    with StatusLog(folder) as status:
        before, after = (task.open_any(Path(path), spec, "evaluate") for path in (old, new))
        comparison = _compare(before, after, spec)
        _check_measured(comparison, max_drop)
        report_file = write_report(comparison, folder, f"From {printable(old)} to {printable(new)}.")
        status.write(kpi={"test_mAP": comparison.means()["mAP"], "worst_drop_points": comparison.worst_drop})
    return CompareResult(comparison, report_file, max_drop)


def _compare(old: task.Opened, new: task.Opened, spec: Spec) -> Comparison:
    if isinstance(old, Checkpoint) and (untrained := old.metadata.untrained_rows):
        old = drop_rows(old, untrained)
    if None in new.metadata.classes:
        new, _ = task.named_with_data(spec, _named_after(new, old))
    old = _named_after(old, new)
    if None in old.metadata.classes:
        raise DinoExtendError(
            f"{old.path} has no class names, and its rows cannot be matched to those of {new.path}. "
            "List its names in a labels.txt beside it, or in model.classes."
        )
    old_names, new_names = display_names(old.metadata.classes), display_names(new.metadata.classes)
    removed = [name for name in old_names if not is_background(name) and find_row(new_names, name) is None]
    # The added rows are never run. They let the data's boxes of removed classes count.
    widened = add_classes(new, removed) if isinstance(new, Checkpoint) else new.named([*new_names, *removed])
    _, data = task.named_with_data(spec, widened)
    before, after = _run(old, new, data, spec), _run(new, old, data, spec)
    old_rows = [row for name in old_names if (row := find_row(data.classes, name)) is not None]
    removed_rows = range(len(new_names), len(data.classes))
    return compare_detections(data.images, data.classes, before, after, old_rows, removed_rows=removed_rows)


def _named_after(checkpoint: task.Opened, other: task.Opened) -> task.Opened:
    """Classes are added as the last rows, so unnamed rows take the other file's names if those fit."""
    own, theirs = checkpoint.metadata.classes, dict(enumerate(other.metadata.classes))
    names = [name or theirs.get(row) for row, name in enumerate(own)]
    if None not in own or None in names:
        return checkpoint
    notice(
        f"{checkpoint.path} lacks class names, so its rows are taken to be those of {other.path}: "
        f"{short_list(display_names(names))}. If they are not, list its names in a labels.txt beside it."
    )
    return task.renamed(checkpoint, names)


def _run(checkpoint: task.Opened, other: task.Opened, data: LabelledPictures, spec: Spec) -> list[Detections]:
    """Detections in the rows of `data.classes`."""
    model = task.ready_model(checkpoint, spec, "evaluate")
    # TAO's files store no preprocessing, and its default size could put one of the two at a disadvantage.
    preprocessing = task.preprocessing(checkpoint, spec, "evaluate", other.metadata.preprocessing)
    options = task.predict_options(spec, "evaluate", model)
    found = predict(model, data.images.paths(), preprocessing, progress=f"Running {checkpoint.path}", **options)
    rows = {own: row for own, name in enumerate(model.classes) if (row := find_row(data.classes, name)) is not None}
    return [detections.above(spec.evaluate.conf_threshold).renumbered(rows) for detections in found]


def _check_measured(comparison: Comparison, max_drop: float | None) -> None:
    """A pipeline must not read "passed" where nothing was looked at."""
    unseen = [change.name for change in comparison.old if change.drop is None]
    if max_drop is None or not unseen:
        return
    problem = (
        f"max_drop cannot check {short_list(unseen)}: the pictures have no boxes or confident detections of these."
    )
    if len(unseen) == len(comparison.old):
        raise DinoExtendError(f"{problem} Add pictures that show the old classes.")
    warn(problem)
