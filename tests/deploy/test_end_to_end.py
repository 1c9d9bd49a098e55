import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import dino_extend
from dino_extend import DinoExtendError, toy
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core import free_sizes
from dino_extend.core.preprocessing import Preprocessing, canvas_size
from dino_extend.deploy.end_to_end import WholeFile, _Preparing
from dino_extend.deploy.graph import to_onnx, trace
from dino_extend.deploy.metadata import describe
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.deploy.parity import check_parity
from dino_extend.models.architecture import FeatureMap, SwinConfig
from dino_extend.models.backbones.foreign import BuildableConfig
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import with_add_on
from tests.deploy.graphs import altered, batch, nodes, onnx, random_detector

MANUAL = Path(__file__).parents[2] / "docs/deployment.md"
IMAGE = {"image": (torch.zeros(48, 64, 3, dtype=torch.uint8), {0: "height", 1: "width"})}
SHAPES = [(256, 256), (301, 173), (97, 256), (640, 150)]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 4, seed=0, labelled=toy.OLD_CLASSES)


@pytest.fixture(scope="module")
def photos(scenes):
    scene = Image.open(Path(scenes["image_dir"]) / "0001.jpg")
    return [scene.resize(shape) for shape in SHAPES]


@pytest.fixture(scope="module")
def exported(tmp_path_factory, scenes):
    """The toy detector with stored NMS and a threshold, and a dense add-on of another size."""
    folder = tmp_path_factory.mktemp("exported")
    model = with_add_on(open_checkpoint(toy.DETECTOR), "triangle", size=96, noise=0.01)
    metadata = replace(model.metadata, nms_classes=("square",), thresholds={"square": 0.3})
    save_checkpoint(replace(model, metadata=metadata), folder / "model.pth")
    options = {"images": scenes["image_dir"], "output": folder / "model.onnx", "end_to_end": True}
    return dino_extend.export(checkpoint=folder / "model.pth", **options)


def assert_equals_predict(onnx_file, model, photos, count=5, atol=1e-4):
    whole = WholeFile(onnx.load(onnx_file))
    for photo in photos:
        found, expected = whole(photo)[0], model.predict(photo, threshold=0)
        unused = (0, len(found) - len(expected))  # the file's list has a fixed length, and ends with scores of 0
        np.testing.assert_allclose(found.scores, np.pad(expected.scores, unused), atol=atol)
        for box, _, label in expected[:count].entries():  # tied scores may come in either order
            assert np.abs(found.of_classes([label]).boxes - box).max(1).min() < atol * max(photo.size)


@pytest.mark.slow
def test_the_manuals_program_equals_predict(exported, photos, monkeypatch):
    monkeypatch.chdir(exported.onnx_file.parent)
    (program,) = re.findall(r"```python\n(.*?)\n```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    assert len(list(filter(None, program.splitlines()))) == 5
    assert program.replace("model.onnx", str(exported.onnx_file)) in str(exported)
    upright = Image.Exif()
    upright[0x0112] = 6  # as a phone stores a portrait photo
    photos[1].transpose(Image.Transpose.ROTATE_90).save("photo.jpg", exif=upright)
    printed, expected = [], dino_extend.load("model.pth").predict("photo.jpg")
    exec(program, {"print": printed.extend})
    names, scores, boxes = zip(*printed, strict=True)
    assert list(names) == expected.names and len(names) > 1
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.01)


@pytest.mark.slow
def test_one_file_takes_every_shape(exported, photos):
    model = onnx.load(exported.onnx_file)
    onnx.checker.check_model(model)
    properties = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (properties["classes"], properties["thresholds"]) == (["circle", "square", "triangle"], [0.5, 0.3, 0.5])
    assert exported.files.paths == [exported.onnx_file] and exported.input_size is None
    checkpoint = dino_extend.load(exported.onnx_file.with_suffix(".pth"))
    assert_equals_predict(exported.onnx_file, checkpoint, photos)


