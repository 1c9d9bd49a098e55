"""The thresholds that the report suggests are stored with the weights."""

import pytest

import dino_extend
from dino_extend.toy import INPUT_SIDE, NEW_CLASS
from dino_extend.toy.scenes import write_scenes
from tests.evaluation.scenes import with_thresholds
from tests.videos import grey_video

pytestmark = pytest.mark.slow
START = {"circle": 0.001, "square": 0.002}


@pytest.fixture
def spec(tmp_path, monkeypatch):
    """The validation images have no labels for squares."""
    monkeypatch.chdir(tmp_path)
    scenes = write_scenes(tmp_path / "scenes", 16, seed=1, labelled=["circle", NEW_CLASS])
    start = dino_extend.remap(with_thresholds(tmp_path / "toy.pth", START), NEW_CLASS).output
    sizes = {"scales": [INPUT_SIDE], "train_random_resize": [INPUT_SIDE]}
    return {
        "dataset": {"train_data_sources": scenes, "val_data_sources": scenes, "workers": 0, "augmentation": sizes},
        "model": {"dn_number": 1},
        "train": {"pretrained_model_path": start, "num_epochs": 1, "precision": "fp32", "retention": {"mode": "off"}},
    }


def suggested(result):
    return {change.name: change.threshold for change in result.comparison.changes if change.threshold is not None}


@pytest.mark.parametrize("interval", [1, 2])
def test_every_file_has_the_reports_thresholds_and_the_old_ones_that_it_lacks(spec, interval):
    result = dino_extend.train(spec, [f"train.validation_interval={interval}"])
    assert "circle" in suggested(result) and "square" not in suggested(result)
    files = list(result.checkpoint.parent.glob("*.pth"))
    assert [dino_extend.inspect(file).thresholds for file in files] == [
        START | {NEW_CLASS: 0.5} | suggested(result)
    ] * 4
    assert f"suggested threshold {suggested(result)['circle']:.3f}" in str(dino_extend.inspect(result.checkpoint))


def test_a_transformers_folder_has_them(spec, tmp_path):
    pytest.importorskip("transformers")
    from benchmarks.families import write_random_model

    old = with_thresholds(tmp_path / "old", START, write_random_model("deformable_detr", tmp_path / "random"))
    start = dino_extend.remap(old, NEW_CLASS).output
    result = dino_extend.train(spec, [f"train.pretrained_model_path={start}", "train.validation_interval=2"])
    assert dino_extend.load(result.model_folder).thresholds == START | {NEW_CLASS: 0.5} | suggested(result)


def test_a_run_that_replays_a_video_and_has_no_validation_keeps_the_old_ones(spec, tmp_path):
    replay = f"train.retention.replay_sources=[{{image_dir: {grey_video(tmp_path / 'clip.mp4', 25)}}}]"
    result = dino_extend.train(spec, [replay, "dataset.val_data_sources=[]", "train.retention.mode=distill"])
    assert len(list((tmp_path / "results/cache").rglob("*.jpg"))) == 5
    assert result.held_out is not None
    assert dino_extend.load(result.checkpoint).thresholds == START
