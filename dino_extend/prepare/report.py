"""What validation found, for people and for programs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dino_extend.core.classes import is_background, short_list
from dino_extend.core.display import Displayed, Table, plain_text
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, Level, counted
from dino_extend.data.annotations import Identifier
from dino_extend.prepare.alignment import Aligned
from dino_extend.prepare.checks import ClassSummary
from dino_extend.prepare.class_names import Vocabulary, in_id_order
from dino_extend.prepare.start import Start

FORMAT_VERSION = 1
_LEVELS: tuple[Level, ...] = ("note", "warning", "error")  # the worst comes last, where a terminal shows it
_JSON_KEYS = {  # by attribute, where the two differ
    "class_id": "row",
    "images": "pictures",
    "complete_images": "complete_pictures",
    "incomplete_images": "incomplete_pictures",
    "unlabelled_images": "unlabelled_pictures",
}


@dataclass(frozen=True)
class CategorySummary:
    id: Identifier
    name: str
    class_id: int | None
    boxes: int
    ignored: bool

    def cells(self, classes: list[str]) -> tuple[object, ...]:
        if self.class_id is None:
            return self.id, self.name, "-", "(ignored)" if self.ignored else "-", self.boxes
        return self.id, self.name, self.class_id, classes[self.class_id], self.boxes

    def rank(self, classes: list[ClassSummary]) -> tuple[bool, bool, int]:
        """Lowest for boxes that match no class, then for new classes, and then for the most boxes."""
        is_unmatched = self.class_id is None and self.boxes > 0 and not self.ignored
        is_new = self.class_id is not None and classes[self.class_id].status == "new"
        return not is_unmatched, not is_new, -self.boxes


@dataclass(frozen=True)
class SourceSummary:
    role: str
    path: str
    format: str
    images: int
    categories: list[CategorySummary]
    classes_without_boxes: list[str]

    def paragraph(self, classes: list[ClassSummary]) -> str | Table:
        title, names = f"{self.role}: {self.path} ({counted(self.images, 'image')})", [one.name for one in classes]
        if not self.categories:
            return title
        lacking = short_list(self.classes_without_boxes)
        note = f"The model has, and this source lacks: {lacking}" if lacking else ""
        cells = [category.cells(names) for category in self.categories]
        return Table(("id", "category", "class id", "class", "boxes"), cells, title, note).shortened(
            "These are unmatched, new or have the most boxes. `validate --json` lists every category.",
            [category.rank(classes) for category in self.categories],
        )


def summarise_source(aligned: Aligned, start: Start, vocabulary: Vocabulary) -> SourceSummary:
    annotations = aligned.source.annotations
    class_id_of = dict(zip(annotations.categories, aligned.class_ids, strict=True))
    categories = [
        CategorySummary(category.id, category.name, class_id_of[category], boxes, vocabulary.is_ignored(category.name))
        for category, boxes in in_id_order(aligned.source)
    ]
    counts = zip(start.classes, aligned.images.box_counts(), strict=True)
    lacking = [name for name, count in counts if start.settled and not count and not is_background(name)]
    origin = str(annotations.origin)
    return SourceSummary(aligned.source.role, origin, annotations.format, len(aligned.images), categories, lacking)


@dataclass(frozen=True)
class Report(Displayed):
    """The result of `validate`. `str()` is what the command prints."""

    checkpoint: Path | None
    classes: list[ClassSummary]
    sources: list[SourceSummary]
    findings: Findings
    written: list[Path] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no errors. There may be warnings."""
        return not self.findings.at("error")

    def raise_on_errors(self) -> None:
        raise_on_errors(self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = {
            f"{level}s": [
                {"kind": one.kind, "message": one.message, "cases": list(one.cases)} for one in self.findings.at(level)
            ]
            for level in reversed(_LEVELS)
        }
        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "checkpoint": str(self.checkpoint) if self.checkpoint else None,
            "classes": [asdict(summary, dict_factory=_with_json_keys) for summary in self.classes],
            "sources": [asdict(summary, dict_factory=_with_json_keys) for summary in self.sources],
            **findings,
            "written": list(map(str, self.written)),
        }

    def _paragraphs(self) -> list[object]:
        verdict = ", ".join(counted(len(self.findings.at(level)), level) for level in ("error", "warning"))
        return [*self._details(_LEVELS), f"{'Valid' if self.ok else 'Not valid'}: {verdict}."]

    def without_errors(self) -> str:
        """For training, which raises the errors."""
        return plain_text(self._details(_LEVELS[:-1]))

    def _details(self, levels: tuple[Level, ...]) -> list[object]:
        parts: list[object] = [f"Checkpoint: {self.checkpoint}"] if self.checkpoint else []
        parts += [source.paragraph(self.classes) for source in self.sources]
        lines = [f"{level.capitalize()}: {finding}" for level in levels for finding in self.findings.at(level)]
        lines += [f"Wrote {path}" for path in self.written]
        return [*parts, "\n".join(lines)]


def _with_json_keys(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_JSON_KEYS.get(name, name): value for name, value in fields}


def raise_on_errors(findings: Findings) -> None:
    errors = findings.at("error")
    if len(errors) == 1:
        raise DinoExtendError(str(errors[0]))
    if errors:
        raise DinoExtendError("\n- ".join([f"There are {len(errors)} problems:", *map(str, errors)]))
