import math
import unicodedata

import pytest
from PIL import Image

from dino_extend.core.errors import DinoExtendError
from tests.datasets import BAT, BOX, CORNERS, coco, found, load, named_boxes, one_box_each, write_coco, write_image


def load_names(tmp_path, *file_names, **image_keys):
    contents = coco(["Cat"], one_box_each(*["Cat"] * len(file_names)))
    for image, name in zip(contents["images"], file_names, strict=True):
        image.update(file_name=name, **image_keys)
    return load(write_coco(tmp_path, contents, images=False))


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        (r"..\..\upload\1\a.jpg", "a.jpg"),
        (r"C:\Users\me\data\a.jpg", "a.jpg"),
        (r"day\a.jpg", "day/a.jpg"),
        ("images/a.jpg", "a.jpg"),
        ("/another/machine/day/a.jpg", "day/a.jpg"),
        ("/data/local-files/?d=set/my%20cat.jpg", "my cat.jpg"),
        ("/data/local-files/?d=a.jpg", "a.jpg"),
        ("https://bucket.example/day/a.jpg?Signature=x/y", "a.jpg"),
        ("a.jpg", "deeper/A.JPG"),
        ("é.jpg", unicodedata.normalize("NFD", "é.jpg")),
    ],
)
def test_a_path_from_another_machine_is_found(tmp_path, written, stored):
    path = write_image(tmp_path / "images" / stored)
    source, findings = load_names(tmp_path, written)
    assert path.samefile(source.files.paths[0])
    assert not findings.at("error")


def test_an_absolute_path_is_used_as_it_is(tmp_path):
    path = write_image(tmp_path / "elsewhere" / "a.jpg")
    assert load_names(tmp_path, str(path))[0].files.paths == [str(path)]


def test_the_longest_ending_settles_a_repeated_name(tmp_path):
    _, night = (write_image(tmp_path / "images" / part / "a.jpg") for part in ("day", "night"))
    assert load_names(tmp_path, r"D:\set\night\a.jpg")[0].files.paths == [str(night)]
    error = found(load_names(tmp_path, r"upload\a.jpg")[1], "error")["ambiguous_image"]
    assert "day/a.jpg" in error and "night/a.jpg" in error


def test_two_names_may_not_lead_to_one_file(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    _, findings = load_names(tmp_path, "upload/1/a.jpg", "upload/2/a.jpg")
    assert "upload/1/a.jpg and upload/2/a.jpg" in found(findings, "error")["ambiguous_image"]


def test_an_image_listed_twice_is_a_warning(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    assert "a.jpg" in found(load_names(tmp_path, "a.jpg", "a.jpg")[1], "warning")["repeated_image"]


def test_missing_damaged_and_resized_images_are_all_named(tmp_path):
    write_image(tmp_path / "images" / "small.jpg", size=(50, 40))
    (tmp_path / "images" / "broken.jpg").write_text("<html>404</html>")
    errors = found(load_names(tmp_path, "gone.jpg", "broken.jpg", "small.jpg")[1], "error")
    assert "gone.jpg" in errors["missing_image"]
    assert "broken.jpg" in errors["unreadable_image"]
    assert "small.jpg is 50 x 40, not 100 x 80" in errors["size_mismatch"]


def test_sizes_count_after_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    write_image(tmp_path / "images" / "a.jpg", exif=exif)
    assert not load_names(tmp_path, "a.jpg", width=80, height=100)[1].at("error")
    assert "EXIF" in found(load_names(tmp_path, "a.jpg")[1], "error")["size_mismatch"]


@pytest.mark.parametrize("unknown", [None, 0, ""])
def test_an_unstated_size_comes_from_the_file(tmp_path, unknown):
    write_image(tmp_path / "images" / "a.jpg")
    source, findings = load_names(tmp_path, "a.jpg", width=unknown, height=unknown)
    assert source.files.sizes.tolist() == [[100, 80]]
    assert not findings.at("error")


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
        ([5, 50, -30, 10], "bad_box"),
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


def test_an_image_has_a_limit_of_boxes(tmp_path):
    assert len(load(write_coco(tmp_path, coco([BAT], [[(BAT, BOX)] * 10_000])))[0].annotations.boxes) == 10_000
    with pytest.raises(DinoExtendError, match=r"p2\.jpg has 10,001 boxes, over the limit of 10,000"):
        load(write_coco(tmp_path, coco([BAT], [[], [(BAT, BOX)] * 10_001])))
