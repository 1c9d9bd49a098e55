"""What each retention mode of `train` learns and forgets, on two small DINOs.

    python -m benchmarks retention -o OUT [--tasks same-domain] [--modes exact decoder] [--seeds 1 2] [--jobs 2]

    same-domain  The new class of bccd and of chess is added to that set's own detector, once per seed.
    new-domain   Platelets are added to the chess detector.
    replay       The same, with 50 chess images as unlabelled replay.
    demo         `dino-extend demo`.

A `branch_depth` as a mode stands for exact with that add-on. The metrics are COCO AP of the last checkpoint. A run that
has finished in OUT is read, not repeated.
"""

import argparse
import json
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import compress, groupby, product, repeat
from pathlib import Path
from statistics import mean

import yaml

import dino_extend
from benchmarks.datasets import dataset, few_images, new_classes, old_classes, read_coco, with_images
from dino_extend.core.display import text_table
from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.comparison import Comparison

SETS, DEPTHS = ("bccd", "chess"), ("decoder", "encoder", "backbone")
MODES = ("distill", "exact")
TASKS = ("same-domain", "new-domain", "replay", "demo")
REPLAY_IMAGES = 50


def write_source(path: Path, data: Path, coco: dict) -> dict[str, str]:
    path.write_text(json.dumps(coco))
    return {"image_dir": str(data / "images"), "json_file": str(path)}


@dataclass(frozen=True)
class Run:
    task: str
    old: Path  # the folder of the detector and the spec
    new: Path  # the folder of the new class
    mode: str
    seed: int
    images: int | None = None

    @property
    def title(self) -> str:
        return self.old.name if self.task == "same-domain" else self.task

    def lay_out(self, folder: Path) -> None:
        """Write the spec and its labels, and add the new classes to the detector."""
        folder.mkdir(parents=True, exist_ok=True)
        spec, new = yaml.safe_load((self.old / "train.yaml").read_bytes()), new_classes(self.new.name)
        if self.old == self.new:
            train = read_coco(self.new / "extend.json")
            if self.images:
                few = few_images(read_coco(self.new / "extend.json", new), self.images, self.seed)
                train = with_images(train, {image["id"] for image in few["images"]})
            val = [write_source(folder / "val.json", self.old, read_coco(self.old / "val.json"))]
        else:
            train = read_coco(self.new / "extend.json", new)
            val = [
                write_source(
                    folder / "val.json", self.old, read_coco(self.old / "val.json", old_classes(self.old.name))
                ),
                write_source(folder / "val_new.json", self.new, read_coco(self.new / "val.json", new)),
            ]
        sources = [write_source(folder / "extend.json", self.new, train)]
        spec["dataset"] |= {"train_data_sources": sources, "val_data_sources": val, "test_data_sources": val}
        retention = {"mode": "exact", "branch_depth": self.mode} if self.mode in DEPTHS else {"mode": self.mode}
        spec["train"] |= {"pretrained_model_path": "start.pth", "seed": self.seed, "retention": retention}
        if self.task == "replay":
            (folder / "replay").mkdir(exist_ok=True)
            for image in read_coco(self.old / "extend.json")["images"][:REPLAY_IMAGES]:
                shutil.copyfile(self.old / "images" / image["file_name"], folder / "replay" / image["file_name"])
            spec["train"]["retention"]["replay_sources"] = [{"image_dir": "replay"}]
        # These save time and change no weight. Training always validates its last checkpoint.
        spec["train"] |= {"validation_interval": 1000, "keep_checkpoints": 0}
        spec["dataset"]["workers"] = 0
        (folder / "train.yaml").write_text(yaml.safe_dump(spec))
        if not (folder / "start.pth").exists():
            dino_extend.remap(self.old / "base.pth", new, output=folder / "start.pth")

    def result(self, output: Path) -> dict:
        folder = output / f"{self.title}-{self.mode}-{self.images or 'all'}-seed{self.seed}"
        path = folder / "result.json"
        if not path.exists():
            self.lay_out(folder)
            settings = [f"results_dir={folder}", f"train.retention.cache_dir={output / 'cache'}"]
            trained = dino_extend.train(folder / "train.yaml", settings)
            path.write_text(json.dumps(summary(trained.comparison, trained.checkpoint)))
        return json.loads(path.read_bytes())