@pytest.mark.slow
def test_the_other_commands_open_it(exported, scenes, tmp_path):
    file, source = exported.onnx_file, exported.onnx_file.with_suffix(".pth")
    facts = dino_extend.inspect(file)
    assert (facts.classes, facts.thresholds) == (exported.classes, {"square": 0.3}) and "any size" in str(facts)
    # The spec's size is that of the add-on, and must not become the file's.
    spec = {
        "results_dir": tmp_path,
        "dataset": {"val_data_sources": scenes, "augmentation": {"test_random_resize": 96}},
    }
    result = dino_extend.evaluate(spec, [f"evaluate.checkpoint={file}"])
    assert result.preprocessing.short_side == 64 and result.mAP > 0.9
    image = Path(scenes["image_dir"]) / "0001.jpg"
    found = dino_extend.inference(checkpoint=file, images=image, output=tmp_path / "found").detections[image]
    np.testing.assert_allclose(found.boxes, dino_extend.load(source).predict(image).boxes, atol=0.01)
    with pytest.raises(DinoExtendError, match="Leave out input_size"):
        dino_extend.load(file, input_size=128)
    onnx.save(altered(onnx.load(file), "boxes", "Mul", np.float32(0.5)), tmp_path / "halved.onnx")
    del spec["dataset"]["augmentation"]
    result = dino_extend.verify(source, tmp_path / "halved.onnx", spec)
    assert not result.ok and [cause.factor for cause in result.causes] == ["end to end"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "processor"),
    [
        ("deformable_detr", {}),
        ("rf_detr", {}),
        ("rt_detr", {"size": {"max_height": 64, "max_width": 96}, "do_pad": True, "pad_size": 96}),
    ],
)
def test_transformers_families(family, processor, photos, tmp_path):
    from benchmarks.families import write_random_model

    # At the usual scale of random weights, RT-DETR's proposals are all tied.
    folder = write_random_model(family, tmp_path / "base", initializer_range=0.1)
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | processor))
    result = dino_extend.export(checkpoint=folder, end_to_end=True)
    assert_equals_predict(result.onnx_file, dino_extend.load(folder), photos, count=1, atol=1e-3)


def own_backbone(body):
    config = BuildableConfig(
        "test", {}, (FeatureMap("0", 8, 8, False),), size_multiple=16, make=lambda: body(3, 8, 8, 8)
    )
    return {"backbone": config, "backbone_levels": (0,)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"backbone": SwinConfig(16, (2, 1), (1, 2), 4), "backbone_levels": (0, 1)}, own_backbone(nn.Conv2d)],
    ids=["fan", "swin", "own"],
)
def test_a_dinos_graph_takes_other_sizes_and_very_thin_ones(changes):
    detector = random_detector(**changes)
    model = trace(detector, describe(detector, Preprocessing(), "", fp16=False), (96, 64), 18)
    assert check_parity(detector, model, [batch(1, size) for size in ((65, 107), (40, 5))]).ok(1e-4)
    assert not nodes(model, "If")


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(short_side=100, max_side=167),
        Preprocessing(short_side=100, max_side=167, rounding="transformers", resample=3),
        Preprocessing(stretch_to=(120, 90)),
    ],
)
def test_the_graph_resizes_to_pillows_last_bit(preprocessing):
    session = Session(to_onnx(_Preparing(preprocessing), IMAGE, {"inputs": {}}, 18))
    for image in (noise(*size) for size in [*SHAPES, (100, 100), (3, 1), (33, 51), (10, 2000), (110, 700)]):
        torch.testing.assert_close(session(torch.tensor(np.array(image)))["inputs"][0], preprocessing(image))


@pytest.mark.parametrize("changes", [{}, {"rounding": "transformers"}, {"fit_within": (1333, 800)}])
def test_the_graph_rounds_sizes_as_python_does(changes):
    preprocessing = Preprocessing(**changes)

    class Sizes(nn.Module):
        def forward(self, given):
            size = free_sizes.input_size(preprocessing, *given.long().unbind())
            return torch.stack([*size, *free_sizes.padded_size(*size, (1333, 800))])

    session = Session(to_onnx(Sizes(), {"given": (torch.tensor([64.0, 48]), {})}, {"sizes": {}}, 18))
    for given in [*np.random.default_rng(0).integers(1, 5000, (1000, 2)).tolist(), (800, 1334), (1, 5000)]:
        size = preprocessing.input_size(*given)
        assert session(torch.tensor(given))["sizes"].tolist() == [*size, *canvas_size(*size, (1333, 800))]


@pytest.mark.slow
def test_a_model_that_freezes_its_size_is_refused_and_the_advice_works(tmp_path, monkeypatch):
    monkeypatch.setattr("dino_extend.models.dino.encoder._anchors", with_frozen_sides)
    options = {"checkpoint": toy.DETECTOR, "output": tmp_path / "model.onnx", "end_to_end": True}
    with pytest.raises(DinoExtendError, match="depends on the image's size") as refusal:
        dino_extend.export(**options)
    assert not list(tmp_path.iterdir())
    advice = re.findall(r"export\.input_\w+=\d+", str(refusal.value))
    assert dino_extend.export(None, advice, **options).input_size == (112, 64)


def with_frozen_sides(grid, anchors=dino_extend.models.dino.encoder._anchors):
    return anchors(grid._replace(level_shapes=[tuple(map(int, shape)) for shape in grid.level_shapes]))


@pytest.mark.parametrize("option", ["plugin", "deepstream"])
def test_it_is_not_for_tensorrt(option, tmp_path):
    with pytest.raises(DinoExtendError, match=f"cannot be used with --{option}"):
        dino_extend.export(checkpoint=toy.DETECTOR, output=tmp_path / "m.onnx", end_to_end=True, **{option: True})
