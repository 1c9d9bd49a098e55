import math

import pytest

from tests.datasets import BOX, CORNERS, coco, found, load, named_boxes, write_coco


def load_boxes(tmp_path, *boxes, areas=()):
    contents = coco(["Cat"], [[("Cat", box) for box in boxes]])
    for annotation, area in zip(contents["annotations"], areas, strict=False):
        annotation["area"] = area
    source, findings = load(write_coco(tmp_path, contents))
    return [corners for _, _, corners in named_boxes(source)], findings


def test_a_box_with_no_area_is_dropped_with_a_note(tmp_path):
    boxes, findings = load_boxes(tmp_path, [5, 5, 0, 10], BOX)
    assert boxes == [CORNERS]
    assert "p1.jpg: Cat [5, 5, 0, 10]" in found(findings, "note")["empty_box"]
    assert not findings.at("error")


def test_a_box_that_sticks_out_is_clipped(tmp_path):
    boxes, findings = load_boxes(tmp_path, [-2, 10, 104, 72], [90, 70, 40, 40])
    assert boxes == [[0, 10, 100, 80], [90, 70, 100, 80]]
    assert set(found(findings, "note")) == {"box_clipped"}
    assert set(found(findings, "warning")) == {"box_far_outside"}
    assert not findings.at("error")


@pytest.mark.parametrize(
    ("box", "kind"),
    [
        ([50, 50, -10, 10], "bad_box"),
        ([math.nan, 1, 2, 3], "bad_box"),
        ([math.inf, 1, math.inf, 3], "bad_box"),
        ([200, 10, 10, 10], "box_outside"),
        ([1, 2, 3], "bad_label"),
        ([1, 2, None, 4], "bad_label"),
        ("1234", "bad_label"),
        (None, "bad_label"),
    ],
)
def test_a_bad_box_is_an_error_and_goes_no_further(tmp_path, box, kind):
    boxes, findings = load_boxes(tmp_path, BOX, box)
    assert boxes == [CORNERS]
    assert list(found(findings, "error")) == [kind]
    assert "p1.jpg" in found(findings, "error")[kind]


def test_fractions_are_recognised(tmp_path):
    _, findings = load_boxes(tmp_path, [0.1, 0.2, 0.3, 0.4], [0.5, 0.5, 0.5, 0.5])
    assert "look like fractions" in found(findings, "error")["box_convention"]


def test_corners_are_recognised_by_the_edge_or_by_their_areas(tmp_path):
    _, findings = load_boxes(tmp_path, [10, 10, 30, 30], [60, 40, 90, 70])
    assert "look like corners" in found(findings, "error")["box_convention"]
    _, findings = load_boxes(tmp_path, [10, 10, 30, 30], areas=[400])
    assert "look like corners" in found(findings, "error")["box_convention"]


def test_large_boxes_are_not_taken_for_corners(tmp_path):
    boxes, findings = load_boxes(tmp_path, [2, 2, 98, 78], [10, 10, 92, 60], areas=[98 * 78, 92 * 60])
    assert boxes == [[2, 2, 100, 80], [10, 10, 100, 70]]
    assert not findings.at("error")
