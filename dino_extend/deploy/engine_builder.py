"""Builds a TensorRT engine from an ONNX file."""

from pathlib import Path
from typing import Any

import torch

from dino_extend.deploy.engine_record import write_record
from dino_extend.deploy.engine_runtime import logger_of, require_tensorrt
from dino_extend.deploy.interface import INPUT, Precision
from dino_extend.deploy.onnx_runtime import OnnxRuntime
from dino_extend.deploy.precision import has_half_tensors
from dino_extend.errors import DinoExtendError
from dino_extend.files import atomic_write
from dino_extend.messages import notice, warn
from dino_extend.spec.engine import EngineSpec

MEBIBYTE = 2**20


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
        if settings.tensorrt.workspace_size:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.tensorrt.workspace_size * MEBIBYTE)
        _set_batch_sizes(builder, config, source, settings)
        timings = _attach_timings(config, settings.timing_cache) if settings.timing_cache else None
        built = builder.build_serialized_network(network, config)
        if built is None:
            raise DinoExtendError(
                f"TensorRT {trt.__version__} could not build an engine from {source.path}; its log says why. If memory "
                "is short, raise gen_trt_engine.tensorrt.workspace_size or lower max_batch_size."
            )
        plan = bytes(built)
        _write(output, plan)
        write_record(output, plan, precision, source.properties)
        if settings.timing_cache and timings is not None:
            _write(settings.timing_cache, bytes(timings.serialize()))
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


def _set_batch_sizes(builder: Any, config: Any, source: OnnxRuntime, settings: EngineSpec) -> None:
    fixed, _, height, width = source.input_shape
    sizes = (settings.batch_size,) * 3 if settings.batch_size > 0 else settings.tensorrt.batch_sizes
    if height is None or width is None:
        raise DinoExtendError(f"{source.path} takes pictures of any size, and an engine needs one. Export it again.")
    if fixed:
        if sizes != (fixed,) * 3:
            notice(f"{source.path} takes only batches of {fixed}, so the engine does too.")
        return
    profile = builder.create_optimization_profile()
    profile.set_shape(INPUT, *((size, 3, height, width) for size in sizes))
    config.add_optimization_profile(profile)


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


def _write(path: Path, contents: bytes) -> None:
    with atomic_write(path) as file:
        file.write(contents)
