import math
from unittest import mock

import pytest

from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.findings import Findings
from dino_extend.data.source import load_source
from dino_extend.spec import DataSource
from tests.datasets import (
    BOX,
    CORNERS,
    coco,
    found,
    load,
    named_boxes,
    one_box_each,
    write_coco,
    write_image,
    write_labels,
)
from tests.tool_exports import labelme, shape


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "has no labels"),
        ({"json_file": "a.json", "label_dir": "labels"}, "both json_file and label_dir"),
        ({"json_file": "a.json", "format": "voc"}, "needs a label_dir"),
        ({"label_dir": "labels", "format": "coco"}, "needs a json_file"),
        ({"label_dir": "nowhere"}, "nowhere is not a folder"),
    ],
)
def test_a_source_says_where_its_labels_are(tmp_path, keys, cause):
    with pytest.raises(DinoExtendError, match=cause):
        load({"image_dir": tmp_path, **keys})


def load_skipping(entry, skip_broken=True):
    findings = Findings()
    return load_source("train", DataSource(**entry), findings, skip_broken=skip_broken), findings


def test_one_key_leaves_out_broken_images_and_boxes_and_counts_them(tmp_path):
    last = [("Cat", BOX), ("Cat", [500, 5, 5, 5]), ("Cat", [math.nan] * 4), ("Cat", [1, 2])]
    entry = write_coco(tmp_path, coco(["Cat"], [*one_box_each(*["Cat"] * 4), last]))
    for name in ("p1.jpg", "p2.jpg"):
        (tmp_path / "images" / name).unlink()
    (tmp_path / "images" / "p3.jpg").write_text("404")
    write_image(tmp_path / "images" / "p4.jpg", size=(50, 40))
    errors = found(load_skipping(entry, False)[1], "error")
    assert len(errors) == 6 and all("dataset.skip_broken" in error for error in errors.values())

    source, findings = load_skipping(entry)
    assert (named_boxes(source), source.files.sizes.tolist()) == ([("p5.jpg", "Cat", CORNERS)], [[100, 80]])
    warnings = found(findings, "warning")
    assert warnings.keys() == errors.keys() and "2 images" in warnings["missing_image"] and not findings.at("error")


def test_an_image_whose_label_file_is_skipped_does_not_become_a_negative(tmp_path):
    files = {"a.txt": b"\xff\xfe0", "b.txt": "0 0.25 0.5 0.3 0.5"}
    source, findings = load_skipping(write_labels(tmp_path, files, class_names=["Cat"]))
    assert [image.file_name for image in source.annotations.images] == ["b.jpg"] and not findings.at("error")


@pytest.mark.parametrize(("box", "images", "kind"), [(BOX, False, "missing_image"), ([1, 2], True, "bad_label")])
def test_skipping_never_hides_that_nothing_is_left(tmp_path, box, images, kind):
    _, findings = load_skipping(write_coco(tmp_path, coco(["Cat"], [[("Cat", box)]]), images=images))
    assert list(found(findings, "error")) == [kind]


@pytest.mark.parametrize(
    ("name", "text", "target"),
    [
        ("a.json", labelme(shape()), "json.loads"),
        ("a.xml", "<annotation/>", "xml.etree.ElementTree.fromstring"),
        ("a.txt", "0 0.5 0.5 0.1 0.1", "pathlib.Path.read_bytes"),
        ("a.txt", "0 0.5 0.5 0.1 0.1", "PIL.Image.open"),
    ],
)
def test_running_out_of_memory_is_an_error_and_never_a_broken_file(tmp_path, name, text, target):
    entry = write_labels(tmp_path, {name: text}, class_names=["Cat"])
    with mock.patch(target, side_effect=MemoryError), pytest.raises(OutOfMemoryError, match="out of memory while"):
        load_skipping(entry)


@pytest.mark.parametrize("bad", [[500, 5, 5, 5], [math.nan] * 4, [1, 2]])
def test_an_image_whose_only_box_is_bad_is_left_out_and_a_negative_stays(tmp_path, bad):
    entry = write_coco(tmp_path, coco(["Cat"], [[("Cat", bad)], [], [("Cat", bad), ("Cat", BOX)]]))
    source, findings = load_skipping(entry)
    assert [image.file_name for image in source.annotations.images] == ["p2.jpg", "p3.jpg"]
    assert source.files.paths == [str(tmp_path / "images" / name) for name in ("p2.jpg", "p3.jpg")]
    assert named_boxes(source) == [("p3.jpg", "Cat", CORNERS)] and not findings.at("error")
    warning = found(findings, "warning")["no_usable_box"]
    assert "1 image with no usable box" in warning and "p1.jpg" in warning
    assert len(load_skipping(entry, False)[0].annotations.images) == 3


def test_an_image_whose_only_line_is_bad_is_left_out_and_an_unreadable_file_costs_no_other_image(tmp_path):
    files = {"a.txt": "0 0.5 x 0.3 0.5", "b.txt": "", "c.txt": b"\xff\xfe0", "d.txt": "0 0.25 0.5 0.3 0.5"}
    source, findings = load_skipping(write_labels(tmp_path, files, class_names=["Cat"]))
    assert [image.file_name for image in source.annotations.images] == ["b.jpg", "d.jpg"] and not findings.at("error")
