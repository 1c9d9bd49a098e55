"""The refit corrects faults that are planted in the demo's detector, whose squares stand for a new class."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from dino_extend.retention.refit import choose_images, refit

from dino_extend import DinoDataModule, load, train
from dino_extend.evaluation.metrics import score
from dino_extend.evaluation.predict import predict
from dino_extend.retention.pseudo_labels import as_labelled
from dino_extend.toy import DETECTOR, INPUT_SIDE, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.training.runs import changed

pytestmark = pytest.mark.slow

CIRCLE, SQUARE = range(2)


def toy_spec(folder, train_scenes, labelled):
    sources = {
        f"{split}_data_sources": write_scenes(folder / split, count, seed=count, labelled=labelled)
        for split, count in (("train", train_scenes), ("val", 20))
    }
    sizes = {"scales": [INPUT_SIDE], "train_random_resize": [INPUT_SIDE]}
    return {
        "results_dir": folder,
        "model": {"dn_number": 1},
        "dataset": sources | {"workers": 0, "batch_size": 8, "augmentation": sizes, "num_classes": len(labelled)},
        "train": {"pretrained_model_path": DETECTOR, "num_epochs": 1, "precision": "fp32", "num_gpus": 0},
    }


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return DinoDataModule(toy_spec(tmp_path_factory.mktemp("scenes"), 40, OLD_CLASSES)).experiment


def refitted(detector, experiment):
    detector, supervision = copy.deepcopy(detector), as_labelled(experiment.train)
    refit(detector, supervision, experiment.preprocessing, [SQUARE])
    return detector


def ap_on_other_images(detector, experiment):
    found = predict(detector, experiment.val.paths(), experiment.preprocessing)
    return [entry.ap for entry in score(experiment.val, found, OLD_CLASSES).per_class]


@torch.no_grad()
def test_a_confused_class_is_corrected_and_the_other_class_is_unchanged(experiment):
    detector = load(DETECTOR)
    for tensor in detector.head.class_head.parameters():
        tensor[SQUARE] = tensor.mean(0)
    corrected = refitted(detector, experiment)
    before, after = (ap_on_other_images(one, experiment) for one in (detector, corrected))
    assert after[SQUARE] > before[SQUARE] + 0.15
    assert after[CIRCLE] > before[CIRCLE] - 0.02
    assert torch.equal(corrected.head.class_head.weight[CIRCLE], detector.head.class_head.weight[CIRCLE])


@torch.no_grad()
def test_shifted_boxes_come_back(experiment):
    detector = load(DETECTOR)
    detector.head.decoder.box_head.layers[-1].bias[0] += 0.1
    detector.head.class_head.requires_grad_(False)
    corrected = refitted(detector, experiment)
    before, after = (ap_on_other_images(one, experiment) for one in (detector, corrected))
    assert after[SQUARE] > before[SQUARE] + 0.03
    assert torch.equal(corrected.head.class_head.weight, detector.head.class_head.weight)


def test_a_rare_class_gets_its_share_of_the_images(experiment, monkeypatch):
    monkeypatch.setattr("dino_extend.retention.refit.MAX_IMAGES", 4)
    images, rare = experiment.train, [7, 21]
    class_ids = np.full_like(images.class_ids, CIRCLE)
    class_ids[images.starts[rare]] = SQUARE
    chosen = choose_images(as_labelled(replace(images, class_ids=class_ids)), [CIRCLE, SQUARE])
    assert len(chosen) == 4 and set(rare) < set(chosen)


def test_a_run_ends_with_it_and_a_longer_run_undoes_it(tmp_path):
    spec = toy_spec(tmp_path, 16, [*OLD_CLASSES, "triangle"])

    def run(folder, *overrides):
        settings = ["train.retention.mode=distill", "dataset.val_data_sources=[]", f"results_dir={tmp_path / folder}"]
        return train(spec, [*settings, *overrides]).checkpoint

    differing = changed(run("short"), run("plain", "train.retention.refit=false"))
    inner = [key for key in differing if not any(part in key for part in ("class_", "bbox_embed", "box_head"))]
    assert differing and not inner
    assert not changed(run("short", "train.num_epochs=2"), run("unbroken", "train.num_epochs=2"))
