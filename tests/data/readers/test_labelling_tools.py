"""The formats that labelme, CVAT and Label Studio write by default."""

import json

import pytest

from dino_extend.core.errors import DinoExtendError
from tests.datasets import BAT, CORNERS, found, load, named_boxes, write_image, write_labels
from tests.tool_exports import CVAT_BOX, RECTANGLE, cvat, cvat_image, labelme, region, shape, task

EXPECTED = [("a.jpg", BAT, CORNERS)]


def load_labelme(tmp_path, *shapes):
    return load(write_labels(tmp_path, {"a.json": labelme(*shapes), "notes.json": "{}"}, images=["a.jpg", "b.jpg"]))


@pytest.mark.parametrize(
    ("shapes", "corners"),
    [
        ([shape("rectangle", [40, 20], [10, 60])], CORNERS),
        ([shape("rectangle", [10, 20], [40, 20], [40, 60], [10, 60])], CORNERS),
        ([shape(None, [10, 20], [40, 30], [20, 60])], CORNERS),
        ([shape("circle", [30, 40], [33, 44])], [25, 35, 35, 45]),
        ([shape("polygon", [10, 20], [15, 25], group_id=0), shape("polygon", [35, 55], [40, 60], group_id=0)], CORNERS),
        ([shape(), shape("point", [5, 5]), shape("line", [1, 1], [9, 9])], CORNERS),
    ],
)
def test_labelme_shapes(tmp_path, shapes, corners):
    source, findings = load_labelme(tmp_path, *shapes)
    assert named_boxes(source) == [("a.jpg", BAT, corners)] and not findings.at("error")
    assert "b.jpg" in found(findings, "note")["no_label_file"]


def test_labelme_has_its_own_ignore_region(tmp_path):
    source, _ = load_labelme(tmp_path, shape(), shape(label="__ignore__"))
    assert (named_boxes(source), source.annotations.boxes.crowd.tolist()) == (EXPECTED * 2, [False, True])


@pytest.mark.parametrize("bad", [None, {"label": BAT}, shape("polygon", [1, 2, 3]), shape(label=None)])
def test_a_bad_labelme_shape_is_named_and_the_rest_are_read(tmp_path, bad):
    source, findings = load_labelme(tmp_path, bad, shape())
    assert named_boxes(source) == EXPECTED and "a.j" in found(findings, "error")["bad_label"]


@pytest.mark.parametrize(
    "shapes",
    [
        f'{CVAT_BOX}<tag label="day"/><points label="grip" points="1,2"/>',
        f'<box label="{BAT}" xtl="5" ytl="25" xbr="45" ybr="55" rotation="90"/>',
        f'<polygon label="{BAT}" points="10,20;40,30;20,60"/>',
        f'<ellipse label="{BAT}" cx="25" cy="40" rx="20" ry="15" rotation="90"/>',
        f'<mask label="{BAT}" rle="0, 1200" left="10" top="20" width="30" height="40"/>',
        "".join(f'<polygon label="{BAT}" group_id="1" points="{part}"/>' for part in ("10,20;15,25", "35,55;40,60")),
    ],
)
def test_cvat_shapes(tmp_path, shapes):
    files = {"annotations.xml": cvat(cvat_image("a.jpg", shapes), cvat_image("b.jpg", ""))}
    source, findings = load(write_labels(tmp_path, files, images=["a.jpg", "b.jpg"]))
    assert named_boxes(source) == EXPECTED and not findings.at("error")
    assert (source.annotations.format, len(source.annotations.images)) == ("cvat", 2)


@pytest.mark.parametrize("key", ["label_dir", "json_file"])
def test_cvat_tracks_give_a_box_in_each_frame_that_shows_them(tmp_path, key):
    boxes = [CVAT_BOX.replace(f'label="{BAT}"', f'frame="{frame}" outside="{frame - 1}"') for frame in (1, 2)]
    frames = [f"frame_00000{frame}.PNG" for frame in range(3)]
    write_labels(tmp_path, {"v.xml": cvat(f'<track id="0" label="{BAT}">{"".join(boxes)}</track>')}, images=frames)
    source, findings = load({"image_dir": tmp_path / "images", key: tmp_path / "labels" / "v.xml"})
    assert [image.file_name for image in source.annotations.images] == frames
    assert named_boxes(source) == [(frames[1], BAT, CORNERS)] and not findings.at("error")


def test_frames_that_a_cvat_job_does_not_cover_are_not_taken_as_empty(tmp_path):
    meta = "<start_frame>2</start_frame><stop_frame>5</stop_frame><frame_filter>step=3</frame_filter>"
    box = CVAT_BOX.replace(f'label="{BAT}"', 'frame="2"')
    tracks = f'<track label="{BAT}">{box}</track><track label="pose"><track label="knee"/></track>'
    frames = [f"frame_{frame:06}.PNG" for frame in range(9)]
    source, _ = load(write_labels(tmp_path, {"v.xml": cvat(f"<meta><job>{meta}</job></meta>", tracks)}, images=frames))
    assert [image.file_name for image in source.annotations.images] == [frames[2], frames[5]]


