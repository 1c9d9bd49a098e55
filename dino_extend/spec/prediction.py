"""The `evaluate` and `inference` sections."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from dino_extend.spec.base import AbsolutePath, CommaList, Fraction, Section


class PredictionSpec(Section):
    """What the tasks that run a trained detector have in common."""

    checkpoint: AbsolutePath | None = None
    """The detector to run."""
    trt_engine: AbsolutePath | None = None
    """A TensorRT engine to run."""
    results_dir: AbsolutePath | None = None
    """The output folder. Unset: `<results_dir>/<task>`."""
    batch_size: int = Field(default=-1, ge=-1)
    """Pictures in a batch; -1 for `dataset.batch_size`."""
    input_width: PositiveInt | None = None
    """With `input_height`, stretch every picture to this size."""
    input_height: PositiveInt | None = None
    """See `input_width`."""
    gpu_ids: CommaList[NonNegativeInt] = Field(default=[0])
    """The first of these GPUs is used."""

    @model_validator(mode="after")
    def _size_is_whole(self) -> Self:
        if (self.input_width is None) != (self.input_height is None):
            raise ValueError("set both input_width and input_height, or neither")
        return self


class EvaluateSpec(PredictionSpec):
    """What `evaluate` does."""

    conf_threshold: Fraction = 0.0
    """Lowest score that counts."""


class InferenceSpec(PredictionSpec):
    """What `inference` does."""

    conf_threshold: Fraction = 0.5
    """Lowest score that is drawn and written."""
    color_map: dict[str, str] = Field(default={})
    """Maps a class name to the colour of its boxes."""
    outline_width: PositiveInt = 3
    """Width of a box's outline, in pixels."""
