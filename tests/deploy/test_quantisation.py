"""The accurate add-on's exports, on tiny encoders with random weights."""

from pathlib import Path

import numpy as np
import pytest

from dino_extend import DinoExtendError, export, load, toy
from dino_extend.checkpoint.encoders import accurate_config
from dino_extend.checkpoint.from_names import with_named_add_on
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.deploy import checked_export
from dino_extend.toy.scenes import write_scenes
from tests.deploy.graphs import altered, nodes, onnx
from tests.encoders import write_encoders

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accurate")
    write_encoders(folder)
    head = accurate_config(folder / "detector", folder / "backbone")
    save_checkpoint(with_named_add_on(open_checkpoint(toy.DETECTOR), {"star": "star"}, head), folder / "model.pth")
    return {"checkpoint": folder / "model.pth", "images": write_scenes(folder / "scenes", 2, seed=0)["image_dir"]}


def test_int8_changes_only_the_encoders_of_an_end_to_end_file(given):
    result = export(**given, end_to_end=True, int8=True)
    assert result.onnx_file.name == "model_end_to_end_int8.onnx"
    assert result.checks.parity.ok(1e-4) and result.checks.int8.confident
    products = [node.name for node in nodes(onnx.load(result.onnx_file), "MatMulInteger")]
    assert len(products) == 3 * 6 and all("/encoders.0/" in name for name in products)  # six in each layer
    image = next(Path(given["images"]).iterdir())
    found, expected = (
        load(path).predict(image, 0).of_classes([0, 1]) for path in (result.onnx_file, given["checkpoint"])
    )
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def test_a_fixed_graph_in_which_int8_loses_the_add_ons_class_is_refused(given, monkeypatch):
    quantise, fault = checked_export.to_int8, np.float32([0, 0, 0, -20])
    monkeypatch.setattr(checked_export, "to_int8", lambda model: altered(quantise(model), "pred_logits", "Add", fault))
    with pytest.raises(DinoExtendError, match="INT8 changes the add-on's detections: 0 of"):
        export(**given, int8=True)


def test_int8_needs_encoders_and_images(given, tmp_path):
    with pytest.raises(DinoExtendError, match="has none"):
        export(checkpoint=toy.DETECTOR, output=tmp_path / "model.onnx", int8=True)
    with pytest.raises(DinoExtendError, match="checked on real images"):
        export(checkpoint=given["checkpoint"], int8=True)
