"""Time loading and validating COCO annotations at a large size and at a tenth of it.

    python scripts/bench_annotations.py [--images 120000] [--boxes 900000]

Image files and the model are left out: there is no checkpoint, and every picture is taken to be there and sound.
"""

import argparse
import json
import tempfile
import time
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np

from dino_extend import validate
from dino_extend.data import picture_files
from dino_extend.data.folder import PictureFolder
from dino_extend.messages import text_table

SIZE = (640, 480)
CLASSES = 80


def write_annotations(path: Path, images: int, boxes: int) -> None:
    random = np.random.default_rng(0)
    pictures = random.integers(images, size=boxes).tolist()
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
                "image_id": picture,
                "category_id": category,
                "bbox": bbox,
                "area": bbox[2] * bbox[3],
                "iscrowd": 0,
            }
            for number, (picture, category, bbox) in enumerate(zip(pictures, categories, bboxes, strict=True))
        ],
    }
    path.write_text(json.dumps(contents))


def measure(images: int, boxes: int) -> tuple[float, float]:
    """Wall-clock and processor seconds."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(PictureFolder, "find", lambda self, name: [f"{self.path}/{name}"]),
        patch.object(picture_files, "probe_image", lambda path: (SIZE, 1 + zlib.crc32(path.encode()))),
    ):
        path = Path(folder) / "annotations.json"
        write_annotations(path, images, boxes)
        wall, processor = time.perf_counter(), time.process_time()
        report = validate({"dataset": {"train_data_sources": [{"image_dir": folder, "json_file": str(path)}]}})
        wall, processor = time.perf_counter() - wall, time.process_time() - processor
    report.raise_on_errors()
    if (loaded := sum(summary.boxes for summary in report.classes)) != boxes:
        raise SystemExit(f"Only {loaded} of {boxes} boxes were loaded.")
    return wall, processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=120_000)
    parser.add_argument("--boxes", type=int, default=900_000)
    options = parser.parse_args()
    rows = []
    for divisor in (10, 1):
        images, boxes = options.images // divisor, options.boxes // divisor
        wall, processor = measure(images, boxes)
        rows.append((f"{images:,}", f"{boxes:,}", f"{wall:.2f}", f"{processor:.2f}", f"{wall / boxes * 1e6:.1f}"))
    print(text_table(("images", "boxes", "seconds", "processor seconds", "microseconds a box"), rows))


if __name__ == "__main__":
    main()
