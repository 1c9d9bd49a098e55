"""The cache of frozen features, through exact mode."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from dino_extend import DinoDataModule, DinoModule, train
from dino_extend.data.dataset import BatchPlan, TrainingBatches
from dino_extend.models.dino.detector import Dino
from dino_extend.models.protocol import LossOptions
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.disk_cache import Cache
from dino_extend.spec import AugmentationSpec
from tests.training.runs import NO_VALIDATION, changed, write_experiment

EXACT = "train.retention.mode=exact"


@pytest.fixture
def frozen_passes(monkeypatch):
    """The size of each image that the frozen part is run on."""
    sizes, original = [], Dino.feature_maps

    def counting(detector, images, stage):
        sizes.append(tuple(images.shape[2:]))
        return original(detector, images, stage)

    monkeypatch.setattr(Dino, "feature_maps", counting)
    return sizes


@pytest.mark.parametrize("depth", ["auto", "decoder", "encoder"])
def test_cached_features_give_the_outputs_of_the_whole_model(tmp_path, depth, frozen_passes):
    data = DinoDataModule(write_experiment(tmp_path), [EXACT, f"train.retention.branch_depth={depth}"])
    detector, cache = DinoModule(data).detector.eval(), Cache(tmp_path / "cache")
    recipe, experiment = AugmentationSpec(built_in=False), data.experiment
    batches = TrainingBatches(data.make_supervision(), recipe, experiment.preprocessing, experiment.classes, 0)
    batch = batches[BatchPlan([0], seed=0)]
    expected = detector(batch.images)
    with detector.caching(FeatureCache("model", cache, None)):
        for _ in range(2):  # computed, then read
            assert all(map(torch.equal, detector(batch.images), expected))
    assert frozen_passes.count((64, 80)) == 1
    settings = data.spec.model.model_copy(update={"use_dn": False})

    def loss():
        torch.manual_seed(batch.seed)  # as a training step does, for the refiner's jitter
        return detector.loss(batch, settings, LossOptions()).total.item()

    with detector.caching(FeatureCache("model", cache, "fp32")):
        halved = loss()
    assert halved == pytest.approx(loss(), rel=0.01)


@pytest.mark.slow
def test_the_frozen_part_runs_once_per_view_and_a_full_disk_changes_no_bit(
    tmp_path, frozen_passes, monkeypatch, capsys
):
    spec, settings = write_experiment(tmp_path), [EXACT, NO_VALIDATION, "train.num_epochs=4"]
    cached = train(spec, settings)
    assert 0 < frozen_passes.count((64, 80)) <= 2 * 6

    frozen_passes.clear()
    again = train(spec, [*settings, f"train.results_dir={tmp_path / 'again'}"])
    assert (64, 80) not in frozen_passes and not changed(cached.checkpoint, again.checkpoint)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    full = train(spec, [*settings, f"results_dir={tmp_path / 'full'}"])
    assert frozen_passes.count((64, 80)) > 2 * 6 and not changed(cached.checkpoint, full.checkpoint)
    assert capsys.readouterr().err.count("is full or read-only") == 1
