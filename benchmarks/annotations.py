"""Time loading and validating COCO annotations at a large size and at a tenth of it.

    python -m benchmarks annotations [--images 120000] [--boxes 900000]

Image files and the model are left out: there is no checkpoint, and every image is taken to be there and sound.
On Linux, it also shows the memory that a loader worker gains while it reads every image's labels.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np

from dino_extend import load_spec
from dino_extend.core.display import text_table
from dino_extend.data import checks
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import ImageFolder
from dino_extend.prepare import prepare_training
from dino_extend.retention.pseudo_labels import as_labelled

SIZE = (640, 480)
CLASSES = 80
OWN_MEMORY = Path("/proc/self/smaps_rollup")


def write_annotations(path: Path, images: int, boxes: int) -> None:
    random = np.random.default_rng(0)
    image_ids = random.integers(images, size=boxes).tolist()
    categories = random.integers(1, CLASSES + 1, size=boxes).tolist()
    bboxes = random.uniform(1, min(SIZE) / 2, size=(boxes, 4)).round(2).tolist()
    contents = {
        "categories": [{"id": number, "name": f"class {number}"} for number in range(1, CLASSES + 1)],
        "images": [
            {"id": number, "file_name": f"{number:012}.jpg", "width": SIZE[0], "height": SIZE[1]}
            for number in range(images)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": category,
                "bbox": bbox,
                "area": bbox[2] * bbox[3],
                "iscrowd": 0,
            }
            for number, (image, category, bbox) in enumerate(zip(image_ids, categories, bboxes, strict=True))
        ],
    }
    path.write_text(json.dumps(contents))


def measure(images: int, boxes: int) -> tuple[float, float, ImageSet]:
    """Wall-clock and processor seconds, and what was loaded."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(ImageFolder, "find", lambda self, name: [f"{self.path}/{name}"]),
        patch.object(checks, "probe_image", lambda path: (SIZE, 1 + zlib.crc32(path.encode()))),
    ):
        path = Path(folder) / "annotations.json"
        write_annotations(path, images, boxes)
        wall, processor = time.perf_counter(), time.process_time()
        source = {"image_dir": folder, "json_file": str(path)}
        experiment = prepare_training(load_spec({"dataset": {"train_data_sources": [source]}}))
        wall, processor = time.perf_counter() - wall, time.process_time() - processor
    experiment.report.raise_on_errors()
    if (loaded := len(experiment.train.boxes)) != boxes:
        raise SystemExit(f"Only {loaded} of {boxes} boxes were loaded.")
    return wall, processor, experiment.train


def worker_growth(images: ImageSet) -> float:
    """Megabytes of the parent's pages that a forked process copies, or of its own, after its first image."""
    supervision, fork = as_labelled(images), multiprocessing.get_context("fork")
    readings = fork.SimpleQueue()

    def read_all() -> None:
        for indices in (range(1), range(len(images))):
            for index in indices:
                supervision.labels(index), images.path(index)
            readings.put(int(re.findall(r"Private_Dirty: +(\d+)", OWN_MEMORY.read_text())[0]))

    worker = fork.Process(target=read_all)
    worker.start()
    worker.join()
    first, last = readings.get(), readings.get()
    return (last - first) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=120_000)
    parser.add_argument("--boxes", type=int, default=900_000)
    options = parser.parse_args()
    rows = []
    for divisor in (10, 1):
        images, boxes = options.images // divisor, options.boxes // divisor
        wall, processor, loaded = measure(images, boxes)
        growth = f"{worker_growth(loaded):.1f}" if OWN_MEMORY.exists() else ""
        rows.append(
            (f"{images:,}", f"{boxes:,}", f"{wall:.2f}", f"{processor:.2f}", f"{wall / boxes * 1e6:.1f}", growth)
        )
    print(
        text_table(("images", "boxes", "seconds", "processor seconds", "microseconds per box", "MB per worker"), rows)
    )
