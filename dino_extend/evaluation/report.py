"""Write a comparison as JSON, and as a self-contained HTML page."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageDraw, ImageOps

from dino_extend.core.detections import Detections
from dino_extend.core.display import Figure, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import printable, write_json, write_text
from dino_extend.core.progress import working
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.evaluation.agreement import CONFIDENT
from dino_extend.evaluation.class_change import INTERVAL_TITLE, ClassChange, interval_text, signed
from dino_extend.evaluation.comparison import AGREEMENT_NOTE, SHOWN_CLASSES, Comparison
from dino_extend.evaluation.crops import Crop, crop_around, jpeg_url
from dino_extend.evaluation.drawing import class_color, draw_detections
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.mistakes import TITLES, Mistake, Mistakes, find_mistakes
from dino_extend.evaluation.outcomes import NOTHING, Confusion, Difference, Outcomes, find_outcomes

PAIRS = 3
MISTAKES_SHOWN = 4  # of each kind
IMAGE_SIZE = (640, 480)

PAIRS_SHOWN = 2  # of gains, and of losses
FILES_SHOWN = 4


@working("Writing the report")
def write_report(comparison: Comparison, folder: str | Path, subtitle: str = "") -> Path:
    """Write report.json and report.html in `folder`, and return the page's path."""
    outcomes, mistakes = find_outcomes(comparison), _find_mistakes(comparison)
    page = Path(folder) / "report.html"
    details = _outcomes_json(outcomes, comparison.classes) | {"mistake_kinds": mistakes.kinds_json()}
    write_json(page.with_suffix(".json"), comparison.to_json() | details)
    write_text(page, _render(comparison, outcomes, mistakes, subtitle))
    return page


def _find_mistakes(comparison: Comparison) -> Mistakes:
    """Of the new classes or, without any, of all."""
    thresholds = np.full(len(comparison.classes), np.inf)
    for change in comparison.new or comparison.changes:
        thresholds[change.class_id] = change.threshold or CONFIDENT
    return find_mistakes(comparison.images, comparison.after, comparison.classes, thresholds)


def _worst_mistakes(mistakes: Mistakes) -> dict[str, list[tuple[Mistake, Crop, str]]]:
    """By kind, each with its crop and its image's name."""
    worst: dict[str, list[tuple[Mistake, Crop, str]]] = {}
    for mistake in (one for each in mistakes.by_kind.values() for one in each[:MISTAKES_SHOWN]):
        with suppress(DinoExtendError):  # a deleted image must not fail a training run's report
            boxes = [box.corners for box in (mistake.label, mistake.detection) if box]
            crop, path = crop_around(mistakes.images.open(mistake.image), boxes), mistakes.images.path(mistake.image)
            worst.setdefault(mistake.kind, []).append((mistake, crop, printable(path.name)))
    return worst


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
    environment.filters.update(points=points, signed=signed, class_color=class_color, interval=interval_text)
    environment.globals.update(
        SHOWN_CLASSES=SHOWN_CLASSES, NOTHING=NOTHING, AGREEMENT_NOTE=AGREEMENT_NOTE, INTERVAL_TITLE=INTERVAL_TITLE
    )
    environment.globals.update(MISTAKE_TITLES=TITLES)
    return environment


