"""New-class AP, calibration, false positives and cost of `add`, with its defaults and no replay.

`add` gets only a set's training labels. Its result is scored on the set's validation images, or with --held-out on a
quarter of the training images that it did not get, which is how methods are chosen. A run that has finished in OUT is
read, not repeated.
"""

import argparse
import json
import random
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import yaml

import dino_extend
from benchmarks import datasets
from benchmarks.datasets import DETR, dataset, new_classes, read_coco
from dino_extend.checkpoint.detector import build_extended
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.commands.add_result import AddResult
from dino_extend.core.detections import Detections
from dino_extend.core.display import text_table
from dino_extend.evaluation.matching import Matches, match_classes
from dino_extend.evaluation.metrics import score
from dino_extend.evaluation.predict import predict
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.disk_cache import Cache

COCO = "aquarium/val_old.json"
# By title: the base, the set of the new classes, and labels of images from the base's own domain.
SETS = {
    "aquarium": (DETR, "aquarium", COCO),
    "helmets": (DETR, "helmets", COCO),
    "thermal": (DETR, "thermal", COCO),
    "raccoon": (DETR, "raccoon", COCO),
    "platelets": ("bccd", "bccd", None),
    "bishop": ("chess", "chess", None),
    "new-domain": ("chess", "bccd", "chess/val.json"),
}
FIRST_THREE = ("aquarium", "helmets", "thermal")
TASKS = {
    "accurate": SETS,
    "fast": SETS,
    "names": [*FIRST_THREE, "raccoon"],
    "five": FIRST_THREE,
    "batches": ["aquarium"],
}
FEW, DRAWS = 5, 3


@dataclass(frozen=True)
class Run:
    task: str
    title: str
    draw: int
    held_out: bool
    overrides: tuple[str, ...]

    def labels(self) -> tuple[dict, dict]:
        """To train on, and to score on."""
        name = SETS[self.title][1]
        train = read_coco(dataset(name) / "extend.json", new_classes(name))
        val = read_coco(next(dataset(name).glob("val_new.json"), dataset(name) / "val.json"), new_classes(name))
        if self.held_out:
            ids = [image["id"] for image in train["images"]]
            held = set(random.Random(0).sample(ids, len(ids) // 4))
            train, val = datasets.with_images(train, set(ids) - held), datasets.with_images(train, held)
        return datasets.few_images(train, FEW, self.draw) if self.task == "five" else train, val

    def add(self, folder: Path) -> AddResult:
        (base, name, _), (train, _), overrides = SETS[self.title], self.labels(), list(self.overrides)
        if base != DETR:  # its file stores no input size
            size = yaml.safe_load((dataset(base) / "train.yaml").read_bytes())["dataset"]["augmentation"]
            overrides += [
                f"dataset.augmentation.{key}={size[key]}" for key in ("test_random_resize", "random_resize_max_size")
            ]
            base = dataset(base) / "base.pth"
        if self.task == "names":
            return dino_extend.add(base, text=new_classes(name), output=folder / "added", overrides=overrides)
        if self.task == "batches":  # an add-on learns from half of the images, and then trains on with all
            half = datasets.with_images(train, {image["id"] for image in train["images"][::2]})
            data = datasets.write_dataset(half, dataset(name) / "images", folder / "half")
            base = dino_extend.add(base, data, output=folder / "first", overrides=overrides).weights
        data = datasets.write_dataset(train, dataset(name) / "images", folder / "data")
        return dino_extend.add(base, data, output=folder / "added", fast=self.task == "fast", overrides=overrides)

    def result(self, output: Path) -> dict:
        folder = output / f"{self.task}-{self.title}-{self.draw}{'-held-out' * self.held_out}"
        if not (path := folder / "result.json").exists():
            start = time.perf_counter()
            added = self.add(folder)
            cost = {"seconds": time.perf_counter() - start, "bytes": added.cost.add_on_bytes}
            cost["latency"] = added.cost.seconds / added.cost.base_seconds
            path.write_text(json.dumps(cost | self.scores(added.weights, output / "cache")))
            for weights in folder.glob("*/model.pth"):  # the add-on and the base make it again
                weights.unlink()
        return json.loads(path.read_bytes())

    def scores(self, weights: Path, cache: Path) -> dict:
        (_, name, elsewhere), checkpoint = SETS[self.title], open_checkpoint(weights)
        model = build_extended(checkpoint)
        images = datasets.image_set(self.labels()[1], dataset(name) / "images", model.classes)

        def detect(paths: list[Path]) -> list[Detections]:
            memo = FeatureCache(checkpoint.base_fingerprint, Cache(cache), None)
            with model.without_base(), model.caching(memo) if model.encoders else nullcontext():
                return predict(model, paths, checkpoint.metadata.preprocessing, progress="Scoring")

        found, false = detect(images.paths()), None
        if elsewhere and (self.task == "accurate" or (self.task == "fast" and name in ("aquarium", "bccd"))):
            labels = dataset(elsewhere.partition("/")[0]).parent / elsewhere
            others = [labels.parent / "images" / image["file_name"] for image in read_coco(labels)["images"]]
            false = sum(len(each.above(0.5)) for each in detect(others))
        at_half, best = np.mean([_f1(matches) for matches in match_classes(images, found).values()], axis=0)
        return {"AP": 100 * score(images, found, model.classes).mAP, "F1": at_half, "best F1": best, "false": false}


def _f1(matches: Matches) -> tuple[float, float]:
    """At a score of 0.5, and at the best threshold."""
    f1 = np.append(0, 2 * matches.hits[0].cumsum() / (np.arange(len(matches.scores)) + 1 + len(matches.box_owners)))
    return f1[(matches.scores >= 0.5).sum()], f1.max()


def _row(task: str, title: str, draws: list[dict]) -> list[object]:
    def average(key: str) -> float:
        return mean(each[key] for each in draws)

    ap = f"{average('AP'):.1f}" + f" ({', '.join(format(each['AP'], '.1f') for each in draws)})" * (len(draws) > 1)
    false = "" if draws[0]["false"] is None else draws[0]["false"]
    cost = f"{average('latency'):.2f}", f"{average('bytes') / 1e6:.1f}", f"{average('seconds'):.0f}"
    return [task, title, ap, f"{average('F1') / max(average('best F1'), 1e-9):.2f}", false, *cost]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=lambda name: Path(name).absolute(), required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a change to the spec")
    args, rows = parser.parse_args(), []
    for task in args.tasks:
        for title in (title for title in TASKS[task] if title in args.sets):
            runs = [
                Run(task, title, draw, args.held_out, tuple(args.set)) for draw in range(DRAWS if task == "five" else 1)
            ]
            rows.append(_row(task, title, [run.result(args.output) for run in runs]))
    titles = ["AP", "F1 at 0.5 / best", "False positives elsewhere", "Latency / base's", "File, MB", "`add`, s"]
    print(text_table(["Task", "Set", *titles], rows))
