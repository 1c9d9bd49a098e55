"""Two detectors in one."""

import pytest
import torch

from dino_extend import DinoExtendError, combine, inspect, load, remap, train
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import outputs_of_class, same_classes, with_add_on
from tests.training.runs import images

IMAGES = images()


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """It calls circles rings, and has squares too."""
    path = tmp_path_factory.mktemp("other") / "other.pth"
    remap(DETECTOR, rename_class={"circle": "ring"}, output=path)
    return path


def test_each_model_keeps_its_outputs_and_the_base_keeps_shared_classes(other, tmp_path, capsys):
    both = load(combine(DETECTOR, [other], output=tmp_path / "both.pth").weights)
    assert both.classes == [*OLD_CLASSES, "ring"]
    assert "Both models have square" in capsys.readouterr().err
    assert same_classes(load(DETECTOR), both, IMAGES) == list(OLD_CLASSES)
    expected = outputs_of_class(load(other), "ring", IMAGES)
    torch.testing.assert_close(outputs_of_class(both, "ring", IMAGES), expected, atol=1e-3, rtol=0)
    assert "the detector" in str(inspect(tmp_path / "both.pth"))


@pytest.mark.slow
def test_a_detector_of_another_family_runs_at_its_own_size_and_normalisation(tmp_path):
    from benchmarks.families import write_random_model

    folder = write_random_model("detr", tmp_path / "detr")
    remap(folder, rename_class={"circle": "ring"}, output=tmp_path / "other", input_size="96x96")
    image = next(iter(sorted((tmp_path / write_scenes(tmp_path / "s", 1, seed=0)["image_dir"]).iterdir())))
    found = [
        model.predict(image, threshold=0, classes=["ring"])
        for model in (load(tmp_path / "other"), load(DETECTOR, add_ons=tmp_path / "other"))
    ]
    assert len(found[0].scores) == len(found[1].scores) > 0
    assert found[1].scores == pytest.approx(found[0].scores, abs=0.02)


def test_of_a_model_with_the_same_classes_only_the_add_ons_are_taken(tmp_path):
    save_checkpoint(with_add_on(open_checkpoint(DETECTOR), "triangle"), tmp_path / "extended.pth")
    both = open_checkpoint(combine(DETECTOR, tmp_path / "extended.pth", output=tmp_path / "both.pth").weights)
    assert both.fingerprint == open_checkpoint(tmp_path / "extended.pth").fingerprint


def test_a_model_with_no_other_class_is_refused():
    with pytest.raises(DinoExtendError, match="has every class of"):
        load(DETECTOR, add_ons=DETECTOR)


@pytest.mark.slow
def test_a_further_class_leaves_both_as_they_are(other, tmp_path):
    start = combine(DETECTOR, other, output=tmp_path / "both.pth").weights
    scenes = write_scenes(tmp_path / "scenes", 4, seed=0, labelled=["triangle"])
    spec = {
        "results_dir": tmp_path,
        "model": {"add_classes": ["triangle"]},
        "dataset": {"train_data_sources": scenes, "workers": 0},
        "train": {"pretrained_model_path": start, "num_epochs": 1, "num_gpus": 0},
    }
    result = train(spec)
    assert same_classes(load(start), load(result.weights), IMAGES) == [*OLD_CLASSES, "ring"]
    assert result.verdict.status == "kept"
