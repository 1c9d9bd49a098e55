"""`dino-extend compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource
from dino_extend.checkpoint.identical import identical_classes
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import published_part
from dino_extend.checkpoint.surgery import add_classes
from dino_extend.core.classes import display_names, find_class, is_background, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import Displayed, Figure, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import StatusLog, printable
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.deploy import tasks
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.predict import predict
from dino_extend.evaluation.report import gains_and_losses, write_report
from dino_extend.models import Detector
from dino_extend.prepare.evaluation import LabelledImages, without_leaks
from dino_extend.prepare.input_size import SIZE_KEYS, STORE_ADVICE, spec_sets_size
from dino_extend.prepare.size_probe import probe_size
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
            verdict = self.comparison.verdict
            doubt = f" The verdict above is still: {verdict.status}." if verdict and verdict.status != "kept" else ""
            return f"\nPassed: no old class lost more than {self.max_drop:g} points.{doubt}"
        return f"\nFailed: {worst.name} lost {worst.drop:.2f} {worst.loss_unit}. The limit is {self.max_drop:g}."


@working("Comparing")
def compare(
    old: str | Path,
    new: str | Path,
    spec: SpecSource,
    overrides: Sequence[str] = (),
    *,
    add_ons: AddOnsSource = (),
    max_drop: float | None = None,
) -> CompareResult:
    """Show what each class gained or lost between two checkpoints. Classes are matched by name.

    Runs both on `dataset.test_data_sources` (else the validation sources), and writes `report.html` and
    `report.json` in `<results_dir>/compare/`. Each runs at the input size that it stores, unless `overrides` or
    `evaluate.input_width` give one. For a file that stores none, a probe checks that the size does not hurt it.

    Args:
        old: The checkpoint from before. Like `new`, it may be an ONNX file or an engine.
        new: The checkpoint from after.
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        add_ons: Add-on files for `new`.
        max_drop: The most that an old class may lose, in points of AP (of agreement, if it has no boxes).
            A class that `new` lacks has lost everything.

    Returns:
        `.ok`, `.report_file`, and `.comparison` with `.worst_drop` and `.to_json()`.
    """
    if max_drop is not None and not max_drop >= 0:
        raise DinoExtendError(f"max_drop is {max_drop}. Give the points of AP that a class may lose, 0 or more.")
    spec = load_spec(spec, overrides, task="compare")
    # The spec's own size describes the training of the new model, and would hide what that size cost the old one.
    is_forced = spec.evaluate.input_width is not None or any(key in str(overrides) for key in SIZE_KEYS)
    folder = spec.task_dir("compare")
    tasks.protect_inputs([folder / "report.json", folder / "report.html"], spec, Path(old), Path(new))
    with StatusLog(folder) as status:
        before = tasks.open_any(Path(old), spec, "evaluate", add_ons=())
        after = tasks.open_any(Path(new), spec, "evaluate", add_ons=add_ons)
        comparison = _compare(before, after, spec, is_forced)
        _check_measured(comparison, max_drop)
        report_file = write_report(comparison, folder, f"From {printable(old)} to {printable(new)}.")
        status.write(kpi={"test_mAP": comparison.means()["mAP"], "worst_drop_points": comparison.worst_drop})
    return CompareResult(comparison, report_file, max_drop)


def _compare(old: tasks.Opened, new: tasks.Opened, spec: Spec, is_forced: bool) -> Comparison:
    if isinstance(old, Checkpoint):
        old = published_part(old)
    if None in new.metadata.classes:
        new, _ = tasks.named_with_data(spec, _named_after(new, old))
    old = _named_after(old, new)
    if None in old.metadata.classes:
        raise DinoExtendError(
            f"{old.path} has no class names, and its classes cannot be matched to those of {new.path}. "
            "List its names in a labels.txt beside it, or in model.classes."
        )
    old_names, new_names = display_names(old.metadata.classes), display_names(new.metadata.classes)
    removed = [name for name in old_names if not is_background(name) and find_class(new_names, name) is None]
    # The added classes are never run. They let the data's boxes of removed classes count.
    widened = add_classes(new, removed) if isinstance(new, Checkpoint) else new.named([*new_names, *removed])
    data = without_leaks(tasks.named_with_data(spec, widened)[1], spec)
    runner = _Runner.of(old, data, spec)
    old_size = _size_of(runner, new, tasks.own_size(new), is_forced=is_forced, is_baseline=True)
    before = runner.detect_all(old_size)
    runner = _Runner.of(new, data, spec)
    new_size = _size_of(runner, old, old_size, is_forced=is_forced, is_baseline=False)
    after = runner.detect_all(new_size)
    old_ids = [class_id for name in old_names if (class_id := find_class(data.classes, name)) is not None]
    removed_ids = range(len(new_names), len(data.classes))
    comparison = compare_detections(data.images, data.classes, before, after, old_ids, removed_ids=removed_ids)
    are_checkpoints = isinstance(old, Checkpoint) and isinstance(new, Checkpoint)
    same = identical_classes(old, new, spec.model) if are_checkpoints else set()  # type: ignore[arg-type]
    return replace(
        comparison,
        input_sizes=(old_size, new_size),
        same_weights=same,
        leaked=data.leaked,
        measures_seen=data.measures_seen,
    )


def _named_after(checkpoint: tasks.Opened, other: tasks.Opened) -> tasks.Opened:
    """New classes are appended, so unnamed classes take the other file's names if those fit."""
    own, theirs = checkpoint.metadata.classes, dict(enumerate(other.metadata.classes))
    names = [name or theirs.get(class_id) for class_id, name in enumerate(own)]
    if None not in own or None in names:
        return checkpoint
    notice(
        f"{checkpoint.path} lacks class names, so its classes are taken to be those of {other.path}: "
        f"{short_list(display_names(names))}. If they are not, list its names in a labels.txt beside it."
    )
    return tasks.renamed(checkpoint, names)


