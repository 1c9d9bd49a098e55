"""The costly operations: deformable attention, with CPU and Triton kernels behind it, and a few for the CPU."""

from dino_extend.ops.attention import backend_name, check_kernel, deformable_attention
from dino_extend.ops.cpu_layers import depthwise_convolution, linear, self_attention
from dino_extend.ops.reference import TOLERANCES

__all__ = [
    "TOLERANCES",
    "backend_name",
    "check_kernel",
    "deformable_attention",
    "depthwise_convolution",
    "linear",
    "self_attention",
]
