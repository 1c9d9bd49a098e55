"""How exact a merged class is, and whether the objects of a new kind keep their parent class.

    python -m benchmarks classes merge CKPT IMAGES COCO_FILE Rook,Knight --input-size 256,448
    python -m benchmarks classes kinds

`merge` scores `remap --merge-class` against the old model's detections of the parts under one label. `kinds` teaches
the toy detector "large circle", from scenes with no other boxes, without and with `model.class_parents`.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from dino_extend import load_spec, remap, train
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.display import text_table
from dino_extend.evaluation.agreement import CONFIDENT
from dino_extend.evaluation.metrics import match, points, score
from dino_extend.evaluation.predict import predict
from dino_extend.prepare import prepare_evaluation
from dino_extend.toy import DETECTOR, TRAIN_YAML
from dino_extend.toy.scenes import write_scenes

MERGED, KIND, PARENT = "merged", "large circle", "circle"
LARGE_SIDE = 74  # the middle of the shapes' range
VAL_SCENES = 60


def merge(checkpoint: Path, source: dict, parts: list[str], input_size: str | None, folder: Path) -> str:
    merged = open_checkpoint(
        remap(checkpoint, merge_class={MERGED: parts}, input_size=input_size, output=folder).output
    )
    aliases = dict.fromkeys(parts, MERGED)
    spec = load_spec({"dataset": {"test_data_sources": source, "class_aliases": aliases}})
    data = prepare_evaluation(spec, merged, spec.dataset.test_data_sources)
    rows = []
    for title, opened in (("parts, relabelled", open_checkpoint(checkpoint)), ("--merge-class", merged)):
        model = build_detector(opened)
        ids = {own: data.classes.index(aliases.get(name, name)) for own, name in enumerate(model.classes)}
        found = [each.renumbered(ids) for each in predict(model, data.images.paths(), merged.metadata.preprocessing)]
        for entry in score(data.images, found, data.classes).listed().values():
            if best := entry.best_f1:
                point = (f"{value:.2f}" for value in (best.threshold, best.precision, best.recall))
                rows.append((title, entry.name, points(entry.ap), *point))
    return text_table(("model", "class", "AP", "best threshold", "precision", "recall"), rows)


def write_kinds(folder: Path, count: int, seed: int, others: bool) -> dict[str, str]:
    """Scenes in which the large circles are labelled as such, and the other old objects only if `others`."""
    source = write_scenes(folder, count, seed=seed, labelled=[PARENT, "square"])
    path = Path(source["json_file"])
    contents = json.loads(path.read_text())
    contents["categories"].append({"id": 3, "name": KIND})
    for box in contents["annotations"]:
        if box["category_id"] == 1 and box["bbox"][2] >= LARGE_SIDE:
            box["category_id"] = 3
    contents["annotations"] = [box for box in contents["annotations"] if others or box["category_id"] == 3]
    path.write_text(json.dumps(contents))
    return source


def kinds(scenes: int, epochs: int, folder: Path) -> str:
    spec = yaml.safe_load(TRAIN_YAML)
    spec["model"]["add_classes"] = [KIND]
    spec["dataset"]["train_data_sources"] = write_kinds(folder / "train", scenes, seed=1, others=False)
    spec["dataset"]["val_data_sources"] = write_kinds(folder / "val", VAL_SCENES, seed=2, others=True)
    spec["train"] |= {"pretrained_model_path": DETECTOR, "num_epochs": epochs, "validation_interval": epochs}
    rows = []
    for title, parents in (("undeclared", {}), ("declared", {KIND: PARENT})):
        spec["results_dir"], spec["model"]["class_parents"] = folder / title, parents
        result = train(spec, ["train.retention.mode=distill"]).comparison
        images, (kind, parent) = result.images, map(result.classes.index, (KIND, PARENT))
        objects = [images.boxes[span][images.class_ids[span] == kind] for span in map(images.span, range(len(images)))]
        before, after = (
            sum(
                int((match(found.above(CONFIDENT).of_classes([parent]), boxes) >= 0).sum())
                for found, boxes in zip(detections, objects, strict=True)
            )
            for detections in (result.before, result.after)
        )
        rows.append((title, sum(map(len, objects)), before, after, points(result.new[0].after.ap)))
    return text_table(("kind", "objects", f"{PARENT} before", f"{PARENT} after", f"AP of {KIND}"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    merging, teaching = commands.add_parser("merge"), commands.add_parser("kinds")
    for name in ("checkpoint", "images", "annotations"):
        merging.add_argument(name, type=Path)
    merging.add_argument("parts")
    merging.add_argument("--input-size")
    teaching.add_argument("--scenes", type=int, default=200)
    teaching.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        if options.command == "merge":
            source = {"image_dir": options.images, "json_file": options.annotations}
            print(merge(options.checkpoint, source, options.parts.split(","), options.input_size, Path(folder)))
        else:
            print(kinds(options.scenes, options.epochs, Path(folder)))
