import csv
import filecmp
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from pytorch_lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dino_extend
from dino_extend import DinoExtendError, DinoModule, load, train
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.cli import main
from dino_extend.core import progress
from dino_extend.evaluation.comparison import Comparison
from tests.datasets import BAT, BOX, OLD, coco, write_coco
from tests.tao_cases import tiny_checkpoint
from tests.training.runs import (
    CLASSES,
    NO_AUGMENTATION,
    NO_VALIDATION,
    SMALL_IMAGES,
    changed,
    output,
    saved_step,
    statuses,
    validation_scores,
    weights,
    write_experiment,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def spec(tmp_path):
    return write_experiment(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    spec = write_experiment(tmp_path_factory.mktemp("finished"))
    return spec, train(spec, ["train.num_epochs=4", "train.keep_checkpoints=2"])


def cli(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    printed = capsys.readouterr()
    assert ending.value.code == 0, printed.err
    return printed.out + printed.err


def test_remap_and_train_connect_with_the_motivating_spec(shared, spec, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (shared / "tao" / "specs" / "add_baseball_bat.yaml").read_text()
    for theirs, ours in {"/data/train": "train", "/data/validation": "val"}.items():
        text = text.replace(f"{theirs}/data", f"{ours}/images").replace(f"{theirs}/labels", f"{ours}/train")
    (tmp_path / "bat.yaml").write_text(re.sub(r"/model/\S+", "nameless.pth", text))
    tiny_checkpoint(tmp_path / "nameless.pth", 4)
    smaller = [f"dataset.augmentation.{key}={value}" for key, value in SMALL_IMAGES.items()]

    cli(capsys, "remap", "nameless.pth", "--add-class", BAT)
    printed = cli(capsys, "train", "-e", "bat.yaml", "train.num_epochs=1", *smaller)
    assert "the remap of" in printed and "Epoch 1 of 1" in printed
    trained = tmp_path / "results" / "train" / "dino_model_final.pth"
    assert f"Weights: {trained}" in printed
    assert load(trained).classes == CLASSES

    assert BAT in cli(capsys, "evaluate", "-e", "bat.yaml")
    assert "Passed" in cli(capsys, "compare", "nameless.pth", trained, "-e", "bat.yaml", "--max-drop", "100")
    cli(capsys, "inference", trained, "val/images", "-o", "seen", "--threshold", "0")
    assert (tmp_path / "seen" / "labels" / "v1.txt").read_text()


def test_every_checkpoint_opens_safely_and_old_ones_are_pruned(finished):
    spec, result = finished
    files = sorted(output(spec).glob("*.pth"))
    names = ["dino_model_best", "dino_model_final", "dino_model_latest", "model_epoch_002", "model_epoch_003"]
    assert [file.stem for file in files] == names
    for file in files:
        stored = torch.load(file, weights_only=True)["dino_extend"]
        assert stored["classes"] == load(file).classes == CLASSES and stored["untrained_rows"] == []
    assert not changed(result.checkpoint, files[-1])


def test_the_final_weights_are_the_latest_without_the_training_state(finished):
    _, result = finished
    assert f"Weights: {result.weights}" in str(result) and f"To resume from: {result.checkpoint}" in str(result)
    final, latest = open_checkpoint(result.weights), open_checkpoint(result.checkpoint)
    assert (final.fingerprint, final.metadata) == (latest.fingerprint, replace(latest.metadata, origin=final.path.name))
    assert result.weights.stat().st_size < 0.4 * result.checkpoint.stat().st_size


def test_the_final_weights_alone_can_be_evaluated_and_are_never_trained_over(finished, tmp_path, capsys):
    spec, result = finished
    (tmp_path / "train").mkdir()
    kept = shutil.copy(result.weights, tmp_path / "train")
    dino_extend.evaluate(spec, [f"results_dir={tmp_path}"])
    assert f"{kept} is used" in capsys.readouterr().err
    with pytest.raises(DinoExtendError, match="training state has been deleted"):
        train(spec, [f"results_dir={tmp_path}"])
    assert filecmp.cmp(kept, result.weights, shallow=False)


def test_with_many_classes_the_output_is_short_and_every_phase_has_progress_lines(spec, capsys, monkeypatch):
    old = [*OLD, *(f"kind {number}" for number in range(300))]
    tiny_checkpoint(spec.with_name("base.pth"), old)
    for split in ("train", "val"):
        write_coco(spec.parent / split, coco([*old, BAT], [[(name, BOX) for name in [BAT, *old[1:150]]]] * 2, split))
    phases, baselines = set(), []

    def watch(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (note(*args), original(*args, **kwargs))[1])

    for hook in ("training_step", "validation_step"):
        watch(DinoModule, hook, lambda *_: phases.add(str(progress._phases.get()[-1]).partition(" (")[0]))
    watch(DinoModule, "on_train_epoch_end", lambda module: baselines.append(module.comparison.old[0].before))
    printed = cli(capsys, "train", "-e", spec, f"dataset.num_classes={len(old) + 1}", "train.num_epochs=2")
    assert {"Training epoch 2 of 2, batches: 0 of 1", "Validating: 1 of 2"} <= phases
    assert baselines[0] is baselines[1]
    evaluated = cli(capsys, "evaluate", "-e", spec)
    compared = cli(capsys, "compare", spec.with_name("base.pth"), output(spec) / "dino_model_final.pth", "-e", spec)
    for text, most_lines in ((printed, 150), (evaluated, 40), (compared, 80)):
        lines = text.splitlines()
        assert len(lines) < most_lines and max(map(len, lines)) < 700, text
    assert len(json.loads((output(spec) / "report.json").read_text())["per_class"]) == len(old)


def test_all_of_the_network_learns_but_its_batch_statistics(finished):
    spec, result = finished
    learnt = changed(spec.with_name("base.pth"), result.checkpoint)
    assert all(any(part in key for key in learnt) for part in ("stem", "body.blocks", "encoder", "decoder"))
    statistics = [key for key in weights(result.checkpoint) if "running_" in key]
    assert statistics and not set(statistics) & set(learnt)


def test_the_logs_hold_losses_learning_rates_and_each_class(finished):
    logs = output(finished[0]) / "logs" / "version_0"
    expected = {"train_loss", "loss/giou", "val_mAP", "val_mAP50", f"val_AP/{BAT}", "lr-AdamW/backbone"}
    rows = list(csv.DictReader((logs / "metrics.csv").read_text().splitlines()))
    assert expected <= set(rows[0]) and sum(bool(row["train_loss"]) for row in rows) == 4
    assert expected <= set(EventAccumulator(str(logs)).Reload().Tags()["scalars"])


def test_status_and_the_copy_of_the_spec(finished):
    spec, _ = finished
    entries = statuses(spec)
    assert [entry["status"] for entry in entries] == ["STARTED", *["RUNNING"] * 4, "SUCCESS"]
    assert (entries[2]["epoch"], entries[2]["max_epoch"]) == (2, 4)
    assert set(entries[2]["kpi"]) == {"train_loss", "val_mAP", "val_mAP50"}
    assert yaml.safe_load((output(spec) / "experiment.yaml").read_text())["train"]["num_epochs"] == 4


def test_the_report_is_of_the_saved_weights(finished):
    spec, result = finished
    report = json.loads(result.report.with_suffix(".json").read_text())
    assert [entry["epoch"] for entry in report["history"]] == [1, 2, 3, 4]
    assert BAT in result.report.read_text() and BAT in str(result)
    again = dino_extend.compare(spec.with_name("base.pth"), result.checkpoint, spec)
    assert json.loads(again.report_file.with_suffix(".json").read_text()) | {"history": report["history"]} == report
    assert validation_scores(again.comparison) == validation_scores(result.comparison)


def test_the_best_checkpoint_has_the_highest_score_even_after_a_resume(spec, monkeypatch):
    scores = property(lambda comparison: [0.1, 0.3, 0.2][len(comparison.history) - 1])
    monkeypatch.setattr(Comparison, "selection_score", scores)
    train(spec, ["train.num_epochs=2", "dataset.batch_size=6"])
    result = train(spec, ["train.num_epochs=3", "dataset.batch_size=6"])
    assert not changed(result.best_checkpoint, output(spec) / "model_epoch_001.pth")
    assert changed(result.best_checkpoint, result.checkpoint) and not changed(result.weights, result.checkpoint)


def test_remap_drops_the_training_state(finished, tmp_path):
    dino_extend.remap(finished[1].checkpoint, ["Hat"], output=tmp_path / "hat.pth")
    keys = set(torch.load(tmp_path / "hat.pth", weights_only=True))
    assert keys == {"state_dict", "dino_extend", "pytorch-lightning_version", "tao_model"}


def test_the_last_epoch_is_validated_whatever_the_interval(spec):
    steps = ["train.checkpoint_interval_unit=step", "train.checkpoint_interval=3", "dataset.batch_size=3"]
    result = train(spec, ["train.num_epochs=3", "train.validation_interval=2", *steps])
    assert [entry["epoch"] for entry in result.comparison.history] == [2, 3]
    numbered = {file.name: saved_step(file) for file in output(spec).glob("model_epoch_*")}
    assert numbered == {"model_epoch_001_step_00003.pth": 3, "model_epoch_002_step_00006.pth": 6}


def test_without_validation_data(spec):
    result = train(spec, [NO_VALIDATION])
    assert (result.best_checkpoint, result.comparison) == (None, None) and result.report.is_file()
    assert str(result).startswith("Old classes: not verified")
    assert f"Weights: {result.weights}" in str(result) and saved_step(result.checkpoint) == 3


def test_a_dry_run_writes_nothing(spec):
    result = train(spec, ["train.is_dry_run=true"])
    assert result.checkpoint is None and "dry run passed" in str(result)
    assert not output(spec).parent.exists()


def test_each_precision_learns_in_its_own_way_and_stores_fp32(spec, tmp_path):
    files = [
        train(spec, [NO_VALIDATION, f"train.precision={name}", f"results_dir={tmp_path / name}"]).checkpoint
        for name in ("fp32", "fp16", "bf16")
    ]
    key = "transformer.encoder.layers.0.linear1.weight"
    start = weights(spec.with_name("base.pth"))[key]
    full, *halves = (weights(file)[key] - start for file in files)
    for half in halves:
        assert half.dtype == torch.float32 and not torch.equal(half, full)
        assert torch.cosine_similarity(half.flatten(), full.flatten(), dim=0) > 0.5


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_in_fp16_callbacks_and_clipping_see_the_true_gradients(spec, tmp_path, monkeypatch, optimizer):
    def first_norm(precision):
        norms = []

        def note(_, trainer, module, __):
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None]))

        monkeypatch.setattr(Callback, "on_before_optimizer_step", note)
        settings = [f"train.optim.optimizer={optimizer}", "train.accumulate_grad_batches=2"]
        train(spec, [NO_VALIDATION, *settings, f"train.precision={precision}", f"results_dir={tmp_path / precision}"])
        return norms[0].item()

    assert first_norm("fp16") == pytest.approx(first_norm("fp32"), rel=0.2)


def test_frozen_parts_keep_their_bits(spec):
    result = train(spec, [NO_VALIDATION, "train.freeze=[backbone,transformer.encoder]"])
    learnt = changed(spec.with_name("base.pth"), result.checkpoint)
    assert "input_proj.0.0.weight" in learnt
    assert not [key for key in learnt if key.startswith(("backbone.", "transformer.encoder."))]


def test_freezing_an_unknown_part_is_an_error(spec):
    with pytest.raises(DinoExtendError, match=r"train.freeze names 'neck'"):
        train(spec, ["train.freeze=[neck]"])


def test_accumulating_two_batches_is_one_of_twice_the_size(tmp_path):
    spec = write_experiment(tmp_path, [[(BAT, [10 * n, 10, 30, 40])] for n in range(2)])
    common = [NO_VALIDATION, *NO_AUGMENTATION, "model.use_dn=false", "train.retention.mode=off"]
    common += ["train.optim.optimizer=SGD", "train.optim.lr=1"]
    whole = train(spec, [*common, f"results_dir={tmp_path / 'whole'}"]).checkpoint
    halves = train(spec, [*common, "dataset.batch_size=1", "train.accumulate_grad_batches=2"]).checkpoint
    assert saved_step(halves) == 1
    key = "transformer.encoder.layers.0.linear1.weight"
    assert (weights(whole)[key] - weights(spec.with_name("base.pth"))[key]).abs().max() > 1e-4
    torch.testing.assert_close(weights(halves), weights(whole), rtol=0, atol=1e-6)
