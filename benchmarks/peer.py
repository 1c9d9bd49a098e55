"""TAO's side of the benchmarks, through a peer module: one with `activate`, `build_model` and `build_loss`."""

import runpy
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dino_extend.ops.reference import LevelShapes

IMAGES_PER_LAUNCH = 64  # TAO's im2col_step


def cuda_op_loads(peer: Path) -> bool:
    """TAO's wheel holds the op for one version each of Python, PyTorch and CUDA."""
    try:
        _attention_module(peer).MSDeformAttn()  # building one loads the library
    except OSError:
        return False
    return True


def open_peer(peer: Path, device: str) -> dict[str, Any]:
    """The module's names. On a GPU where TAO's CUDA op does not load, its own `grid_sample` form stands in."""
    if device == "cuda" and not cuda_op_loads(peer):
        tao = _attention_module(peer)

        def attend(value: Tensor, shapes: Tensor, starts: Tensor, points: Tensor, weights: Tensor, _: int) -> Tensor:
            return tao.multi_scale_deformable_attn_pytorch(value, shapes, points, weights)

        tao.load_ops, tao.MSDeformAttnFunction = lambda *_: None, SimpleNamespace(apply=attend)
    return runpy.run_path(str(peer))


def original_op(peer: Path, level_shapes: LevelShapes, device: torch.device) -> Callable[..., Tensor]:
    """With the softmax and the location arithmetic that it leaves to PyTorch, and in fp32, as TAO calls it."""
    if not cuda_op_loads(peer):
        raise SystemExit("TAO's CUDA op does not load with this Python and PyTorch. Leave --peer out.")
    op = _attention_module(peer).MSDeformAttnFunction
    shapes = torch.tensor(level_shapes, device=device)
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)

    def attend(value: Tensor, _: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
        centres, scales = anchors[:, :, None, :, None].chunk(2, dim=-1)
        weights = logits.flatten(3).float().softmax(-1).view(logits.shape)
        return op.apply(value.float(), shapes, starts, centres + offsets * scales, weights, IMAGES_PER_LAUNCH).to(value)

    return attend


def _attention_module(peer: Path) -> ModuleType:
    runpy.run_path(str(peer))["activate"]()
    return import_module("nvidia_tao_pytorch.cv.deformable_detr.model.ops.modules")
