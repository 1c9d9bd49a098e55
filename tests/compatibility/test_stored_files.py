"""What the release wrote opens whole in today's code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import dino_extend
from tests.compatibility.release import CLASSES, FILES, LATEST, flatten, outputs_of, read_json

OUTPUTS = load_file(FILES / "expected/outputs.safetensors")
SPECS = read_json(FILES / "expected/specs.json")
ROUNDING, AFTER_TRAINING = 1e-3, 5e-3  # by how much another CPU's outputs may differ


def assert_outputs(checkpoint, name, tolerance=ROUNDING, **options):
    for part, tensor in outputs_of(checkpoint, **options).items():
        torch.testing.assert_close(tensor, OUTPUTS[f"{name}.{part}"], rtol=0, atol=tolerance)


def assert_old_outputs_are_kept(checkpoint, name):
    found, (_, queries, classes) = outputs_of(checkpoint), OUTPUTS[f"{name}.logits"].shape
    torch.testing.assert_close(found["logits"][:, :queries, :classes], OUTPUTS[f"{name}.logits"], rtol=0, atol=ROUNDING)
    torch.testing.assert_close(found["boxes"][:, :queries], OUTPUTS[f"{name}.boxes"], rtol=0, atol=ROUNDING)


def history_of(result):
    return [entry["epoch"] for entry in read_json(result.report.with_suffix(".json"))["history"]]


@pytest.mark.parametrize("name", ["remap", "distill", "exact"])
def test_a_checkpoint_gives_its_outputs(name):
    assert_outputs(FILES / f"{name}.pth", name)
    assert list(dino_extend.load(FILES / f"{name}.pth").classes) == CLASSES
    assert dino_extend.inspect(FILES / f"{name}.pth").untrained_rows == ((3,) if name == "remap" else ())


def test_a_checkpoint_with_a_factory_backbone_gives_its_outputs(files):
    assert torch.load(files / "factory.pth")["dino_extend"]["format_version"] == 2
    assert_outputs(files / "factory.pth", "factory", backbone=f"{files / 'backbone.py'}:Backbone")
    with pytest.raises(dino_extend.DinoExtendError):
        dino_extend.load(files / "factory.pth")


def test_a_training_checkpoint_gives_its_outputs():
    assert_outputs(FILES / "finished" / LATEST, "finished")


def test_a_checkpoint_scores_what_it_did(program):
    expected = read_json(FILES / "expected/scores.json")
    assert program.evaluated.mAP == pytest.approx(expected["mAP"], abs=0.02)
    assert program.evaluated.mAP50 == pytest.approx(expected["mAP50"], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["distill", "exact", "off"])
def test_a_remap_trains(files, mode):
    result = dino_extend.train(files / "train.yaml", [f"train.retention.mode={mode}", "train.num_epochs=1"])
    assert list(dino_extend.load(result.checkpoint).classes) == CLASSES
    assert dino_extend.inspect(result.checkpoint).untrained_rows == ()
    assert [change.name for change in result.comparison.changes if change.status == "new"] == ["triangle"]


@pytest.mark.slow
def test_an_exact_model_takes_another_add_on_and_keeps_its_outputs(files):
    start = dino_extend.remap(files / "exact.pth", "wedge").output
    changes = [f"train.pretrained_model_path={start}", "dataset.class_aliases.triangle=wedge", "train.num_epochs=1"]
    result = dino_extend.train(files / "train.yaml", ["train.retention.mode=exact", *changes])
    assert outputs_of(result.checkpoint)["logits"].shape[1] > OUTPUTS["exact.logits"].shape[1]
    assert_old_outputs_are_kept(result.checkpoint, "exact")


def test_the_stored_runs_hold_the_state_that_these_tests_are_about():
    stopped, refitted = (torch.load(FILES / name / LATEST) for name in ("stopped", "refitted"))
    assert stopped["dino_extend_optimizer"]["epochs_done"] == 1.5
    assert stopped["dino_extend_optimizer"]["average"]
    assert stopped["callbacks"]["EarlyStop"]["figures"]
    assert refitted["dino_extend_optimizer"]["before_refit"]
    for spec in ("train.yaml", "stopped/train/experiment.yaml", "study/best.yaml"):
        assert "train.retention.mode" not in SPECS[spec]


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["train.yaml", "stopped/train/experiment.yaml"])
def test_a_stopped_run_ends_as_the_unbroken_one_did(files, spec, warned):
    result = dino_extend.train(files / spec, [f"results_dir={files / 'stopped'}"])
    assert warned == []
    assert_outputs(result.checkpoint, "unbroken", AFTER_TRAINING)
    assert history_of(result) == [1, 2, 3]
    statuses = [json.loads(line) for line in (files / "stopped/train/status.json").read_text().splitlines()]
    assert sum("kpi" in entry for entry in statuses) == 3  # no epoch ran twice


@pytest.mark.slow
def test_a_stopped_run_keeps_its_early_stopping_count(files):
    """No validation can gain this much, so the second one ends the run if the first is remembered."""
    changes = ["train.early_stopping.patience=1", "train.early_stopping.min_delta=10", "train.num_epochs=5"]
    assert max(history_of(dino_extend.train(files / "stopped/train/experiment.yaml", changes))) == 2


@pytest.mark.slow
def test_a_stopped_run_resumes_from_a_named_checkpoint(files, warned):
    resume = f"train.resume_training_checkpoint_path={files / 'stopped' / LATEST}"
    assert_outputs(dino_extend.train(files / "train.yaml", [resume]).checkpoint, "unbroken", AFTER_TRAINING)
    assert warned == []


@pytest.mark.slow
def test_a_stopped_run_is_kept_and_not_resumed_on_other_training_data(files):
    path = files / "data/train/annotations.json"
    coco = read_json(path)
    coco["annotations"][0]["bbox"][2] -= 5
    path.write_text(json.dumps(coco))
    assert history_of(dino_extend.train(files / "stopped/train/experiment.yaml", ["train.num_epochs=1"])) == [1]
    kept = files / "stopped/train/earlier_1/dino_model_latest.pth"
    assert kept.read_bytes() == (FILES / "stopped" / LATEST).read_bytes()


@pytest.mark.slow
def test_a_finished_run_stays_finished(files, warned):
    result = dino_extend.train(files / "finished/train/experiment.yaml")
    assert warned == []
    assert result.checkpoint.read_bytes() == (FILES / "finished" / LATEST).read_bytes()
    assert result.best_checkpoint.read_bytes() == (FILES / "finished/train/dino_model_best.pth").read_bytes()
    assert history_of(result) == [1, 2]


@pytest.mark.slow
def test_a_finished_run_can_be_made_longer(files, warned):
    result = dino_extend.train(files / "finished/train/experiment.yaml", ["train.num_epochs=3"])
    assert warned == []
    assert_outputs(result.checkpoint, "longer", AFTER_TRAINING)
    assert history_of(result) == [1, 2, 3]


@pytest.mark.slow
def test_a_refitted_run_undoes_its_refit_when_made_longer(files, warned):
    path = FILES / "refitted" / LATEST
    before_refit, refitted = (
        torch.load(path)["dino_extend_optimizer"]["before_refit"],
        dino_extend.load(path).state_dict(),
    )
    result = dino_extend.train(files / "refitted/train/experiment.yaml", ["train.num_epochs=21"])
    assert warned == []
    longer = dino_extend.load(result.checkpoint).state_dict()
    names = {name: min((full for full in longer if full.endswith(name)), key=len) for name in before_refit}
    from_before = sum((longer[full] - before_refit[name]).norm() for name, full in names.items())
    from_refitted = sum((longer[full] - refitted[full]).norm() for full in names.values())
    assert from_before < 0.2 * from_refitted


@pytest.mark.slow
def test_an_onnx_file_needs_only_its_metadata_to_score_as_its_checkpoint(files):
    pytest.importorskip("onnxruntime")
    alone = shutil.copy(files / "export/distill.onnx", files / "alone.onnx")
    result = dino_extend.evaluate(files / "train.yaml", [f"evaluate.checkpoint={alone}"])
    assert [score.name for score in result.scores.per_class] == CLASSES
    assert result.mAP == pytest.approx(read_json(FILES / "expected/scores.json")["mAP"], abs=0.02)


@pytest.mark.slow
def test_an_onnx_file_and_its_deepstream_config_verify_against_their_checkpoint(files):
    pytest.importorskip("onnxruntime")
    model, config = files / "export/distill.onnx", files / "export/distill.nvinfer.txt"
    result = dino_extend.verify(files / "distill.pth", model, files / "train.yaml", deepstream_config=config)
    assert result.ok
    assert list(result.causes) == []


@pytest.mark.slow
def test_a_study_keeps_its_trials_and_takes_another(files, warned):
    pytest.importorskip("optuna")
    changes = ["train.num_epochs=1", f"tune.results_dir={files / 'study'}", "tune.num_trials=3"]
    result, expected = dino_extend.tune(files / "train.yaml", changes), read_json(FILES / "expected/trials.json")
    assert warned == []
    assert [(trial.status, trial.values) for trial in result.trials] == [(e["status"], e["values"]) for e in expected]
    for trial, stored, tolerance in zip(result.trials, expected, (0, 0, 2), strict=True):
        assert trial.figures.new_ap == pytest.approx(stored["new_ap"], abs=tolerance)
        assert trial.figures.drop == pytest.approx(stored["drop"], abs=tolerance)
    for spec in (result.best_spec, files / "study/trial_002/experiment.yaml"):
        assert dino_extend.load_spec(spec).train.retention.mode == "distill"


def values_of(source, keys):
    values = flatten(dino_extend.load_spec(source).model_dump(mode="json"))
    return {key: values.get(key, "absent") for key in keys}


@pytest.mark.parametrize("name", [name for name in SPECS if name != "defaults"])
def test_a_spec_loads_to_the_same_values(files, name):
    expected = read_json(files / "expected/specs.json")[name]
    assert values_of(files / name, expected) == expected


def test_a_key_that_a_spec_leaves_out_has_the_same_default():
    """But for the retention mode, whose default may change for new runs."""
    expected = {
        key: value for key, value in SPECS["defaults"].items() if key not in ("results_dir", "train.retention.mode")
    }
    assert values_of({}, expected) == expected
