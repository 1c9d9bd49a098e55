"""The cache of frozen features, through exact mode."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from dino_extend import DinoDataModule, DinoModule, train
from dino_extend.core.batch import collate
from dino_extend.data.dataset import plain_sample
from dino_extend.models.dino.detector import Dino
from dino_extend.models.protocol import LossOptions
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.disk_cache import Cache
from tests.training.runs import NO_VALIDATION, changed, write_experiment

EXACT = "train.retention.mode=exact"


@pytest.fixture
def frozen_passes(monkeypatch):
    """The size of each image that the frozen part is run on."""
    sizes, original = [], Dino.frozen_features

    def counting(detector, image, depth):
        sizes.append(tuple(image.shape[1:]))
        return original(detector, image, depth)

    monkeypatch.setattr(Dino, "frozen_features", counting)
    return sizes


@pytest.mark.parametrize("depth", ["decoder", "encoder"])
def test_cached_features_give_the_outputs_of_the_whole_model(tmp_path, depth):
    data = DinoDataModule(write_experiment(tmp_path), [EXACT, f"train.retention.branch_depth={depth}"])
    detector = DinoModule(data).detector.eval()
    features = FeatureCache(detector, depth, "model", Cache(tmp_path / "cache"))
    batch = collate([plain_sample(data.make_supervision(), 0, data.experiment.preprocessing)])
    for _ in range(2):  # computed, then read
        exactly = features.of_batch(batch.images, None, torch.float32)
        assert all(map(torch.equal, detector.forward_from(batch.images, exactly), detector(batch.images)))
    settings = data.spec.model.model_copy(update={"use_dn": False})
    halved = detector.loss(batch, settings, LossOptions(), features.of_batch(batch.images, None)).total
    assert halved.item() == pytest.approx(detector.loss(batch, settings, LossOptions()).total.item(), rel=0.01)


@pytest.mark.slow
def test_the_frozen_part_runs_once_per_view_and_a_full_disk_changes_no_bit(
    tmp_path, frozen_passes, monkeypatch, capsys
):
    spec, settings = write_experiment(tmp_path), [EXACT, NO_VALIDATION, "train.num_epochs=4"]
    cached = train(spec, settings)
    assert frozen_passes.count((64, 80)) <= 2 * 6
    assert "The frozen features take about" in capsys.readouterr().err

    frozen_passes.clear()
    again = train(spec, [*settings, f"train.results_dir={tmp_path / 'again'}"])
    assert (64, 80) not in frozen_passes and not changed(cached.checkpoint, again.checkpoint)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    full = train(spec, [*settings, f"results_dir={tmp_path / 'full'}"])
    assert frozen_passes.count((64, 80)) > 2 * 6 and not changed(cached.checkpoint, full.checkpoint)
    assert capsys.readouterr().err.count("is full or read-only") == 1
