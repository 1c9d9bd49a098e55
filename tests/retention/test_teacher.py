from itertools import islice
from pathlib import Path

import pytest
import torch

from dino_extend import DinoDataModule
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.evaluation.metrics import best_overlap
from dino_extend.retention import teacher
from dino_extend.retention.disk_cache import Cache
from dino_extend.spec import Spec
from dino_extend.toy import DETECTOR
from dino_extend.toy.scenes import SCENE_SIDE, write_scenes
from tests.datasets import write_image
from tests.training.runs import write_experiment


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each pass of the teacher."""
    counts, predict_each = [], teacher.predict_each

    def counting(model, paths, *arguments, **options):
        counts.append(len(paths))
        return predict_each(model, paths, *arguments, **options)

    monkeypatch.setattr(teacher, "predict_each", counting)
    return counts


def test_a_rerun_with_other_learning_rates_repeats_no_pass(tmp_path, passes):
    spec = write_experiment(tmp_path)
    first, second = (DinoDataModule(spec, [f"train.optim.lr={lr}"]) for lr in (0.1, 0.2))
    for data in (first, second):
        data.setup("fit")
    assert passes == [3, 6, 6]  # validation, training, and the second view
    assert first.make_supervision().is_pseudo.any()
    assert first.make_supervision().images.boxes.tolist() == second.make_supervision().images.boxes.tolist()


@pytest.mark.parametrize(
    "change", ["dataset.augmentation.test_random_resize=48", "model.num_select=5", "train.conf_threshold=0.5"]
)
def test_other_settings_miss_the_cache(tmp_path, passes, change):
    spec = write_experiment(tmp_path)
    for overrides in ([], [change]):
        DinoDataModule(spec, overrides).detect_baseline()
    assert passes == [3, 3]


def test_the_cache_follows_an_images_content_and_not_its_name(tmp_path, passes):
    spec, images = write_experiment(tmp_path), tmp_path / "val/images"
    before = DinoDataModule(spec).detect_baseline()
    (images / "v1.jpg").rename(images / "other.jpg")
    (images / "v2.jpg").rename(images / "v1.jpg")
    write_image(tmp_path / "new.jpg").rename(images / "v2.jpg")
    after = DinoDataModule(spec).detect_baseline()
    assert passes == [3, 1]
    assert after[0].scores.tolist() == before[1].scores.tolist() != before[0].scores.tolist()


def test_an_interrupted_pass_goes_on(tmp_path, passes, monkeypatch):
    spec, whole = write_experiment(tmp_path), teacher.predict_each

    def interrupted(*arguments, **options):
        yield from islice(whole(*arguments, **options), 2)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(teacher, "predict_each", interrupted)
        DinoDataModule(spec).detect_baseline()
    assert all(len(found) for found in DinoDataModule(spec).detect_baseline())
    assert passes == [3, 1]


def test_a_damaged_entry_is_computed_again(tmp_path, passes):
    spec = write_experiment(tmp_path)
    before = DinoDataModule(spec).detect_baseline()
    next((tmp_path / "results/cache/detections").iterdir()).write_bytes(b"cut short")
    after = DinoDataModule(spec).detect_baseline()
    assert passes == [3, 1]
    assert [found.boxes.tolist() for found in after] == [found.boxes.tolist() for found in before]


def test_the_second_view_finds_the_objects_where_the_first_does(tmp_path):
    images = Path(write_scenes(tmp_path, 1, seed=1)["image_dir"])
    checkpoint = open_checkpoint(DETECTOR)
    toy = teacher.Teacher(checkpoint, Spec(), checkpoint.metadata.preprocessing, torch.device("cpu"), Cache(None))
    (first,) = toy.detect([images / "0001.jpg"], 10, 0.5, "")
    (second,) = toy.detect_again([images / "0001.jpg"], [SCENE_SIDE], 10, 0.1)
    assert len(first) and best_overlap(first.boxes, second.boxes).min() > 0.7
