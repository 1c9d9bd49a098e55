"""Two CPU processes, started once by Lightning and once by torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dino_extend
from dino_extend import DinoExtendError, DinoModule, train
from dino_extend.checkpoint.store import open_checkpoint
from tests.datasets import BAT, BOX
from tests.training.runs import (
    NO_AUGMENTATION,
    NO_DETECTOR,
    NO_VALIDATION,
    changed,
    latest,
    output,
    statuses,
    validation_scores,
    weights,
    write_experiment,
)

pytestmark = pytest.mark.slow

PATIENCE = 600  # seconds; only a hang takes so long
UNEVEN_BOXES = [[(BAT, BOX)], [], [(BAT, BOX), ("Person", [50, 5, 20, 20]), (BAT, [60, 40, 20, 30])], [("Bag", BOX)]]
ONE_EMPTY = [[(BAT, BOX)], []]
NOISELESS = [*NO_AUGMENTATION, NO_VALIDATION, "model.use_dn=false"]
LAST_LEVEL_UNREAD = ["model.backbone=fan_tiny", "model.return_interm_indices=[1,2]"]
RUNS = {  # name: the folder, its boxes, and overrides
    "gradients": ("gradients", UNEVEN_BOXES, NOISELESS),
    "off": ("off", ONE_EMPTY, ["train.retention.mode=off", "dataset.batch_size=1"]),
    "exact": ("exact", ONE_EMPTY, ["train.retention.mode=exact", "dataset.batch_size=1"]),
    "distill": ("distill", None, ["dataset.batch_size=1", "train.retention.write_labels=true"]),
    "stopped": ("resumed", None, ["dataset.batch_size=1"]),
    "resumed": ("resumed", None, ["dataset.batch_size=1"]),
    "unseeded": ("unseeded", None, [NO_VALIDATION, "dataset.batch_size=1", "train.seed=-1"]),
    "shallow": ("shallow", None, [*NO_DETECTOR, *LAST_LEVEL_UNREAD, NO_VALIDATION, "train.keep_checkpoints=0"]),
}


def launch(*module_and_arguments):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, "-m", *module_and_arguments], Path(__file__).parents[2]
    run = subprocess.run(command, cwd=root, env=os.environ | loopback, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stderr
    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    plan = {name: [str(write_experiment(folder / own, boxes)), keys] for name, (own, boxes, keys) in RUNS.items()}
    (folder / "plan.json").write_text(json.dumps(plan))
    launch("tests.training.two_ranks", folder / "plan.json")
    return [torch.load(folder / f"rank_{rank}.pt") for rank in range(2)]


def test_gradients_are_those_of_one_process_on_the_joined_batch(ranks, tmp_path, monkeypatch):
    alone = {}

    def keep(module, _):
        alone.update({key: value.grad.clone() for key, value in module.named_parameters() if value.grad is not None})

    # Only the joined batch is large enough for oneDNN, and this model's loss has a kink where the last bit counts.
    monkeypatch.setattr("dino_extend.ops.cpu_layers.PREFERS_ONEDNN", False)
    monkeypatch.setattr(DinoModule, "on_before_optimizer_step", keep)
    train(write_experiment(tmp_path, UNEVEN_BOXES), [*NOISELESS, "dataset.batch_size=4"])
    assert len({sum(rank["gradients"]["batches"][0][1]) for rank in ranks}) == 2
    for rank in ranks:
        torch.testing.assert_close(rank["gradients"]["gradients"], alone, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("mode", ["off", "exact"])
def test_a_rank_with_no_boxes_keeps_in_step(ranks, mode):
    assert sorted(rank[mode]["batches"][0][1] for rank in ranks) == [[0], [1]]
    torch.testing.assert_close(*(rank[mode]["weights"] for rank in ranks), rtol=0, atol=0)


def test_weights_that_get_no_gradient_hold_nothing_up(ranks):
    first, second = (rank["shallow"] for rank in ranks)
    assert len(first["batches"]) == 2 and "detector.backbone.downsample.weight" not in first["gradients"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["distill", "exact"])
def test_three_images_on_two_ranks_are_each_validated_once(ranks, folder, mode):
    spec = folder / mode / "spec.yaml"
    alone = dino_extend.compare(spec.with_name("base.pth"), latest(spec), spec).comparison
    for rank in ranks:
        assert rank[mode]["scores"] == validation_scores(alone) and len(alone.after) == 3
    assert bool(open_checkpoint(latest(spec)).metadata.add_ons) == (mode == "exact")


def test_the_ranks_share_the_labelling(ranks, folder):
    alone = dino_extend.DinoDataModule(folder / "distill" / "spec.yaml").make_targets().pseudo_labels
    written = json.loads((output(folder / "distill" / "spec.yaml") / "model_labels.json").read_text())
    assert len(written["annotations"]) == sum(map(len, alone.confident + alone.uncertain)) > 0


@pytest.mark.parametrize("name", ["distill", "unseeded"])
def test_the_ranks_divide_the_images(ranks, name):
    paths = [path for rank in ranks for batch, _ in rank[name]["batches"] for path in batch]
    assert len(paths) == len(set(paths)) == 6


def test_only_the_first_rank_prints_or_writes_outside_the_cache(ranks, folder):
    first, second = ranks
    assert first["written"] and all("/results/cache" in path or path.endswith("/results") for path in second["written"])
    assert "Epoch 1 of 1" in first["distill"]["printed"] and "Weights: " in first["distill"]["printed"]
    assert {second[name]["printed"] for name in RUNS} == {""}
    assert [entry["status"] for entry in statuses(folder / "distill" / "spec.yaml")] == [
        "STARTED",
        "RUNNING",
        "SUCCESS",
    ]


def test_a_signal_to_one_rank_stops_both_and_they_resume(ranks, folder):
    assert [(rank["stopped"]["status"], len(rank["resumed"]["batches"])) for rank in ranks] == [(143, 2)] * 2
    assert not changed(latest(folder / "resumed" / "spec.yaml"), latest(folder / "distill" / "spec.yaml"))


def test_torchrun_trains_as_lightning_s_own_launcher_does(ranks, folder, tmp_path):
    spec = write_experiment(tmp_path)
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run = launch(*torchrun, "-m", "dino_extend", "train", "-e", spec, "dataset.batch_size=1")
    assert "Training on 2 cpu processes" in run.stderr and run.stdout.count("Weights: ") == 1
    torch.testing.assert_close(weights(latest(spec)), weights(latest(folder / "distill" / "spec.yaml")))


def test_one_process_does_not_resume_the_run_of_two(ranks, folder):
    with pytest.raises(DinoExtendError, match="its number of GPUs"):
        train(folder / "distill" / "spec.yaml", RUNS["distill"][2])