def summary(comparison: Comparison, weights: Path) -> dict:
    """The report, with the kind of model, and the new classes' detections on images that are not labelled for them."""
    add_ons, false = dino_extend.inspect(weights).add_ons, []
    for change in (change for change in comparison.changes if change.status == "new"):
        old_domain = comparison.images.coverage[:, change.class_id] == Coverage.UNLABELLED
        found = (one.of_classes([change.class_id]) for one in compress(comparison.after, old_domain))
        false += [len(one.above(change.threshold or 0)) for one in found]
    model = "; ".join(add_ons.values()) or "no add-on"
    return comparison.to_json() | {"model": model, "false_positives": sum(false) if false else ""}


def demo_result(output: Path) -> dict:
    path = output / "demo.json"
    if not path.exists():
        demo = dino_extend.demo(output / "demo")
        path.write_text(json.dumps(summary(demo.comparison, demo.checkpoint)))
    return json.loads(path.read_bytes())


def cell(values: list[float]) -> str:
    each = ", ".join(f"{100 * value:.1f}" for value in values)
    return f"{100 * mean(values):.1f} ({each})" if len(set(values)) > 1 else f"{100 * values[0]:.1f}"


def table(title: str, by_mode: dict[str, list[dict]]) -> str:
    """Each mode has one result per seed."""
    classes = next(iter(by_mode.values()))[0]["per_class"]
    old = [index for index, entry in enumerate(classes) if entry["status"] == "old"]
    lines = [["base", *(cell([entry["before"]["AP"]]) if entry["status"] == "old" else "" for entry in classes)]]
    for mode, seeds in by_mode.items():
        after = [[seed["per_class"][index]["after"]["AP"] for seed in seeds] for index in range(len(classes))]
        changes = [100 * (mean(after[index]) - classes[index]["before"]["AP"]) for index in old]
        facts = [(seed["false_positives"], seed["verdict"]["status"], seed["model"]) for seed in seeds]
        notes = (", ".join(dict.fromkeys(map(str, column))) for column in zip(*facts, strict=True))
        lines.append([mode, *map(cell, after), f"{mean(changes):+z.1f}", f"{min(changes):+z.1f}", *notes])
    titles = ["old: mean change", "old: worst change", "false positives", "verdict", "model"]
    return text_table([title, *(entry["name"] for entry in classes), *titles], lines)


def plan(args: argparse.Namespace) -> list[Run]:
    runs = []
    if "same-domain" in args.tasks:
        combinations = product(map(dataset, args.sets), args.modes, args.seeds)
        runs += [Run("same-domain", data, data, mode, seed, args.images) for data, mode, seed in combinations]
    for task in (task for task in ("new-domain", "replay") if task in args.tasks):
        runs += [Run(task, dataset("chess"), dataset("bccd"), mode, args.seeds[0]) for mode in args.modes]
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--modes", nargs="+", choices=("off", *MODES, *DEPTHS), default=MODES)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--images", type=int, help="same-domain: only this many, drawn from those with the new class")
    parser.add_argument("--jobs", type=int, default=1, help="trainings at a time, which share the cores")
    args = parser.parse_args()
    runs = plan(args)
    if args.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // args.jobs))
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = dict(zip(runs, pool.map(Run.result, runs, repeat(args.output)), strict=True))
    for title, own in groupby(runs, lambda run: run.title):
        by_mode = {mode: [results[run] for run in seeds] for mode, seeds in groupby(own, lambda run: run.mode)}
        print(table(title, by_mode), end="\n\n", flush=True)
    if "demo" in args.tasks:
        print(table("demo", {"auto": [demo_result(args.output)]}), end="\n\n", flush=True)