def _render(comparison: Comparison, outcomes: Outcomes, mistakes: Mistakes, subtitle: str) -> str:
    ranked = comparison.new + sorted(comparison.old, key=lambda change: -(change.drop or 0))
    measured = [change for change in ranked if change.after.ap is not None]
    galleries = {
        title: (count_objects(differences, comparison.classes), image_pairs(comparison, differences))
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
            mistakes=mistakes,
            worst_mistakes=_worst_mistakes(mistakes),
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
    """The classes of the confusion matrices, in class id order: the new ones and the most confused."""
    mixed_up: Counter[int] = Counter()
    for (labelled, detected), count in (outcomes.before + outcomes.after).items():
        if labelled != detected and NOTHING not in (labelled, detected):
            mixed_up.update({labelled: count, detected: count})
    involved = [change for change in comparison.changes if change.after.boxes or mixed_up[change.class_id]]
    involved.sort(key=lambda change: (change.status != "new", -mixed_up[change.class_id], -(change.drop or 0)))
    return sorted(involved[:SHOWN_CLASSES], key=lambda change: change.class_id)


def _by_label(confusion: Confusion) -> dict[int, dict[int, int]]:
    lines: dict[int, dict[int, int]] = {}
    for (labelled, detected), count in confusion.items():
        lines.setdefault(labelled, {})[detected] = count
    return lines


@dataclass(frozen=True)
class Pair:
    file_name: str
    objects: str
    before: str  # data URLs
    after: str


def count_objects(differences: Sequence[Difference], classes: Sequence[str]) -> dict[str, int]:
    """By class name, most first."""
    return dict(
        Counter(classes[class_id] for difference in differences for class_id in difference.class_ids).most_common()
    )


def image_pairs(comparison: Comparison, differences: Sequence[Difference]) -> list[Pair]:
    """The images that hold the largest share of a class, so that a common class does not hide a rare one."""
    weights = np.zeros(len(comparison.classes))
    for change in comparison.changes:
        weights[change.class_id] = 1 / max(1, change.agreement.confident if change.agreement else change.after.boxes)
    pairs = []
    for difference in sorted(differences, key=lambda entry: -weights[entry.class_ids].sum())[:PAIRS]:
        try:
            pairs.append(draw_pair(comparison.images, comparison.classes, difference))
        except DinoExtendError as error:  # a deleted image must not fail a training run's report
            warn(f"The report leaves out an image. {error}")
    return pairs


def draw_pair(images: ImageSet, classes: Sequence[str], difference: Difference) -> Pair:
    path, original = images.path(difference.image), images.open(difference.image)
    image = ImageOps.contain(original, IMAGE_SIZE)
    scale = image.width / original.width
    image = _spotlight(image, difference.boxes * scale)
    counts = count_objects([difference], classes)
    return Pair(
        printable(path.name),
        ", ".join(f"{name} ({count})" for name, count in counts.items()),
        _data_url(image, difference.before, scale, classes),
        _data_url(image, difference.after, scale, classes),
    )


def _spotlight(image: Image.Image, boxes: np.ndarray) -> Image.Image:
    """Dim all but `boxes`."""
    brightness = Image.new("L", image.size, 140)
    pen = ImageDraw.Draw(brightness)
    for box in boxes.tolist():
        pen.rectangle(box, fill=255)
    return Image.composite(image, Image.new("RGB", image.size), brightness)


def _data_url(image: Image.Image, found: Detections, scale: float, classes: Sequence[str]) -> str:
    return jpeg_url(draw_detections(image, replace(found, boxes=found.boxes * scale), classes), IMAGE_SIZE)


def gains_and_losses(comparison: Comparison) -> list[Figure]:
    """The first pairs of the report's galleries."""
    outcomes = find_outcomes(comparison)
    return [
        Figure(f"{title}: {pair.objects}\n{pair.file_name}, before and after", [pair.before, pair.after])
        for title, differences in (("Gained", outcomes.gained), ("Lost", outcomes.lost))
        for pair in image_pairs(comparison, differences)[:PAIRS_SHOWN]
    ]


def first_files(paths: Sequence[Path]) -> list[Figure]:
    figures = []
    for path in paths[:FILES_SHOWN]:
        with suppress(DinoExtendError):  # a result can outlive its files
            figures.append(Figure(path.name, [thumbnail_url(open_image(path))]))
    return figures


def thumbnail_url(image: Image.Image) -> str:
    """Shrinks `image` in place."""
    return jpeg_url(image, IMAGE_SIZE, quality=85)
