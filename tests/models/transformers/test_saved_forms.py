"""The other ways in which a transformers detector is saved, and the models that only look like one."""

import json
import shutil

import pytest
import torch

from dino_extend import DinoExtendError, inspect, load, remap
from dino_extend.checkpoint.detector import build_detector, checkpoint_of
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint

transformers = pytest.importorskip("transformers")

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
TWO_STAGE = {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 12}


def without_weights(source, folder):
    """A copy of the settings, and the model."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return transformers.AutoModelForObjectDetection.from_pretrained(source)


def assert_same_model(path, source):
    found, expected = load(path), load(source)
    assert (found.classes, found.preprocessing) == (expected.classes, expected.preprocessing)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "prefix"),
    [("detr", "model."), ("deformable_detr", ""), ("rt_detr", "net._orig_mod."), ("rf_detr", "model.")],
)
def test_a_model_that_lightning_saved(tiny, tmp_path, family, prefix):
    model = without_weights(tiny(family), folder := tmp_path / "run")
    state = model.state_dict(prefix=prefix) | model.state_dict(prefix="ema.") | {"criterion.weight": torch.ones(3)}
    torch.save({"state_dict": state, "epoch": 3, "optimizer_states": [{}]}, path := folder / "model.ckpt")
    assert_same_model(path, tiny(family))
    assert load(remap(path, "bat").output).classes == ["circle", "square", "bat"]
    opened = open_checkpoint(path)
    save_checkpoint(checkpoint_of(build_detector(opened), opened, opened.metadata), tmp_path / "trained")
    again = transformers.AutoModelForObjectDetection.from_pretrained(tmp_path / "trained")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    (folder / "config.json").unlink()
    with pytest.raises(DinoExtendError, match=r"without their config\.json.*save_pretrained"):
        inspect(path)


def test_sharded_weights(tiny, tmp_path):
    without_weights(tiny("detr"), folder := tmp_path / "model").save_pretrained(folder, max_shard_size="400KB")
    first, *_, last = sorted(folder.glob("model-*"))
    for path in (folder, first):
        assert_same_model(path, tiny("detr"))
    assert inspect(remap(folder, "bat").output).classes == ("circle", "square", "bat")
    last.unlink()
    with pytest.raises(DinoExtendError, match=f"lists {last.name}, which is missing"):
        inspect(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(DinoExtendError, match="no weight_map of files in its own folder"):
        inspect(folder)


def test_an_image_processor_inside_a_processor(tiny, tmp_path):
    own = shutil.copytree(tiny("detr"), tmp_path / "model") / "preprocessor_config.json"
    own.with_name("processor_config.json").write_text(json.dumps({"image_processor": json.loads(own.read_bytes())}))
    own.unlink()
    assert inspect(own.parent).preprocessing == inspect(tiny("detr")).preprocessing


@pytest.mark.parametrize("architectures", [["RfDetrForInstanceSegmentation"], None])
def test_a_segmentation_model_is_not_a_detector(tiny, tmp_path, architectures):
    config = transformers.AutoConfig.from_pretrained(tiny("rf_detr"))
    transformers.RfDetrForInstanceSegmentation(config).save_pretrained(tmp_path)
    config.architectures = architectures
    config.save_pretrained(tmp_path)
    with pytest.raises(DinoExtendError, match=r"is a segmentation model.*RfDetrForObjectDetection"):
        inspect(tmp_path)


@pytest.mark.parametrize(
    "edit", [{"keep_class": "square"}, {"fresh_classes": "square,bat"}, {"merge_class": {"shape": "circle,square"}}]
)
@torch.no_grad()
def test_two_stage_deformable_detr_keeps_the_row_that_picks_its_queries(tiny, tmp_path, edit):
    source = tiny("deformable_detr", **TWO_STAGE)
    before, after = load(source)(IMAGES), load(remap(source, output=tmp_path / "out", **edit).output)(IMAGES)
    torch.testing.assert_close(after.pred_boxes, before.pred_boxes)
    if "merge_class" not in edit:
        torch.testing.assert_close(after.pred_logits[..., 0], before.pred_logits[..., 1])
