"""The user's transforms, from the spec to the batches."""

import multiprocessing
import sys
from types import ModuleType

import pytest
import torch
from torch.utils.data import DataLoader

from dino_extend import DinoDataModule, evaluate, load, load_spec, train, validate
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.dataset import BatchPlan
from dino_extend.data.images import open_image
from tests.data.transforms.factories import album, mine, patches, vision
from tests.datasets import found
from tests.training.runs import NO_VALIDATION, latest

OFF = "train.retention.mode=off"


def with_transforms(spec, *entries, overrides=(), **keys):
    values = load_spec(spec, [NO_VALIDATION, *overrides]).model_dump(mode="json", exclude_unset=True)
    values["dataset"]["augmentation"] |= {"transforms": list(entries), **keys}
    return values


def epoch(loader, number=0, **options):
    loader.sampler.set_epoch(number)
    return list(DataLoader(loader.dataset, None, sampler=loader.sampler, **options))


def are_equal(first, second):
    return all(
        torch.equal(one.images, other.images) and torch.equal(one.targets.objects.boxes, other.targets.objects.boxes)
        for one, other in zip(first, second, strict=True)
    )


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_make_the_same_batches(spec, start):
    pytest.importorskip("albumentations")
    entries = album("RandomResizedCrop", size=[64, 80]), vision("ColorJitter", hue=0.3), mine("patches")
    loader = DinoDataModule(with_transforms(spec, *entries, overrides=[OFF])).train_dataloader()
    workers = 2 if start == "fork" else 1
    assert are_equal(epoch(loader), epoch(loader, num_workers=workers, multiprocessing_context=start))


def test_each_image_and_epoch_draws_anew(spec):
    loader = DinoDataModule(with_transforms(spec, mine("patches"), overrides=[OFF], built_in=False)).train_dataloader()
    corners = [tuple(image[0, 5, 8:48:16].tolist()) for n in (0, 1) for b in epoch(loader, n) for image in b.images]
    assert len(set(corners)) == 12


def test_a_transform_that_does_nothing_changes_no_bit(spec):
    plain, passed = (DinoDataModule(with_transforms(spec, *entries)) for entries in ([], [vision("Identity")]))
    first, second = epoch(plain.train_dataloader()), epoch(passed.train_dataloader())
    assert are_equal(first, second)
    assert all(
        torch.equal(a.targets.objects.scores, b.targets.objects.scores) for a, b in zip(first, second, strict=True)
    )


def test_without_the_recipe_images_are_as_in_evaluation(spec):
    data = DinoDataModule(with_transforms(spec, overrides=[OFF], built_in=False))
    for batch in epoch(data.train_dataloader()):
        for image, path in zip(batch.images, batch.paths, strict=True):
            assert torch.equal(image, data.experiment.preprocessing(open_image(path)))


@pytest.mark.parametrize(
    ("overrides", "minimum", "maximum"),
    [
        ([], 10, 30),
        (["train.retention.mode=exact", "train.retention.cached_views=0"], 10, 30),
        ([OFF], 0, 0),
        (["dataset.augmentation.plain_share=0"], 0, 0),
        ([OFF, "dataset.augmentation.plain_share=1"], 40, 40),
    ],
)
def test_a_share_of_whole_batches_is_as_in_evaluation(spec, overrides, minimum, maximum):
    data = DinoDataModule(with_transforms(spec, overrides=overrides, horizontal_flip_prob=1))
    batches, in_use = data.train_dataloader().dataset, data.experiment.preprocessing
    plain = [
        {torch.equal(image, in_use(open_image(path))) for image, path in zip(batch.images, batch.paths, strict=True)}
        for batch in (batches[BatchPlan([0, 1], seed)] for seed in range(40))
    ]
    assert {True, False} not in plain
    assert minimum <= plain.count({True}) <= maximum


def test_a_mistake_is_found_before_training(spec):
    broken = with_transforms(spec, vision("RandomCrop", size=90))
    assert (
        "transforms.0 (torchvision.transforms.v2.RandomCrop) failed" in found(validate(broken), "error")["transforms"]
    )
    with pytest.raises(DinoExtendError, match="RandomCrop"):
        train(broken)


def test_an_unseeded_generator_is_reported(spec):
    assert "transforms_not_repeatable" in found(validate(with_transforms(spec, mine("own_generator"))), "warning")
    assert "transforms_not_repeatable" not in found(validate(with_transforms(spec, mine("patches"))), "warning")


def test_a_failure_in_a_worker_arrives_without_a_traceback(spec, monkeypatch):
    monkeypatch.setattr("dino_extend.prepare.training.try_transforms", lambda *_: None)
    with pytest.raises(DinoExtendError, match=r"transforms\.0 .* KeyError: 'masks' .* The image was") as raised:
        train(with_transforms(spec, mine("faulty", fault="raises"), overrides=[OFF, "dataset.workers=1"]))
    assert "Traceback" not in str(raised.value) and "cannot be read" not in str(raised.value)


@pytest.mark.parametrize(("start", "workers"), [("fork", 1), ("spawn", 0)])
def test_a_notebooks_factory_runs_in_workers_where_it_can(spec, monkeypatch, capsys, start, workers):
    notebook = ModuleType("__main__")
    notebook.make = patches
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: start)
    data = DinoDataModule(with_transforms(spec, {"_target_": "__main__:make"}, overrides=[OFF, "dataset.workers=1"]))
    loader = data.train_dataloader()
    assert loader.num_workers == workers and [len(batch.paths) for batch in loader] == [2, 2, 2]
    assert ("move that code to a file" in capsys.readouterr().err) == (not workers)


@pytest.mark.slow
def test_a_trained_model_does_not_need_the_transforms(spec, capsys):
    file = spec.with_name("mine.py")
    file.write_text("def make():\n    return lambda image, target: (image, target)\n")
    train(with_transforms(spec, {"_target_": f"{file}:make"}))
    file.write_text("raise RuntimeError('imported')")

    values = with_transforms(spec, {"_target_": f"{file}:make"})
    values["dataset"]["test_data_sources"] = values["dataset"]["train_data_sources"]
    evaluate(values, [f"evaluate.checkpoint={latest(spec)}"])
    load(latest(spec))

    train(with_transforms(spec, vision("ColorJitter", hue=0.1), overrides=["train.num_epochs=2"]))
    assert "goes on with changed settings: dataset.augmentation.transforms was" in capsys.readouterr().err
