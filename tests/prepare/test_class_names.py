from pathlib import Path

import pytest

from dino_extend import init, remap, validate
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.toy import DETECTOR
from dino_extend.toy.scenes import write_scenes

VOC = ["aeroplane", "diningtable", "motorbike", "pottedplant", "sofa", "tvmonitor"]
COCO = ["airplane", "dining table", "Motorcycle", "potted_plant", "couch", "TV"]


@pytest.mark.parametrize(("data", "model"), [(VOC, COCO), (COCO, VOC)])
def test_pascal_vocs_spellings_are_cocos_classes(data, model):
    assert Vocabulary({}, ()).class_ids([*data, "shark"], model) == [*range(6), None]


def test_a_model_that_has_both_spellings_keeps_them_apart():
    assert Vocabulary({}, ()).class_ids(["Couch", "sofa"], ["sofa", "couch"]) == [1, 0]


def test_an_alias_or_an_ignored_name_comes_first():
    assert Vocabulary({"couch": "chair"}, ["tv"]).class_ids(["couch", "tv"], ["sofa", "chair", "tvmonitor"]) == [
        1,
        None,
    ]


@pytest.mark.slow
def test_only_a_class_that_the_model_has_under_neither_spelling_is_new(tmp_path):
    labels = Path(write_scenes(tmp_path / "data", 12, seed=1, labelled=["circle", "triangle"])["json_file"])
    labels.write_text(labels.read_text().replace('"circle"', '"couch"'))
    model = remap(DETECTOR, rename_class={"circle": "sofa"}, output=tmp_path / "model.pth").output
    first = init(model, labels, output=tmp_path / "train.yaml")
    assert first.new_classes == ["triangle"]
    assert validate(first.path).ok
    fresh = init(model, labels, output=tmp_path / "fresh.yaml", fresh_classes=True)
    assert "keeps its weights for sofa" in str(validate(fresh.path))
