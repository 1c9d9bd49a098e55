"""Adds classes to a published COCO detector from their names alone: `label`, and then `exact` with replay.

    python scripts/bench_label.py DATA/aquarium -o OUT [--labeller google/owlvit-base-patch32]

The folder, the training and the metrics are those of bench_published.py. Training runs on a copy of the folder in
OUT/data, whose extend.json the labeller made: the real one supplies only the class names and the list of images. Its
boxes then give the labels' precision and recall, at 0.5 IoU. What has finished in OUT is read, not repeated.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import mean

import numpy as np
from bench_published import result
from bench_retention import read_coco
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.optimize import linear_sum_assignment

from dino_extend import label
from dino_extend.core.detections import coco_boxes
from dino_extend.core.display import text_table
from dino_extend.labelling.open_vocabulary import text_labeller


def model_labelled_copy(data: Path, names: list[str], labeller: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(data / "train.yaml", folder / "train.yaml")
    for name in ("images", "replay", "val_new.json", "val_old.json"):
        if not (folder / name).exists():
            (folder / name).symlink_to(data / name)
    if not (folder / "extend.json").exists():
        images = [data / "images" / image["file_name"] for image in read_coco(data / "extend.json")["images"]]
        print(label(images, names, model=labeller, output=folder / "extend.json"))
    return folder


def bboxes(coco: dict, name: str) -> dict[str, list]:
    """A class's boxes by file name, without ignore regions."""
    category = next(category["id"] for category in coco["categories"] if category["name"] == name)
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    found = {file: [] for file in files.values()}
    for box in coco["annotations"]:
        if box["category_id"] == category and not box.get("iscrowd"):
            found[files[box["image_id"]]].append(box["bbox"])
    return found


def label_quality(made: dict[str, list], real: dict[str, list]) -> list[str]:
    """Precision and recall."""
    hits = 0
    for file in (file for file in real if made[file] and real[file]):
        same = mask.iou(np.array(made[file], float), np.array(real[file], float), [0] * len(real[file])) >= 0.5
        hits += same[linear_sum_assignment(same, maximize=True)].sum()
    return [f"{hits / max(1, sum(map(len, boxes.values()))):.2f}" for boxes in (made, real)]


def labeller_ap(labeller: str, names: list[str], image_dir: Path, json_file: Path) -> list[float]:
    """By class, of the labeller's own detections."""
    truth = COCO(str(json_file))
    ids = [truth.getCatIds([name])[0] for name in names]
    detect = text_labeller(Path(labeller), {name: name for name in names}).detect
    detections = detect([image_dir / image["file_name"] for image in truth.imgs.values()])
    entries = [
        {"image_id": image_id, "category_id": ids[class_id], "bbox": bbox, "score": score}
        for image_id, found in zip(truth.imgs, detections, strict=True)
        for bbox, (_, score, class_id) in zip(coco_boxes(found.boxes), found.entries(), strict=True)
    ]
    scorer = COCOeval(truth, truth.loadRes(entries), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    # (IoU, recall, class, area, most detections)
    return [100 * scorer.eval["precision"][:, :, scorer.params.catIds.index(one), 0, -1].mean() for one in ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("-o", "--output", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--labeller", default="google/owlvit-base-patch32")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    args = parser.parse_args()
    real = read_coco(args.data / "extend.json")
    names = [category["name"] for category in real["categories"]]
    copy = model_labelled_copy(args.data, names, args.labeller, args.output / "data")
    made = read_coco(copy / "extend.json")
    quality = [[name, *label_quality(bboxes(made, name), bboxes(real, name))] for name in names]
    print(text_table(["labels", "precision", "recall"], quality))

    run = result(copy, args.model, "exact", args.output)
    if not (path := args.output / "labeller.json").exists():
        path.write_text(json.dumps(labeller_ap(args.labeller, names, args.data / "images", args.data / "val_new.json")))
    learnt = {entry["name"]: entry["after"]["AP"] for entry in run["per_class"] if entry["status"] == "new"}
    by_model = {args.labeller: json.loads(path.read_bytes()), args.model: [100 * learnt[name] for name in names]}
    lines = [[model, *(f"{ap:.1f}" for ap in (mean(aps), *aps))] for model, aps in by_model.items()]
    print(text_table(["AP", "new", *names], lines))
    print(
        f"Old classes: {100 * run['old_mAP_before']:.1f} AP before and {100 * run['old_mAP_after']:.1f} after. "
        f"False detections: {run['false_positives']}. Verdict: {run['verdict']['status']}. "
        f"Training: {run['core_minutes']:.0f} core-minutes."
    )


if __name__ == "__main__":
    main()
