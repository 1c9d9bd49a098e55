"""Building and running TensorRT engines."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from dino_extend.core.devices import pick_device
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import write_together
from dino_extend.deploy.metadata import INPUT, OUTPUTS, TAO_SIZE, Precision, Shape, check_interface
from dino_extend.deploy.onnx_runtime import OnnxRuntime
from dino_extend.deploy.precision import has_half_tensors
from dino_extend.spec.tasks import EngineSpec, TensorRTSpec

MIN_TENSORRT = 10

MEBIBYTE = 2**20


@dataclass(frozen=True)
class EngineRecord:
    """An engine cannot hold the ONNX file's metadata, so that is kept in a file beside it."""

    format_version: Literal[1]
    engine_sha256: str  # trtexec and DeepStream replace an engine without knowing of this file
    precision: Precision
    properties: dict[str, str]  # the ONNX file's


def record_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def _record_bytes(plan: bytes, precision: Precision, properties: dict[str, str]) -> bytes:
    record = EngineRecord(1, hashlib.sha256(plan).hexdigest(), precision, properties)
    return TypeAdapter(EngineRecord).dump_json(record, indent=2) + b"\n"


def read_record(engine: Path, plan: bytes) -> EngineRecord | None:
    """None for an engine that we did not build."""
    path = record_path(engine)
    if not path.is_file():
        return None
    try:
        record = TypeAdapter(EngineRecord).validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, ValidationError) as error:
        raise DinoExtendError(
            f"{path} is damaged, or is not from this version of dino-extend. Remove it, or build the engine again."
        ) from error
    if record.engine_sha256 != hashlib.sha256(plan).hexdigest():
        notice(f"{path} describes an earlier engine of that name, and is not used.")
        return None
    return record


def require_tensorrt(gpu_ids: Sequence[int]) -> tuple[Any, torch.device]:
    """The `tensorrt` module and the GPU to use."""
    try:
        trt = import_module("tensorrt")
    except ImportError as error:
        raise DinoExtendError(
            f"Engines need NVIDIA's tensorrt package and a GPU, and the package cannot be imported ({error}). Run "
            "`pip install tensorrt` in the version that you deploy with. Without a GPU, use the ONNX file."
        ) from None
    if int(trt.__version__.partition(".")[0]) < MIN_TENSORRT:
        raise DinoExtendError(f"This is TensorRT {trt.__version__}. Install version {MIN_TENSORRT} or later.")
    device = pick_device(gpu_ids)
    if device.type != "cuda":
        raise DinoExtendError(
            "Engines need a GPU, and PyTorch sees none that it can use. Run this on the machine that you deploy on, "
            "with a CUDA build of PyTorch. Without a GPU, use the ONNX file."
        )
    return trt, device


_LOGGERS: dict[Any, Any] = {}


