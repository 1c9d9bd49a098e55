"""Compare an exported model with PyTorch on the CPU: their outputs, then their latency at batch 1.

    python -m benchmarks export [--checkpoint CKPT] [--size 960 544] [--repeats 5]

Without a checkpoint, the model is PeopleNet's architecture with random weights. Both sides use PyTorch's number of
threads, and they take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.step import PEOPLENET
from dino_extend import DinoExtendError, load
from dino_extend.core.display import text_table
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.checked_export import CHECK_BATCH
from dino_extend.deploy.graph import trace
from dino_extend.deploy.metadata import TAO_SIZE, describe
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.deploy.parity import check_parity
from dino_extend.deploy.samples import Samples
from dino_extend.models.architecture import Architecture
from dino_extend.models.dino.detector import Dino
from dino_extend.ops.onnx_plugin import runnable


@torch.no_grad()
def random_detector(architecture: Architecture) -> Dino:
    torch.manual_seed(0)
    detector = Dino(architecture, ["BG", *map(str, range(1, architecture.num_classes))])
    for parameter in detector.parameters():  # some start at zero, which would hide mistakes
        parameter += 0.01 * torch.randn_like(parameter)
    return detector.eval()


@torch.no_grad()
def seconds(model: Callable[[torch.Tensor], object], images: torch.Tensor) -> float:
    start = time.perf_counter()
    model(images)
    return time.perf_counter() - start


def benchmark(detector: Dino, size: tuple[int, int], repeats: int) -> str:
    """Medians of `repeats` rounds, after one to warm up."""
    preprocessing = Preprocessing(stretch_to=size)
    model = runnable(trace(detector, describe(detector, preprocessing, "", fp16=False), size))
    images = Samples([]).tensors(preprocessing, CHECK_BATCH)
    parity = check_parity(detector, model, [images])
    if not parity.ok():
        raise DinoExtendError(f"The export and PyTorch disagree: {parity}")
    sides = {"PyTorch": detector, "ONNX Runtime": Session(model)}
    rounds = [[seconds(side, images[:1]) for side in sides.values()] for _ in range(repeats + 1)][1:]
    medians = [f"{statistics.median(times):.3g}" for times in zip(*rounds, strict=True)]
    setting = f"{size[0]} x {size[1]}, fp32, threads: {torch.get_num_threads()}"
    table = text_table(["", *sides], [["inference, s", *medians]])
    return f"{setting}\nAgree: {parity}\n{table}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=TAO_SIZE, metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    try:
        detector = load(args.checkpoint) if args.checkpoint else random_detector(PEOPLENET)
        print(benchmark(detector, tuple(args.size), args.repeats))
    except DinoExtendError as error:
        parser.exit(1, f"Error: {error}\n")
