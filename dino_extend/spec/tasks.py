"""The `evaluate`, `inference`, `export`, `gen_trt_engine` and `tune` sections."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from dino_extend.spec.base import AbsolutePath, CommaList, Fraction, ModelPath, OneOrMore, Section

SUGGESTED = "suggested"  # in place of a threshold
MIN_TILE = 32


def _sides(value: Any) -> Any:
    """WIDTHxHEIGHT, as other sizes are written."""
    return value.lower().replace("x", ",") if isinstance(value, str) else value


TileSize = Annotated[
    CommaList[Annotated[int, Field(ge=MIN_TILE)]], Field(min_length=1, max_length=2), BeforeValidator(_sides)
]


class PredictionSpec(Section):
    """What the tasks that run a trained detector have in common."""

    checkpoint: ModelPath | None = None
    """The detector to run."""
    add_ons: OneOrMore[AbsolutePath] = Field(default=[])
    """Add-on files to apply to it."""
    trt_engine: AbsolutePath | None = None
    """A TensorRT engine to run."""
    results_dir: AbsolutePath | None = None
    """The output folder. Unset: `<results_dir>/<task>`."""
    batch_size: int = Field(default=-1, ge=-1)
    """Images per batch; -1 for `dataset.batch_size`."""
    input_width: PositiveInt | None = None
    """With `input_height`, stretch every image to this size."""
    input_height: PositiveInt | None = None
    """See `input_width`."""
    gpu_ids: CommaList[NonNegativeInt] = Field(default=[0])
    """The first of these GPUs is used."""
    half: bool = False
    """Run a checkpoint in half precision: fp16 on a GPU, bf16 on a CPU."""
    nms_iou: Fraction | None = None
    """Drop a box that overlaps a better one of its class by more than this IoU. Unset: no NMS."""
    tile_size: TileSize | None = None
    """For small objects, also run on tiles of this side, or width and height, in the image's pixels."""
    tile_overlap: float = Field(default=0.2, ge=0, le=0.9)
    """The least share of a side that neighbouring tiles have in common."""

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
    suggested_thresholds: bool = False
    """Use the thresholds that training stored with the model. A class without one takes `conf_threshold`."""
    only_classes: CommaList[str] = Field(default=[])
    """Keep only the detections of these classes. Unset: all."""
    stride: PositiveInt = 1
    """Run on one frame in so many of a video."""
    color_map: dict[str, str] = Field(default={})
    """Maps a class name to the colour of its boxes."""
    outline_width: PositiveInt = 3
    """Width of a box's outline, in pixels."""


class ExportSpec(Section):
    """What `export` does."""

    checkpoint: ModelPath | None = None
    """The detector to export. Unset: the result of `train`."""
    add_ons: OneOrMore[AbsolutePath] = Field(default=[])
    """Add-on files to apply to it."""
    onnx_file: AbsolutePath | None = None
    """The file to write. Unset: the checkpoint's name with `.onnx`, in the output folder."""
    results_dir: AbsolutePath | None = None
    """The output folder. Unset: `<results_dir>/export`."""
    input_width: PositiveInt | None = None
    """Width of the input. Unset: that at which the model sees the data, or TAO's 960 if that does as well."""
    input_height: PositiveInt | None = None
    """Height of the input. Unset: that at which the model sees the data, or TAO's 544 if that does as well."""
    input_channel: PositiveInt = 3
    """Channels of the input. Only 3 can be exported."""
    batch_size: int = Field(default=-1, ge=-1)
    """Images per batch; -1 for any number."""
    opset_version: PositiveInt = 17
    """ONNX's operator set, from 17 to 20. A lower one is raised to 17, or to 18 with `end_to_end`."""
    format: str = "onnx"
    """Only `onnx` can be exported."""
    on_cpu: bool = True
    """In TAO, false chooses the plugin form. Here `plugin` does, and false only gives a notice."""
    plugin: bool = False
    """Use TensorRT's deformable-attention plugin, which ONNX Runtime cannot run."""
    fp16: bool = False
    """Store and compute most layers in half precision. Inputs and outputs stay float32."""
    end_to_end: bool = False
    """Write a graph that takes an RGB image of any size, and gives boxes in its pixels, scores and labels."""
    deepstream: bool | None = None
    """Write the files for TensorRT and DeepStream beside the model. Unset: for a TAO model, with `plugin`, or where an
    earlier export left them."""


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class TensorRTSpec(Section):
    """How TensorRT builds the engine."""

    data_type: Annotated[Literal["fp32", "fp16", "int8"], BeforeValidator(_lower_case)] = "fp32"
    """The engine's precision. `gen_trt_engine` refuses `int8`."""
    workspace_size: NonNegativeInt = 1024
    """Scratch memory that TensorRT may use, in MiB; 0 for no limit. Unset: 1024 for each image of the largest batch,
    and more in proportion for an input larger than 960 x 544."""
    min_batch_size: PositiveInt = 1
    """Smallest batch that the engine takes."""
    opt_batch_size: PositiveInt | None = None
    """The batch that it is tuned for. Unset: `min_batch_size`."""
    max_batch_size: PositiveInt | None = None
    """Largest batch that it takes. Unset: `opt_batch_size`."""

    @property
    def batch_sizes(self) -> tuple[int, int, int]:
        """Smallest, best and largest."""
        best = self.opt_batch_size or self.min_batch_size
        return self.min_batch_size, best, self.max_batch_size or best

    @model_validator(mode="after")
    def _batch_sizes_are_ordered(self) -> Self:
        if list(self.batch_sizes) != sorted(self.batch_sizes):
            raise ValueError(f"min_batch_size, opt_batch_size and max_batch_size must not fall: {self.batch_sizes}")
        return self


