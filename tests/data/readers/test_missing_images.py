"""Labels whose images were renamed on upload, or are inside a video or the label file."""

import base64
import json
import shlex
import subprocess

import pytest

from dino_extend.core.errors import DinoExtendError
from dino_extend.scaffold.tree import DatasetTree
from tests.datasets import BAT, BOX, CORNERS, coco, found, load, named_boxes, write_image, write_labels
from tests.tool_exports import RECTANGLE, cvat, labelme, region, shape, task

RENAMED = {"cat (1)": "cat_1", "Screenshot 2024-05-01 at 10.15.02": "Screenshot_2024-05-01_at_10.15.02", "é&b": "éb"}


def load_export(tmp_path, contents, images):
    entry = write_labels(tmp_path, {"export.json": json.dumps(contents)}, images=images)
    return load(entry | {"label_dir": tmp_path / "labels/export.json"})


def coco_naming(file_name):
    contents = coco([BAT], [[(BAT, BOX)]])
    contents["images"][0]["file_name"] = file_name
    return contents


@pytest.mark.parametrize(("stem", "uploaded"), RENAMED.items())
@pytest.mark.parametrize("export", ["json", "coco", "yolo"])
def test_an_upload_is_found_under_its_own_name(tmp_path, stem, uploaded, export):
    name, images = f"/data/upload/3/1a2b3c40-{uploaded}.jpg", [f"{stem}.jpg"]
    if export == "yolo":
        files = {f"1a2b3c40-{uploaded}.txt": "0 .25 .5 .3 .5", "classes.txt": BAT}
        source, findings = load(write_labels(tmp_path, files, images=images))
    else:
        contents = coco_naming(name) if export == "coco" else [task(name, region(RECTANGLE))]
        source, findings = load_export(tmp_path, contents, images)
    assert source.files.paths == [str(tmp_path / "images" / images[0])] and not findings.at("error")
    assert [box[1:] for box in named_boxes(source)] == [(BAT, CORNERS)]
    assert DatasetTree(tmp_path).image_folder("labels", [f"1a2b3c40-{uploaded}"]) == "images"


def test_two_files_that_would_get_one_name_are_an_error(tmp_path):
    tasks = [task("/data/upload/3/1a2b3c40-cat_1.jpg", region(RECTANGLE))]
    _, findings = load_export(tmp_path, tasks, ["cat (1).jpg", "cat_1.jpg"])
    assert all(name in found(findings, "error")["ambiguous_image"] for name in ("cat (1).jpg", "/cat_1.jpg"))


def test_a_date_is_not_an_uploads_prefix(tmp_path):
    _, findings = load_export(tmp_path, coco_naming("20240501-cat.jpg"), ["cat.jpg"])
    assert "missing_image" in found(findings, "error")


def test_the_command_for_embedded_images_works(tmp_path):
    image = write_image(tmp_path / "original.jpg")
    embedded = json.loads(labelme(shape())) | {"imageData": base64.b64encode(image.read_bytes()).decode()}
    entry = write_labels(tmp_path / "my set", dict.fromkeys(["a.json", "b.json"], json.dumps(embedded)), images=[])
    assert "imageData" in str(DatasetTree(tmp_path / "my set").no_annotations())
    with pytest.raises(DinoExtendError, match="imageData"):
        load(entry)
    own = write_image(tmp_path / "my set/images/b.jpg").read_bytes()
    subprocess.run(shlex.split(found(load(entry)[1], "error")["missing_image"].split("`")[1]), check=True)
    assert named_boxes(load(entry)[0]) == [("a.jpg", BAT, CORNERS), ("b.jpg", BAT, CORNERS)]
    assert (tmp_path / "my set/images/b.jpg").read_bytes() == own


def test_a_cvat_video_without_its_frames_says_how_to_extract_them(tmp_path):
    track = f'<track label="{BAT}"><box frame="0" xtl="10" ytl="20" xbr="40" ybr="60"/></track>'
    write_labels(tmp_path, {"annotations.xml": cvat(track), "clip.mp4": ""}, images=[])
    with pytest.raises(DinoExtendError, match=r"(?s)frame_000000\.png.*ffmpeg .*clip\.mp4 .*-start_number 0"):
        load({"image_dir": tmp_path / "labels", "label_dir": tmp_path / "labels"})
