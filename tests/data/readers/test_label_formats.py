import pytest

from dino_extend.core.errors import DinoExtendError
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


def test_a_folder_of_something_else_asks_for_the_format(tmp_path):
    with pytest.raises(DinoExtendError, match="set `format`"):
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
