import json
from dataclasses import replace

import pytest

from dino_extend import DinoExtendError
from dino_extend.core.detections import QuerySet
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.metadata import ExportMetadata, read_metadata

METADATA = ExportMetadata(("BG", 'é; "x"'), Preprocessing(stretch_to=(96, 64)), True, (QuerySet(20, (1,)),), "abc")


def changed(**entries):
    return {"dino_extend": json.dumps(json.loads(METADATA.to_properties()["dino_extend"]) | entries)}


def test_it_comes_back_as_it_was_and_other_files_have_none():
    assert read_metadata(METADATA.to_properties()) == METADATA
    assert read_metadata({"author": "TAO"}) is None


def test_only_the_end_to_end_form_needs_version_2():
    forms = (replace(METADATA, end_to_end=each).to_properties()["dino_extend"] for each in (False, True))
    assert [json.loads(form)["format_version"] for form in forms] == [1, 2]


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(DinoExtendError, match=r"m\.onnx has format version 3.*upgrade"):
        read_metadata(changed(format_version=3), "m.onnx")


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
