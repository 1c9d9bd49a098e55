"""Time deformable attention, forward and backward, against the same arithmetic on `grid_sample`.

The problem is one encoder layer at 960 x 544, batch 2. Run: python -m benchmarks attention --device cpu
On a GPU, `--peer` (as for benchmarks/step.py) puts the original CUDA op, from TAO, in the place of `grid_sample`.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.peer import original_op
from dino_extend.core.display import text_table
from dino_extend.ops import backend_name, deformable_attention, reference
from dino_extend.ops.reference import LevelShapes, Problem, random_problem

LEVEL_SHAPES = ((68, 120), (34, 60), (17, 30), (9, 15))
REACH = 4  # pixels from a query to its farthest points, as in a newly made model
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Measurement:
    seconds: float  # the median
    peak_bytes: int  # of tensors, beyond the inputs


@dataclass(frozen=True)
class Benchmark:
    setting: str
    ours: Measurement
    theirs: Measurement
    their_name: str

    @property
    def speedup(self) -> float:
        return self.theirs.seconds / self.ours.seconds

    def __str__(self) -> str:
        sides = {self.their_name: self.theirs, "dino-extend": self.ours}
        rows = [(name, f"{s.seconds * 1e3:.1f} ms", f"{s.peak_bytes / 1e6:.0f} MB") for name, s in sides.items()]
        rows.append(("ratio", f"{self.speedup:.1f}x", f"{self.theirs.peak_bytes / self.ours.peak_bytes:.1f}x"))
        return f"{self.setting}\n{text_table(['forward + backward', 'median', 'peak tensor memory'], rows)}"


def benchmark(
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    repeats: int = 7,
    level_shapes: LevelShapes = LEVEL_SHAPES,
    peer: Path | None = None,
) -> Benchmark:
    """Run both sides in turn, `repeats` times after one round to warm up."""
    device = torch.device(device)
    problem = encoder_problem(level_shapes, dtype).to(device)
    name, other = (
        ("original CUDA op", original_op(peer, level_shapes, device)) if peer else ("grid_sample", reference.forward)
    )
    steps = [training_step(attend, problem) for attend in (deformable_attention, other)]
    rounds = [[seconds_of(step, device) for step in steps] for _ in range(repeats + 1)][1:]
    ours, theirs = (
        Measurement(statistics.median(times), peak_bytes_of(step, device))
        for step, times in zip(steps, zip(*rounds, strict=True), strict=True)
    )
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    return Benchmark(f"{backend_name(device, dtype)}, {dtype}, {hardware}", ours, theirs, name)


def encoder_problem(level_shapes: LevelShapes, dtype: torch.dtype) -> Problem:
    """Every pixel is a query, and looks at random points around itself on each level."""
    centres = torch.cat([pixel_centres(height, width) for height, width in level_shapes])  # (Q, 2)
    scales = REACH / torch.tensor(level_shapes).flip(1)  # (L, 2)
    problem = random_problem(dtype, level_shapes, queries=len(centres))
    problem.anchors[..., :2] = centres[:, None]
    problem.anchors[..., 2:] = scales
    return problem


def pixel_centres(height: int, width: int) -> Tensor:
    return torch.cartesian_prod((torch.arange(height) + 0.5) / height, (torch.arange(width) + 0.5) / width).flip(1)


def training_step(attend: Callable[..., Tensor], problem: Problem) -> Callable[[], object]:
    leaves = [tensor.requires_grad_() for tensor in (problem.value, problem.offsets, problem.logits)]
    grad_output = problem.value.detach().flatten(2)  # in the encoder, the output has the size of the values
    return lambda: torch.autograd.grad(attend(*problem), leaves, grad_output)


def seconds_of(step: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - start


def peak_bytes_of(step: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        step()
    changes = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--peer", type=Path)
    arguments = parser.parse_args()
    print(benchmark(arguments.device, DTYPES[arguments.precision], arguments.repeats, peer=arguments.peer))
