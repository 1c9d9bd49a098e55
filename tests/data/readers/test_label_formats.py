import numpy as np
import pytest

from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.evaluation.inference_files import kitti_labels
from dino_extend.prepare.class_names import Vocabulary
from tests.datasets import CORNERS, found, load, named_boxes, write_labels

BNDBOX = "<bndbox><xmin>10</xmin><ymin>20.0</ymin><xmax>40</xmax><ymax> 60 </ymax></bndbox>"
YOLO = "1 0.25 0.5 0.3 0.5"
NAMES = ["Ball", "Baseball bat"]


def voc(inside=BNDBOX, head="<filename>stale.jpg</filename><size><width>100</width><height>80</height></size>"):
    return f"<annotation>{head}\n<object><name>Baseball bat</name>{inside}</object></annotation>"


def kitti(name="Baseball bat", score=""):
    return f"{name} 0.00 0 0.00 10.0 20.0 40.0 60.0 0.00 0.00 0.00 0.00 0.00 0.00 0.00 {score}"


@pytest.mark.parametrize("dress", ["{}", "\ufeff{}\r\n\r\n"])
@pytest.mark.parametrize(
    ("format", "name", "text"), [("voc", "a.xml", voc()), ("yolo", "a.txt", YOLO), ("kitti", "a.txt", kitti())]
)
def test_each_format_is_recognised_and_gives_the_same_box(tmp_path, format, name, text, dress):
    source, findings = load(write_labels(tmp_path, {f"day/{name}": dress.format(text)}, class_names=NAMES))
    assert source.annotations.format == format
    assert named_boxes(source) == [("day/a.jpg", "Baseball bat", CORNERS)]
    assert not findings.at("error")


def test_a_folder_of_something_else_names_a_file(tmp_path):
    with pytest.raises(DinoExtendError, match=r"a\.txt is in no format"):
        load(write_labels(tmp_path, {"a.txt": "a caption"}))


@pytest.mark.parametrize(("name", "text"), [("a.xml", voc()), ("a.txt", kitti())])
def test_voc_and_kitti_leave_out_images_with_no_label_file(tmp_path, name, text):
    source, findings = load(write_labels(tmp_path, {name: text}, images=["a.jpg", "b.png"]))
    assert len(source.annotations.images) == 1
    assert "b.png" in found(findings, "note")["no_label_file"]


def test_in_yolo_no_label_file_means_no_objects(tmp_path):
    source, _ = load(write_labels(tmp_path, {"a.txt": YOLO}, images=["a.jpg", "b.png"], class_names=NAMES))
    assert [image.file_name for image in source.annotations.images] == ["a.jpg", "b.png"]


def test_labels_need_exactly_one_image(tmp_path):
    entry = write_labels(tmp_path, {"a.txt": kitti(), "gone.txt": kitti()}, images=["a.jpg", "a.png"])
    errors = found(load(entry)[1], "error")
    assert "a.jpg and a.png" in errors["bad_label"]
    assert "gone" in errors["missing_image"]


def test_voc_ignores_parts_and_treats_difficult_objects_as_regions(tmp_path):
    part = "<part><name>grip</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    source, _ = load(write_labels(tmp_path, {"a.xml": voc(f"{part}<difficult>1</difficult>{BNDBOX}", head="")}))
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]
    assert source.annotations.boxes.crowd.all()


def test_voc_falls_back_on_the_stated_file_name(tmp_path):
    source, _ = load(write_labels(tmp_path, {"a.xml": voc()}, images=["stale.jpg"]))
    assert source.files.paths == [str(tmp_path / "images" / "stale.jpg")]


def test_every_broken_voc_file_is_named(tmp_path):
    files = {"a.xml": voc()[:-5], "b.xml": voc(BNDBOX.replace("20.0", "20,5")), "c.xml": "<annotations/>"}
    error = found(load(write_labels(tmp_path, files))[1], "error")["bad_label"]
    assert all(part in error for part in ("a.xml is not valid XML", "20,5", "<annotations>"))


@pytest.mark.parametrize("score", ["", "0.87"])
@pytest.mark.parametrize("name", ["Car", "Boeing 747", "Zone 1", "7"])
def test_kitti_names_may_hold_spaces_and_numbers(tmp_path, name, score):
    source, _ = load(write_labels(tmp_path, {"a.txt": kitti(name, score)}))
    assert named_boxes(source) == [("a.jpg", name, CORNERS)]


def test_kitti_dontcare_is_a_region_for_every_class(tmp_path):
    source, _ = load(write_labels(tmp_path, {"a.txt": "\n".join(map(kitti, ["DontCare", "Car", "car", "Van"]))}))
    boxes = source.annotations.boxes
    assert [category.name for category in source.annotations.categories] == ["Car", "Van"]
    assert boxes.categories[boxes.crowd].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/classes.txt", "Ball\r\nBaseball bat\r\n"),
        ("obj.names", "Ball\nBaseball bat"),
        ("data.yaml", "nc: 2\nnames: [no, Baseball bat]"),
        ("dataset.yaml", "names:\n  1: Baseball bat\n  0: Ball"),
    ],
)
def test_yolo_finds_its_names(tmp_path, name, text):
    entry = write_labels(tmp_path, {"a.txt": YOLO})
    (tmp_path / name).write_text(text)
    source, findings = load(entry)
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]
    assert not findings.at("error")


