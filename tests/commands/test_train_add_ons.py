"""The life of an add-on, on the demo's detector. Its rings are the base's circles, and its boxes the base's squares."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import dino_extend
from dino_extend import DinoExtendError, inspect, load, remap, train
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.cli import main
from dino_extend.evaluation.thresholds import MIN_BOXES
from dino_extend.models.dino.detector import Dino
from dino_extend.toy import DETECTOR, INPUT_SIDE, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import same_classes
from tests.training.runs import changed, images

pytestmark = pytest.mark.slow

IMAGES, OWN_SIDE, FIRST = images(), 80, ["triangle", "ring"]
NAMES = {"circle": "ring", "square": "box", "triangle": "triangle"}


def scenes(folder, count, seed, shapes=("triangle", "circle"), names=NAMES):
    source = write_scenes(folder, count, seed=seed, labelled=shapes)
    path = Path(source["json_file"])
    contents = json.loads(path.read_bytes())
    for category in contents["categories"]:
        category["name"] = names[category["name"]]
    path.write_text(json.dumps(contents))
    return source


def make_spec(results, start, sources, val=(), add_classes=(), epochs=1):
    return {
        "results_dir": results,
        "model": {"add_classes": list(add_classes)},
        "dataset": {"train_data_sources": sources, "val_data_sources": list(val), "batch_size": 4, "workers": 0},
        "train": {
            "pretrained_model_path": start,
            "num_epochs": epochs,
            "validation_interval": epochs,
            "keep_checkpoints": 0,
            "num_gpus": 0,
            "precision": "fp32",
        },
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        name: scenes(folder / name, count, seed)
        for seed, (name, count) in enumerate([("day1", 32), ("day2", 8), ("val", 12)])
    }


@pytest.fixture(scope="module")
def spec(data, tmp_path_factory):
    spec = make_spec(tmp_path_factory.mktemp("first"), DETECTOR, [data["day1"]], [data["val"]], FIRST, epochs=24)
    spec["dataset"]["augmentation"] = {"test_random_resize": OWN_SIDE}
    spec["train"]["optim"] = {"lr": 1e-3, "lr_steps": [20]}
    return spec


@pytest.fixture(scope="module")
def first(spec):
    return train(spec)


@pytest.fixture
def copied(spec, first, tmp_path):
    """The spec, with a copy of its finished run."""
    return spec | {"results_dir": shutil.copytree(spec["results_dir"], tmp_path / "copy")}


@torch.no_grad()
def assert_files_agree(result, base=DETECTOR, earlier=()):
    """The base with the add-on files is the result's whole model."""
    parts, whole = load(base, add_ons=[*earlier, *result.add_ons]), load(result.weights)
    assert (parts.classes, parts.preprocessing) == (whole.classes, whole.preprocessing)
    assert same_classes(parts, whole, IMAGES) == whole.classes
    assert all(parts.thresholds.get(name) == whole.thresholds.get(name) for name in whole.classes[2:])


def kept(old, new):
    return same_classes(load(old), load(new.weights), IMAGES)


def test_classes_that_the_spec_names_become_one_small_file_that_loses_nothing(first):
    assert first.mode == "exact" and first.add_ons == (first.weights.with_name("triangle_ring.safetensors"),)
    assert f"Add-on: {first.add_on}" in str(first)
    assert_files_agree(first)
    assert not any("backbone" in key for key in open_checkpoint(first.weights).tensors if "branches" in key)
    assert first.add_on.stat().st_size < first.weights.stat().st_size - 0.9 * DETECTOR.stat().st_size
    assert kept(DETECTOR, first) == list(OLD_CLASSES)
    assert first.verdict.status == "kept" and first.comparison.old_outputs_identical
    assert min(change.after.ap50 for change in first.comparison.new) > 0.5
    triangle, ring = first.comparison.new
    assert ring.after.boxes < MIN_BOXES <= triangle.after.boxes
    assert (
        inspect(first.add_on).thresholds
        == {"triangle": triangle.threshold, "ring": 0.5}
        == {"triangle": 0.5, "ring": 0.5}
    )


