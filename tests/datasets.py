"""Small data sets and specs, written to a temporary folder."""

import json

import numpy as np
from PIL import Image

from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import add_classes
from dino_extend.core.findings import Findings
from dino_extend.data.source import load_source
from dino_extend.prepare import prepare_training
from dino_extend.spec import DataSource, load_spec

OLD = ["BG", "Person", "Face", "Bag"]
BAT = "Baseball bat"
SIZE = (100, 80)
BOX = [10, 20, 30, 40]
CORNERS = [10, 20, 40, 60]


def write_image(path, size=SIZE, mode="RGB", **options):
    """Noise that differs from path to path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(path.name.encode())).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(path, **options)
    return path


def photo(seed, size=SIZE):
    """Smooth patches of colour, which survive resizing as a photo does."""
    patches = np.random.default_rng(seed).integers(20, 200, (8, 10, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


def clip(seed, count):
    """The frames of a slow pan."""
    patches = np.random.default_rng(seed).integers(20, 200, (8, 11 + count // 5, 3), dtype=np.uint8)
    scene = Image.fromarray(patches).resize((10 * patches.shape[1], SIZE[1]), Image.Resampling.BICUBIC)
    return [scene.crop((2 * number, 0, 2 * number + SIZE[0], SIZE[1])) for number in range(count)]


def save_images(folder, images):
    """Write {relative name: image}, and return the paths."""
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    return [folder / name for name in images]


def coco(categories, boxes, prefix="p"):
    """`categories` is {id: name}, or names to number from 1. `boxes` has a list of (name, bbox) for each image."""
    categories = categories if isinstance(categories, dict) else dict(enumerate(categories, start=1))
    ids = {name: identifier for identifier, name in categories.items()}
    entries = [(number, name, bbox) for number, found in enumerate(boxes, start=1) for name, bbox in found]
    return {
        "categories": [{"id": identifier, "name": name} for identifier, name in categories.items()],
        "images": [
            {"id": number, "file_name": f"{prefix}{number}.jpg", "width": SIZE[0], "height": SIZE[1]}
            for number in range(1, len(boxes) + 1)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": ids[name], "bbox": bbox}
            for number, (image, name, bbox) in enumerate(entries, start=1)
        ],
    }


def one_box_each(*names):
    return [[(name, BOX)] for name in names]


def write_coco(folder, contents, name="train.json", images=True, **keys):
    """Write the file and its images, and return the spec's entry for them."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for image in contents["images"] if images else ():
        if not (path := folder / "images" / image["file_name"]).exists():
            write_image(path)
    (folder / name).write_text(json.dumps(contents))
    return {"image_dir": str(folder / "images"), "json_file": str(folder / name), **keys}


def write_labels(folder, files, images=None, **keys):
    """Write {relative name: text} under labels/, with an image for each, and return the spec's entry."""
    for name, text in files.items():
        path = folder / "labels" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    for name in [name.rpartition(".")[0] + ".jpg" for name in files] if images is None else images:
        write_image(folder / "images" / name)
    return {"image_dir": str(folder / "images"), "label_dir": str(folder / "labels"), **keys}


def load(entry):
    findings = Findings()
    return load_source("train", DataSource(**entry), findings), findings


def named_boxes(source):
    """(image, category, corners) for each box."""
    annotations, boxes = source.annotations, source.annotations.boxes
    return [
        (annotations.images[image].file_name, annotations.categories[category].name, corners.round(3).tolist())
        for image, category, corners in zip(boxes.images, boxes.categories, boxes.corners, strict=True)
    ]


def found(findings, level):
    """{kind: text} of the findings at that level, from a Findings or a report."""
    texts = {}
    for finding in getattr(findings, "findings", findings).at(level):
        texts[finding.kind] = texts.get(finding.kind, "") + str(finding)
    return texts


def make_spec(checkpoint, *sources, retention=None, model=None, **dataset):
    augmentation = {"test_random_resize": 64}
    return {
        "dataset": {"train_data_sources": list(sources), "augmentation": augmentation, **dataset},
        "train": {"pretrained_model_path": checkpoint and str(checkpoint), "retention": retention or {}},
        "model": model or {},
    }


def prepare(checkpoint, *sources, **keys):
    return prepare_training(load_spec(make_spec(checkpoint, *sources, **keys)))


def write_remap(checkpoint, *names, name="remap.pth", classes=None, init_from=None):
    path = checkpoint.with_name(name)
    save_checkpoint(add_classes(open_checkpoint(checkpoint, classes), names, init_from), path)
    return path
