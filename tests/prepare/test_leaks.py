import json

import numpy as np
import pytest
from PIL import ImageOps

from dino_extend import compare, evaluate, validate
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.data.image_set import Coverage
from dino_extend.prepare import prepare_evaluation, prepare_training
from dino_extend.prepare.evaluation import without_leaks
from dino_extend.spec import load_spec
from tests.datasets import OLD, clip, coco, found, make_spec, one_box_each, photo, prepare, save_images, write_coco


def labelled(folder, *images):
    """Every source numbers its files alike."""
    save_images(folder / "images", {f"p{number}.jpg": image for number, image in enumerate(images, 1)})
    return write_coco(folder, coco(OLD, one_box_each(*["Bag"] * len(images))))


def replay_of(folder, images, **keys):
    save_images(folder, images)
    return {"replay_sources": [{"image_dir": str(folder)}], **keys}


def names(paths):
    return [path.name for path in paths]


@pytest.fixture
def train(tmp_path):
    return labelled(tmp_path / "train", photo(0), photo(1))


@pytest.fixture
def leaky(tmp_path):
    return labelled(tmp_path / "leaky", photo(2), ImageOps.mirror(photo(0)), photo(3))


def test_copies_of_training_and_replay_images_are_left_out_of_validation(named, tmp_path, train, leaky):
    retention = replay_of(tmp_path / "replay", {"r.png": photo(3, (200, 160))})
    experiment = prepare(named, train, val_data_sources=leaky, retention=retention)
    assert (names(experiment.val.paths()), names(experiment.leaked)) == (["p1.jpg"], ["p2.jpg", "p3.jpg"])
    warning = found(experiment.report, "warning")["train_val_overlap"]
    assert "2 images" in warning and "r.png" in warning and not experiment.measures_seen


def test_validation_that_is_all_leaks_stays_and_is_marked(named, train):
    experiment = prepare(named, train, val_data_sources=train)
    assert (len(experiment.val), experiment.leaked, experiment.measures_seen) == (2, [], True)
    assert "nothing of unseen images" in found(experiment.report, "warning")["train_val_overlap"]


def test_validate_compares_the_test_set_with_both_others(named, tmp_path, train, leaky):
    val = labelled(tmp_path / "val", photo(3), photo(4))
    warnings = found(validate(make_spec(named, train, val_data_sources=val, test_data_sources=leaky)), "warning")
    assert "leaky/images/p2.jpg" in warnings["train_test_overlap"]
    assert "leaky/images/p3.jpg" in warnings["val_test_overlap"]
    assert not found(validate(make_spec(named, train, val_data_sources=val, test_data_sources=val)), "warning")


def test_evaluate_and_compare_leave_leaks_out(named, tmp_path, train, leaky):
    spec = make_spec(named, train, test_data_sources=leaky, workers=0) | {"results_dir": str(tmp_path / "results")}
    result = evaluate(spec, [f"evaluate.checkpoint={named}", "evaluate.conf_threshold=0"])
    assert {entry["image_id"] for entry in json.loads(result.detections_file.read_text())} == {1, 3}
    assert names(compare(named, named, spec).comparison.images.paths()) == ["p1.jpg", "p3.jpg"]


def test_a_training_source_is_measured_whole_and_an_absent_one_stops_nothing(named, tmp_path, train, leaky):
    def measured(trained, *tested):
        spec = load_spec(make_spec(named, trained, test_data_sources=list(tested)))
        data = without_leaks(prepare_evaluation(spec, open_checkpoint(named), spec.dataset.test_data_sources), spec)
        return len(data.images), names(data.leaked), data.measures_seen

    assert measured(train, train, leaky) == (4, ["p2.jpg"], True)
    assert measured(train | {"json_file": str(tmp_path / "gone.json")}, leaky) == (3, [], False)


def test_held_out_replay_never_holds_a_training_image_or_a_copy_of_one(named, tmp_path, train):
    images = {f"{name}{seed}.png": photo(seed) for seed in range(6) for name in "ab"}
    experiment = prepare(named, train, retention=replay_of(tmp_path / "replay", images, replay_holdout=0.9))
    assert sorted(int(path.stem[1]) for path in experiment.held_out.paths()) == [2, 2, 3, 3, 4, 4, 5, 5]
    assert len(experiment.train) == 6


def test_held_out_replay_frames_are_a_stretch_of_their_clip(named, tmp_path, train):
    retention = replay_of(tmp_path / "replay", {f"{number:02}.png": frame for number, frame in enumerate(clip(5, 30))})
    experiment = prepare(named, train, retention=retention)
    held = [int(path.stem) for path in experiment.held_out.paths()]
    trained = [int(path.stem) for path in experiment.train.paths()[2:]]
    assert held == list(range(held[0], held[0] + 6))
    assert min(abs(one - other) for one in trained for other in held) > 1


@pytest.mark.parametrize(("images", "as_released"), [(list(map(photo, range(5, 25))), False), (clip(5, 20), True)])
def test_a_released_run_keeps_its_replay_images(named, tmp_path, train, images, as_released):
    retention = replay_of(tmp_path / "replay", {f"{number:02}.png": image for number, image in enumerate(images)})
    experiment = prepare_training(load_spec(make_spec(named, train, retention=retention)), as_released=as_released)
    trained = [int(path.stem) for path in experiment.train.paths()[2:]]
    assert trained == sorted(np.random.default_rng(0).permutation(20)[4:])


def test_a_listed_split_is_labelled_for_the_classes_of_its_whole_file(named, tmp_path):
    source = write_coco(tmp_path, coco(OLD, [*one_box_each("Bag", "Face"), []]))
    (tmp_path / "val.txt").write_text("p3.jpg")
    lists = {key: source | {key: str(tmp_path / "val.txt")} for key in ("exclude_list", "image_list")}
    experiment = prepare(named, lists["exclude_list"], val_data_sources=lists["image_list"])
    assert experiment.val.coverage[0, 1:].tolist() == [Coverage.UNLABELLED, Coverage.COMPLETE, Coverage.COMPLETE]