def logger_of(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one, and it lives as long as the process."""
    if trt not in _LOGGERS:
        _LOGGERS[trt] = trt.Logger(trt.Logger.WARNING)
        trt.init_libnvinfer_plugins(_LOGGERS[trt], "")  # among them deformable attention
    return _LOGGERS[trt]


class EngineRuntime:
    def __init__(self, path: Path, gpu_ids: Sequence[int] = ()) -> None:
        self.path = path
        try:
            plan = path.read_bytes()
        except OSError as error:
            raise DinoExtendError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        self._trt, self._device = require_tensorrt(gpu_ids)
        with torch.cuda.device(self._device):
            self._runtime = self._trt.Runtime(logger_of(self._trt))  # it must outlive the engine
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            self._context: Any = None if self._engine is None else self._engine.create_execution_context()
            self._stream = torch.cuda.Stream()
        if self._context is None:
            raise DinoExtendError(
                f"TensorRT {self._trt.__version__} cannot load {path}. It is not an engine, is cut short, is too "
                "large for the GPU, or was built for another GPU or TensorRT. Build it again with gen_trt_engine."
            )
        self._read_interface()
        record = read_record(path, plan)
        self.properties = record.properties if record else {}
        self.precision = record.precision if record else None

    def __call__(self, images: Tensor) -> Mapping[str, Tensor]:
        parts = [self._run(batch) for batch in images.split(self._largest_batch)]
        return {name: torch.cat([part[name] for part in parts]) for name in OUTPUTS}

    def _read_interface(self) -> None:
        engine = self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        shapes = {name: tuple(side if side > 0 else None for side in engine.get_tensor_shape(name)) for name in names}
        inputs = {name: shapes[name] for name in names if engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT}
        self.output_shapes: dict[str, Shape] = {name: shapes[name] for name in names if name not in inputs}
        check_interface(self.path, inputs, list(self.output_shapes))
        is_free = None in inputs[INPUT]
        smallest, best, largest = engine.get_tensor_profile_shape(INPUT, 0) if is_free else [inputs[INPUT]] * 3
        self._smallest_batch: Any = smallest[0]
        self._largest_batch: Any = largest[0]
        self.input_shape: Shape = (largest[0] if smallest[0] == largest[0] else None, *tuple(best)[1:])

    def _run(self, images: Tensor) -> dict[str, Tensor]:
        count, context = len(images), self._context
        images = torch.cat([images, *[images[-1:]] * (self._smallest_batch - count)])
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._check(context.set_input_shape(INPUT, tuple(images.shape)), images)
            buffers = {name: self._buffer(name) for name in (INPUT, *self.output_shapes)}
            buffers[INPUT].copy_(images)
            for name, buffer in buffers.items():
                self._check(context.set_tensor_address(name, buffer.data_ptr()), images)
            self._check(context.execute_async_v3(self._stream.cuda_stream), images)
            self._stream.synchronize()
            return {name: buffers[name][:count].cpu() for name in OUTPUTS}

    def _buffer(self, name: str) -> Tensor:
        trt, kind = self._trt, self._engine.get_tensor_dtype(name)
        dtypes = {trt.float32: torch.float32, trt.float16: torch.float16, trt.bfloat16: torch.bfloat16}
        if kind not in dtypes:
            raise DinoExtendError(f"{self.path} has {name} as {kind}. Build it with float inputs and outputs.")
        return torch.empty(tuple(self._context.get_tensor_shape(name)), dtype=dtypes[kind], device=self._device)

    def _check(self, succeeded: bool, images: Tensor) -> None:
        if not succeeded:
            raise DinoExtendError(
                f"TensorRT cannot run {self.path} on an input of shape {list(images.shape)}. Its log says why."
            )


def build_engine(source: OnnxRuntime, output: Path, settings: EngineSpec) -> Precision:
    """Writes the engine and its record, and returns the precision that it has."""
    trt, device = require_tensorrt([settings.gpu_id])
    logger = logger_of(trt)
    logger.min_severity = trt.Logger.VERBOSE if settings.verbose else trt.Logger.WARNING
    is_typed = has_half_tensors(source.model)  # then the file says which layers are FP16, and TensorRT must obey
    with torch.cuda.device(device):
        builder = trt.Builder(logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if is_typed else 0)
        parser = trt.OnnxParser(network, logger)  # it owns the weights, so it must outlive the build
        config = builder.create_builder_config()
        precision = _set_precision(trt, config, source, settings, is_typed)
        _parse(parser, source.path)
        largest_input = _set_batch_sizes(builder, config, source, settings)
        if workspace := workspace_size(settings.tensorrt, largest_input):
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace * MEBIBYTE)
        timings = _attach_timings(config, settings.timing_cache) if settings.timing_cache else None
        built = builder.build_serialized_network(network, config)
        if built is None:
            raise DinoExtendError(
                f"TensorRT {trt.__version__} could not build an engine from {source.path}; its log says why. If memory "
                "is short, lower max_batch_size, or set gen_trt_engine.tensorrt.workspace_size to 0 for no limit."
            )
        plan = bytes(built)
        write_together({output: plan, record_path(output): _record_bytes(plan, precision, source.properties)})
        if settings.timing_cache and timings is not None:
            write_together({settings.timing_cache: bytes(timings.serialize())})
    return precision


def _set_precision(trt: Any, config: Any, source: OnnxRuntime, settings: EngineSpec, is_typed: bool) -> Precision:
    wants_half = settings.tensorrt.data_type == "fp16"
    if is_typed and not wants_half:
        notice(
            f"{source.path} computes in FP16, so the engine does too, whatever gen_trt_engine.tensorrt.data_type is."
        )
    if is_typed or not wants_half:
        return source.precision or "FP32"
    if not hasattr(trt.BuilderFlag, "FP16"):
        raise DinoExtendError(
            f"gen_trt_engine.tensorrt.data_type is fp16, but TensorRT {trt.__version__} takes its precision from the "
            f"ONNX file, and {source.path} is FP32. Run `dino-extend export --fp16`, and build from that file."
        )
    config.set_flag(trt.BuilderFlag.FP16)
    return "FP16"


def _parse(parser: Any, path: Path) -> None:
    if not parser.parse_from_file(str(path)):
        reasons = "".join(f"\n  {parser.get_error(index)}" for index in range(parser.num_errors))
        raise DinoExtendError(f"TensorRT cannot read {path}. If it lacks a plugin, export without one.{reasons}")


def workspace_size(settings: TensorRTSpec, largest_input: tuple[int, int, int]) -> int:
    """In MiB, for an input of this (batch, height, width). The default is for one image of at most TAO's size."""
    if "workspace_size" in settings.model_fields_set:
        return settings.workspace_size
    batch, height, width = largest_input
    return math.ceil(settings.workspace_size * batch * max(1, height * width / math.prod(TAO_SIZE)))


def _set_batch_sizes(builder: Any, config: Any, source: OnnxRuntime, settings: EngineSpec) -> tuple[int, int, int]:
    """Returns the (batch, height, width) of the largest input."""
    fixed, _, height, width = source.input_shape
    sizes = settings.batch_sizes
    if height is None or width is None:
        raise DinoExtendError(f"{source.path} takes images of any size, and an engine needs one. Export it again.")
    if fixed:
        if sizes != (fixed,) * 3:
            notice(f"{source.path} takes only batches of {fixed}, so the engine does too.")
        return fixed, height, width
    profile = builder.create_optimization_profile()
    profile.set_shape(INPUT, *((size, 3, height, width) for size in sizes))
    config.add_optimization_profile(profile)
    return sizes[-1], height, width


def _attach_timings(config: Any, path: Path) -> Any:
    """The cache that the build adds to, or None if the file must be left alone."""
    try:
        stored = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise DinoExtendError(f"Cannot read {path}: {error.strerror}. Check gen_trt_engine.timing_cache.") from error
    cache = config.create_timing_cache(stored)
    if cache is None or not config.set_timing_cache(cache, False):
        warn(f"{path} is not a timing cache for this GPU and TensorRT. It is neither used nor changed.")
        return None
    return cache
