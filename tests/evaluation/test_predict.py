import numpy as np
import pytest
import torch

from dino_extend import DinoExtendError, load
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.predict import _batches, _Input, detect, predict
from tests.evaluation.scenes import noise_image
from tests.tao_cases import tiny_checkpoint

SMALL = Preprocessing(short_side=64)


@pytest.fixture
def model(tmp_path):
    return load(tiny_checkpoint(tmp_path / "model.pth"))


def test_a_result_depends_on_neither_neighbours_nor_batch_size_nor_workers(tmp_path, model):
    paths = [noise_image(tmp_path / f"{seed}.png", (width, 64), seed) for seed, width in enumerate([96, 96, 40])]
    for path, together in zip(paths, predict(model, paths, SMALL, count=7, batch_size=3, workers=1), strict=True):
        (alone,) = predict(model, [path], SMALL, count=7)
        assert len(alone) == 7
        np.testing.assert_equal(vars(together), vars(alone))


def test_boxes_are_in_the_pixels_of_the_original_and_inside_it(model):
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    (unit,), (large,) = detect(model, images, [(1, 1)], 60), detect(model, images, [(300, 100)], 60)
    np.testing.assert_allclose(large.boxes, unit.boxes * [300, 100, 300, 100], rtol=1e-6)
    assert 0 <= unit.boxes.min() < unit.boxes.max() <= 1
    assert (np.diff(unit.scores) <= 0).all()


def test_a_run_in_training_is_left_as_it_was(tmp_path, model):
    model.train()
    next(model.children()).eval()
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    predict(model, [noise_image(tmp_path / "a.png")], SMALL)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_unreadable_image_is_named_without_a_workers_traceback(tmp_path, model):
    (tmp_path / "bad.png").write_text("not an image")
    with pytest.raises(DinoExtendError, match=r"^\S+bad\.png is not an image"):
        predict(model, [tmp_path / "bad.png"], SMALL, workers=1)


def test_scores_that_are_not_numbers_are_an_error(model):
    with pytest.raises(DinoExtendError, match="not finite"):
        detect(model, torch.full((1, 3, 64, 64), torch.nan), [(64, 64)], 5)


def test_a_full_gpu_is_explained(tmp_path, model):
    def run_out(*_):
        raise torch.OutOfMemoryError

    model.register_forward_pre_hook(run_out)
    with pytest.raises(DinoExtendError, match="out of memory on a batch of 1 at 96 x 64"):
        predict(model, [noise_image(tmp_path / "a.png", (96, 64))], SMALL)


def test_a_gpu_batch_holds_only_neighbours_of_one_size():
    error = DinoExtendError("unreadable")
    items = [_Input(torch.zeros(3, 4, width), width, 4) for width in (4, 4, 4, 8, 8)]
    batches = _batches([*items[:4], error, items[4]], 2)
    widths = [batch if batch is error else [item.width for item in batch] for batch in batches]
    assert widths == [[4, 4], [4], [8], error, [8]]
