"""Multi-scale deformable attention: one op, with a CPU kernel, Triton kernels and a reference behind it."""

from dino_extend.ops.attention import deformable_attention
from dino_extend.ops.backends import backend_name, check_kernel
from dino_extend.ops.check import TOLERANCES

__all__ = ["TOLERANCES", "backend_name", "check_kernel", "deformable_attention"]
