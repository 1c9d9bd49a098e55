"""The file in which the review page saves a person's decisions."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, field_validator, model_validator

from dino_extend.core.errors import DinoExtendError
from dino_extend.data.readers.label_files import read_json

FORMAT, FORMAT_VERSION = "dino-extend decisions", 1
MAX_BYTES = 64 * 2**20
_AGAIN = "Open the review page, which remembers the decisions, and save them again"

Name = Annotated[str, Field(min_length=1)]


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class NamedBox(_Entry):
    name: Name = Field(alias="class")
    box: tuple[float, float, float, float]  # left, top, right, bottom in the upright image's pixels
    score: float | None = None

    @field_validator("box")
    @classmethod
    def _has_area(cls, box: tuple[float, ...]) -> tuple[float, ...]:
        if not (0 <= box[0] < box[2] and 0 <= box[1] < box[3]):
            raise ValueError(f"{list(box)} is not left, top, right and bottom")
        return box


class Decision(_Entry):
    """On putting a model's `proposal` in the place of a `label`. Either may be None, which adds or removes a box."""

    label: NamedBox | None
    proposal: NamedBox | None
    accepted: StrictBool | None  # None: shown in an image that was marked complete, and left open

    @model_validator(mode="after")
    def _has_a_box(self) -> Self:
        if not (self.label or self.proposal):
            raise ValueError("it has neither a label nor a proposal")
        return self


class DecidedImage(_Entry):
    image: Name  # where it was
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]  # by which it is known wherever it is now
    exported: str | None = None  # only for an image of the pool: its copy, from the review's folder
    complete: StrictBool = False  # the person says that every object of the file's classes has a box
    decisions: list[Decision]


class Decisions(_Entry):
    format: Literal["dino-extend decisions"]
    format_version: Literal[1]
    review: Name  # the page's id. Of two files from one page, the later counts
    proposed_by: str
    classes: list[Name]
    images: list[DecidedImage]


def read_decisions(path: Path) -> Decisions:
    if not path.is_file():
        raise DinoExtendError(
            f"There is no decisions file {path}. Press Save on the review page, and put the file there. "
            "A browser may have left it in its downloads folder."
        )
    contents = read_json(path, MAX_BYTES)
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise DinoExtendError(
            f'{path} is not a decisions file: its "format" is not "{FORMAT}". Give the file that Save writes on the '
            "review page."
        )
    if isinstance(version := contents.get("format_version"), int) and version > FORMAT_VERSION:
        raise DinoExtendError(
            f"{path} has format version {version}, and this dino-extend reads up to version {FORMAT_VERSION}: "
            "upgrade dino-extend."
        )
    try:
        decisions = Decisions.model_validate(contents)
    except ValidationError as error:
        first = error.errors()[0]
        where, value = ".".join(map(str, first["loc"])), repr(first["input"])[:60]
        problem = "is missing" if first["type"] == "missing" else f"is {value}: {first['msg']}"
        raise DinoExtendError(f"{path} is damaged ({where} {problem}). {_AGAIN}.") from error
    boxes = (box for image in decisions.images for one in image.decisions for box in (one.label, one.proposal) if box)
    if stray := next((box.name for box in boxes if box.name not in decisions.classes), None):
        raise DinoExtendError(f'{path} is damaged (a box has the class {stray!r}, which "classes" lacks). {_AGAIN}.')
    return decisions


def read_all(paths: list[Path]) -> dict[Path, Decisions]:
    """In order, with one file for each review."""
    latest = {decisions.review: (path, decisions) for path in paths for decisions in [read_decisions(path)]}
    return dict(latest.values())