def test_yolo_without_names_asks_for_them(tmp_path):
    with pytest.raises(DinoExtendError, match="class_names"):
        load(write_labels(tmp_path, {"a.txt": YOLO}))


@pytest.mark.parametrize("line", [f"{YOLO} 0.9", "1.000e+00\t0.25 0.5 0.3 0.5", "1 0.1 0.25 0.4 0.3 0.2 0.75"])
def test_yolo_takes_scores_floats_and_polygons(tmp_path, line):
    source, _ = load(write_labels(tmp_path, {"a.txt": line}, class_names=NAMES))
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2 is not among"),
        ("1 25 40 30 40", "looks like pixels"),
        ("1 0,25 0,5 0,3 0,5", "0,25"),
        ("1 0.5 0.5", "1 0.5 0.5"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    entry = write_labels(tmp_path, {"a.txt": f"{YOLO}\n{line}"}, class_names=NAMES)
    error = found(load(entry)[1], "error")["bad_label"]
    assert "a.txt, line 2" in error and cause in error


@pytest.mark.parametrize("names", ["names:\n  0:\n  1: Baseball bat", "names: [' ', Baseball bat]"])
def test_an_empty_name_in_the_yaml_is_refused(tmp_path, names):
    (tmp_path / "data.yaml").write_text(names)
    with pytest.raises(DinoExtendError, match=r"data\.yaml has an empty class name for class id 0"):
        load(write_labels(tmp_path, {"a.txt": YOLO}))


@pytest.mark.parametrize("keypoints", ["0.2 0.4 0.3 0.6", "0.2 0.4 2 0.3 0.6 1"])
def test_keypoints_are_not_taken_for_a_polygon(tmp_path, keypoints):
    (tmp_path / "data.yaml").write_text(f"kpt_shape: [2, {len(keypoints.split()) // 2}]\nnames: [Ball, Baseball bat]")
    source, _ = load(write_labels(tmp_path, {"a.txt": f"{YOLO} {keypoints}"}))
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]


def test_a_readme_does_not_decide_the_format(tmp_path):
    files = {"README.roboflow.txt": "many words " * 10, "a.txt": YOLO}
    source, _ = load(write_labels(tmp_path, files, images=["a.jpg"], class_names=NAMES))
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]


def test_mostly_unlabelled_yolo_images_are_a_warning(tmp_path):
    images = ["train/a.jpg", "val/b.jpg", "val/c.jpg"]
    _, findings = load(write_labels(tmp_path, {"a.txt": YOLO}, images=images, class_names=NAMES))
    assert "only this split" in found(findings, "warning")["no_label_file"]


@pytest.mark.parametrize("extra", ["0.9 12", "0.9 12 lost"])
@pytest.mark.parametrize("line", [kitti("Zone 1"), "Zone 1 0.0 0 0 10 20 40 60 0 0 0 0 0 0 0"])
def test_kitti_fields_after_the_score_do_not_shift_the_box(tmp_path, line, extra):
    source, findings = load(write_labels(tmp_path, {"a.txt": f"{line} {extra}"}))
    assert named_boxes(source) == [("a.jpg", "Zone 1", CORNERS)]
    assert list(found(findings, "note")) == ["extra_fields"]


@pytest.mark.parametrize("name", ["#2 pencil", "#", "# of items", "Baseball  bat", "7", "2 x 4", "a: b", "1.5", "nan"])
def test_our_own_kitti_labels_read_back_whole(tmp_path, name):
    detections = Detections(np.array([CORNERS], np.float32), np.array([0.9], np.float32), np.array([1]))
    text = "# a comment\n" + kitti_labels(detections, ["BG", name]) + f"# {kitti()}"
    source, findings = load(write_labels(tmp_path, {"a.txt": text, "b.txt": ""}))
    [(_, written, corners)] = named_boxes(source)
    assert (Vocabulary({}, ()).class_ids([written], ["BG", name]), corners) == ([1], CORNERS)
    assert len(source.annotations.images) == 2 and not findings.at("error")


def test_a_folder_of_empty_label_files_holds_negatives(tmp_path):
    source, findings = load(write_labels(tmp_path, {"a.txt": ""}))
    assert (len(source.annotations.images), named_boxes(source), findings.at("error")) == (1, [], [])


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("GBK", "安全帽"),
        ("Shift_JIS", "帽子"),
        ("Big5", "帽子"),
        ("ISO-8859-1", "café"),
        ("UTF-16", "帽子"),
        ("utf8", "é"),
    ],
)
def test_voc_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = f"<?xml version='1.0' encoding='{encoding}'?>" + voc().replace("Baseball bat", name)
    assert named_boxes(load(write_labels(tmp_path, {"a.xml": text.encode(encoding)}))[0]) == [("a.jpg", name, CORNERS)]


