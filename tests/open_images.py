"""A small, generated copy of Open Images V7 as FiftyOne's zoo keeps it, which the zoo loads with no download.

The images are the toy detector's scenes. Circles play people, squares faces and triangles baseball bats.
"""

import csv
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from dino_extend.toy.scenes import SCENE_SIDE, SHAPES, write_scenes

CLASSES = ["Baseball bat", "Boy", "Girl", "Human face", "Man", "Person", "Tree", "Woman"]
CODES = {name: f"/m/0x{number}" for number, name in enumerate(CLASSES)}
BOX_COLUMNS = ["ImageID", "Source", "LabelName", "Confidence", "XMin", "XMax", "YMin", "YMax"]
LICENCE = "https://creativecommons.org/licenses/by/2.0/"
FLAGS = ["IsOccluded", "IsTruncated", "IsGroupOf", "IsDepiction", "IsInside"]


def write_open_images(zoo_dir, train=24, validation=12):
    """Write that many images under `zoo_dir`, which is for FIFTYONE_DATASET_ZOO_DIR. About two in three have a bat.

    Returns {split: {image id: (boxes, verdicts)}}: a list of (name, [left, top, width, height], is a group),
    and {name: is present} for the classes that were verified.
    """
    root = Path(zoo_dir) / "open-images-v7"
    return {
        "train": _write_split(root / "train", train, seed=1),
        "validation": _write_split(root / "validation", validation, seed=2),
    }


def _write_split(folder, count, seed):
    (folder / "data").mkdir(parents=True)
    images = {}
    with TemporaryDirectory(dir=folder) as scratch:
        source = write_scenes(Path(scratch), count, seed=seed)
        coco = json.loads(Path(source["json_file"]).read_bytes())
        for image in coco["images"]:
            name = f"ab{seed}{image['id']:013x}"
            Path(source["image_dir"], image["file_name"]).rename(folder / "data" / f"{name}.jpg")
            own = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
            by_shape = [[box["bbox"] for box in own if SHAPES[box["category_id"] - 1] == shape] for shape in SHAPES]
            images[name] = _label(image["id"], *by_shape)
    _write_tables(folder, images)
    return images


def _label(number, people, faces, bats):
    """As in Open Images, each image is verified for some classes, and has boxes of those alone."""
    boxes = [("Baseball bat", box, False) for box in bats]
    verdicts = {"Baseball bat": bool(bats)}
    if number % 3 == 0:  # Person is verified, and one person is boxed twice
        boxes += [("Person", box, False) for box in people] + [("Man", box, False) for box in people[:1]]
        verdicts |= {"Person": bool(people), "Man": bool(people)}
    elif number % 3 == 1:  # only the men have boxes
        boxes += [("Man", box, False) for box in people[:1]]
        verdicts |= {"Man": bool(people), "Girl": False}
    if number % 2 == 0:
        boxes += [("Human face", box, number % 4 == 0) for box in faces]
        verdicts["Human face"] = bool(faces)
    if number % 5 == 0:
        boxes.append(("Tree", [0, 0, 6, SCENE_SIDE], False))
        verdicts["Tree"] = True
    return boxes, verdicts


def _write_tables(folder, images):
    boxes, labels = [BOX_COLUMNS + FLAGS], [BOX_COLUMNS[:4]]
    for image, (found, verdicts) in images.items():
        for name, (left, top, width, height), is_group in found:
            sides = [side / SCENE_SIDE for side in (left, left + width, top, top + height)]
            boxes.append([image, "xclick", CODES[name], 1, *sides, 0, 0, int(is_group), 0, 0])
        labels += [[image, "verification", CODES[name], int(present)] for name, present in verdicts.items()]
    tables = {
        "labels/detections.csv": boxes,
        "labels/classifications.csv": labels,
        "metadata/classes.csv": [[code, name] for name, code in CODES.items()],
        "metadata/image_ids.csv": [
            ["ImageID", "Subset", "OriginalLandingURL", "License", "Author", "Title"],
            *(
                [image, folder.name, f"https://photos.example/{image}", LICENCE, f"Zoë, {image}", ""]
                for image in images
            ),
        ],
    }
    for name, rows in tables.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    kinds = [{"LabelName": name} for name in ("Man", "Woman", "Boy", "Girl")]
    hierarchy = {"LabelName": "Entity", "Subcategory": [{"LabelName": "Person", "Subcategory": kinds}]}
    (folder / "metadata/hierarchy.json").write_text(json.dumps(hierarchy))
