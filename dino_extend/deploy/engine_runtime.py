"""Runs a TensorRT engine, with PyTorch's CUDA tensors as its buffers."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dino_extend.deploy.engine_record import read_record
from dino_extend.deploy.interface import INPUT, OUTPUTS, Shape, check_interface
from dino_extend.devices import pick_device
from dino_extend.errors import DinoExtendError

OLDEST_TENSORRT = 10


def require_tensorrt(gpu_ids: Sequence[int]) -> tuple[Any, torch.device]:
    """The `tensorrt` module and the GPU to use."""
    try:
        trt = import_module("tensorrt")
    except ImportError as error:
        raise DinoExtendError(
            f"Engines need NVIDIA's tensorrt package and a GPU, and the package cannot be imported ({error}). Run "
            "`pip install tensorrt` in the version that you deploy with. Without a GPU, use the ONNX file."
        ) from None
    if int(trt.__version__.partition(".")[0]) < OLDEST_TENSORRT:
        raise DinoExtendError(f"This is TensorRT {trt.__version__}. Install version {OLDEST_TENSORRT} or later.")
    device = pick_device(gpu_ids)
    if device.type != "cuda":
        raise DinoExtendError(
            "Engines need a GPU, and PyTorch sees none. Run this on the machine that you deploy on, with a CUDA "
            "build of PyTorch. Without a GPU, use the ONNX file."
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
