"""The `gen_trt_engine` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from dino_extend.spec.base import AbsolutePath, Section


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class TensorRTSpec(Section):
    """How TensorRT builds the engine."""

    data_type: Annotated[Literal["fp32", "fp16", "int8"], BeforeValidator(_lower_case)] = "fp32"
    """The engine's precision. `gen_trt_engine` refuses `int8`."""
    workspace_size: NonNegativeInt = 1024
    """Scratch memory that TensorRT may use, in MiB; 0 for no limit."""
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
