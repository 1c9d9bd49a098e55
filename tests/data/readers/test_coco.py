import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from pycocotools import mask

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.readers import coco as reader
from dino_extend.data.readers import read_coco
from tests.datasets import BOX, CORNERS, coco, found, load, named_boxes, one_box_each, write_coco, write_image

EXPECTED = [("p1.jpg", "Cat", CORNERS), ("p2.jpg", "Chat café", CORNERS)]


@pytest.fixture
def contents():
    return coco(["Cat", "Chat café"], one_box_each("Cat", "Chat café"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends_change_nothing(tmp_path, contents, encoding):
    entry = write_coco(tmp_path, contents)
    (tmp_path / "train.json").write_text(json.dumps(contents, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert named_boxes(load(entry)[0]) == EXPECTED


def test_ids_may_be_text_and_optional_fields_null(tmp_path, contents):
    contents |= {"info": None, "licenses": None}
    contents["images"][0]["id"] = contents["annotations"][0]["image_id"] = "frame-a"
    contents["annotations"][1] |= {"image_id": "2", "category_id": 2.0, "bbox": list(map(str, BOX))}
    for annotation in contents["annotations"]:
        annotation |= {"id": 0, "area": None, "iscrowd": None, "attributes": None, "segmentation": None}
    source, findings = load(write_coco(tmp_path, contents))
    assert named_boxes(source) == EXPECTED
    assert not source.annotations.boxes.crowd.any()
    assert not findings.at("error")


def test_annotations_may_be_absent(tmp_path, contents):
    del contents["annotations"]
    source, findings = load(write_coco(tmp_path, contents))
    assert (len(source.annotations.images), len(source.annotations.boxes)) == (2, 0)
    assert not findings.at("error")


@pytest.mark.parametrize(
    ("keys", "crowd"),
    [
        ({"iscrowd": 1}, True),
        ({"iscrowd": "1"}, True),
        ({"iscrowd": "0"}, False),
        ({"iscrowd": 0, "IsGroupOf": True}, True),
        ({"IsGroupOf": False}, False),
        ({"attributes": {"IsGroupOf": True}}, True),
    ],
)
def test_crowds(tmp_path, contents, keys, crowd):
    contents["annotations"][0] |= keys
    assert load(write_coco(tmp_path, contents))[0].annotations.boxes.crowd.tolist() == [crowd, False]


def test_a_rotated_box_becomes_the_upright_box_around_it(tmp_path, contents):
    contents["annotations"][0]["attributes"] = {"rotation": 90.0}
    source, findings = load(write_coco(tmp_path, contents))
    assert named_boxes(source)[0][2] == [5, 25, 45, 55]
    assert "rotated_boxes" in found(findings, "note")


def test_the_path_may_be_only_in_the_url(tmp_path, contents):
    path = write_image(tmp_path / "images" / "train2017" / "01.jpg")
    contents["images"][0] = {"id": 1, "coco_url": "http://images.example/train2017/01.jpg"}
    assert load(write_coco(tmp_path, contents, images=False))[0].files.paths[0] == str(path)


def test_a_shared_id_names_both_owners(tmp_path, contents):
    contents["images"][1]["id"] = contents["categories"][1]["id"] = 1
    error = found(load(write_coco(tmp_path, contents))[1], "error")["duplicate_id"]
    assert "p1.jpg and p2.jpg" in error
    assert '"Cat" and "Chat café"' in error


def test_annotations_that_point_nowhere_are_errors(tmp_path, contents):
    contents["annotations"][0]["image_id"] = 7
    contents["annotations"][1]["category_id"] = 9
    error = found(load(write_coco(tmp_path, contents))[1], "error")["bad_label"]
    assert "no image has id 7" in error and "no category has id 9" in error


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"images": [', "not valid JSON"),
        ('{"images": [], "info": "é"}'.encode("cp1252"), "not UTF-8"),
        (b'[{"image_id": 1}]', "in no format that can be read"),
        (b'{"images": ["a.jpg"]}', "list of objects"),
    ],
)
def test_an_unusable_file_gets_its_cause(tmp_path, data, cause):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(DinoExtendError, match=rf"a\.json.*{cause}"):
        read_coco(tmp_path / "a.json", Findings())


def test_a_file_over_the_limit_is_refused(tmp_path, contents, monkeypatch):
    monkeypatch.setattr(reader, "MAX_COCO_BYTES", 10)
    with pytest.raises(DinoExtendError, match="over the limit"):
        load(write_coco(tmp_path, contents))


def test_reading_needs_no_pytorch():
    code = "import sys, dino_extend.data.readers, dino_extend.data.checks; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "name",
    [
        "cvat-voc100/instances_default.json",
        "fiftyone-chess/with_classes.json",
        "fiftyone-chess/without_classes.json",
        "labelstudio-boxes/result.json",
        "roboflow-chess/_annotations.coco.json",
    ],
)
def test_real_exports_keep_every_box(shared, tmp_path, name):
    path = shared / "data" / "exports" / name
    raw = json.loads(path.read_bytes())
    names = {category["id"]: category["name"] for category in raw["categories"]}
    source, findings = load({"image_dir": tmp_path, "json_file": path})
    assert Counter(name for _, name, _ in named_boxes(source)) == Counter(
        names[annotation["category_id"]] for annotation in raw["annotations"]
    )
    assert list(found(findings, "error")) == ["missing_image"]


def mask_of_the_box(compressed):
    pixels = np.zeros((80, 100), np.uint8, order="F")
    pixels[20:60, 10:40] = 1
    counts = mask.encode(pixels)["counts"].decode() if compressed else [820, *[40, 40] * 29, 40, 4820]
    return {"size": [80, 100], "counts": counts}


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"bbox": [40, 60, -30, -40]}, "flipped_box"),
        ({"bbox": [*BOX, 0.93]}, "extra_fields"),
        ({"bbox": [*BOX, "Cat"]}, "extra_fields"),
        ({"bbox": None, "segmentation": [[10, 20, 15, 20, 15, 25], [30, 50, 40, 50, 40, 60]]}, "derived_boxes"),
        ({"bbox": [0, 0, 0, 0], "segmentation": [10, 20, 40, 20, 40, 60]}, "derived_boxes"),
        ({"bbox": [], "segmentation": mask_of_the_box(True)}, "derived_boxes"),
        ({"bbox": [], "segmentation": mask_of_the_box(False)}, "derived_boxes"),
    ],
)
def test_a_box_that_is_beyond_doubt_is_taken_with_a_note(tmp_path, contents, keys, kind):
    contents["annotations"][0] |= keys
    source, findings = load(write_coco(tmp_path, contents))
    assert named_boxes(source) == EXPECTED
    assert "p1.jpg" in found(findings, "note")[kind] and not findings.at("error")


