import json
import math
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from dino_extend.toy.scenes import write_scenes

SHARE_OF_BOX = {"circle": math.pi / 4, "square": 1, "triangle": 0.5}


def annotations(folder):
    return json.loads((folder / "annotations.json").read_bytes())


def images(folder):
    return [path.read_bytes() for path in sorted((folder / "images").iterdir())]


def test_each_box_fits_a_shape_of_its_class(tmp_path):
    write_scenes(tmp_path, 10, seed=0)
    coco = annotations(tmp_path)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    files = {image["id"]: tmp_path / "images" / image["file_name"] for image in coco["images"]}
    assert {names[box["category_id"]] for box in coco["annotations"]} == set(SHARE_OF_BOX)
    for box in coco["annotations"]:
        left, top, width, height = box["bbox"]
        with Image.open(files[box["image_id"]]) as scene:
            around = np.asarray(scene.convert("L").crop((left - 4, top - 4, left + width + 4, top + height + 4)), int)
        is_shape = abs(around - around[height // 2, width // 2 + 4]) < 8
        assert is_shape.sum() / box["area"] == pytest.approx(SHARE_OF_BOX[names[box["category_id"]]], abs=0.08)
        rows, columns = is_shape.nonzero()
        edges = [columns.min(), rows.min(), columns.max(), rows.max()]
        assert edges == pytest.approx([4, 4, width + 3, height + 3], abs=2)


def test_shapes_do_not_overlap(tmp_path):
    write_scenes(tmp_path, 20, seed=0)
    boxes = annotations(tmp_path)["annotations"]
    pairs = [(a["bbox"], b["bbox"]) for a, b in combinations(boxes, 2) if a["image_id"] == b["image_id"]]
    assert pairs
    for (x, y, w, h), (other_x, other_y, other_w, other_h) in pairs:
        assert x + w < other_x or other_x + other_w < x or y + h < other_y or other_y + other_h < y


def test_unlabelled_shapes_are_drawn_but_have_no_boxes(tmp_path):
    write_scenes(tmp_path / "all", 6, seed=0)
    write_scenes(tmp_path / "some", 6, seed=0, labelled=["triangle"])
    every, some = annotations(tmp_path / "all"), annotations(tmp_path / "some")
    assert images(tmp_path / "some") == images(tmp_path / "all")
    assert some["categories"] == [{"id": 1, "name": "triangle"}]
    triangles = [box["bbox"] for box in every["annotations"] if box["category_id"] == 3]
    assert [box["bbox"] for box in some["annotations"]] == triangles != []


def test_another_seed_gives_other_scenes(tmp_path):
    write_scenes(tmp_path / "a", 3, seed=1)
    write_scenes(tmp_path / "b", 3, seed=2)
    assert len({*images(tmp_path / "a"), *images(tmp_path / "b")}) == 6