@pytest.mark.parametrize(
    "inside",
    [
        "<polygon><x1>10</x1><y1>20</y1><x2>40</x2><y2>30</y2><x3>20</x3><y3>60</y3></polygon>",
        "<polygon><pt><x>10</x><y>20</y></pt><pt><x>40</x><y>30</y></pt><pt><x>20</x><y>60</y></pt></polygon>",
        "<robndbox><cx>25</cx><cy>40</cy><w>40</w><h>30</h><angle>1.5707963</angle></robndbox>",
        "<bndbox><xmin>40</xmin><ymin>60</ymin><xmax>10</xmax><ymax>20</ymax></bndbox>",
    ],
)
def test_a_voc_box_that_is_beyond_doubt_is_taken_with_a_note(tmp_path, inside):
    source, findings = load(write_labels(tmp_path, {"a.xml": voc(inside)}))
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]
    assert len(findings.at("note")) == 1 and not findings.at("error")


def test_widths_in_place_of_corners_do_not_pass_for_backward_drags(tmp_path):
    lines = [f"Car 0.0 0 0 {left} 30 12 15 0 0 0 0 0 0 0" for left in range(20, 80, 10)]
    assert (
        "width, height"
        in found(load(write_labels(tmp_path, {"a.txt": "\n".join(lines)}))[1], "error")["box_convention"]
    )


@pytest.mark.parametrize(
    "line",
    [
        f"{YOLO} 12",
        f"{YOLO} 0.9 1",
        f"{YOLO} 0.9 12",
        f"{YOLO} Baseball bat",
        f"{YOLO} 0.2 0.4 2 0.3 0.6 1",
        "1 0.1 0.25 0.4 0.25 0.4 0.75 0.1 0.75 0.99",
    ],
)
def test_what_follows_a_yolo_shape_is_ignored_with_a_note(tmp_path, line):
    source, findings = load(write_labels(tmp_path, {"a.txt": line}, class_names=NAMES))
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]
    assert findings.at("note") and not findings.at("error")


def test_yolo_keypoints_that_could_be_a_polygon_ask_for_their_shape(tmp_path):
    entry = write_labels(tmp_path, {"a.txt": f"{YOLO} 0.2 0.4 0.9"}, class_names=NAMES)
    assert "kpt_shape" in found(load(entry)[1], "error")["bad_label"]


@pytest.mark.parametrize("class_names", [None, NAMES])
def test_comments_and_keypoints_count_wherever_the_names_came_from(tmp_path, class_names):
    files = {"a.txt": f"# class x y w h\n{YOLO} 0.2 0.4 0.3 0.6 # checked"}
    entry = write_labels(tmp_path, files, class_names=class_names)
    (tmp_path / "classes.txt").write_text("# sport\nBall\nBaseball bat  # wooden\n")
    (tmp_path / "data.yml").write_text("nc: 2  # of them\nkpt_shape: [2, 2]")
    source, findings = load(entry)
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)] and not findings.at("error")
    assert ("classes.txt" in found(findings, "note").get("yolo_names", "")) == (class_names is None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("names: [Baseball bat, Ball]", 'class 0 is "Ball" in the first and "Baseball bat" in the second'),
        ("names: [Ball]", "missing in the second"),
        ("nc: 3", "has nc: 3"),
    ],
)
def test_names_files_that_disagree_are_an_error_until_one_is_chosen(tmp_path, text, cause):
    entry = write_labels(tmp_path, {"a.txt": YOLO})
    (tmp_path / "classes.txt").write_text("Ball\nBaseball bat")
    (tmp_path / "data.yml").write_text(text)
    error = found(load(entry)[1], "error")["names_disagree"]
    assert all(part in error for part in (cause, "classes.txt", "data.yml"))
    _, findings = load(entry | {"class_names": tmp_path / "classes.txt"})
    assert cause in found(findings, "warning")["names_disagree"] and not findings.at("error")


def test_a_chosen_file_must_agree_with_its_own_nc(tmp_path):
    (tmp_path / "bats.yaml").write_text("nc: 3\nnames: [Ball, Baseball bat]")
    entry = write_labels(tmp_path, {"a.txt": YOLO}, class_names=tmp_path / "bats.yaml")
    assert "nc: 3" in found(load(entry)[1], "error")["names_disagree"]


@pytest.mark.parametrize(
    ("line", "shape"), [(f"{YOLO} 0.2 0.4 0.3 0.6", "[2, 2]"), ("1 0.1 0.25 0.4 0.3 0.2 0.75 0.1 0.5", "[17, 3]")]
)
def test_kpt_shape_in_a_file_of_another_name_counts_only_if_it_fits(tmp_path, line, shape):
    (tmp_path / "pose.yaml").write_text(f"kpt_shape: {shape}")
    source, _ = load(write_labels(tmp_path, {"a.txt": line}, class_names=NAMES))
    assert named_boxes(source) == [("a.jpg", "Baseball bat", CORNERS)]
