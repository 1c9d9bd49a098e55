"""A user's script that trains with `num_gpus: 2`, which Lightning relaunches. CPU processes stand in for the GPUs.

Takes a JSON file of {name: [spec, overrides]}, and leaves what each rank saw in rank_N.pt beside it.
"""

import io
import json
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch

from dino_extend import DinoModule, train
from dino_extend.training import hardware, trainer
from tests.training.runs import validation_scores

RANK = int(os.environ.get("LOCAL_RANK", 0))
CHANGES_TO_FILES = ("os.mkdir", "os.rename", "os.remove")


def run(name, spec, overrides, seen):
    def before_step(module, _):
        gradients = {key: value.grad.clone() for key, value in module.named_parameters() if value.grad is not None}
        seen.setdefault("gradients", gradients)
        if name == "stopped" and RANK == 1:
            signal.raise_signal(signal.SIGTERM)

    def after_batch(module, _, batch, __):
        seen.setdefault("batches", []).append((batch.paths, batch.targets.counts))
        seen["weights"] = {key: value.detach().clone() for key, value in module.named_parameters()}

    DinoModule.on_before_optimizer_step, DinoModule.on_train_batch_end = before_step, after_batch
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        try:
            result = train(spec, overrides)
            print(result, end="")
            seen["scores"] = result.comparison and validation_scores(result.comparison)
        except SystemExit as stop:
            seen["status"] = stop.code
    seen["printed"] = printed.getvalue()


def main(plan):
    written, runs = set(), {}

    def watch(event, arguments):
        writes = event in CHANGES_TO_FILES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(arguments[0]).startswith(str(plan.parent)):
            written.add(str(arguments[0]))

    sys.addaudithook(watch)
    torch.set_num_threads(1)
    two_cpus = {"accelerator": "cpu", "devices": 2, "num_nodes": 1}
    trainer.device_arguments = hardware.device_arguments = lambda _: two_cpus
    for name, (spec, overrides) in json.loads(plan.read_text()).items():
        run(name, spec, overrides, runs.setdefault(name, {}))
    torch.save({"written": sorted(written), **runs}, plan.with_name(f"rank_{RANK}.pt"))
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