def test_the_plan_is_stored(first):
    plan = json.loads(first.weights.with_name("plan.json").read_bytes())
    assert plan["summary"].startswith("Plan: mode exact, as it loses nothing. A new fast add-on learns triangle, ring.")
    assert (plan["format_version"], plan["mode"], plan["values"]["train.retention.mode"]) == (1, "exact", "exact")
    assert [plan[f"{kind}_classes"] for kind in ("new", "continued", "old")] == [FIRST, [], list(OLD_CLASSES)]
    assert [plan[key]["short_side"] for key in ("input_size", "training_size")] == [INPUT_SIDE, OWN_SIDE]


def test_the_specs_size_is_the_add_ons_alone_also_when_that_spec_evaluates(spec, first, data, capsys):
    assert inspect(first.weights).preprocessing == inspect(DETECTOR).preprocessing
    assert inspect(first.add_on).preprocessing.short_side == OWN_SIDE
    image = Path(data["val"]["image_dir"], "0001.jpg")
    old, new = (load(path).predict(image, 0, classes=OLD_CLASSES) for path in (DETECTOR, first.weights))
    assert old.scores.tolist() == new.scores.tolist()
    assert dino_extend.evaluate(spec).mAP == first.comparison.means()["mAP"]
    assert "input size" not in capsys.readouterr().err
    compared = dino_extend.compare(DETECTOR, first.weights, spec).comparison
    assert compared.old_outputs_identical and compared.means() == first.comparison.means()


def test_a_remaps_size_is_the_add_ons_alone(first, data, tmp_path):
    """The earlier add-on has that size already, and is still measured at it."""
    size = inspect(first.add_on).preprocessing
    start = remap(first.weights, "box", input_size=f"{size.short_side},{size.max_side}", output=tmp_path / "s.pth")
    assert f"the base keeps short side {INPUT_SIDE}" in str(start)
    result = train(make_spec(tmp_path, start.output, [scenes(tmp_path / "boxes", 4, 5, ["square"])], [data["val"]]))
    assert inspect(result.add_on).preprocessing == size
    assert inspect(result.weights).preprocessing == inspect(DETECTOR).preprocessing
    assert kept(first.weights, result) == [*OLD_CLASSES, *FIRST] and result.comparison.old_outputs_identical
    for before, after in zip(result.comparison.before, result.comparison.after, strict=True):
        assert before.scores.tolist() == after.of_classes(range(4)).scores.tolist()
    assert result.add_ons == (tmp_path / "train/box.safetensors",)
    assert_files_agree(result, earlier=[first.add_on])
    assert_files_agree(result, base=start.output)


def test_the_report_offers_to_replace_a_label_and_the_choice_is_stored_and_exported(copied, first, data, tmp_path):
    assert inspect(first.weights).replaces == inspect(first.add_on).replaces == {}
    assert 'set model.class_replaces: {"ring": ["circle"]} and run `train` again' in str(first)
    result = train(copied, ['model.class_replaces={"ring": ["circle"]}'])
    assert not changed(result.weights, first.weights)
    assert inspect(result.weights).replaces == inspect(result.add_on).replaces == {"ring": ("circle",)}
    assert_files_agree(result)
    assert result.comparison.identical_ids == {1}

    command = str(first).partition("`dino-extend remap MODEL ")[2].partition("`")[0]
    with pytest.raises(SystemExit, match="0"):
        main(["remap", str(first.weights), *shlex.split(command), "-o", str(tmp_path / "remapped.pth")])

    def circles(path):
        return sum(map(len, load(path).predict(data["val"]["image_dir"], classes="circle")))

    assert circles(first.weights) > circles(result.weights) == circles(tmp_path / "remapped.pth")
    pytest.importorskip("onnxruntime")
    exported = dino_extend.export(copied)
    assert exported.input_size == (INPUT_SIDE, INPUT_SIDE) and exported.checks.parity.ok()
    assert circles(exported.onnx_file) == circles(result.weights)
    assert dino_extend.verify(result.weights, exported.onnx_file, copied).ok


def test_more_images_train_the_add_on_on(first, data, tmp_path, capsys):
    spec = make_spec(tmp_path, DETECTOR, [data["day1"], data["day2"]], [data["val"]])
    result = train(spec, add_ons=[first.add_on])
    said = capsys.readouterr().err
    assert "The add-on for triangle, ring trains on" in said and "earlier" not in said
    assert result.mode == "exact" and [file.name for file in result.add_ons] == [first.add_on.name]
    assert inspect(result.weights).add_ons == inspect(first.weights).add_ons  # with its size
    assert kept(first.weights, result) == list(OLD_CLASSES) and result.verdict.status == "kept"
    for then, now in zip(first.comparison.new, result.comparison.new, strict=True):
        assert now.before.ap == then.after.ap and now.after.ap50 > 0.5  # more than one epoch would give from scratch
    assert_files_agree(result)


