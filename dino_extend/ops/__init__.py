"""The costly operations: deformable attention, with CPU and Triton kernels behind it, and a few for the CPU."""

from dino_extend.ops.attention import deformable_attention
from dino_extend.ops.backends import backend_name, check_kernel
from dino_extend.ops.check import TOLERANCES
from dino_extend.ops.dense import self_attention
from dino_extend.ops.depthwise import depthwise_convolution
from dino_extend.ops.products import linear

__all__ = [
    "TOLERANCES",
    "backend_name",
    "check_kernel",
    "deformable_attention",
    "depthwise_convolution",
    "linear",
    "self_attention",
]
