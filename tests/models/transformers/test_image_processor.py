"""The image processor decides the model's input, with transformers itself as the judge."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import dino_extend
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.batch import Labels, Sample, collate
from dino_extend.models.protocol import Distillation, LossOptions
from dino_extend.models.transformers.families import FAMILIES
from dino_extend.spec import ModelSpec
from dino_extend.toy import OLD_CLASSES

transformers = pytest.importorskip("transformers")
from benchmarks.families import training_spec  # noqa: E402

# As in transformers' training example.
SQUARE = {"size": {"max_height": 96, "max_width": 96}, "do_pad": True, "pad_size": {"height": 96, "width": 96}}


@pytest.fixture
def model_with(tiny, tmp_path):
    def folder(family, **settings):
        # At its usual scale, a random RT-DETR's proposals are all tied.
        changes = {"initializer_range": 0.1} if family == "rt_detr" else {}
        copy = shutil.copytree(tiny(family, **changes), tmp_path / family)
        path = copy / "preprocessor_config.json"
        kind = {"deformable_detr": "DeformableDetr"}.get(family, FAMILIES[family].processor) + "ImageProcessor"
        path.write_text(json.dumps({"image_processor_type": kind} | settings))
        return copy

    return folder


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def in_transformers(folder):
    has_pil = "RfDetr" not in (folder / "preprocessor_config.json").read_text()
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil" if has_pil else "torchvision")
    return processor, transformers.AutoModelForObjectDetection.from_pretrained(folder)


@torch.no_grad()
def assert_detects_as_transformers(ours, folder, image, boxes_span_canvas):
    processor, model = in_transformers(folder)
    inputs = processor(image, return_tensors="pt")
    inside = inputs.pixel_mask[0].float()
    shares = torch.stack([inside[:, 0].mean(), inside[0].mean()]) if boxes_span_canvas else 1
    sizes = torch.tensor([image.size[::-1]]) / shares
    (expected,) = processor.post_process_object_detection(model(**inputs), threshold=0, target_sizes=sizes)
    boxes = expected["boxes"].clamp(min=0).minimum(torch.tensor(image.size * 2))
    found = ours.predict(image, threshold=0)
    rows = torch.tensor(np.column_stack([found.boxes / 100, found.scores, found.labels]))
    wanted = torch.column_stack([boxes / 100, expected["scores"], expected["labels"]]).double()
    wanted = wanted[expected["labels"] < len(OLD_CLASSES)]  # an added class has NMS here
    assert torch.cdist(wanted, rows, p=torch.inf).amin(1).max() < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("rf_detr", {"image_processor_type": "DetrImageProcessorFast", "size": {"height": 64, "width": 64}}),
        ("detr", {"image_processor_type": "RTDetrImageProcessor", "pad_size": {"height": 700, "width": 700}}),
        ("rt_detr", {"image_processor_type": None, "feature_extractor_type": "DetrFeatureExtractor", "size": 50}),
        ("detr", {"size": {"max_height": 49, "max_width": 98}}),
        ("detr", SQUARE | {"do_pad": False, "resample": 3}),
    ],
)
def test_the_input_goes_by_the_processor_and_not_the_family(model_with, family, settings):
    folder = model_with(family, **settings)
    kind = settings.get("image_processor_type") or "DetrImageProcessor"
    processor = getattr(transformers, f"{kind.removesuffix('Fast')}Pil").from_pretrained(folder)
    ours = dino_extend.inspect(folder).preprocessing
    assert ours.pad_to is None
    for image in (noise(200, 77), noise(61, 147)):
        torch.testing.assert_close(ours(image), processor(image, return_tensors="pt").pixel_values[0])


@pytest.mark.parametrize("family", ["detr", "deformable_detr", "rt_detr", "d_fine", "rf_detr"])
def test_padded_detections_are_transformers_own(model_with, family):
    folder = model_with(family, **SQUARE)
    ours = dino_extend.load(folder)
    # RF-DETR's processor does not round its resized pixels to bytes, so its images come at their size.
    for size in [(96, 41), (50, 96)] if family == "rf_detr" else [(200, 77), (61, 147), (50, 50)]:
        assert_detects_as_transformers(ours, folder, noise(*size), family in ("rt_detr", "d_fine"))


def test_the_losses_of_a_padded_batch(model_with):
    folder = model_with("rt_detr", **SQUARE)
    (processor, theirs), ours = in_transformers(folder), dino_extend.load(folder)
    images, box = [noise(192, 80), noise(64, 96)], [0.5, 0.25, 0.5, 0.25]
    objects = [{"bbox": [one.width / 4, one.height / 8, one.width / 2, one.height / 4]} for one in images]
    annotations = [{"image_id": 0, "annotations": [one | {"category_id": 1, "area": 1}]} for one in objects]
    flags = torch.zeros(2, 1, dtype=torch.bool)
    labels = Labels(torch.tensor([box]), torch.tensor([1]), torch.ones(1), *flags)
    batch = collate([Sample(ours.preprocessing(one), labels, torch.ones(2, dtype=torch.bool), "a") for one in images])
    expected = theirs(**processor(images, annotations, return_tensors="pt")).loss
    torch.testing.assert_close(ours.loss(batch, ModelSpec(), LossOptions()).total, expected)
    # The teacher sees the same canvas, and does not pad it again.
    replay = collate([Sample(ours.preprocessing(images[0]), labels.where(flags[0]), torch.ones(2).bool(), "a")])
    options = LossOptions(distillation=Distillation(dino_extend.load(folder), 1.0, {"a": torch.ones(2).bool()}))
    assert ours.loss(replay, ModelSpec(), options).total.item() == pytest.approx(0, abs=1e-4)


def test_the_padding_grows_with_the_input_size_and_the_baseline_keeps_its_own(model_with):
    source, image = model_with("rt_detr", **SQUARE), noise(200, 77)
    larger = dino_extend.remap(source, input_size="150,150").output
    assert dino_extend.remap(source, input_size="150,150").output == larger
    assert json.loads((larger / "preprocessor_config.json").read_bytes())["pad_size"] == {"width": 160, "height": 160}
    assert open_checkpoint(larger).metadata.to_stored()["format_version"] == 4
    ours = dino_extend.load(larger)
    assert_detects_as_transformers(ours, larger, image, boxes_span_canvas=True)
    ours.preprocessing = open_checkpoint(larger).metadata.published_preprocessing
    assert_detects_as_transformers(ours, source, image, boxes_span_canvas=True)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), [("deformable_detr", "distill"), ("rt_detr", "exact")])
def test_training_and_export_keep_the_padding(model_with, scenes, tmp_path, family, mode):
    pytest.importorskip("onnxruntime")
    source, image = model_with(family, **SQUARE), noise(192, 80)
    start = dino_extend.remap(source, "triangle").output
    result = dino_extend.train(training_spec(start, tmp_path / "run", scenes, scenes, mode, 1))
    ours = dino_extend.load(result.checkpoint)
    assert_detects_as_transformers(ours, result.model_folder or source, image, family == "rt_detr")
    (photos := tmp_path / "photos").mkdir()
    image.save(photos / "wide.png")
    exported = dino_extend.export(checkpoint=result.checkpoint, images=photos)
    assert exported.input_size == (96, 40)
    found, expected = (model.predict(image, threshold=0) for model in (dino_extend.load(exported.onnx_file), ours))
    np.testing.assert_allclose(found.scores[:5], expected.scores[:5], atol=1e-4)
    np.testing.assert_allclose(found.boxes[0], expected.boxes[0], atol=0.05)
