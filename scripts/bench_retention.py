"""What each retention mode learns and forgets, through the commands that a user would type.

    python scripts/bench_retention.py DATA/bccd DATA/chess -o OUT [--modes distill exact off] [--seeds 1 2]
    python scripts/bench_retention.py DATA/bccd DATA/chess -o OUT --images 10

Each folder holds base.pth, labels.txt, extend.json, val.json, images/ and train.yaml. The figures are COCO AP of
the last checkpoint, as the mean over the seeds. A run that has finished in OUT is read, not repeated.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import mean

from dino_extend.core.display import text_table

LINKED = ("base.pth", "labels.txt", "val.json", "images")


def dino_extend(*arguments: object, folder: Path) -> None:
    if status := subprocess.run([sys.executable, "-m", "dino_extend", *map(str, arguments)], cwd=folder).returncode:
        sys.exit(status)  # the command has said why


def lay_out(data: Path, folder: Path, images: int | None, seed: int) -> list[str]:
    """Copy what extending may use into `folder`, and return the new classes."""
    if missing := [name for name in (*LINKED, "train.yaml", "extend.json") if not (data / name).exists()]:
        sys.exit(f"{data} lacks {', '.join(missing)}. See --help for what a data folder holds.")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(data / "train.yaml", folder / "train.yaml")
    for name in LINKED:
        if not (folder / name).exists():
            (folder / name).symlink_to((data / name).resolve())
    coco, old = json.loads((data / "extend.json").read_bytes()), (data / "labels.txt").read_text().splitlines()
    new = {category["id"]: category["name"] for category in coco["categories"] if category["name"] not in old}
    if images:
        showing = sorted({box["image_id"] for box in coco["annotations"] if box["category_id"] in new})
        if images > len(showing):
            sys.exit(f"--images is {images}, but only {len(showing)} in {data} show the new class.")
        chosen = random.Random(seed).sample(showing, images)
        coco["images"] = [image for image in coco["images"] if image["id"] in chosen]
        coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] in chosen]
    (folder / "extend.json").write_text(json.dumps(coco))
    return list(new.values())


def run(data: Path, output: Path, mode: str, seed: int, images: int | None) -> list[dict]:
    """The per-class entries of the training report."""
    folder = output / f"{data.name}-{mode}-{images or 'all'}-seed{seed}"
    report = folder / "results/train/report.json"
    if not report.exists():
        additions = [f"--add-class={name}" for name in lay_out(data, folder, images, seed)]
        dino_extend("remap", "base.pth", *additions, folder=folder)
        settings = [f"train.retention.mode={mode}", f"train.seed={seed}"]
        # These save time and change no weight. Training always validates its last checkpoint.
        savings = ["train.validation_interval=1000", "train.keep_checkpoints=0", "dataset.workers=0"]
        dino_extend("train", "-e", "train.yaml", *settings, *savings, folder=folder)
    return json.loads(report.read_bytes())["per_class"]


def cell(values: list[float]) -> str:
    each = ", ".join(f"{100 * value:.1f}" for value in values)
    return f"{100 * mean(values):.1f} ({each})" if len(set(values)) > 1 else f"{100 * values[0]:.1f}"


def table(name: str, runs: dict[str, list[list[dict]]]) -> str:
    classes = next(iter(runs.values()))[0]
    old = [index for index, entry in enumerate(classes) if entry["status"] == "old"]
    lines = [["base", *(cell([entry["before"]["AP"]]) if entry["status"] == "old" else "" for entry in classes)]]
    for mode, seeds in runs.items():
        after = [[entries[index]["after"]["AP"] for entries in seeds] for index in range(len(classes))]
        changes = [100 * (mean(after[index]) - classes[index]["before"]["AP"]) for index in old]
        lines.append([mode, *map(cell, after), f"{mean(changes):+z.1f}", f"{min(changes):+z.1f}"])
    return text_table([name, *(entry["name"] for entry in classes), "old: mean change", "old: worst change"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--modes", nargs="+", default=["distill", "exact", "off"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--images", type=int, help="train on only this many, drawn from those with the new class")
    args = parser.parse_args()
    if len({data.name for data in args.data}) < len(args.data):
        parser.error("runs are filed under their data folder's name, and two folders share one")
    tables = [
        table(data.name, {m: [run(data, args.output, m, seed, args.images) for seed in args.seeds] for m in args.modes})
        for data in args.data
    ]
    print("\n\n".join(tables))


if __name__ == "__main__":
    main()
