import pytest

from dino_extend import DinoDataModule
from dino_extend.retention import teacher
from dino_extend.retention.teacher import DetectionCache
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


def test_a_shared_cache_spares_the_second_pass(tmp_path, passes):
    spec, cache = write_experiment(tmp_path), DetectionCache()
    first, second = (DinoDataModule(spec, [f"train.optim.lr={lr}"], teacher_cache=cache) for lr in (0.1, 0.2))
    for data in (first, second):
        data.setup("fit")
    assert passes == [3, 6]
    assert first.make_supervision().is_pseudo.any()
    assert first.make_supervision().images.boxes.tolist() == second.make_supervision().images.boxes.tolist()
    DinoDataModule(spec).setup("fit")
    assert passes == [3, 6, 3, 6]


@pytest.mark.parametrize(
    "change", ["dataset.augmentation.test_random_resize=48", "model.num_select=5", "train.conf_threshold=0.5"]
)
def test_other_settings_miss_the_cache(tmp_path, passes, change):
    spec, cache = write_experiment(tmp_path), DetectionCache()
    for overrides in ([], [change]):
        DinoDataModule(spec, overrides, teacher_cache=cache).detect_baseline()
    assert passes == [3, 3]
