"""Scoring, pseudo-label filtering and `evaluate` on large generated sets, beside an older checkout.

    mkdir old && git archive a25366b dino_extend | tar -x -C old
    python scripts/bench_scale.py [--against old] [--only scoring ...] [--images 1000] [--classes 1200]

Each measurement has a process of its own, on one thread. Every image has 7 boxes and 300 detections.
`evaluate` reads real files of 80 classes. Its model is a stand-in with random outputs, unless --real-model is given.
Its memory is the peak above that of the same run on 10 images.
"""

import argparse
import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
BOXES, DETECTIONS, NEAR_BOXES = 7, 300, 30  # per image; the last are those of the detections that lie on a box
SIDE, EVALUATED_SIDE = 640, 32
EVALUATED_CLASSES, BASE_IMAGES = 80, 10
MEASUREMENTS = ("scoring", "pseudo-labels", "report", "evaluate")


def random_boxes(random: np.random.Generator, *shape: int) -> np.ndarray:
    corners = random.uniform(0, 0.7 * SIDE, (*shape, 2))
    return np.concatenate([corners, corners + random.uniform(0.05, 0.3, corners.shape) * SIDE], -1).astype(np.float32)


def labelled_images(count: int, classes: int) -> Any:
    from dino_extend.data.image_set import Coverage, ImageSet

    random = np.random.default_rng(0)
    return ImageSet(
        encoded_paths=np.full(count, b"absent.png"),
        sizes=np.full((count, 2), SIDE),
        coverage=np.full((count, classes), Coverage.COMPLETE, np.uint8),
        starts=np.arange(count + 1) * BOXES,
        boxes=random_boxes(random, count * BOXES),
        class_ids=random.integers(classes, size=count * BOXES),
        crowd=random.random(count * BOXES) < 0.01,
    )


def detections_of(images: Any, seed: int) -> list[Any]:
    from dino_extend.core.detections import Detections

    random, found = np.random.default_rng(seed), []
    for index in range(len(images)):
        boxes, labels = random_boxes(random, DETECTIONS), random.integers(images.coverage.shape[1], size=DETECTIONS)
        near, places = index * BOXES + random.integers(BOXES, size=NEAR_BOXES), np.arange(NEAR_BOXES) * 3
        boxes[places], labels[places] = (
            images.boxes[near] + random.normal(0, 5, (NEAR_BOXES, 4)),
            images.class_ids[near],
        )
        found.append(Detections(boxes, np.sort(random.random(DETECTIONS, np.float32) ** 4)[::-1].copy(), labels))
    return found


def timed(work: Callable[[], Any]) -> dict[str, Any]:
    start = time.process_time()
    result = work()
    return {"seconds": time.process_time() - start, "result": result}


def scoring(count: int, classes: int) -> dict[str, Any]:
    from dino_extend.evaluation.metrics import score

    images, names = labelled_images(count, classes), list(map(str, range(classes)))
    found = detections_of(images, 1)
    return timed(lambda: [entry.ap or 0 for entry in score(images, found, names).per_class])


def pseudo_labels(count: int, classes: int) -> dict[str, Any]:
    """With a second view, and the summary that training prints."""
    from dino_extend.data.image_set import Coverage
    from dino_extend.retention.pseudo_labels import describe, make_pseudo_labels

    images, names = labelled_images(count, classes), list(map(str, range(classes)))
    images.coverage[:, :-1] = Coverage.UNLABELLED
    found = detections_of(images, 1)

    def work() -> list[float]:
        labels = make_pseudo_labels(images, found, list(range(classes - 1)), {}, found)
        describe(images, labels, names)
        return [float(each.scores.sum()) for each in (*labels.confident, *labels.uncertain)]

    return timed(work)


def report(count: int, classes: int) -> dict[str, Any]:
    """What `compare` does after scoring: the bootstrap, the verdict and the page."""
    from dino_extend.evaluation.comparison import compare_detections
    from dino_extend.evaluation.report import write_report

    images, names = labelled_images(count, classes), list(map(str, range(classes)))
    sides = detections_of(images, 1), detections_of(images, 2)
    comparison = compare_detections(images, names, *sides, list(range(classes - 1)))

    def work() -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            write_report(comparison, folder)
        return list(comparison.intervals.old_mean)

    return timed(work)


