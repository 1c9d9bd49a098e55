"""Every family through the commands, with transformers itself as the judge."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import dino_extend
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.models.transformers.families import FAMILIES

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")
from benchmarks.families import training_spec, write_random_model  # noqa: E402

TWO_STAGE = {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 12}
# Of our code, RT-DETRv2 runs the same as RT-DETR. tests/deploy/test_model.py has every family.
VARIANTS = [*((family, {}) for family in FAMILIES if family != "rt_detr_v2"), ("deformable_detr", TWO_STAGE)]
each_variant = pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=lambda value: str(value or ""))
IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_same_as_in_transformers(ours, folder, family):
    theirs, loading = transformers.AutoModelForObjectDetection.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    assert list(theirs.config.id2label.values()) == ours.classes
    expected, output = theirs(IMAGES), ours(IMAGES)
    scores = expected.logits.softmax(-1)[..., :-1] if FAMILIES[family].softmax else expected.logits.sigmoid()
    torch.testing.assert_close(output.pred_logits.sigmoid(), scores, rtol=0, atol=1e-5)
    torch.testing.assert_close(output.pred_boxes, expected.pred_boxes, rtol=0, atol=1e-5)


def trained(start, tmp_path, scenes, mode, *overrides):
    spec = training_spec(start, tmp_path / mode, scenes, scenes, mode, 1)
    spec["dataset"] |= {"batch_size": 4, "test_data_sources": scenes}
    return spec, dino_extend.train(spec, overrides)


@each_variant
def test_distill_gives_a_folder_that_transformers_opens(tiny, scenes, tmp_path, family, changes):
    source = tiny(family, **changes)
    assert dino_extend.inspect(source).family == f"transformers {FAMILIES[family].title}"
    start = dino_extend.remap(source, "triangle", output=tmp_path / "start").output
    assert_same_as_in_transformers(dino_extend.load(start), start, family)
    replay = f"train.retention.replay_sources.image_dir={scenes['image_dir']}"
    _, result = trained(start, tmp_path, scenes, "distill", replay)
    model = dino_extend.load(result.checkpoint)
    assert_same_as_in_transformers(model, result.model_folder, family)
    before = dino_extend.load(start).state_dict()
    moved = {name.split(".")[0] for name, weight in model.named_parameters() if not weight.equal(before[name])}
    assert moved == {"backbone", "transformer"}


@each_variant
def test_exact_keeps_the_bits_and_exports(tiny, scenes, tmp_path, family, changes):
    pytest.importorskip("onnxruntime")
    source = tiny(family, **changes)
    start = dino_extend.remap(source, "triangle", output=tmp_path / "start").output
    _, result = trained(start, tmp_path, scenes, "exact")
    assert result.model_folder is None
    assert "transformers cannot load a model with an add-on" in str(result)
    with torch.no_grad():
        before, after = dino_extend.load(source)(IMAGES), dino_extend.load(result.checkpoint)(IMAGES)
        for base in (source, start):
            assert all(map(torch.equal, dino_extend.load(base, add_ons=[result.add_on])(IMAGES), after))
    assert torch.equal(after.pred_logits[:, :12, :2], before.pred_logits)
    assert torch.equal(after.pred_boxes[:, :12], before.pred_boxes)
    exported = dino_extend.export(checkpoint=result.checkpoint, images=scenes["image_dir"])
    assert exported.classes == ("BG", "circle", "square", "triangle")


@pytest.mark.parametrize("family", ["detr", "rt_detr"])
def test_the_other_commands(tiny, scenes, tmp_path, family):
    source, folder = tiny(family), Path(scenes["image_dir"])
    first = dino_extend.init(source, scenes["json_file"], output=tmp_path / "train.yaml")
    assert first.new_classes == ["triangle"]
    assert dino_extend.validate(first.path).ok
    result = dino_extend.train(first.path, ["train.num_epochs=1", "train.retention.mode=off", "dataset.workers=0"])
    spec = {"results_dir": tmp_path, "dataset": {"test_data_sources": scenes, "workers": 0}}
    by_file, by_folder = (
        dino_extend.evaluate(spec, [f"evaluate.checkpoint={path}"]) for path in (result.checkpoint, result.model_folder)
    )
    assert by_file.mAP == by_folder.mAP
    found = dino_extend.inference(checkpoint=result.model_folder, images=folder, output=tmp_path / "found", threshold=0)
    assert len(found.detections) == 8
    compared = dino_extend.compare(source, result.model_folder, spec)
    assert [change.name for change in compared.comparison.new] == ["triangle"]


def test_a_resumed_run_has_the_weights_of_an_unbroken_one(tiny, scenes, tmp_path):
    start = dino_extend.remap(tiny("d_fine"), "triangle", output=tmp_path / "start").output
    spec, _ = trained(start, tmp_path, scenes, "distill")
    resumed = dino_extend.train(spec, ["train.num_epochs=2"])
    unbroken = dino_extend.train(spec, ["train.num_epochs=2", f"results_dir={tmp_path / 'unbroken'}"])
    assert open_checkpoint(resumed.model_folder).fingerprint == open_checkpoint(unbroken.model_folder).fingerprint


@pytest.mark.parametrize("family", ["detr", "rf_detr"])
def test_a_remaps_size_is_the_add_ons_and_the_base_keeps_its_processors(tiny, scenes, tmp_path, family):
    source, image = tiny(family), next(Path(scenes["image_dir"]).iterdir())
    start = dino_extend.remap(source, "triangle", input_size=48, output=tmp_path / "start").output
    _, result = trained(start, tmp_path, scenes, "auto")
    assert dino_extend.inspect(result.add_on).preprocessing.short_side == 48
    assert result.comparison.old_outputs_identical
    combined = dino_extend.combine(start, result.add_on, output=tmp_path / "all.pth").weights
    old, whole = (dino_extend.load(path).predict(image, 0) for path in (source, result.weights))
    assert whole.of_classes([0, 1]).scores.tolist() == old.scores.tolist()
    for model in (dino_extend.load(combined), dino_extend.load(source, add_ons=result.add_on)):
        assert model.predict(image, 0).scores.tolist() == whole.scores.tolist()
    if family == "rf_detr":  # whose positional encodings are resized for each size
        pytest.importorskip("onnxruntime")
        assert dino_extend.export(checkpoint=combined, images=image.parent).input_size == (64, 64)


def test_classes_are_added_again_after_a_deep_add_on(tiny, scenes, tmp_path):
    start = dino_extend.remap(tiny("detr"), "triangle", output=tmp_path / "start").output
    _, first = trained(start, tmp_path, scenes, "exact", "train.retention.branch_depth=backbone")
    again = dino_extend.remap(first.checkpoint, "star").output
    assert "its own copy of the base's backbone" in dino_extend.inspect(again).add_ons["triangle"]
    _, merged = trained(first.checkpoint, tmp_path, scenes, "distill")
    assert_same_as_in_transformers(dino_extend.load(merged.checkpoint), merged.model_folder, "detr")


@pytest.mark.parametrize("size", [(640, 427), (333, 500), (1001, 233), (128, 37), (64, 64)])
@pytest.mark.parametrize("family", ["detr", "rt_detr"])
def test_preprocessing_is_the_image_processors(tiny, scenes, family, size):
    image = Image.open(next(Path(scenes["image_dir"]).iterdir())).resize(size)
    expected = transformers.AutoImageProcessor.from_pretrained(tiny(family), backend="pil")(image, return_tensors="pt")
    torch.testing.assert_close(dino_extend.inspect(tiny(family)).preprocessing(image), expected.pixel_values[0])


def test_rf_detr_is_resized_without_antialiasing(tiny, scenes):
    image = Image.open(next(Path(scenes["image_dir"]).iterdir()))
    expected = transformers.AutoImageProcessor.from_pretrained(tiny("rf_detr"))(image, return_tensors="pt")
    ours = dino_extend.inspect(tiny("rf_detr")).preprocessing(image)
    torch.testing.assert_close(ours, expected.pixel_values[0], rtol=0, atol=0.02)  # one level of 255, normalised


def test_a_timm_backbone_as_earlier_releases_saved_it(tmp_path):
    timm = {"model_type": "timm_backbone", "backbone": "resnet10t", "out_indices": [1, 2, 3, 4]}
    source = write_random_model("detr", tmp_path / "model", backbone_config=timm)
    with torch.no_grad():
        expected = dino_extend.load(source)(IMAGES)
    config = json.loads((source / "config.json").read_bytes()) | {"backbone_config": None, "use_timm_backbone": True}
    config |= {"backbone": "resnet10t", "backbone_kwargs": {"in_chans": 3, "out_indices": [1, 2, 3, 4]}}
    (source / "config.json").write_text(json.dumps(config))
    assert torch.equal(dino_extend.load(source)(IMAGES).pred_boxes, expected.pred_boxes)
