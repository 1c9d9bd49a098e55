import json

import pytest

from dino_extend import DinoExtendError
from dino_extend.core.detections import QuerySet
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.metadata import ExportMetadata, choose_input_size, read_metadata
from dino_extend.spec.tasks import ExportSpec

SMALL = Preprocessing(short_side=256, max_side=448)
TAO = {"input_width": 960, "input_height": 544}
METADATA = ExportMetadata(("BG", 'é; "x"'), Preprocessing(stretch_to=(96, 64)), True, (QuerySet(20, (1,)),), "abc")


def changed(**entries):
    return {"dino_extend": json.dumps(json.loads(METADATA.to_properties()["dino_extend"]) | entries)}


def test_it_comes_back_as_it_was_and_other_files_have_none():
    assert read_metadata(METADATA.to_properties()) == METADATA
    assert read_metadata({"author": "TAO"}) is None


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(DinoExtendError, match=r"m\.onnx has format version 2.*upgrade"):
        read_metadata(changed(format_version=2), "m.onnx")


@pytest.mark.parametrize(
    "properties",
    [
        {"dino_extend": "{"},
        {"dino_extend": "[]"},
        changed(classes=3),
        changed(classes=["BG"]),
        changed(format_version="1"),
    ],
)
def test_damage_is_named(properties):
    with pytest.raises(DinoExtendError, match="damaged"):
        read_metadata(properties)


@pytest.mark.parametrize(
    ("keys", "trained", "image", "size", "message"),
    [
        ({}, Preprocessing(), None, (960, 544), ""),
        ({}, Preprocessing(), (640, 480), (960, 544), "Note: The input is 960 x 544, but the checkpoint sees these"),
        ({}, SMALL, (768, 512), (384, 256), "Note: The input is 384 x 256, not TAO's"),
        ({}, Preprocessing(short_side=378), (567, 378), (567, 378), "not TAO's"),
        ({}, Preprocessing(short_side=640), (640, 480), (853, 640), "not TAO's"),
        (TAO, SMALL, None, (960, 544), "the checkpoint sees 16:9 images at 448 x 254"),
        ({}, SMALL, None, (448, 254), "16:9 images"),
        ({}, Preprocessing(short_side=1536, max_side=1536), (50, 50), (1536, 1536), "not TAO's"),
        ({}, Preprocessing(stretch_to=(640, 640)), (768, 512), (640, 640), "not TAO's"),
        (TAO, SMALL, (768, 512), (960, 544), "Warning: The input is 960 x 544"),
        ({"input_width": 384, "input_height": 256}, SMALL, (768, 512), (384, 256), ""),
        ({"input_width": 1280}, Preprocessing(), None, (1280, 544), ""),
    ],
)
def test_the_size_and_what_is_said_of_it(keys, trained, image, size, message, capsys):
    assert choose_input_size(ExportSpec(**keys), trained, image) == size
    said = capsys.readouterr().err
    assert message in said and bool(said) == bool(message)
