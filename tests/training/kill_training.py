"""Kills training with SIGKILL again and again, and checks that each rerun resumes from a whole checkpoint.

    python -m tests.training.kill_training [--kills 20] [--seed 0]

Every second kill lands inside a save. A run that gets to its end must have the weights of one that was never killed.
It trains the tests' tiny detector on the CPU, so run it from a checkout, on Linux or macOS.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from contextlib import redirect_stderr
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from dino_extend import train
from tests.training.runs import changed, latest, output, processes, saved_step, write_experiment

STEPS_PER_EPOCH = 3
POLL_SECONDS = 0.001


def run(spec: Path, epochs: int) -> None:
    torch.set_num_threads(1)
    every_other_step = ["train.checkpoint_interval_unit=step", "train.checkpoint_interval=2"]
    with spec.with_name("log.txt").open("w", buffering=1) as log, redirect_stderr(log):
        train(spec, [f"train.num_epochs={epochs}", *every_other_step])


def start(spec: Path, epochs: int) -> BaseProcess:
    process = processes().Process(target=run, args=(spec, epochs))
    process.start()
    return process


def finish(spec: Path, epochs: int) -> None:
    process = start(spec, epochs)
    process.join()
    require(process.exitcode == 0, f"a run ended with status {process.exitcode}")


def wait_for_save(process: BaseProcess, folder: Path) -> Path:
    """Returns the half-written file, with the process frozen, so that the save cannot end before the kill."""
    assert process.pid is not None
    while process.is_alive():
        if partial := next(folder.glob(f".*.pth.{process.pid}.partial"), None):
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(50 * POLL_SECONDS)
            if partial.exists():
                return partial
            os.kill(process.pid, signal.SIGCONT)
        time.sleep(POLL_SECONDS)
    raise SystemExit(f"FAILED: a run ended by itself, with status {process.exitcode}")


def kill_once(spec: Path, in_save: bool, draw: random.Random) -> str:
    """Start a run that has no end, kill it, and check what it leaves."""
    folder, before = output(spec), saved_step(latest(spec)) if latest(spec).exists() else 0
    process = start(spec, epochs=10_000)
    try:
        partial = wait_for_save(process, folder)
        # Going on for a random time lets the run advance, and moves the kill to any later moment.
        os.kill(process.pid, signal.SIGCONT)
        time.sleep(draw.uniform(0, 0.5))
        if in_save:
            partial = wait_for_save(process, folder)
    finally:
        process.kill()
        process.join()
    require(process.exitcode == -signal.SIGKILL, f"a run ended by itself, with status {process.exitcode}")
    require(not in_save or partial.exists(), "the kill missed the save")
    require(not before or f"Resuming from {latest(spec)}" in spec.with_name("log.txt").read_text(), "no resume")
    for path in folder.glob("*.pth"):
        torch.load(path, weights_only=True)
    after = saved_step(latest(spec)) if latest(spec).exists() else 0
    require(after >= before, f"the checkpoint went back from step {before} to {after}")
    return f"killed {f'while writing {partial.name}' if in_save else 'at a random moment'}; step {after} is saved"


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        killed, unbroken = write_experiment(Path(first)), write_experiment(Path(second))
        for number in range(1, arguments.kills + 1):
            print(f"{number:2}: {kill_once(killed, number % 2 == 0, draw)}", flush=True)
        epochs = 1 + (saved_step(latest(killed)) if latest(killed).exists() else 0) // STEPS_PER_EPOCH
        for spec in (killed, unbroken):
            finish(spec, epochs)
        require(not changed(latest(killed), latest(unbroken)), "the weights differ from an unbroken run's")
        require(not any(output(killed).glob(".*.partial")), "half-written files were left behind")
    print(f"Passed: after {arguments.kills} kills and {epochs} epochs, the weights equal an unbroken run's.")


if __name__ == "__main__":
    main()