def write_project(folder: Path, count: int) -> dict[str, Any]:
    from PIL import Image

    images, image = labelled_images(count, EVALUATED_CLASSES), io.BytesIO()
    Image.new("RGB", (EVALUATED_SIDE, EVALUATED_SIDE)).save(image, "PNG")
    for index in range(count):
        (folder / f"{index}.png").write_bytes(image.getvalue())
    boxes = np.hstack([images.boxes[:, :2], images.boxes[:, 2:] - images.boxes[:, :2]]) * EVALUATED_SIDE / SIDE
    contents = {
        "categories": [{"id": number, "name": f"class {number}"} for number in range(EVALUATED_CLASSES)],
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(count)],
        "annotations": [
            {"id": number + 1, "image_id": number // BOXES, "category_id": class_id, "bbox": box}
            for number, (class_id, box) in enumerate(zip(images.class_ids.tolist(), boxes.tolist(), strict=True))
        ],
    }
    (folder / "labels.json").write_text(json.dumps(contents))
    return {
        "results_dir": folder / "results",
        "dataset": {"test_data_sources": {"image_dir": folder, "json_file": folder / "labels.json"}, "workers": 0},
        "evaluate": {"checkpoint": folder / "model.pth", "input_width": EVALUATED_SIDE, "input_height": EVALUATED_SIDE},
    }


def evaluate(count: int, real_model: bool) -> dict[str, Any]:
    import dino_extend

    run = dino_extend.evaluate  # first, as it sets up the allocator
    import torch

    from dino_extend.core.detections import DetectorOutput, QuerySet, select_top
    from tests.tao_cases import tiny_checkpoint

    class StandIn:
        def __call__(self, images: torch.Tensor) -> DetectorOutput:
            return DetectorOutput(torch.randn(1, 100, EVALUATED_CLASSES), torch.rand(1, 100, 4) * 0.5 + 0.1)

        def select(self, output: DetectorOutput, count: int) -> Any:
            return select_top(output, [QuerySet(100, tuple(range(EVALUATED_CLASSES)))], count)

    def work(count: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            spec = write_project(Path(folder), count)
            tiny_checkpoint(spec["evaluate"]["checkpoint"], [f"class {number}" for number in range(EVALUATED_CLASSES)])
            torch.manual_seed(0)
            return timed(lambda: [entry.ap or 0 for entry in run(spec).scores.per_class])

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)

    stand_in = patch("dino_extend.deploy.tasks.ready_model", lambda *_: StandIn())
    with contextlib.nullcontext() if real_model else stand_in:
        work(BASE_IMAGES)
        base = peak()
        return work(count) | {"gigabytes": peak() - base}


def in_process(checkout: Path, function: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    """`function(*arguments)`, with the package that is in `checkout`."""
    code = f"import json, bench_scale; print(json.dumps(bench_scale.{function.__name__}(*{arguments!r})))"
    path = os.pathsep.join(map(str, (checkout.resolve(), ROOT / "scripts", ROOT)))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    from dino_extend.core.display import text_table

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="a folder with an older dino_extend/")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=MEASUREMENTS)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--classes", type=int, default=1200)
    parser.add_argument("--evaluated-images", type=int, nargs="+", default=[5000], help="try 5000 50000")
    parser.add_argument("--real-model", action="store_true", help="a tiny random DINO in place of the stand-in")
    options = parser.parse_args()
    sized = {"scoring": scoring, "pseudo-labels": pseudo_labels, "report": report}
    jobs = [(name, work, options.images, options.classes) for name, work in sized.items()]
    jobs += [("evaluate", evaluate, count, options.real_model) for count in options.evaluated_images]
    rows = []
    for name, work, count, setting in (job for job in jobs if job[0] in options.only):
        ours = None
        for checkout in filter(None, (ROOT, options.against)):
            measured = in_process(checkout, work, count, setting)
            gap = "" if ours is None else f"{np.abs(np.subtract(measured['result'], ours['result'])).max():.1e}"
            memory = f"{measured['gigabytes']:.2f}" if "gigabytes" in measured else ""
            rows.append((name, f"{count:,}", "older" if ours else "this", f"{measured['seconds']:.2f}", memory, gap))
            ours = measured
    print(text_table(("work", "images", "checkout", "CPU-seconds", "GB above the base", "largest difference"), rows))


if __name__ == "__main__":
    main()
