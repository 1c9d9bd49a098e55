"""Write a comparison as JSON, and as one HTML page that needs nothing else."""

from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dino_extend.evaluation.comparison import AGREEMENT_NOTE, SHOWN_CLASSES, ClassChange, Comparison, signed
from dino_extend.evaluation.drawing import row_color
from dino_extend.evaluation.gallery import count_objects, picture_pairs
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.outcomes import NOTHING, Confusion, Outcomes, find_outcomes
from dino_extend.files import write_json, write_text


def write_report(comparison: Comparison, folder: str | Path, subtitle: str = "") -> Path:
    """Write report.json and report.html in `folder`, and return the page's path."""
    outcomes = find_outcomes(comparison)
    page = Path(folder) / "report.html"
    write_json(page.with_suffix(".json"), comparison.to_json() | _outcomes_json(outcomes, comparison.classes))
    write_text(page, _render(comparison, outcomes, subtitle))
    return page


def _outcomes_json(outcomes: Outcomes, classes: list[str]) -> dict[str, Any]:
    names = dict(enumerate(classes))
    confusion = [
        {
            "labelled": names.get(labelled),
            "detected": names.get(detected),
            "before": outcomes.before[labelled, detected],
            "after": outcomes.after[labelled, detected],
        }
        for labelled, detected in sorted(outcomes.before | outcomes.after)
    ]
    gained, lost = count_objects(outcomes.gained, classes), count_objects(outcomes.lost, classes)
    return {"confusion": confusion, "gained": gained, "lost": lost}


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("dino_extend.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(points=points, signed=signed, row_color=row_color)
    environment.globals.update(SHOWN_CLASSES=SHOWN_CLASSES, NOTHING=NOTHING, AGREEMENT_NOTE=AGREEMENT_NOTE)
    return environment


def _render(comparison: Comparison, outcomes: Outcomes, subtitle: str) -> str:
    ranked = comparison.new + sorted(comparison.old, key=lambda change: -(change.drop or 0))
    measured = [change for change in ranked if change.after.ap is not None]
    galleries = {
        title: (count_objects(differences, comparison.classes), picture_pairs(comparison, differences))
        for title, differences in (("Gained", outcomes.gained), ("Lost", outcomes.lost))
    }
    return (
        templates()
        .get_template("report.html")
        .render(
            comparison=comparison,
            subtitle=subtitle,
            ranked=ranked,
            measured=measured,
            history=_history_lines(comparison, measured),
            confused=_most_confused(comparison, outcomes),
            matrices={"Before": _by_label(outcomes.before), "After": _by_label(outcomes.after)},
            galleries=galleries,
        )
    )


def _history_lines(comparison: Comparison, changes: list[ClassChange]) -> list[tuple[ClassChange, list]]:
    """Each class with its (epoch, AP) points."""
    lines = [
        (
            change,
            [(entry["epoch"], ap) for entry in comparison.history if (ap := entry["ap"].get(change.name)) is not None],
        )
        for change in changes
    ]
    return [(change, line) for change, line in lines if line]


def _most_confused(comparison: Comparison, outcomes: Outcomes) -> list[ClassChange]:
    """The classes of the confusion matrices, in row order: the new ones, then those most often mixed up."""
    mixed_up: Counter[int] = Counter()
    for (labelled, detected), count in (outcomes.before + outcomes.after).items():
        if labelled != detected and NOTHING not in (labelled, detected):
            mixed_up.update({labelled: count, detected: count})
    involved = [change for change in comparison.changes if change.after.boxes or mixed_up[change.row]]
    involved.sort(key=lambda change: (change.status != "new", -mixed_up[change.row], -(change.drop or 0)))
    return sorted(involved[:SHOWN_CLASSES], key=lambda change: change.row)


def _by_label(confusion: Confusion) -> dict[int, dict[int, int]]:
    lines: dict[int, dict[int, int]] = {}
    for (labelled, detected), count in confusion.items():
        lines.setdefault(labelled, {})[detected] = count
    return lines
