"""Time a training step and inference on PeopleNet's architecture, beside TAO's own code.

    python -m benchmarks step [--peer PATH/peer.py] [--precision fp32] [--recompute] [--compile]

A step is denoising, matching, backward, clipping and AdamW at batch 2; inference is batch 1. The weights are random.
`--peer` is a module whose `activate`, `build_model` and `build_loss` wrap TAO, which always runs in fp32. Each side has
a process of its own, for its peak memory and its own allocator settings, and they take turns. Without a peer, only
our side runs.
The floor is the time that the model's matmuls and convolutions would take at the speed of one large matmul.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning_fabric.utilities import move_data_to_device
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peer import open_peer
from dino_extend.core.allocator import tune_allocator
from dino_extend.core.batch import Labels, Sample, collate
from dino_extend.core.display import text_table
from dino_extend.models.architecture import BACKBONES, Architecture
from dino_extend.models.dino.detector import Dino
from dino_extend.models.protocol import LossOptions
from dino_extend.ops import linear
from dino_extend.spec import Spec
from dino_extend.training.hardware import FIRST_LOSS_SCALE
from dino_extend.training.optimizer import build_optimizer

PEOPLENET = Architecture(BACKBONES["fan_small"], num_classes=4, num_labels=5, num_queries=900)  # as published
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
BOXES_PER_IMAGE = 8
CLIP = 0.1
SQUARE_SIDE = 2048
STEP, MEMORY = "training step, s", "peak memory, GB"
FIRST, LATER = "inference in a new process, s", "inference after training, s"
FORWARDS_PER_STEP = 2 * 3  # two images, and a backward pass has two matmuls for each of the forward pass


@dataclass(frozen=True)
class Workload:
    device: str = "cpu"
    precision: str = "fp32"
    size: tuple[int, int] = (960, 544)
    recompute: bool = False
    compiled: bool = False
    architecture: Architecture = PEOPLENET

    def samples(self) -> list[Sample]:
        torch.manual_seed(0)
        count, exhaustive = BOXES_PER_IMAGE, torch.ones(self.architecture.num_classes, dtype=torch.bool)
        samples = []
        for _ in range(2):
            boxes = torch.cat([0.2 + 0.6 * torch.rand(count, 2), 0.05 + 0.25 * torch.rand(count, 2)], dim=1)
            labels = Labels(boxes, torch.randint(1, 4, (count,)), torch.ones(count), *torch.zeros(2, count).bool())
            samples.append(Sample(torch.randn(3, *self.size[::-1]), labels, exhaustive, "noise"))
        return samples


class Ours:
    def __init__(self, workload: Workload) -> None:
        tune_allocator()
        device, dtype = workload.device, DTYPES[workload.precision]
        self.batch = move_data_to_device(collate(workload.samples()), device)
        self.model = Dino(workload.architecture, []).to(device)
        self.model.configure_training(recompute=workload.recompute, compiled=workload.compiled)
        self.autocast = lambda: torch.autocast(device, dtype, enabled=dtype != torch.float32, cache_enabled=False)
        self.scaler = torch.amp.GradScaler(device, FIRST_LOSS_SCALE, enabled=dtype == torch.float16)
        self.optimizer = build_optimizer(self.model, Spec())
        self.settings = Spec().model

    def step(self) -> torch.Tensor:
        self.model.train().zero_grad()
        with self.autocast():
            loss = self.model.loss(self.batch, self.settings, LossOptions()).total
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    @torch.no_grad()
    def infer(self) -> None:
        with self.autocast():
            self.model.eval()(self.batch.images[:1])


class Tao:
    def __init__(self, workload: Workload, peer: Path) -> None:
        tao, device, samples = open_peer(peer, workload.device), workload.device, workload.samples()
        queries = workload.architecture.num_queries
        self.model = tao["build_model"](num_queries=queries, activation_checkpoint=workload.recompute).to(device)
        self.loss = tao["build_loss"](workload.architecture.num_classes)
        images = torch.stack([sample.image for sample in samples]).to(device)
        self.inputs = torch.cat([images, torch.zeros_like(images[:, :1])], dim=1)  # the last plane marks padding
        self.targets = [{"labels": s.labels.class_ids.to(device), "boxes": s.labels.boxes.to(device)} for s in samples]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=Spec().train.optim.lr)

    def step(self) -> None:
        self.model.train().zero_grad()
        self.loss(self.model(self.inputs, targets=self.targets), self.targets)[0].backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()

    @torch.no_grad()
    def infer(self) -> None:
        self.model.eval()(self.inputs[:1])


_side: Ours | Tao  # in each side's own process


def _start(make: Callable[..., Ours | Tao], *arguments: object) -> None:
    global _side
    _side = make(*arguments)


def _spawn(*recipe: object) -> ProcessPoolExecutor:
    side = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    side.submit(_start, *recipe).result()
    return side


def _seconds(task: str, device: str) -> float:
    start = time.perf_counter()
    getattr(_side, task)()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def _peak_gigabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def forward_gigaflop(workload: Workload) -> float:
    """The matmuls and convolutions of one image's forward pass."""
    # Only the math form of self-attention shows its matmuls on a CPU. Fake tensors have shapes and no contents.
    detector = Dino(workload.architecture, []).eval()
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        detector(torch.empty(1, 3, *workload.size[::-1]))
    return counter.get_total_flops() / 1e9


