"""Whether `review` finds planted label errors, and whether the images that it chooses teach more than random ones.

    python -m benchmarks review [suspects] [selection] [--sets aquarium helmets] [--draws 3]

Both use the probe alone, as `review` does. The features go to the cache that `add` and `review` share.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from benchmarks.datasets import DETR, dataset, image_set, new_classes, read_coco
from dino_extend.core.allocator import tune_allocator
from dino_extend.core.display import Table
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.matching import overlaps
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU, score
from dino_extend.models.add_ons.accurate.encoders import Features
from dino_extend.reviewing.probes import Probes, detect
from dino_extend.reviewing.selection import choose, describe
from dino_extend.reviewing.subject import Subject
from dino_extend.reviewing.suspects import Suspect, find_suspects
from dino_extend.spec import Spec

SUITE = ("aquarium", "helmets", "thermal", "raccoon")
ERROR_SHARE, BUDGET = 0.1, 1.5
MOVED_BY = (0.4, 0.8)  # of the box's size, in a random direction
FIRST_IMAGES, CHOSEN = 5, 20


class Planted(NamedTuple):
    kind: str
    image: int
    original: np.ndarray
    wrong: np.ndarray | None  # None if it was deleted


class Task(NamedTuple):
    classes: list[str]
    train: ImageSet
    val: ImageSet
    probes: Callable[[ImageSet], Probes]
    encode: Callable[[Path], Features]


def read_images(name: str, file_name: str) -> ImageSet:
    classes = new_classes(name)
    return image_set(read_coco(dataset(name) / file_name, classes), dataset(name) / "images", classes)


def open_task(name: str, subject: Subject) -> Task:
    classes, encoding = new_classes(name), subject.encoding(exact=False)
    text, train, val = subject.text(classes), read_images(name, "extend.json"), read_images(name, "val_new.json")

    @cache
    def encode(path: Path) -> Features:
        return Features(*(part.half() for part in encoding(path)))

    return Task(classes, train, val, lambda images: Probes(encoding.encoders, encode, text, images), encode)


def with_errors(images: ImageSet, seed: int) -> tuple[ImageSet, list[Planted]]:
    """Equal numbers of boxes are deleted, moved and, if there is another class, renamed."""
    random, owners, count = np.random.default_rng(seed), images.owners(), images.coverage.shape[1]
    boxes, class_ids, planted = images.boxes.copy(), images.class_ids.copy(), []
    kinds = ("deleted", "moved", "renamed")[: 2 + (count > 1)]
    for turn, index in enumerate(random.permutation(len(boxes))[: round(ERROR_SHARE * len(boxes))]):
        kind = kinds[turn % len(kinds)]
        if kind == "moved":
            boxes[index] = _moved(boxes[index], images.sizes[owners[index]], random)
        elif kind == "renamed":
            class_ids[index] = (class_ids[index] + random.integers(1, count)) % count
        else:
            class_ids[index] = -1
        planted.append(Planted(kind, owners[index], images.boxes[index], None if kind == "deleted" else boxes[index]))
    return replace(images, boxes=boxes, class_ids=class_ids).with_classes(range(count)), planted


def _moved(box: np.ndarray, size: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """What leaves the image is cut off. The rest may still be a right box, and then it moves again."""
    while True:
        angle, sides = random.uniform(0, 2 * np.pi), box[2:] - box[:2]
        shift = random.uniform(*MOVED_BY) * sides * [np.cos(angle), np.sin(angle)]
        moved = np.clip(box + np.tile(shift, 2), 0, np.tile(size, 2))
        if overlaps(box[None], moved[None])[0, 0] < SAME_OBJECT_IOU:
            return moved


def points_at(suspect: Suspect, error: Planted) -> bool:
    """Whether it questions the wrong box, or proposes the one that was lost."""
    if suspect.image != error.image:
        return False
    if suspect.label and error.wrong is not None and np.allclose(suspect.label.corners, error.wrong):
        return True
    proposed = np.array([suspect.proposal.corners] if suspect.proposal and error.kind != "renamed" else [])
    return bool((overlaps(proposed, error.original[None]) >= SAME_OBJECT_IOU).any())


def measure_suspects(task: Task, draws: Sequence[int]) -> dict[str, float]:
    """The share of the errors among the first suspects: of all, and by kind."""
    found, total = Counter[str](), Counter[str]()
    for seed in draws:
        images, planted = with_errors(task.train, seed)
        suspects = find_suspects(images, task.probes(images).out_of_fold()[0])
        for error in planted:
            rank = next((rank for rank, suspect in enumerate(suspects) if points_at(suspect, error)), np.inf)
            total.update(["all", error.kind, "all, in twice as many"])
            found.update(["all", error.kind] * (rank < round(BUDGET * len(planted))))
            found.update(["all, in twice as many"] * (rank < round(2 * BUDGET * len(planted))))
    return {kind: 100 * found[kind] / count for kind, count in total.items()}


def first_images(images: ImageSet, seed: int) -> list[int]:
    order, owners, chosen = np.random.default_rng(seed).permutation(len(images)).tolist(), images.owners(), []
    for class_id in range(images.coverage.shape[1]):
        showing = set(owners[images.class_ids == class_id].tolist()).difference(chosen)
        chosen += [index for index in order if index in showing][:FIRST_IMAGES]
    return chosen


def measure_selection(task: Task, draws: Sequence[int]) -> dict[str, float]:
    """AP on the validation images, of the first images and with each way of adding to them."""
    train, val, results = task.train, task.val, dict[str, list[float]]()
    probes = task.probes(train)
    for seed in draws:
        first = first_images(train, seed)
        pool, start = np.setdiff1d(range(len(train)), first), task.probes(train.select(first))
        add_on, shifts = start.fit(range(len(first))), start.out_of_fold()[1]
        candidates = [describe(add_on, task.encode(train.path(index)), shifts) for index in pool]
        added = {
            "first": [[]],
            "random": [np.random.default_rng([seed, turn]).permutation(pool)[:CHOSEN] for turn in range(3)],
            "chosen": [pool[choose(candidates, CHOSEN)]],
        }
        for name, turns in added.items():
            for more in turns:
                fitted = probes.fit([*first, *more])
                found = [detect(fitted, task.encode(val.path(at)), val.sizes[at])[:100] for at in range(len(val))]
                results.setdefault(name, []).append(100 * (score(val, found, task.classes).mAP or 0))
    return {name: fmean(values) for name, values in results.items()}


def table(title: str, by_set: dict[str, dict[str, float]]) -> Table:
    columns = sorted({column for values in by_set.values() for column in values})
    means = {column: fmean(values[column] for values in by_set.values() if column in values) for column in columns}
    rows = [
        [name, *(f"{values[column]:.1f}" if column in values else "" for column in columns)]
        for name, values in (by_set | {"Mean": means}).items()
    ]
    return Table(["Set", *columns], rows, title)


PARTS = {
    "suspects": (measure_suspects, f"Planted errors among the first {BUDGET} times as many suspects, in percent"),
    "selection": (measure_selection, f"AP from {FIRST_IMAGES} images a class, and with {CHOSEN} more"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{' or '.join(PARTS)}; by default both")
    parser.add_argument("--sets", nargs="+", default=SUITE)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--model", default=DETR, help="the encoders see its input")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}")
    tune_allocator()
    subject = Subject.open(options.model, Spec())
    results: dict[str, Any] = {part: {} for part in options.parts or PARTS}
    for name in options.sets:
        task = open_task(name, subject)
        for part, by_set in results.items():
            by_set[name] = PARTS[part][0](task, range(options.draws))
            print(name, part, {key: round(value, 1) for key, value in by_set[name].items()}, flush=True)
    for part, by_set in results.items():
        print(f"\n{table(PARTS[part][1], by_set)}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
