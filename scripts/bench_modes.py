"""What each retention mode costs: the same run in each, in turn, through `dino_extend.train`.

    python scripts/bench_modes.py DATA/chess [--images 8] [--repeats 3]

The folder is one of bench_retention.py's. The spec's epochs all run, but on a few images and with no validation,
which every mode would pay for alike. A whole run includes the checks, the old model's labels, the refit and saving.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench_retention import lay_out
from pytorch_lightning import Callback

from dino_extend import remap, train
from dino_extend.core.display import text_table

MODES = ("off", "distill", "exact")
EPOCH_SECONDS: list[float] = []


class EpochClock(Callback):
    """From an epoch's start to the end of its last batch."""

    def on_train_epoch_start(self, *_: object) -> None:
        self.start = time.perf_counter()
        EPOCH_SECONDS.append(0)

    def on_train_batch_end(self, *_: object) -> None:
        EPOCH_SECONDS[-1] = time.perf_counter() - self.start


def measure(data: Path, mode: str, images: int) -> tuple[float, float, float]:
    """Seconds for the whole run and for its median epoch, and peak gigabytes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        new_classes = lay_out(data, folder, images, seed=1)
        remap(folder / "base.pth", new_classes, output=folder / "remapped.pth")
        settings = [
            f"results_dir={folder}",
            f"train.retention.mode={mode}",
            f"train.callbacks=[{{_target_: {__name__}.EpochClock}}]",
            *("dataset.val_data_sources=[]", "dataset.workers=0", "train.keep_checkpoints=0"),
        ]
        start = time.perf_counter()
        train(folder / "train.yaml", settings)
        whole = time.perf_counter() - start
    return whole, statistics.median(EPOCH_SECONDS), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    # A process for each run, so that each has its own peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rounds = [
            [pool.submit(measure, args.data, mode, args.images).result() for mode in MODES] for _ in range(args.repeats)
        ]
    medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    plain_whole, plain_epoch, _ = medians[0]
    lines = [
        [
            mode,
            f"{whole:.1f}",
            f"{whole / plain_whole - 1:+.0%}",
            f"{epoch:.2f}",
            f"{plain_epoch / epoch:.2f}x",
            f"{peak:.2f}",
        ]
        for mode, (whole, epoch, peak) in zip(MODES, medians, strict=True)
    ]
    print(text_table(["mode", "whole run, s", "against off", "epoch, s", "off / this", "peak memory, GB"], lines))


if __name__ == "__main__":
    main()
