"""DontCare and its like are ignore regions in every format."""

import json

import pytest

from tests.datasets import BAT, BOX, CORNERS, coco, found, load, named_boxes, prepare, write_coco, write_labels
from tests.tool_exports import CVAT_BOX, RECTANGLE, cvat, cvat_image, labelme, region, shape, task

SIDES = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>60</ymax></bndbox>"


def files_with(name):
    """By format, a box of `name` and then one of a real class."""
    marked = region(RECTANGLE)
    marked["value"]["rectanglelabels"] = [name]
    objects = "".join(f"<object><name>{one}</name>{SIDES}</object>" for one in (name, BAT))
    return {
        "voc": {"a.xml": f"<annotation>{objects}</annotation>"},
        "kitti": {"a.txt": "".join(f"{one} 0.00 0 0 10 20 40 60 0 0 0 0 0 0 0\n" for one in (name, BAT))},
        "yolo": {"a.txt": "0 .25 .5 .3 .5\n1 .25 .5 .3 .5", "classes.txt": f"{name}\n{BAT}"},
        "labelme": {"a.json": labelme(shape(label=name), shape())},
        "cvat": {"all.xml": cvat(cvat_image("a.jpg", CVAT_BOX.replace(BAT, name) + CVAT_BOX))},
        "label_studio": {"all.json": json.dumps([task("a.jpg", marked | {"id": 1}, region(RECTANGLE) | {"id": 2})])},
    }


@pytest.mark.parametrize("format", files_with(""))
@pytest.mark.parametrize("name", ["DontCare", "don't care", "dont_care", "__ignore__", "ignored regions"])
def test_it_is_no_class_and_no_background(tmp_path, format, name):
    entry = write_labels(tmp_path, files_with(name)[format], images=["a.jpg"])
    source, findings = load(entry | {"label_dir": tmp_path / "labels/all.json"} if format == "label_studio" else entry)
    assert [category.name for category in source.annotations.categories] == [BAT]
    assert named_boxes(source) == [("a.jpg", BAT, CORNERS)] * 2
    assert source.annotations.boxes.crowd.tolist() == [False, True]
    assert name in found(findings, "note")["ignore_regions"]


def test_the_categories_after_it_keep_their_boxes_and_statements(tmp_path):
    contents = coco(["cat", "DontCare", "dog"], [[("DontCare", BOX), ("dog", BOX)], [("cat", BOX)]])
    contents["images"][1] |= {"neg_category_ids": [2, 3]}
    source, _ = load(write_coco(tmp_path, contents))
    assert [box[1] for box in named_boxes(source)] == ["dog", "cat", "dog", "cat"]
    assert source.annotations.boxes.crowd.tolist() == [False, True, True, False]
    assert source.annotations.images[1].absent == (1,)


def test_an_image_gets_no_region_of_a_class_that_it_was_not_checked_for(tmp_path):
    contents = coco(["cat", "dog", "fox", "DontCare"], [[("DontCare", BOX), ("dog", BOX)], [("cat", BOX)]])
    contents["images"][0] |= {"neg_category_ids": [3]}
    source, _ = load(write_coco(tmp_path, contents))
    assert [box[1] for box in named_boxes(source)] == ["dog", "dog", "fox", "cat"]


def test_a_new_model_gains_only_the_real_class(tmp_path):
    entry = write_labels(tmp_path, files_with("DontCare")["voc"])
    experiment = prepare(None, entry, model={"backbone": "resnet_50"})
    assert list(experiment.classes) == ["BG", BAT]