def test_a_named_class_without_boxes_stays_untrained_and_the_old_classes_are_still_kept(first, data, tmp_path):
    result = train(make_spec(tmp_path, first.weights, [data["day2"]], add_classes=["box"]))
    assert open_checkpoint(result.weights).metadata.untrained_rows == (4,)
    assert result.verdict.status == "kept" and kept(first.weights, result) == list(OLD_CLASSES)


def test_one_class_of_an_add_on_trains_on_while_a_further_class_gets_its_own(first, data, tmp_path, capsys):
    source = scenes(tmp_path / "mixed", 8, 4, ["triangle", "square"])
    spec = make_spec(tmp_path, first.weights, [source], [data["val"]], add_classes=[*FIRST, "box"])
    result = train(spec)
    assert "A new fast add-on learns box. The add-on for triangle trains on" in capsys.readouterr().err
    assert kept(first.weights, result) == [*OLD_CLASSES, "ring"] and result.comparison.old_outputs_identical
    assert [inspect(file).classes for file in result.add_ons] == [tuple(FIRST), ("box",)]
    assert_files_agree(result)
    unbroken = train(spec, ["train.num_epochs=2", f"train.results_dir={tmp_path / 'unbroken'}"])
    assert not changed(train(spec, ["train.num_epochs=2"]).weights, unbroken.weights)


def test_new_images_alone_are_checked_on_the_earlier_validation_data(first, tmp_path, capsys):
    mislabelled = scenes(tmp_path / "wrong", 8, 4, ["square"], {"square": "triangle"})
    train(make_spec(tmp_path, first.weights, [mislabelled], epochs=4), ["train.optim.lr_branch=0.01"])
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "earlier validation data" in line)
    assert f"triangle went from {100 * first.comparison.new[0].after.ap:.1f} to " in line
    assert line.startswith("Warning") and "(12 images). Train with the earlier images as well" in line


def test_an_add_on_that_was_sent_alone_needs_its_validation_data_in_the_spec(first, data, tmp_path, capsys):
    sent, gentle = shutil.copy(first.add_on, tmp_path), ["train.optim.lr=1e-9"]
    train(make_spec(tmp_path, DETECTOR, [data["day2"]], [data["day2"]]), gentle, add_ons=sent)
    assert (
        "Warning: triangle, ring trained on without the earlier images, and cannot be checked"
        in capsys.readouterr().err
    )
    train(make_spec(tmp_path, DETECTOR, [data["day2"]], [data["day2"], data["val"]]), gentle, add_ons=sent)
    said = capsys.readouterr().err
    assert said.count("AP on the earlier validation data (12 images).\n") == 2 and "cannot be checked" not in said


def test_a_rerun_with_more_images_keeps_the_earlier_result_and_reuses_the_cache(copied, first, data, monkeypatch):
    cached, passes, feature_maps = set(copied["results_dir"].glob("cache/features/*")), [], Dino.feature_maps
    monkeypatch.setattr(Dino, "feature_maps", lambda *args, **kwargs: passes.append(1) or feature_maps(*args, **kwargs))
    copied["dataset"] = copied["dataset"] | {"train_data_sources": [data["day1"], data["day2"]]}
    result = train(copied, ["train.num_epochs=2"])
    for file in (first.weights, first.add_on, first.report):
        assert (result.weights.parent / "earlier_1" / file.name).read_bytes() == file.read_bytes()
    assert result.add_on.read_bytes() != first.add_on.read_bytes()
    added = set(copied["results_dir"].glob("cache/features/*")) - cached
    assert 8 <= len(added) <= 2 * 8 and len(passes) < 32  # at most two views of each new image


def test_a_run_never_replaces_the_add_on_that_it_starts_from(copied, first):
    own = copied["results_dir"] / "train" / first.add_on.name
    with pytest.raises(DinoExtendError, match=r"is an input.*choose another folder"):
        train(copied, add_ons=own)
    assert own.read_bytes() == first.add_on.read_bytes()