class EngineSpec(Section):
    """What `gen_trt_engine` does."""

    onnx_file: AbsolutePath | None = None
    """The model to build from. Unset: `export.onnx_file`."""
    trt_engine: AbsolutePath | None = None
    """The engine to write. Unset: in the output folder, named after the ONNX file."""
    results_dir: AbsolutePath | None = None
    """The output folder. Unset: `<results_dir>/gen_trt_engine`."""
    gpu_id: NonNegativeInt = 0
    """The GPU to build for."""
    timing_cache: AbsolutePath | None = None
    """A file of TensorRT's timings, which makes later builds faster. It is read if it exists, and then written."""
    batch_size: int = Field(default=-1, ge=-1)
    """The only batch size that the engine takes; -1 for the range under `tensorrt`."""
    verbose: bool = False
    """Print TensorRT's whole log."""
    tensorrt: TensorRTSpec = Field(default_factory=TensorRTSpec)
    """How TensorRT builds the engine."""

    @property
    def batch_sizes(self) -> tuple[int, int, int]:
        """Smallest, best and largest, for a file whose batch is dynamic."""
        return (self.batch_size,) * 3 if self.batch_size > 0 else self.tensorrt.batch_sizes


class Range(BaseModel):
    """Numbers from `low` to `high`, both included."""

    # Not a Section: its keys sit under the names of other keys, which are not fixed.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    low: float
    """The smallest value."""
    high: float
    """The largest value."""
    log: bool = False
    """Sample each order of magnitude equally often."""
    step: PositiveFloat | None = None
    """Take only `low`, `low + step` and so on."""
    integer: bool = False
    """Take only whole numbers. A key that holds one always does."""

    @model_validator(mode="after")
    def _can_be_sampled(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g})")
        if self.log and self.low <= 0:
            raise ValueError(f"low ({self.low:g}) must be above 0 on a log scale")
        if self.log and self.step:
            raise ValueError("log and step exclude each other, so remove one")
        return self


class TuneSpec(Section):
    """What `tune` does."""

    results_dir: AbsolutePath | None = None
    """The study's folder. Unset: `<results_dir>/tune`."""
    num_trials: PositiveInt = 20
    """Trials in the study, over all reruns and workers."""
    max_drop: NonNegativeFloat = 2.0
    """The most points that any old class may lose in the winning trial."""
    prune: bool = True
    """End a trial at a validation where it is behind the median of earlier trials."""
    space: dict[str, list[Any] | Range] = Field(default={})
    """By dotted key, a list of choices or a range such as `{low: 1e-5, high: 1e-3, log: true}`. Unset: the
    learning rates, weight decay, the schedule and `old_weight_share`."""

    @field_validator("space", mode="before")
    @classmethod
    def _by_dotted_key(cls, space: Any) -> Any:
        """Keys may be nested or dotted, and an override may change one bound or, with null, remove a key."""
        if not isinstance(space, Mapping):
            return space
        entries: dict[str, Any] = {}
        for key, value in _leaves(space):
            outer, _, name = key.rpartition(".")
            if name in Range.model_fields and outer:
                earlier = entries.get(outer)
                entries[outer] = (earlier if isinstance(earlier, dict) else {}) | {name: value}
            else:
                entries[key] = value
        return {key: _choices_or_range(key, entry) for key, entry in entries.items() if entry is not None}


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _choices_or_range(key: str, entry: Any) -> list[Any] | Range:
    if isinstance(entry, Range):
        return entry
    if isinstance(entry, dict):
        return _range(key, entry)
    if isinstance(entry, str):
        entry = [choice.strip() for choice in entry.split(",") if choice.strip()]
    if entry in ([], ()):
        raise ValueError(f"{key} has no choices. List some, or remove the key")
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def _range(key: str, entry: dict[str, Any]) -> Range:
    try:
        return Range.model_validate(entry)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "value_error":
            raise ValueError(f"{key}: {problem['ctx']['error']}") from None
        name = problem["loc"][0]
        found = f"needs {name}" if problem["type"] == "missing" else f"cannot have {name}: {problem['input']}"
        raise ValueError(f"the range of {key} {found}. Write one as {{low: 0.1, high: 0.5}}") from None
