"""The verdict, the held-out replay images and the input size, through `train` on the toy detector."""

import json
import shutil
from pathlib import Path

import pytest

from dino_extend import evaluate, export, load, remap, train
from dino_extend.checkpoint.add_on_file import open_extended
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.cli import main
from dino_extend.evaluation.class_change import ClassChange
from dino_extend.evaluation.predict import predict
from dino_extend.toy import DETECTOR, INPUT_SIDE, NEW_CLASS
from dino_extend.toy.scenes import write_scenes
from dino_extend.training.data_module import DinoDataModule

pytestmark = pytest.mark.slow

EXACT = ["train.retention.mode=exact"]
DISTILL = ["train.retention.mode=distill"]
DESTRUCTIVE = [*DISTILL, "train.optim.lr=0.05", "train.optim.lr_backbone=0.05", "train.ema.enabled=false"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return {
        "start": remap(DETECTOR, NEW_CLASS, output=folder / "start.pth").output,
        "train": write_scenes(folder / "train", 4, seed=1, labelled=[NEW_CLASS]),
        "val": write_scenes(folder / "val", 3, seed=2, labelled=[NEW_CLASS]),
        "replay": {"image_dir": write_scenes(folder / "replay", 14, seed=3)["image_dir"]},
    }


@pytest.fixture
def make_spec(files, tmp_path):
    def make(val=False, replay=False):
        retention = {"replay_sources": [files["replay"]] * replay, "replay_holdout": 0.9}
        return {
            "results_dir": tmp_path,
            "dataset": {
                "train_data_sources": [files["train"]],
                "val_data_sources": [files["val"]] * val,
                "batch_size": 2,
                "workers": 0,
                "augmentation": {"scales": [INPUT_SIDE], "train_random_resize": [INPUT_SIDE]},
            },
            "model": {"dn_number": 1},
            "train": {
                "pretrained_model_path": files["start"],
                "num_epochs": 1,
                "num_gpus": 0,
                "precision": "fp32",
                "retention": retention,
            },
        }

    return make


def report_of(result, status):
    """The JSON, once the text, the page and the JSON are seen to lead with the same verdict."""
    report = json.loads(result.report.with_suffix(".json").read_bytes())
    assert (result.verdict.status, report["verdict"]["status"]) == (status, status), str(result)
    assert str(result).startswith(f"Old classes: {status}\n")
    assert f"<h2>Old classes: {status}</h2>" in result.report.read_text(encoding="utf-8")
    return report


def test_exact_is_kept_with_no_validation_data(make_spec):
    result = train(make_spec(), EXACT)
    assert report_of(result, "kept")["old_outputs_identical"] and result.comparison is None
    assert result.ok and result.learning.status == "not verified"
    assert f"Input size: short side {INPUT_SIDE}," in str(result)
    assert "Retention mode: exact." in str(result)


def test_a_network_that_trains_at_another_input_size_says_so(make_spec):
    result = train(make_spec(), [*DISTILL, "dataset.augmentation.test_random_resize=96"])
    sizes = report_of(result, "not verified")["input_sizes"]
    assert (sizes["before"]["short_side"], sizes["after"]["short_side"]) == (INPUT_SIDE, 96)
    assert "The input sizes differ" in str(result) and "are unchanged" not in str(result)


def test_distill_with_no_labels_of_the_old_classes_is_not_verified(make_spec):
    result = train(make_spec(val=True), DISTILL)
    advice = report_of(result, "not verified")["verdict"]["advice"]
    assert "circle, square to dataset.val_data_sources" in advice and "train.retention.replay_sources" in advice
    assert result.held_out is None and "Retention mode: distill.\n" in str(result)


def test_held_out_images_verify_a_harmless_run(make_spec):
    result = train(make_spec(val=True, replay=True), [*DISTILL, "train.optim.lr=1e-6", "train.optim.lr_backbone=1e-6"])
    report = report_of(result, "kept")
    assert {entry["basis"] for entry in report["verdict"]["per_class"]} == {"held-out agreement"}
    assert report["held_out"]["images"] == 12 and "Held-out replay images: 12" in str(result)


def test_false_positives_are_the_saved_models_at_the_suggested_threshold(make_spec, monkeypatch):
    monkeypatch.setattr(ClassChange, "threshold", 0.005)  # so short a run detects no triangle to fit one to
    result = train(make_spec(val=True, replay=True), EXACT)
    (triangle,) = report_of(result, "kept")["held_out"]["new_classes"]
    assert triangle["threshold_is_suggested"] and triangle["threshold"] == 0.005

    experiment = DinoDataModule(make_spec(replay=True), DISTILL).experiment
    found = predict(load(result.checkpoint), experiment.held_out.paths(), experiment.preprocessing, count=300)
    assert (
        triangle["false_positives"] == sum(len(one.of_classes([2]).above(triangle["threshold"])) for one in found) > 0
    )


def test_a_destructive_run_is_lost_with_no_validation_data_and_again_on_a_rerun(make_spec):
    result = train(make_spec(replay=True), DESTRUCTIVE)
    report = report_of(result, "lost")
    assert not report["held_out"]["new_classes"][0]["threshold_is_suggested"] and "(fallback)" in str(result)
    assert not result.ok and result.failures[0].startswith("Old classes: lost. ")
    assert open_checkpoint(result.weights).metadata.failures == result.failures
    assert report_of(train(make_spec(replay=True), DESTRUCTIVE), "lost") == report


def test_a_class_that_is_not_learnt_exits_1_keeps_the_files_and_is_repeated_by_export(make_spec, tmp_path, capsys):
    spec, folder = make_spec(), tmp_path / "train"
    spec["dataset"]["val_data_sources"] = write_scenes(tmp_path / "val", 8, seed=2, labelled=[NEW_CLASS])
    (tmp_path / "spec.yaml").write_text(json.dumps(spec, default=str))
    with pytest.raises(SystemExit, match="1"):
        main(["train", "-e", str(tmp_path / "spec.yaml"), *EXACT, "train.optim.lr=1e-9"])
    printed = capsys.readouterr().out
    assert printed.startswith("Old classes: kept\n") and "\nNew classes: not learnt\n" in printed
    assert json.loads((folder / "report.json").read_bytes())["learning"]["status"] == "not learnt"
    (failure,) = open_checkpoint(folder / "dino_model_final.pth").metadata.failures
    assert failure.startswith("New classes: not learnt. triangle: not learnt, with ")
    assert open_extended(DETECTOR, add_ons=folder / "triangle.safetensors").metadata.failures == (failure,)
    pytest.importorskip("onnxruntime")
    assert f"Training's verdict: {failure}" in " ".join(str(export(spec)).split())


def test_a_copy_of_a_training_image_is_left_out_of_the_metrics_and_named(make_spec, files, tmp_path):
    spec = make_spec()
    val = spec["dataset"]["val_data_sources"] = write_scenes(tmp_path / "val", 3, seed=2, labelled=[NEW_CLASS])
    copy = shutil.copy(Path(files["train"]["image_dir"], "0001.jpg"), Path(val["image_dir"], "0002.jpg"))
    trained, evaluated = train(spec, EXACT), evaluate(spec)
    for result, report in [
        (trained, report_of(trained, "kept")),
        (evaluated, json.loads(evaluated.results_file.read_bytes())),
    ]:
        assert (report["images"], report["leaked_images"]) == (2, [str(copy)])
        assert "Left out, as copies of training images: 1 image (0002.jpg)." in str(result)


def test_the_baseline_is_the_published_size_after_a_remap_to_another(make_spec, tmp_path):
    spec = make_spec()
    spec["train"]["pretrained_model_path"] = remap(DETECTOR, NEW_CLASS, input_size=48, output=tmp_path / "s.pth").output
    spec["dataset"]["val_data_sources"] = write_scenes(tmp_path / "val", 12, seed=2)
    result = train(spec, [*DISTILL, "train.optim.lr=1e-9", "train.optim.lr_backbone=1e-9"])
    assert [size.short_side for size in result.input_sizes] == [INPUT_SIDE, 48]
    published = evaluate(spec, [f"evaluate.checkpoint={DETECTOR}"])
    assert result.comparison.means()["old_mAP_before"] == published.mAP
    assert report_of(result, "lost")["verdict"]["advice"].startswith("The input size changed")


def test_a_held_out_image_that_has_gone_is_left_out(make_spec, monkeypatch, tmp_path, capsys):
    spec = make_spec()
    spec["train"]["retention"]["replay_sources"] = {"image_dir": write_scenes(tmp_path / "r", 3, seed=4)["image_dir"]}
    monkeypatch.setattr(DinoDataModule, "teardown", lambda data, stage: data.experiment.held_out.path(0).unlink())
    assert train(spec, EXACT).held_out.images == 1
    assert "leaves out a held-out replay image" in capsys.readouterr().err


def test_with_no_starting_detector_there_is_no_verdict(make_spec):
    sizes = ["hidden_dim=64", "dim_feedforward=64", "enc_layers=1", "dec_layers=1", "num_queries=20"]
    scratch = ["train.pretrained_model_path=null", "model.backbone=fan_tiny", *(f"model.{size}" for size in sizes)]
    result = train(make_spec(), [*scratch, "train.retention.mode=off", "dataset.augmentation.test_random_resize=64"])
    assert result.verdict is result.report is None
    assert "Input size: short side 64" in str(result) and "Old classes" not in str(result)
