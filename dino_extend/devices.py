"""Where the model runs, and whether it ran out of memory there."""

from collections.abc import Sequence

import torch

from dino_extend.errors import DinoExtendError

# The driver, cuBLAS, cuDNN and the CPU's allocator raise plain RuntimeErrors.
_SIGNS_OF_SHORTAGE = ("out of memory", "ALLOC_FAILED", "can't allocate memory")


def pick_device(gpu_ids: Sequence[int] = ()) -> torch.device:
    """The first of `gpu_ids` (by default GPU 0), or the CPU on a machine with no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = gpu_ids[0] if gpu_ids else 0, torch.cuda.device_count()
    if not 0 <= index < count:
        raise DinoExtendError(f"gpu_ids asks for GPU {index}, which is not here. Choose from {list(range(count))}.")
    return torch.device("cuda", index)


def is_out_of_memory(error: Exception) -> bool:
    said = any(sign in str(error) for sign in _SIGNS_OF_SHORTAGE)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)
