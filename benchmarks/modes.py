"""What each retention mode costs, in training and at inference: the same run in each, in turn.

    python -m benchmarks modes [--images 16] [--modes off distill exact decoder encoder backbone]
    python -m benchmarks modes --peoplenet

The data is the chess set. A depth stands for exact with that `branch_depth`. The spec's epochs all run,
but on a few images and with no validation. A whole run includes the checks, the teacher's labels, filling the cache
and saving. --peoplenet uses PeopleNet's architecture with random weights, at a short side of 544 and
batch 2, with the published model's 900 queries. Its images are labelled for the new class alone, as the check of old
labels would weigh far more on so few images than on a real set.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.datasets import dataset, new_classes, old_classes, read_coco
from benchmarks.retention import Run
from benchmarks.step import PEOPLENET
from dino_extend import load, remap, train
from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.display import text_table
from dino_extend.models.dino.detector import Dino

MODES = ("off", "distill", "exact", "decoder", "encoder", "backbone")
PEOPLENET_SIZE = [
    "dataset.batch_size=2",
    *(f"dataset.augmentation.{key}" for key in ("scales=[544]", "test_random_resize=544", "train_random_resize=[544]")),
    *(f"dataset.augmentation.{key}" for key in ("train_random_crop_min=460", "train_random_crop_max=816")),
    "dataset.augmentation.random_resize_max_size=960",
]
FORWARD_PASSES = 5


class Cost(NamedTuple):
    seconds: float
    peak_gigabytes: float
    latency: float  # seconds per image, of the result
    latency_ratio: float  # to that of the starting model, timed in turn with it


def write_peoplenet(data: Path, folder: Path) -> None:
    """In place of the folder's own starting detector."""
    classes = tuple([*old_classes(data.name), "a", "b", "c"][: PEOPLENET.num_classes])
    detector = Dino(PEOPLENET, classes)
    save_checkpoint(checkpoint_of(detector, None, Metadata(classes)), folder / "base.pth")
    (folder / "start.pth").unlink()
    (folder / "extend.json").write_text(json.dumps(read_coco(folder / "extend.json", new_classes(data.name))))
    remap(folder / "base.pth", new_classes(data.name), output=folder / "start.pth", input_size="544,960")


@torch.inference_mode()
def latencies(start: Path, result: Path, size: tuple[int, int]) -> tuple[float, float]:
    models, image, rounds = [load(start), load(result)], torch.randn(1, 3, *size[::-1]), []
    for _ in range(FORWARD_PASSES + 1):
        rounds.append([])
        for model in models:
            began = time.perf_counter()
            model(image)
            rounds[-1].append(time.perf_counter() - began)
    before, after = map(statistics.median, zip(*rounds[1:], strict=True))
    return after, after / before


def measure(data: Path, mode: str, images: int, peoplenet: bool) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        Run("same-domain", data, data, mode, 1, images).lay_out(folder := Path(name))
        settings = [f"results_dir={folder}", "dataset.val_data_sources=[]", *PEOPLENET_SIZE * peoplenet]
        if peoplenet:
            write_peoplenet(data, folder)
        began = time.perf_counter()
        result = train(folder / "train.yaml", settings).checkpoint
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        size = open_checkpoint(result).metadata.preprocessing.input_size(960, 544)
        return Cost(seconds, peak, *latencies(folder / "start.pth", result, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: all, or with --peoplenet off and exact")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peoplenet", action="store_true")
    args = parser.parse_args()
    modes = args.modes or (["off", "exact"] if args.peoplenet else MODES)
    # A process for each run, so that each has its own peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rounds = [
            [pool.submit(measure, dataset("chess"), mode, args.images, args.peoplenet).result() for mode in modes]
            for _ in range(args.repeats)
        ]
    costs = [Cost(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    lines = [
        [mode, f"{seconds:.1f}", f"{costs[0].seconds / seconds:.2f}x", f"{peak:.2f}", f"{latency:.3f}", f"{ratio:.2f}x"]
        for mode, (seconds, peak, latency, ratio) in zip(modes, costs, strict=True)
    ]
    titles = ["mode", "whole run, s", f"{modes[0]} / this", "peak memory, GB", "inference, s", "over the old model's"]
    print(text_table(titles, lines))