def test_a_cvat_project_of_several_videos_is_refused(tmp_path):
    project = cvat("<meta><project><tasks><task/><task/></tasks></project></meta>", '<track task_id="2"/>')
    with pytest.raises(DinoExtendError, match="several videos"):
        load(write_labels(tmp_path, {"v.xml": project}, images=["frame_000000.PNG"]))


def test_a_bad_cvat_box_names_its_image_and_the_field(tmp_path):
    files = {"annotations.xml": cvat(cvat_image("a.jpg", CVAT_BOX.replace("xbr", "x2")))}
    error = found(load(write_labels(tmp_path, files, images=["a.jpg"]))[1], "error")["bad_label"]
    assert "a.jpg" in error and "has no 'xbr'" in error


def load_tasks(tmp_path, tasks):
    write_image(tmp_path / "a.jpg")
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    source, findings = load({"image_dir": tmp_path, "json_file": tmp_path / "export.json"})
    assert source.files.paths == [str(tmp_path / "a.jpg")]
    return [box[1:] for box in named_boxes(source)], findings


@pytest.mark.parametrize(
    "results",
    [
        [region(RECTANGLE), {"value": {"choices": ["day"]}}, region({"x": 5, "y": 5, "width": 1}, "keypoint")],
        [region({"x": 40, "y": 25, "width": 40, "height": 37.5, "rotation": 90})],  # about its top left corner
        [region({"points": [[10, 25], [40, 30], [20, 75]]}, "polygon")],
        [region({"x": 25, "y": 50, "radiusX": 15, "radiusY": 25}, "ellipse")],
        [{"id": "r", "value": RECTANGLE}, {"id": "r", "value": RECTANGLE | {"labels": [BAT]}}],
        [region(RECTANGLE) | {"original_width": 200, "original_height": 160}],
    ],
)
def test_label_studio_regions(tmp_path, results):
    boxes, findings = load_tasks(tmp_path, [task("a.jpg", *results)])
    assert boxes == [(BAT, CORNERS)] and not findings.at("error")


@pytest.mark.parametrize(
    "tasks",
    [
        [task("/data/upload/3/0a1b2c3d-a.jpg", region(RECTANGLE))],
        [task("", region(RECTANGLE)) | {"data": {"photo": "/data/local-files/?d=set/a.jpg", "site": "north"}}],
        [{"image": "a.jpg", "id": 1, "annotation_id": 1, "label": [region(RECTANGLE)["value"]]}],
        [{"image": "b.jpg", "id": 2}, {"image": "a.jpg", "annotation_id": 1, "label": [region(RECTANGLE)["value"]]}],
        task("a.jpg", region(RECTANGLE)),
    ],
)
def test_label_studio_tasks_find_their_image(tmp_path, tasks):
    assert load_tasks(tmp_path, tasks)[0] == [(BAT, CORNERS)]


def test_only_one_finished_annotation_of_a_task_counts(tmp_path):
    good, other = {"result": [region(RECTANGLE)]}, {"result": [region(RECTANGLE | {"x": 50})]}
    annotations = [good | {"updated_at": "2025"}, other | {"updated_at": "2024"}, other | {"was_cancelled": True}]
    unlabelled = {"data": {"image": "b.jpg"}, "annotations": [], "predictions": [other]}
    boxes, findings = load_tasks(tmp_path, [task("a.jpg") | {"annotations": annotations}, unlabelled])
    notes = found(findings, "note")
    assert boxes == [(BAT, CORNERS)] and "b.jpg" in notes["unlabelled_samples"] and "several_annotations" in notes


@pytest.mark.parametrize("mask", [region({"rle": [0, 1]}, "brush"), region({"imageDataURL": "data:,"}, "bitmask")])
def test_a_brush_mask_is_not_dropped_without_a_word(tmp_path, mask):
    _, findings = load_tasks(tmp_path, [task("a.jpg", mask)])
    assert "brush mask" in found(findings, "error")["bad_label"]


def test_regions_of_two_images_are_not_put_on_one(tmp_path):
    pair = task("b.jpg", *(region(RECTANGLE) | {"to_name": name} for name in ("image", "thermal")))
    _, findings = load_tasks(tmp_path, [task("a.jpg"), pair])
    assert "several images" in found(findings, "error")["bad_label"]


def test_a_coco_file_in_label_dir_is_sent_to_json_file(tmp_path):
    with pytest.raises(DinoExtendError, match="goes in json_file"):
        load(write_labels(tmp_path, {"all.json": '{"images": []}'}, images=["a.jpg"]))


@pytest.mark.parametrize("identifier", [None, "result1"])
def test_imported_results_that_share_an_id_stay_apart(tmp_path, identifier):
    results = [region(RECTANGLE | {"x": left}) | {"id": identifier} for left in (10, 50)]
    assert load_tasks(tmp_path, [task("a.jpg", *results)])[0] == [(BAT, CORNERS), (BAT, [50, 20, 80, 60])]
