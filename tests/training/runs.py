"""A tiny experiment to train on, and ways to look at what a run leaves."""

import json
import multiprocessing

import torch
import yaml

from dino_extend.checkpoint.store import open_checkpoint
from tests.datasets import BAT, BOX, OLD, coco, make_spec, one_box_each, write_coco
from tests.tao_cases import tiny_checkpoint

CLASSES = [*OLD, BAT]
SMALL_IMAGES = {
    "scales": [56, 64],
    "train_random_resize": [64],
    "train_random_crop_min": 48,
    "train_random_crop_max": 64,
    "random_resize_max_size": 96,
    "test_random_resize": 64,
}
NO_AUGMENTATION = [
    f"dataset.augmentation.{setting}"
    for setting in ("scales=[64]", "horizontal_flip_prob=0", "train_random_crop_min=99", "train_random_crop_max=99")
]
NO_DETECTOR = [
    "train.pretrained_model_path=null",
    *(f"model.{size}" for size in ("hidden_dim=64", "dim_feedforward=64", "enc_layers=1", "dec_layers=1")),
    "model.num_queries=20",
]
NO_VALIDATION = "dataset.val_data_sources=[]"


def face_detector(path):
    """A tiny checkpoint that detects faces everywhere, so that distill has pseudo-labels to add."""
    contents = torch.load(tiny_checkpoint(path, OLD))
    for key, bias in contents["state_dict"].items():
        if "class_embed" in key and key.endswith("bias"):
            bias[OLD.index("Face")] = 1.0
    torch.save(contents, path)
    return path


def write_experiment(folder, boxes=None):
    """Returns the spec's file: one epoch of three steps, which adds BAT to base.pth."""
    boxes = boxes or [[(BAT, [5 * n, 10, 30, 40])] + [("Person", BOX)] * (n % 2) for n in range(6)]
    train = write_coco(folder / "train", coco(CLASSES, boxes))
    val = write_coco(folder / "val", coco(CLASSES, one_box_each(BAT, "Person", "Face"), "v"))
    spec = make_spec(face_detector(folder / "base.pth"), train, val_data_sources=[val], num_classes=len(CLASSES))
    spec["train"]["retention"] = {"mode": "distill"}
    spec["dataset"] |= {"batch_size": 2, "workers": 0, "augmentation": SMALL_IMAGES}
    spec["train"] |= {"num_epochs": 1, "precision": "fp32", "num_gpus": 0}
    path = folder / "spec.yaml"
    path.write_text(yaml.safe_dump(spec | {"results_dir": str(folder / "results")}))
    return path


def output(spec):
    return spec.parent / "results" / "train"


def latest(spec):
    return output(spec) / "dino_model_latest.pth"


def saved_step(path):
    return torch.load(path, weights_only=True)["global_step"]


def statuses(spec):
    return [json.loads(line) for line in (output(spec) / "status.json").read_text().splitlines()]


def weights(path):
    return open_checkpoint(path).tensors


def changed(first, second):
    """The keys, of those in both files, whose tensors differ in any bit."""
    first, second = weights(first), weights(second)
    return [key for key in first if key in second and not torch.equal(first[key], second[key])]


def validation_scores(comparison):
    """Of every detection, before and after, image by image. A tiny model's AP is 0 whatever goes wrong."""
    return [found.scores.tolist() for found in (*comparison.before, *comparison.after)]


def images(size=64):
    return torch.randn(2, 3, size, size + 16, generator=torch.Generator().manual_seed(0))


def processes():
    """A multiprocessing context whose processes start with everything imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dino_extend.commands.train", "torch._dynamo", "torch.utils.tensorboard"])
    return context