def test_a_fifth_number_that_could_be_an_angle_is_an_error(tmp_path, contents):
    contents["annotations"][0]["bbox"] = [*BOX, 30]
    assert "could be an angle" in found(load(write_coco(tmp_path, contents))[1], "error")["bad_label"]


@pytest.mark.parametrize("pattern", ["shards/*", "shards/s-?.json", "*/s-[01].json", "shards"])
def test_shards_are_one_source_matched_by_name(tmp_path, pattern):
    folder = tmp_path / "set [1]"
    (folder / "shards").mkdir(parents=True)
    write_coco(folder, coco(["Cat", "Dog"], one_box_each("Cat"), "a"), "shards/s-0.json")
    entry = write_coco(folder, coco(["Cow", "Cat"], one_box_each("Cow", "Cat"), "b"), "shards/s-1.json")
    (folder / "shards" / "README").write_text("two shards")
    source, findings = load(entry | {"json_file": folder / pattern})
    assert [box[:2] for box in named_boxes(source)] == [("a1.jpg", "Cat"), ("b1.jpg", "Cow"), ("b2.jpg", "Cat")]
    for entries in (source.annotations.images, source.annotations.categories):
        assert [entry.id for entry in entries] == [1, 2, 3]
    assert not findings.at("error")


def test_a_pattern_that_matches_nothing_says_so(tmp_path):
    with pytest.raises(DinoExtendError, match="matches no JSON file"):
        load({"image_dir": tmp_path, "json_file": tmp_path / "shards" / "*"})
