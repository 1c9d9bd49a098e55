"""`load(...).predict` and `predict_video`."""

import copy
import json
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms.v2.functional import pil_to_tensor

import dino_extend
from dino_extend import DinoExtendError, load
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.deploy.model import as_model
from dino_extend.models.transformers.families import FAMILIES
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import with_add_on
from tests.evaluation.scenes import with_thresholds
from tests.pages import Page
from tests.tao_cases import tiny_checkpoint
from tests.videos import grey_video, make_video, read_video

STORED = Path(__file__).parents[1] / "compatibility/9a38dab"


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 4, seed=3, labelled=OLD_CLASSES)


@pytest.fixture(scope="module")
def path(scenes):
    return Path(scenes["image_dir"], "0001.jpg")


@pytest.fixture(scope="module")
def model():
    return load(DETECTOR)


def assert_same(found, expected, pixels=0.0, score=0.0):
    """In any order, since rounding can swap close scores."""
    assert sorted(found.names) == sorted(expected.names) != []
    distances = abs(found.boxes[:, None] - expected.boxes).sum(2) + abs(found.scores[:, None] - expected.scores)
    nearest = distances.argmin(0)
    np.testing.assert_allclose(found.boxes[nearest], expected.boxes, rtol=0, atol=pixels)
    np.testing.assert_allclose(found.scores[nearest], expected.scores, rtol=0, atol=score)


def test_it_finds_the_labelled_objects_and_writes_nothing(model, scenes, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, boxes = model.predict(path), json.loads(Path(scenes["json_file"]).read_text())["annotations"]
    truth = [(OLD_CLASSES[each["category_id"] - 1], each["bbox"]) for each in boxes if each["image_id"] == 1]
    assert len(found) == len(truth) > 0
    for name, (left, top, width, height) in truth:
        errors = abs(found.boxes - [left, top, left + width, top + height]).max(1)
        assert found.names[errors.argmin()] == name and errors.min() < width / 4
    assert list(tmp_path.iterdir()) == []


def test_a_prediction_is_not_a_list_but_yields_its_detections(model, path):
    found = model.predict(path)
    assert [name for one in found for name in one.names] == found.names != []
    with pytest.raises(DinoExtendError, match=r"needs no \[0\]"):
        found[0]


def test_every_kind_of_source_gives_the_same(model, path):
    expected, image = model.predict(str(path)), Image.open(path)
    array, tensor = np.asarray(image), pil_to_tensor(image)
    sources = [image, image.convert("RGBA"), array, array / 255, array.astype(int), tensor, tensor / 255]
    for found in [*map(model.predict, sources), *model.predict(sources[:2]), *model.predict(tensor[None])]:
        assert_same(found, expected)
    assert_same(model.predict(path.parent)[0], expected)
    assert model.predict([]) == []
    assert_same(model.predict(np.asarray(image.convert("L")), 0)[:1], model.predict(image.convert("L"), 0)[:1])


def test_a_sideways_photo_is_upright_whether_it_is_a_file_or_open(model, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (96, 64)).save(tmp_path / "a.jpg", exif=exif)
    for found in model.predict([tmp_path / "a.jpg", Image.open(tmp_path / "a.jpg")]):
        assert found.size == found.plot().size == (64, 96)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": torch.full((3, 8, 8), -2.0)}, "values from -2 to 0.*without normalising"),
        ({"source": np.zeros((8, 8, 7))}, r"shape \[8, 8, 7\]"),
        ({"source": Image.new("RGB", (0, 5))}, "0 x 5 pixels is empty"),
        ({"source": None}, "type NoneType is not an image"),
        ({"source": "absent.jpg"}, "absent.jpg does not exist"),
        ({"threshold": 50}, "threshold cannot be 50"),
        ({"threshold": "suggested"}, "stores no suggested thresholds"),
        ({"threshold": {"circel": 0.2}}, "Did you mean 'circle'"),
        ({"classes": ["circel"]}, "Did you mean 'circle'"),
        ({"classes": []}, "classes is empty"),
        ({"tile_size": 3}, "tile_size cannot be 3"),
        ({"tile_overlap": 1}, "tile_overlap cannot be 1"),
    ],
)
def test_mistakes_are_named(model, path, arguments, message):
    with pytest.raises(DinoExtendError, match=message):
        model.predict(**{"source": path} | arguments)


