"""A diagnosis as text, as JSON, and as one HTML page that needs nothing else."""

from dataclasses import asdict
from pathlib import Path
from textwrap import fill
from typing import Any

from dino_extend.deploy.verification.bench import Bench
from dino_extend.deploy.verification.diagnosis import Diagnosis, Outcome
from dino_extend.deploy.verification.gap import (
    FEW_BOXES,
    ROUGH_ALLOWANCE,
    SAME_IOU,
    SAME_SCORE,
    SHARE_PER_POINT,
    ClassGap,
)
from dino_extend.display import Table
from dino_extend.evaluation.comparison import SHOWN_CLASSES, signed
from dino_extend.evaluation.gallery import draw_pair
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.paths import printable
from dino_extend.evaluation.report import templates
from dino_extend.files import write_json, write_text

FORMAT_VERSION = 1
PAIRS = 4
WIDTH = 100


def verdict(diagnosis: Diagnosis) -> str:
    limits = _limits(diagnosis.outcomes[0], diagnosis.tolerance)
    titles = ", ".join(dict.fromkeys(cause.title for cause in diagnosis.causes))
    if diagnosis.ok and any(outcome.only_ties for outcome in diagnosis.outcomes):
        text = "Passed: the models differ only where tied proposals swap ranks, and either ranking is right."
    elif diagnosis.ok:
        text = f"Passed: {'at the same input size, ' if diagnosis.sizes else ''}within {limits}."
    elif all(outcome.ok for outcome in diagnosis.outcomes):
        text = f"Failed: {titles}."
    else:
        text = f"Failed: {titles}. The limit is {limits}."
    return "\n".join([text, *(_size_cost(outcome, diagnosis.tolerance) for outcome in diagnosis.sizes)])


def _limits(outcome: Outcome, tolerance: float) -> str:
    has_rare_class = any(0 < entry.boxes < FEW_BOXES for entry in outcome.gap.per_class)
    allowance = f" (more AP for one with under {FEW_BOXES} boxes)" if has_rare_class else ""
    return f"{tolerance:g} AP and {min(1, SHARE_PER_POINT * tolerance):.0%} of the detections in each class{allowance}"


def _size_cost(outcome: Outcome, tolerance: float) -> str:
    total = outcome.gap.total
    cost = f"still finds {total.agreeing} of its {total.compared} confident detections"
    if total.change is not None:
        cost = f"goes from {points(total.expected_ap)} to {points(total.found_ap)} mAP, and {cost}"
    limit = "" if outcome.ok else f" An input size may cost {_limits(outcome, ROUGH_ALLOWANCE * tolerance)}."
    return f"{outcome.name}, the checkpoint itself {cost}.{limit}"


def paragraphs(diagnosis: Diagnosis, reference: str) -> list[object]:
    outcomes = (*diagnosis.sizes, *diagnosis.outcomes)
    parts: list[object] = [_class_table(outcome, reference, diagnosis.tolerance) for outcome in outcomes]
    parts.append(fill(f"On the same input, {diagnosis.same_input}.", WIDTH))
    if diagnosis.trials:
        lines = [(trial.cause.title, trial.pictures, *_figures(trial.gap.total)) for trial in diagnosis.trials]
        parts.append(Table(["One factor at a time", "Pictures", "AP without", "AP with", "Change", "Agree"], lines))
    heading = "Within the tolerance" if diagnosis.ok else "Cause"
    wrapping = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
    parts += [fill(f"{heading}, {cause}", WIDTH, **wrapping) for cause in diagnosis.causes]  # type: ignore[arg-type]
    return parts


def write_report(diagnosis: Diagnosis, bench: Bench, page: Path, reference: str, files: tuple[Path, Path]) -> None:
    """Writes `page`, and the JSON beside it. `files` are the reference's and the model's."""
    outcomes = (*diagnosis.sizes, *diagnosis.outcomes)
    worst = max(outcomes, key=lambda outcome: (not outcome.ok, outcome.gap.harm))
    differences = [difference for difference in worst.gap.differences[:PAIRS] if len(difference.rows)]
    source, model = map(printable, files)
    pictures = [printable(bench.images.path(difference.picture)) for difference in differences]
    heading = {"format_version": FORMAT_VERSION, "reference": source, "model": model, "images": len(bench.images)}
    write_json(page.with_suffix(".json"), heading | _to_json(diagnosis) | {"worst_images": pictures})
    html = templates().get_template("verification.html")
    write_text(
        page,
        html.render(
            **heading,
            diagnosis=diagnosis,
            verdict=verdict(diagnosis),
            reference_name=reference,
            ranked=[(outcome, _ranked(outcome, diagnosis.tolerance)) for outcome in outcomes],
            worst=worst,
            pairs=[draw_pair(bench.images, bench.classes, difference) for difference in differences],
            same_iou=SAME_IOU,
            same_score=SAME_SCORE,
        ),
    )


def _to_json(diagnosis: Diagnosis) -> dict[str, Any]:
    factors = [
        {"kind": each.cause.kind, "factor": each.cause.factor, "images": each.pictures, "all": each.gap.total.to_json()}
        for each in diagnosis.trials
    ]
    return {
        "ok": diagnosis.ok,
        "tolerance_points": diagnosis.tolerance,
        "input_sizes": [_outcome_json(outcome) for outcome in diagnosis.sizes],
        "routes": [_outcome_json(outcome) for outcome in diagnosis.outcomes],
        "same_input": diagnosis.same_input,
        "causes": [asdict(cause) for cause in diagnosis.causes],
        "factors": factors,
    }


def _outcome_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.name,
        "against": outcome.against,
        "ok": outcome.ok,
        "only_ties": outcome.only_ties,
        "all": outcome.gap.total.to_json(),
        "per_class": [entry.to_json() for entry in outcome.gap.per_class],
    }


def _ranked(outcome: Outcome, tolerance: float) -> list[ClassGap]:
    """Those past the tolerance first, and those that the pictures do not show last."""
    return sorted(outcome.gap.per_class, key=lambda entry: (entry.within(tolerance), not entry.boxes + entry.compared))


def _class_table(outcome: Outcome, reference: str, tolerance: float) -> Table:
    ranked = _ranked(outcome, tolerance)
    shown = ranked[:SHOWN_CLASSES] + [entry for entry in ranked[SHOWN_CLASSES:] if entry.boxes or entry.compared]
    lines = [(entry.name, entry.boxes, *_figures(entry)) for entry in (*shown, outcome.gap.total)]
    sides = (f"{name}, AP" for name in (outcome.against or reference, outcome.name))
    return Table(["Class", "Boxes", *sides, "Change", "Still found" if outcome.gap.total.rough else "Agree"], lines)


def _figures(entry: ClassGap) -> tuple[str, ...]:
    change = "" if entry.change is None else signed(entry.change)
    agreement = "" if entry.agreement is None else f"{entry.agreement:.1%} of {entry.compared}"
    return points(entry.expected_ap), points(entry.found_ap), change, agreement
