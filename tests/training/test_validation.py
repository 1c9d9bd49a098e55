"""What a validation pass stores, given made-up detections of circles (an old class) and triangles (a new one)."""

import numpy as np
import pytest
import torch

from dino_extend import DinoDataModule, DinoModule, load
from dino_extend.checkpoint.add_on_file import save_add_on
from dino_extend.checkpoint.store import save_checkpoint
from dino_extend.toy import NEW_CLASS
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import outputs_of_class, same_classes
from tests.evaluation.scenes import found, with_thresholds
from tests.training.runs import images

STORED = {"circle": 0.43, "square": 0.44}
CIRCLE, TRIANGLE = 0, 2
NOTHING_THERE = (0, 0, 3, 3)
MIDDLE = 0.048  # in logits, of the scores 0.2 and 0.01


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validation")
    sources = {
        name: write_scenes(folder / name, count, seed=seed, labelled=["circle", NEW_CLASS])
        for seed, (name, count) in enumerate([("train", 3), ("enough", 16), ("few", 2)])
    }
    return sources | {"start": with_thresholds(folder / "start.pth", STORED), "results": folder / "results"}


def new_module(files, val, mode):
    spec = {
        "results_dir": files["results"],
        "model": {"add_classes": [NEW_CLASS]},
        "dataset": {"train_data_sources": files["train"], "val_data_sources": files[val], "workers": 0},
        "train": {"pretrained_model_path": files["start"], "num_gpus": 0, "retention": {"mode": mode}},
    }
    return DinoModule(DinoDataModule(spec))


def validate(module):
    """Every object scores 0.2, and a false positive of each class 0.01."""
    val, false = module.data.experiment.val, [(each, NOTHING_THERE, 0.01) for each in (CIRCLE, TRIANGLE)]
    for index in range(len(val)):
        objects = zip(val.class_ids[val.span(index)], val.boxes[val.span(index)], strict=True)
        module.validation.add(index, found(*false, *((class_id, box, 0.2) for class_id, box in objects)))
    module.validation.score_pass(1, 1, module.detector)
    return module.to_checkpoint()


@pytest.mark.parametrize("mode", ["distill", "exact"])
def test_a_few_boxes_change_no_threshold_and_calibrate_nothing(files, mode):
    module = new_module(files, "few", mode)
    metadata = validate(module).metadata
    assert module.data.experiment.val.box_counts()[[CIRCLE, TRIANGLE]].all()
    assert metadata.thresholds == STORED | {"triangle": 0.5} and not any(config.offsets for config in metadata.add_ons)


def test_enough_boxes_move_the_thresholds_of_a_network_that_trains(files):
    thresholds = validate(new_module(files, "enough", "distill")).metadata.thresholds
    assert thresholds == pytest.approx(STORED | {"circle": MIDDLE, NEW_CLASS: MIDDLE}, rel=0.05)


def test_an_add_on_is_calibrated_to_a_half_in_each_file_and_the_base_keeps_its_thresholds(files, tmp_path):
    module = new_module(files, "enough", "exact")
    save_checkpoint(module.to_checkpoint(), tmp_path / "raw.pth")
    calibrated = validate(module)
    (config,) = calibrated.metadata.add_ons
    assert calibrated.metadata.thresholds == STORED | {NEW_CLASS: 0.5}
    assert config.offsets == pytest.approx([np.log(1 / MIDDLE - 1)], abs=0.06)

    save_checkpoint(calibrated, tmp_path / "whole.pth")
    save_add_on(calibrated, config.name, tmp_path / "alone.safetensors")
    raw = load(tmp_path / "raw.pth")
    expected = outputs_of_class(raw, NEW_CLASS, images())[0] + config.offsets[0]
    for model in (load(tmp_path / "whole.pth"), load(files["start"], add_ons=tmp_path / "alone.safetensors")):
        torch.testing.assert_close(outputs_of_class(model, NEW_CLASS, images())[0], expected)
        assert same_classes(raw, model, images()) == list(STORED) and model.thresholds[NEW_CLASS] == 0.5
