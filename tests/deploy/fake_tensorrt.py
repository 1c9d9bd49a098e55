"""A strict stand-in for the parts of TensorRT's Python API that we call, run by ONNX Runtime.

It takes the arguments that TensorRT 10 and 11 document, and fails as they do: by returning None or False.
"""

import ctypes
import enum
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from dino_extend.deploy import engine
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.deploy.precision import has_half_tensors
from tests.deploy.faults import onnx

TensorIOMode = enum.Enum("TensorIOMode", "NONE INPUT OUTPUT")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
DataType = enum.Enum("DataType", "FLOAT HALF BF16")
STREAM = 7
MAGIC = b"ftrt"


class Logger:
    WARNING, VERBOSE = 2, 4
    __slots__ = ("has_plugins", "min_severity")

    def __init__(self, min_severity):
        self.min_severity, self.has_plugins = min_severity, False


class OnnxParser:
    def __init__(self, network, logger):
        assert logger.has_plugins
        self._network, self.num_errors = network, 0

    def parse_from_file(self, model):
        assert isinstance(model, str)
        self._network.model = onnx.load(model)
        self._unknown = [node.op_type for node in self._network.model.graph.node if not onnx.defs.has(node.op_type)]
        self.num_errors = len(self._unknown)
        return not self._unknown

    def get_error(self, index):
        return f"No importer for {self._unknown[index]}"


class Profile:
    def set_shape(self, input, min, opt, max):
        assert input == "inputs" and all(0 < a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
        self.shapes = [min, opt, max]


class Config:
    def __init__(self):
        self.flags, self.workspace, self.shapes, self.cache = [], None, None, None

    def set_flag(self, flag):
        self.flags.append(flag.name)

    def set_memory_pool_limit(self, pool, pool_size):
        assert pool is MemoryPoolType.WORKSPACE
        self.workspace = pool_size

    def add_optimization_profile(self, profile):
        self.shapes = profile.shapes
        return 0

    def create_timing_cache(self, serialized_timing_cache):
        if serialized_timing_cache.strip(b"t"):
            return None
        return SimpleNamespace(serialize=lambda: memoryview(serialized_timing_cache + b"t"))

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return True


class Builder:
    def __init__(self, logger):
        assert isinstance(logger, Logger)

    def create_network(self, flags=0):
        assert flags in (0, 2)
        return SimpleNamespace(typed=bool(flags), model=None)

    def create_builder_config(self):
        return Config()

    def create_optimization_profile(self):
        return Profile()

    def build_serialized_network(self, network, config):
        trt, model = sys.modules["tensorrt"], network.model
        trt.built = config
        is_free = -1 in _shape(model.graph.input[0])
        wrongly_typed = config.flags if network.typed else has_half_tensors(model) and not config.flags
        if wrongly_typed or (is_free and not config.shapes) or (config.workspace or 2**30) < 2**24:
            return None
        trt.miscompile(model)
        return memoryview(MAGIC + json.dumps(config.shapes).encode() + b"\n" + model.SerializeToString())


class Runtime:
    def __init__(self, logger):
        assert logger.has_plugins

    def deserialize_cuda_engine(self, serialized_engine):
        if not serialized_engine.startswith(MAGIC):
            return None
        shapes, _, model = serialized_engine.removeprefix(MAGIC).partition(b"\n")
        return Engine(onnx.load_from_string(model), json.loads(shapes))


class Engine:
    def __init__(self, model, profile):
        self._model, self._profile = model, profile
        self._shapes = {value.name: _shape(value) for value in (*model.graph.output, *model.graph.input)}
        self.num_io_tensors = len(self._shapes)

    def get_tensor_name(self, index):
        return list(self._shapes)[index]

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == "inputs" else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType.FLOAT

    def get_tensor_profile_shape(self, name, profile_index):
        assert (name, profile_index) == ("inputs", 0) and self._profile
        return self._profile

    def create_execution_context(self):
        return Context(Session(self._model), self._shapes, self._profile or [self._shapes["inputs"]])


class Context:
    def __init__(self, session, shapes, profile):
        self._session, self._shapes, self._profile, self._addresses, self._batch = session, shapes, profile, {}, -1

    def set_input_shape(self, name, shape):
        fits = all(a <= b <= c for a, b, c in zip(self._profile[0], shape, self._profile[-1], strict=True))
        self._batch, self._addresses = shape[0] if fits else -1, {}
        return name == "inputs" and fits

    def get_tensor_shape(self, name):
        return (self._batch, *self._shapes[name][1:])

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._shapes

    def execute_async_v3(self, stream_handle):
        """Nothing is written until the stream is synchronised."""
        assert stream_handle == STREAM
        Stream.pending.append(self._execute)
        return self._addresses.keys() == self._shapes.keys()

    def _execute(self):
        for name, tensor in self._session(torch.from_numpy(self._memory("inputs"))).items():
            self._memory(name)[...] = tensor.numpy()

    def _memory(self, name):
        pointer = ctypes.cast(self._addresses[name], ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(pointer, self.get_tensor_shape(name))


class Stream:
    cuda_stream, pending = STREAM, []

    def synchronize(self):
        while self.pending:
            self.pending.pop()()


class Gpu(str):
    """The CPU to PyTorch, and a GPU to us."""

    type = "cuda"


def install(monkeypatch, version="10.16.1"):
    """`miscompile` may change the graph as it is built, and `built` is the last builder config."""
    trt = ModuleType("tensorrt")
    for part in (Logger, Builder, OnnxParser, Runtime, TensorIOMode, MemoryPoolType, NetworkDefinitionCreationFlag):
        setattr(trt, part.__name__, part)
    trt.__version__, trt.miscompile = version, lambda model: None
    trt.float32, trt.float16, trt.bfloat16 = DataType
    trt.BuilderFlag = enum.Enum("BuilderFlag", "TF32 FP16" if version.startswith("10.") else "TF32")
    trt.init_libnvinfer_plugins = lambda logger, namespace: setattr(logger, "has_plugins", True)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(engine, "pick_device", lambda gpu_ids: Gpu("cpu"))
    cuda = SimpleNamespace(device=nullcontext, stream=nullcontext, Stream=Stream)
    for name, value in vars(cuda).items():
        monkeypatch.setattr(torch.cuda, name, value)
    return trt


def foreign_engine(onnx_file, path, profile):
    """As trtexec would leave it, with no record beside it."""
    Path(path).write_bytes(MAGIC + json.dumps(profile).encode() + b"\n" + Path(onnx_file).read_bytes())
    return path


def _shape(value):
    return tuple(side.dim_value or -1 for side in value.type.tensor_type.shape.dim)
