"""Labels that no reader takes get an error that names a file and lists the formats."""

import pytest

from dino_extend.core.errors import DinoExtendError
from dino_extend.scaffold.tree import DatasetTree
from tests.datasets import load, write_labels
from tests.tool_exports import labelme, shape

UNKNOWN = {
    "createml.json": '[{"image": "a.jpg", "annotations": [{"label": "bat", "coordinates": {"x": 1}}]}]',
    "a.json": '{"objects": [{"classTitle": "bat"}]}',
    "a.xml": "<dataset><box top='1'/></dataset>",
    "a.txt": "10 20 40 20 40 60 10 60 plane 0",  # DOTA
    "boxes.csv": "image,x,y,w,h\na.jpg,10,20,30,40",
    "train.odgt": '{"ID": "a"}\n{"ID": "b"}',
    "train.tfrecord": b"\x8f\x01\0\0\xff\xfe",
}


def error_for(name):
    return pytest.raises(DinoExtendError, match=rf"labels/{name} is in no format.* COCO, Pascal VOC, YOLO, .* CSV")


@pytest.mark.parametrize("name", UNKNOWN)
def test_in_a_source_and_in_a_dataset(tmp_path, name):
    entry = write_labels(tmp_path, {name: UNKNOWN[name], "README.txt": "About this data. " * 99}, images=["a.jpg"])
    with error_for(name):
        load(entry)
    for key in ("json_file", "label_dir"):
        with error_for(name):
            load({"image_dir": entry["image_dir"], key: tmp_path / "labels" / name})
    with error_for(name):
        raise DatasetTree(tmp_path).no_annotations()


@pytest.mark.parametrize(("name", "text"), [("b.txt", "0 .5 .5 .2 .2"), ("b.json", labelme(shape()))])
def test_a_known_format_without_its_images_is_not_called_unknown(tmp_path, name, text):
    write_labels(tmp_path, {name: text}, images=["a.jpg"])
    assert f"{name} needs an image called b.jpg" in str(DatasetTree(tmp_path).no_annotations())
