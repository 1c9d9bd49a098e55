"""The release's files, and the summaries in which the release and today's code are compared."""

import contextlib
import inspect
import io
import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import dino_extend

FILES, SECOND_FILES = Path(__file__).with_name("9a38dab"), Path(__file__).with_name("94b5905")
ROOT = "@ROOT@"  # in stored text files, stands for the folder that they were written in
TEXT_SUFFIXES = (".yaml", ".json", ".csv", ".txt", ".sh")
CLASSES = ["BG", "circle", "square", "triangle"]
LATEST = "train/dino_model_latest.pth"


def unpack(folder, *later):
    """Copy the first release's files to `folder`, and `later` ones over them, as if their owner had moved them."""
    for files in (FILES, *later):
        shutil.copytree(files, folder, dirs_exist_ok=True)
    for path in folder.rglob("*"):
        if path.suffix in TEXT_SUFFIXES:
            path.write_text(path.read_text().replace(ROOT, folder.as_posix()))
    return folder


def read_json(path):
    return json.loads(Path(path).read_bytes())


def stored_images():
    """Two validation images, normalised, and a mask that pads the second."""
    paths = sorted((FILES / "data/val/images").iterdir())[:2]
    pixels = torch.tensor(np.stack([np.asarray(Image.open(path)) for path in paths])) / 255
    images = ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)
    padding_mask = torch.zeros_like(images[:, 0], dtype=torch.bool)
    padding_mask[1, :, -16:] = True
    return images.masked_fill(padding_mask[:, None], 0), padding_mask


@torch.no_grad()
def outputs_of(checkpoint, **options):
    output = dino_extend.load(checkpoint, **options)(*stored_images())
    return {"logits": output.pred_logits, "boxes": output.pred_boxes}


def run_cli(*arguments):
    """The exit status and standard output of `python -m dino_extend`, in this process."""
    printed, status = io.StringIO(), 0
    with mock.patch.object(sys, "argv", ["dino-extend", *map(str, arguments)]), contextlib.redirect_stdout(printed):
        try:
            runpy.run_module("dino_extend", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return status, printed.getvalue()


def parameters_of(function):
    """For each parameter: its name, its kind, and its default as text, or None if it is required."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def key_paths(value, prefix=""):
    """Every key of a JSON value, as in `per_class[].name`."""
    if isinstance(value, list | tuple):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}".removeprefix("."): item for key, item in value.items()}
    return set(paths).union(*(key_paths(item, path) for path, item in paths.items()))


def flatten(tree, prefix=""):
    """A spec's values, keyed as overrides are."""
    nested = tree and (isinstance(tree, dict) or (isinstance(tree, list) and isinstance(tree[0], dict)))
    if not nested:
        return {prefix.removesuffix("."): tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {path: value for key, item in items for path, value in flatten(item, f"{prefix}{key}.").items()}
