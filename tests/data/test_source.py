import pytest

from dino_extend.core.errors import DinoExtendError
from tests.datasets import load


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