@dataclass(frozen=True)
class _Runner:
    opened: tasks.Opened
    model: Detector | DeployedModel
    data: LabelledImages
    spec: Spec
    class_ids: dict[int, int]  # from the model's to the data's

    @staticmethod
    def of(opened: tasks.Opened, data: LabelledImages, spec: Spec) -> "_Runner":
        model = tasks.ready_model(opened, spec, "evaluate")
        found = {own: find_class(data.classes, name) for own, name in enumerate(model.classes)}
        return _Runner(opened, model, data, spec, {own: theirs for own, theirs in found.items() if theirs is not None})

    def detect(self, paths: Sequence[Path], size: Preprocessing, progress: str | None = None) -> list[Detections]:
        """Detections whose labels index `data.classes`."""
        options = tasks.predict_options(self.spec, "evaluate", self.model)
        found = predict(self.model, paths, size, progress=progress, **options)
        return [each.above(self.spec.evaluate.conf_threshold).renumbered(self.class_ids) for each in found]

    def detect_all(self, size: Preprocessing) -> list[Detections]:
        return self.detect(self.data.images.paths(), size, f"Running {self.opened.path}")


def _size_of(
    runner: _Runner, other: tasks.Opened, other_size: Preprocessing | None, *, is_forced: bool, is_baseline: bool
) -> Preprocessing:
    """The model's own size. Failing that, the spec's or the other model's, unless a probe shows that it hurts."""
    opened, spec, own = runner.opened, runner.spec, tasks.own_size(runner.opened)
    is_from_spec = spec_sets_size(spec, "evaluate")
    size = tasks.preprocessing(opened, spec, "evaluate", other.metadata.preprocessing)
    if own and own.size_text == size.size_text:
        return size
    if own and is_forced:
        warn(f"{opened.path} runs at {size.size_text}, as asked. Its own size is {own.size_text}, so it may score low.")
        return size
    if own:
        notice(f"{opened.path} runs at its own input size ({own.size_text}), not the spec's ({size.size_text}).")
        return size.sized_as(own)
    if is_from_spec and not is_baseline:
        return size
    origin = "the spec's" if is_from_spec else "TAO's default, a guess"
    if other_size and not is_from_spec:
        size, origin = size.sized_as(other_size), f"that of {other.path}"
    probe = probe_size(runner.detect, [runner.data.images], runner.data.classes, list(runner.class_ids.values()), size)
    unknown = f"{opened.path} stores no input size"
    if probe is None or probe.best == size:
        result = "finds no clearly better one" if probe else "cannot tell on these images whether that suits it"
        notice(f"{unknown}, and runs at {size.size_text} ({origin}). A probe {result}. {STORE_ADVICE}")
        return size
    if is_forced:
        warn(f"{unknown}, and runs at {size.size_text}, as asked. That hurts it: {probe}.")
        return size
    warn(f"{unknown}, and {size.size_text} ({origin}) hurts it: {probe}. It runs at the better size. {STORE_ADVICE}")
    return probe.best


def _check_measured(comparison: Comparison, max_drop: float | None) -> None:
    """A pipeline must not report a pass when nothing was measured."""
    unseen = [change.name for change in comparison.old if change.drop is None]
    if max_drop is None or not unseen:
        return
    problem = f"max_drop cannot check {short_list(unseen)}: the images have no boxes or confident detections of these."
    if len(unseen) == len(comparison.old):
        raise DinoExtendError(f"{problem} Add images that show the old classes.")
    warn(problem)