def matmul_throughput(workload: Workload) -> float:
    """The best GFLOP/s of a large matmul."""
    square = torch.randn(SQUARE_SIDE, SQUARE_SIDE, device=workload.device, dtype=DTYPES[workload.precision])
    seconds = min(timeit.repeat(lambda: linear(square, square, None)[0, 0].item(), number=1, repeat=5))
    return 2 * SQUARE_SIDE**3 / seconds / 1e9


@dataclass(frozen=True)
class Benchmark:
    workload: Workload
    metrics: dict[str, list[float]]  # ours, and then TAO's if it ran
    work: float  # GFLOP per image
    throughput: float  # GFLOP/s

    def __str__(self) -> str:
        workload, beside = self.workload, len(self.metrics[STEP]) > 1
        lines = [
            [title, *(f"{value:.3g}" for value in values), *([f"{values[1] / values[0]:.2f}x"] if beside else [])]
            for title, values in self.metrics.items()
        ]
        floor = self.work / self.throughput
        return (
            f"{workload.device}, {workload.precision}, {workload.size}, activation checkpointing {workload.recompute}\n"
            f"{text_table(['', 'dino-extend', *(['TAO', 'TAO / ours'] if beside else [])], lines)}\n"
            f"Floor: {FORWARDS_PER_STEP * floor:.3g} s per step, {floor:.3g} s for inference "
            f"({self.work:.0f} GFLOP per image, at {self.throughput:.0f} GFLOP/s)"
        )


def benchmark(workload: Workload, peer: Path | None = None, repeats: int = 3) -> Benchmark:
    """Medians of `repeats` rounds, or four times as many for the later inference, each after one to warm up."""
    theirs = [_spawn(Tao, workload, peer)] if peer else []
    tune_allocator()  # a process must inherit the switch for huge pages, and TAO's must not
    sides = [_spawn(Ours, workload), *theirs]

    def each(function: Callable[..., float], *arguments: str) -> list[float]:
        return [side.submit(function, *arguments, workload.device).result() for side in sides]

    metrics, throughputs = {}, []
    # Once training has grown its heap, TAO's inference maps far fewer pages, so both states are timed.
    for task, title, count in (("infer", FIRST, repeats), ("step", STEP, repeats), ("infer", LATER, 4 * repeats)):
        rounds = []
        for number in range(count + 1):
            rounds.append(each(_seconds, task))
            throughputs.append(matmul_throughput(workload))
            print(f"{title}, round {number}:", *(f"{value:.3g}" for value in rounds[-1]), file=sys.stderr)
        metrics[title] = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    metrics[MEMORY] = each(_peak_gigabytes)
    for side in sides:
        side.shutdown()
    return Benchmark(workload, metrics, forward_gigaflop(workload), statistics.median(throughputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing, on both sides")
    parser.add_argument("--compile", action="store_true", help="as train.compile does, on our side")
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    workload = Workload(args.device, args.precision, recompute=args.recompute, compiled=args.compile)
    print(benchmark(workload, args.peer, args.repeats))
