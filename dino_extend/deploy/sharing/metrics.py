"""What the report beside an add-on says of its classes. Only numbers are read, so no image's name can follow."""

from typing import Literal

from pydantic import BaseModel, ValidationError

from dino_extend.checkpoint.add_on_file import AddOnFile
from dino_extend.core.display import notice

REPORT = "report.json"


class Accuracy(BaseModel):
    AP: float | None
    AP50: float | None


class ClassMetrics(BaseModel):
    name: str
    status: str
    boxes: int
    after: Accuracy


class Metrics(BaseModel):
    format_version: Literal[1]
    images: int
    per_class: list[ClassMetrics]
    measured_on_training_images: bool = False
    cross_validation_folds: int | None = None


def metrics_of(file: AddOnFile) -> Metrics | None:
    """With only the add-on's classes. None unless the report has measured one of them as a new class."""
    path = file.path.with_name(REPORT)
    try:
        report = Metrics.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        notice(f"The card has no metrics, as {path} is missing or is not a report of training.")
        return None
    own = [one for one in report.per_class if one.name in file.header.classes and one.status == "new"]
    if len(own) < len(file.header.classes) or all(one.after.AP is None for one in own):
        notice(f"The card has no metrics, as {path} has none for this add-on.")
        return None
    return report.model_copy(update={"per_class": own})
