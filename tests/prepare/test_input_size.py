import pytest

from dino_extend import DinoDataModule, DinoModule, remap, validate
from dino_extend.checkpoint.stored_size import stored_size
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.toy import INPUT_SIDE, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.datasets import coco, found, one_box_each, write_coco
from tests.sizes import toy_storing

OWN = Preprocessing(short_side=INPUT_SIDE)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 6, seed=0, labelled=OLD_CLASSES)


def said(checkpoint, source, *overrides, **augmentation):
    dataset = {"train_data_sources": [source], "augmentation": augmentation}
    report = validate({"dataset": dataset, "train": {"pretrained_model_path": str(checkpoint)}}, overrides)
    texts = found(report, "warning") | found(report, "note")
    return {kind: text for kind, text in texts.items() if kind.startswith("input_size")}


def test_only_a_size_that_changes_the_inputs_is_a_finding(scenes, tmp_path):
    toy = toy_storing(tmp_path / "toy.pth", OWN)
    assert said(toy, scenes, test_random_resize=64, random_resize_max_size=100, scales=[64]) == {}
    [(kind, text)] = said(toy, scenes, test_random_resize=96).items()
    assert kind == "input_size_changed" and "short side 96" in text and "toy.pth was trained at (short side 64" in text


def test_the_training_scales_follow_a_stored_size_unless_the_spec_has_its_own(scenes, tmp_path):
    train = {"pretrained_model_path": str(toy_storing(tmp_path / "toy.pth", OWN))}
    spec = {"dataset": {"train_data_sources": [scenes]}, "train": train, "results_dir": str(tmp_path)}
    data = DinoDataModule(spec)
    assert data.spec.dataset.augmentation.scales == data.plan.values["dataset.augmentation.scales"] == [55, 60, 64, 68]
    assert all(40 < min(batch.images.shape[2:]) <= 68 for batch in data.first_batches(6))
    assert DinoDataModule(spec, ["dataset.augmentation.scales=[96]"]).spec.dataset.augmentation.scales == [96]
    resumed = DinoDataModule(spec, pinned={"train.retention.mode": "distill"})  # from before they did
    assert max(resumed.spec.dataset.augmentation.scales) == 800


def test_a_size_that_hurts_a_file_without_one_is_named_with_a_better(scenes, tmp_path):
    toy = toy_storing(tmp_path / "toy.pth")
    assert "test_random_resize: 64" in said(toy, scenes, test_random_resize=192)["input_size_hurts"]
    assert said(toy, scenes, test_random_resize=64) == {}


@pytest.mark.slow
def test_the_default_that_remap_fills_in_is_still_a_guess(named, tmp_path):
    source = write_coco(tmp_path, coco(["Bat"], one_box_each("Bat")))
    remap(named, "Bat")
    assert "cannot tell" in said(named, source)["input_size_guessed"]
    remap(named, "Bat", input_size=800)
    assert said(named, source) == {}


@pytest.mark.slow
def test_a_new_run_takes_the_probes_size_and_a_stored_one_keeps_its_guess(scenes, tmp_path):
    train = {"pretrained_model_path": str(toy_storing(tmp_path / "toy.pth"))}
    spec = {"dataset": {"train_data_sources": [scenes]}, "train": train, "results_dir": str(tmp_path)}
    data = DinoDataModule(spec)
    assert data.experiment.preprocessing.short_side == 64 and max(data.spec.dataset.augmentation.scales) < 80
    assert stored_size(DinoModule(data).to_checkpoint()).short_side == 64

    assert data.follow({"train.retention.mode": "distill"})  # all that a run of the first release stored
    assert (data.experiment.preprocessing.short_side, data.experiment.baseline_preprocessing.short_side) == (800, 64)
    assert stored_size(DinoModule(data).to_checkpoint()) is None
