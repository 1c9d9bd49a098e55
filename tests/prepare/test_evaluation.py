import numpy as np
import pytest

from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.evaluation.metrics import score
from dino_extend.prepare import prepare_evaluation
from dino_extend.prepare.evaluation import prepare_for_columns
from dino_extend.spec import load_spec
from tests.datasets import BAT, CORNERS, OLD, coco, make_spec, one_box_each, write_coco, write_remap


def prepare(checkpoint, source, **dataset):
    spec = load_spec(make_spec(None, test_data_sources=source, **dataset))
    return prepare_evaluation(spec, open_checkpoint(checkpoint), spec.dataset.test_data_sources)


def test_the_data_sets_own_ids_are_kept_and_a_lacking_class_is_a_notice(named, tmp_path, capsys):
    contents = coco({0: "Bag", 4: "Man", 5: "Person", "b": BAT, 9: "bag"}, one_box_each("bag", "Man", "Person", BAT))
    contents["images"][0]["id"] = contents["annotations"][0]["image_id"] = "first"
    data = prepare(named, write_coco(tmp_path, contents), class_aliases={"Man": "Person"})
    assert (data.image_ids, data.category_ids) == (["first", 2, 3, 4], {1: 5, 3: 9})
    assert data.images.class_ids.tolist() == [3, 1, 1]
    assert BAT in capsys.readouterr().err


def test_annotation_id_zero_and_missing_fields_cost_no_ap(named, tmp_path):
    contents = coco(OLD, one_box_each("Bag"))
    contents["annotations"][0]["id"] = 0
    data = prepare(named, write_coco(tmp_path, contents))
    perfect = Detections(np.float32([CORNERS]), np.float32([0.9]), np.int64([3]))
    assert score(data.images, [perfect], data.classes).mAP == pytest.approx(1)


def test_unnamed_classes_are_named_as_for_training(nameless, tmp_path):
    assert prepare(nameless, write_coco(tmp_path, coco(OLD, one_box_each("Bag")))).classes == OLD
    source = write_coco(tmp_path, coco([*OLD, BAT], one_box_each("Bag", BAT)))
    with pytest.raises(DinoExtendError, match="no names for 4 of its 4 classes"):
        prepare(nameless, source)
    assert prepare(nameless, source, num_classes=5).classes == OLD
    write_remap(nameless, BAT)
    assert list(prepare(nameless, source).checkpoint.metadata.classes) == OLD


def test_unnamed_columns_that_could_be_off_by_one_are_a_question(tmp_path):
    spec = load_spec(make_spec(None, test_data_sources=write_coco(tmp_path, coco(OLD[1:], one_box_each("Bag")))))
    model, sources = tmp_path / "model.onnx", spec.dataset.test_data_sources
    assert prepare_for_columns(spec, model, [None] * 4, sources).classes == OLD
    with pytest.raises(DinoExtendError, match='"Person", or the background'):
        prepare_for_columns(spec, model, [None] * 3, sources)


def test_all_errors_are_raised_together(named, tmp_path):
    source = write_coco(tmp_path, coco(OLD, [[("Bag", [5, 5, -900, 1])]]), images=False)
    with pytest.raises(DinoExtendError, match=r"(?s)2 problems.*not found.*negative size"):
        prepare(named, source)
