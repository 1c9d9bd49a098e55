"""Adds classes to a published COCO detector, and measures what it learns and forgets.

    python scripts/bench_published.py DATA/aquarium -o OUT [--modes exact distill] [--model facebook/detr-resnet-50]

The folder holds train.yaml, images/, replay/, extend.json with the new classes, val_new.json, and val_old.json with
COCO's. The metrics are COCO AP of the last checkpoint, at the spec's input size; in exact, the base keeps its own.
False detections are those of the new classes on the COCO images, at the suggested thresholds. The time is that of the
whole `train` command, validation included. The modes share one cache, so only the first pays for the starting model's
validation. A run that has finished in OUT is read, not repeated.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import mean

from bench_retention import read_coco, summary

from dino_extend import load_spec, remap, train
from dino_extend.core.display import text_table


def result(data: Path, model: str, mode: str, output: Path) -> dict:
    folder = output / mode
    if not (path := folder / "result.json").exists():
        recipe = load_spec(data / "train.yaml").dataset.augmentation
        names = [category["name"] for category in read_coco(data / "extend.json")["categories"]]
        size = f"{recipe.test_random_resize},{recipe.random_resize_max_size}"
        start = remap(model, names, input_size=size, output=folder / "start").output
        sources = [
            {"image_dir": str(data / "images"), "json_file": str(data / f"val_{age}.json")} for age in ("old", "new")
        ]
        settings = {
            "results_dir": folder,
            "train.pretrained_model_path": start,
            "train.retention.mode": mode,
            "train.retention.replay_sources.image_dir": data / "replay",
            "train.retention.cache_dir": output / "cache",
            "dataset.val_data_sources": json.dumps(sources),
            # These save time and change no weight. Training always validates its last checkpoint.
            "train.validation_interval": 1000,
            "train.keep_checkpoints": 0,
            "dataset.workers": 0,
        }
        began = time.process_time()
        trained = train(data / "train.yaml", [f"{key}={value}" for key, value in settings.items()])
        cost = {"core_minutes": (time.process_time() - began) / 60}
        path.write_text(json.dumps(summary(trained.comparison, trained.checkpoint) | cost))
    return json.loads(path.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("-o", "--output", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--modes", nargs="+", default=["exact", "distill"])
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    args, lines = parser.parse_args(), []
    for mode in args.modes:
        run = result(args.data, args.model, mode, args.output)
        new = {entry["name"]: 100 * entry["after"]["AP"] for entry in run["per_class"] if entry["status"] == "new"}
        figures = (100 * run["old_mAP_before"], 100 * run["old_mAP_after"], mean(new.values()), *new.values())
        facts = (run["false_positives"], run["verdict"]["status"], f"{run['core_minutes']:.0f}")
        lines.append([mode, *(f"{figure:.1f}" for figure in figures), *facts])
    print(text_table(["mode", "old before", "old after", "new", *new, "false", "verdict", "core-minutes"], lines))


if __name__ == "__main__":
    main()
