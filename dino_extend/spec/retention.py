"""The `train.retention` section: how the old classes are kept."""

from typing import Any, Literal

from pydantic import Field, field_validator

from dino_extend.spec.base import Fraction, OneOrMore, Section
from dino_extend.spec.sources import DataSource


class RetentionSpec(Section):
    """How the old classes are kept while new ones are learned."""

    mode: Literal["distill", "exact", "off"] = "distill"
    """How to protect the old classes."""
    replay_sources: OneOrMore[DataSource] = Field(default=[])
    """More pictures of the old classes. They need only `image_dir`."""
    thresholds: dict[str, Fraction] = Field(default={})
    """By class, the score from which the old model's boxes become targets. Unset: derived from its scores."""
    old_weight_share: Fraction = 0.1
    """In `distill`, the share of the starting weights in the result. Lower it to adapt more to the new pictures."""
    refit: bool = True
    """After the last step, fit the output layers exactly to the new classes."""
    write_labels: bool = False
    """Write the model-made labels, as COCO, to `model_labels.json` in the output folder."""

    @field_validator("mode", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        # Other YAML readers turn an unquoted `off` into false.
        return "off" if str(value).lower() == "false" else value