def test_each_class_can_have_its_own_threshold(path, tmp_path):
    model = load(with_thresholds(tmp_path / "a.pth", {"circle": 0.0}))
    everything, found = model.predict(path, 0), model.predict(path, "suggested")
    assert set(everything.names) == set(OLD_CLASSES)
    assert_same(found, everything[(np.array(everything.names) == "circle") | (everything.scores >= 0.5)])
    assert_same(found, model.predict(path, {"Circle": 0}))
    assert len(model.predict(path, 0, nms_iou=0.1)) < len(everything)


def test_only_the_named_classes_are_kept(model, path, tmp_path):
    everything = model.predict(path, 0)
    squares = everything[np.array(everything.names) == "square"]
    for classes in ("square", ["Square"]):
        assert_same(model.predict(path, 0, classes=classes), squares)
    assert_same(model.predict(path, 0, classes=OLD_CLASSES), everything)
    (frame,) = model.predict_video(make_video(tmp_path / "a.mp4", [Image.open(path)]), 0, classes="square")
    assert set(frame.names) == {"square"}
    written = dino_extend.inference(DETECTOR, path, threshold=0, only_classes="square", output=tmp_path / "out")
    np.testing.assert_equal(written.detections[path].boxes, squares.boxes)


def test_a_size_that_is_not_stored_is_a_guess_until_it_is_given(path, tmp_path, capsys):
    checkpoint, shapes = tiny_checkpoint(tmp_path / "a.pth"), []
    model = load(checkpoint, input_size="96x64")
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    model.predict(path)
    assert (shapes, capsys.readouterr().err) == ([(1, 3, 64, 96)], "")
    load(checkpoint).predict([])
    assert "is a guess" in capsys.readouterr().err


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_predicts_with_its_own_weights(model, path, duplicate):
    twin = duplicate(model)
    assert_same(twin.predict(path), model.predict(path))
    twin.head.class_head.bias.data -= 100
    assert len(twin.predict(path)) == 0 < len(model.predict(path))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_extended_model_predicts_with_its_own_add_on(path, duplicate):
    model = load(STORED / "exact.pth")
    twin = duplicate(model)
    assert_same(twin.predict(path, 0), model.predict(path, 0))
    assert (twin.preprocessing, twin.thresholds) == (model.preprocessing, model.thresholds)
    twin.add_ons[0].class_head.bias.data -= 100
    assert len(twin.predict(path, 1e-3, classes="triangle")) == 0 < len(model.predict(path, 1e-3, classes="triangle"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_of_another_dtype_predicts_nearly_the_same(model, path, dtype):
    assert_same(copy.deepcopy(model).to("cpu", dtype).predict(path), model.predict(path), pixels=2, score=0.1)


def test_half_precision_is_close_but_not_the_same(model, path):
    half, full = model.predict(path, half=True), model.predict(path)
    assert_same(half, full, pixels=2, score=0.1)
    assert not np.array_equal(half.scores, full.scores)


def test_a_prediction_shows_itself_with_names_as_text(path):
    name = "<b>$x$</b>"
    found = load(DETECTOR, classes=[name, "square"]).predict(path, 0)
    page = Page(found._repr_html_())
    assert name in page.column("Class") and "b" not in page.tags and len(page.images) == 1
    assert f"and {len(found) - 10} more" in str(found)
    assert found.plot().tobytes() != found.image.tobytes() == found[:0].plot().tobytes()


def test_supervision_takes_a_prediction(model, path):
    supervision = pytest.importorskip("supervision")
    found = model.predict(path)
    theirs = found.to_supervision()
    np.testing.assert_equal(
        (theirs.xyxy, theirs.confidence, theirs.class_id), (found.boxes, found.scores, found.labels)
    )
    assert theirs["class_name"].tolist() == found.names
    assert supervision.LabelAnnotator().annotate(np.zeros((*found.size, 3), np.uint8), theirs).any()
    assert found[:0].to_supervision().is_empty()


@pytest.mark.slow
def test_fiftyone_stores_a_prediction(fo, model, path):
    found, dataset = model.predict(Image.open(path).resize((150, 100))), fo.Dataset()
    dataset.add_sample(fo.Sample(filepath=str(path), found=found.to_fiftyone()))
    (names,), (boxes,), (scores,) = dataset.values(
        [f"found.detections.{name}" for name in ("label", "bounding_box", "confidence")]
    )
    assert names == found.names != [] and scores == found.scores.tolist()
    left, top, width, height = (np.array(boxes) * [150, 100, 150, 100]).T
    np.testing.assert_allclose(np.stack([left, top, left + width, top + height], 1), found.boxes, atol=1e-3)


def test_an_exact_model_predicts_its_add_ons_class(path):
    model = load(STORED / "exact.pth")
    assert set(model.predict(path, 0).names) == {*OLD_CLASSES, "triangle"}
    assert set(model.half().predict(path, 0).names) == {*OLD_CLASSES, "triangle"}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_transformers_family_predicts_with_an_add_on_and_in_half_precision(family, path, tmp_path):
    registry = pytest.importorskip("transformers.utils.output_capturing")._CAN_RECORD_REGISTRY
    from benchmarks.families import write_random_model

    folder = write_random_model(family, tmp_path / "model")
    plain = load(folder)
    (written,) = dino_extend.inference(folder, path, threshold=0, output=tmp_path / "out").detections.values()
    np.testing.assert_equal(plain.predict(path, 0).boxes, written.boxes)
    extended = as_model(build_detector(with_add_on(open_checkpoint(folder), "new")), plain.preprocessing, {})
    for model in (plain, extended):
        expected = model.predict(path, 0)
        registry.clear()  # as in a new process
        twin = pickle.loads(pickle.dumps(model))
        for each in (twin, model):
            np.testing.assert_equal(each.predict(path, 0).scores, expected.scores)
        for found in (twin.predict(path, 0, half=True), twin.half().predict(path, 0)):
            # Rounding reorders the proposals of a model with random weights, so its scores cannot be compared.
            assert len(found) == len(expected) and found.boxes.dtype == np.float32


@pytest.mark.slow
def test_an_onnx_file_predicts_as_its_checkpoint_with_its_thresholds(path, tmp_path):
    pytest.importorskip("onnxruntime")
    checkpoint = with_thresholds(tmp_path / "a.pth", {"circle": 0.25, "square": 0.75})
    onnx_file = dino_extend.export(checkpoint=checkpoint, images=path.parent).onnx_file
    model, expected = load(onnx_file), load(checkpoint).predict(path, "suggested")
    assert_same(model.predict(path, "suggested"), expected, pixels=0.01, score=1e-3)
    assert_same(copy.deepcopy(model).half().predict(path, "suggested"), expected, pixels=0.01, score=1e-3)
    assert load(onnx_file, classes="BG,ring,box").thresholds == {"ring": 0.25, "box": 0.75}
    with pytest.raises(DinoExtendError, match="Leave out input_size"):
        load(onnx_file, input_size=128)


def test_a_video_gives_its_frames_detections_and_both_files(model, path, tmp_path):
    images = [Image.open(each) for each in sorted(path.parent.iterdir())]
    video, output = make_video(tmp_path / "a.mp4", images), tmp_path / "out/b.mp4"
    frames = list(model.predict_video(video, stride=3, output=output))
    assert [(found.frame, found.time) for found in frames] == [(0, 0), (3, pytest.approx(0.3))]
    assert_same(frames[0], model.predict(path), pixels=1, score=0.1)
    lines = [json.loads(line) for line in output.with_suffix(".jsonl").read_text().splitlines()]
    assert [[each["box"] for each in line["detections"]] for line in lines] == [each.boxes.tolist() for each in frames]
    written = np.asarray(read_video(output)[0][1], float)
    assert abs(written - frames[0].plot()).mean() < abs(written - frames[0].image).mean()


def test_a_video_holds_only_a_batch_of_frames(model, tmp_path):
    video, seen = grey_video(tmp_path / "a.mp4", 12), []
    for found in model.predict_video(video, output=tmp_path / "b.mp4", batch_size=2):
        seen.append(weakref.ref(found.image))
        assert sum(image() is not None for image in seen) <= 3


def test_an_unfinished_video_leaves_no_file_and_an_input_is_never_replaced(model, tmp_path):
    video = grey_video(tmp_path / "a.mp4", 6)
    for _ in model.predict_video(video, output=tmp_path / "b.mp4"):
        break
    assert list(tmp_path.iterdir()) == [video]
    for arguments, message in [({"output": video}, "is an input"), ({"stride": 0}, "stride"), ({"tile": 64}, "tile")]:
        with pytest.raises(DinoExtendError, match=message):
            model.predict_video(video, **arguments)
    with pytest.raises(DinoExtendError, match=r"is a video.*predict_video"):
        model.predict(video)
