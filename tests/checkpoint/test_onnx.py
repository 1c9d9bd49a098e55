"""Opening other people's ONNX files."""

import zipfile

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.checkpoint.detector import architecture_of, build_detector
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.models.opaque.layouts import LAYOUTS
from tests.onnx_bases import (
    INTERFACES,
    NAMES,
    SIZE,
    assert_same,
    client,
    edited,
    photo,
    set_properties,
    write_base,
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognised_and_detects_what_its_own_client_does(tmp_path, layout):
    path = write_base(tmp_path / "base.onnx", layout)
    # Ultralytics resizes with OpenCV, so its layouts get an image that needs no resizing.
    image = photo(*{"y": (128, 71), "u": SIZE}.get(layout[0], (200, 90)))
    assert architecture_of(open_checkpoint(path)).facts.layout == layout
    model = dino_extend.load(path)
    assert model.classes == NAMES
    assert_same(model.predict(image, 0.25), client(path, layout, image))


@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "yolo-end-to-end", "ultralytics-rt-detr-scores"])
@pytest.mark.parametrize("count", [1, 2])
def test_layouts_with_six_columns_are_told_apart(tmp_path, layout, count):
    path = write_base(tmp_path / "base.onnx", layout, names=NAMES[:count])
    assert architecture_of(open_checkpoint(path)).facts.layout == layout


def test_a_free_size_is_padded_only_to_the_stride(tmp_path):
    path, image = write_base(tmp_path / "base.onnx", "yolov8", free=(0, 2)), photo(128, 50)
    assert_same(dino_extend.load(path).predict(image, 0.25), client(path, "yolov8", image, canvas=(128, 64)))
    larger = photo(160, 150)
    found = dino_extend.load(path, input_size="150,160").predict(larger, 0.25)
    assert_same(found, client(path, "yolov8", larger, canvas=(160, 160)))


def test_a_fixed_size_cannot_be_changed_and_a_fixed_batch_takes_any(tmp_path):
    single, triple = (write_base(tmp_path / f"{batch}.onnx", "rt-detr", batch=batch) for batch in (1, 3))
    images = [photo(90, 70, seed) for seed in range(4)]
    for found, image in zip(dino_extend.load(triple).predict(images, 0.25), images, strict=True):
        assert_same(found, client(single, "rt-detr", image))
    with pytest.raises(DinoExtendError, match="takes only the size"):
        dino_extend.load(single, input_size=64)


def test_queries_that_detect_nothing_are_no_detections(tmp_path):
    found = dino_extend.load(write_base(tmp_path / "base.onnx", "yolov5")).predict(photo(*SIZE), 0)
    assert 0 < len(found) < 300 and found.scores.min() > 0.001


@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "rt-detr", "rf-detr"])
def test_the_classes_are_counted_where_the_file_names_none(tmp_path, layout):
    path = edited(write_base(tmp_path / "base.onnx", layout), lambda model: set_properties(model, names=None))
    path.with_suffix(".labels.txt").unlink(missing_ok=True)
    assert dino_extend.inspect(path).classes == (None,) * 3
    assert dino_extend.load(path, classes="a,b,c").classes == ["a", "b", "c"]
    with pytest.raises(DinoExtendError, match=r"has 4 names .* 3 class"):
        dino_extend.load(path, classes="a,b,c,d")


def test_too_few_names_for_a_list_of_detections_are_an_error(tmp_path):
    path = write_base(tmp_path / "base.onnx", "yolo-end-to-end")
    edited(path, lambda model: set_properties(model, names={0: "ant"}))
    with pytest.raises(DinoExtendError, match="has names for only 1"):
        dino_extend.load(path).predict(photo(*SIZE))


def test_names_are_never_run(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    path = edited(write_base(tmp_path / "base.onnx", "yolov8"), lambda model: set_properties(model, names=code))
    assert open_checkpoint(path).metadata.classes == (None,) * 3
    assert not (tmp_path / "ran").exists()


def test_taos_labels_may_repeat_their_gaps(tmp_path):
    path = write_base(tmp_path / "base.onnx", "tao-dino", names=["unknown", "person", "unknown"])
    assert open_checkpoint(path).metadata.classes == ("unused_0", "person", "unused_2")


def test_inspect_shows_the_input_and_the_licence(tmp_path):
    result = dino_extend.inspect(write_base(tmp_path / "base.onnx", "yolov8", free=(0,), license="AGPL-3.0"))
    assert (result.family, result.classes) == ("YOLOv8 or YOLO11, in ONNX", tuple(NAMES))
    shown = [result.architecture[key] for key in ("input", "batch", "licence")]
    assert shown == ["128 x 96, letterboxed", "any", "AGPL-3.0"]


@pytest.mark.parametrize("free", [(), (0, 2)])
def test_the_maps_are_those_from_before_the_neck_mixes_them(tmp_path, free):
    checkpoint = open_checkpoint(write_base(tmp_path / "base.onnx", "yolov8", free=free))
    base = build_detector(checkpoint)
    base.show_maps([architecture_of(checkpoint).feature_map_names])
    maps = base.feature_maps(torch.zeros(1, 3, 96, 128), "backbone")
    assert [level.shape[1:] for level in maps] == [(12, 16, 10), (6, 8, 12), (3, 4, 16)]


def test_a_checkpoint_holds_the_graph(tmp_path):
    path, image = write_base(tmp_path / "base.onnx", "yolov8"), photo(100, 96)
    save_checkpoint(open_checkpoint(path), tmp_path / "base.pth")
    assert_same(dino_extend.load(tmp_path / "base.pth").predict(image, 0.25), client(path, "yolov8", image))


def test_the_fingerprint_follows_the_graph_and_not_its_metadata(tmp_path):
    options = ({}, {"date": "later", "names": ["x", "y", "z"]}, {"seed": 1})
    paths = [write_base(tmp_path / f"{at}.onnx", "yolov8", **each) for at, each in enumerate(options)]
    first, renamed, other = (open_checkpoint(path).base_fingerprint for path in paths)
    assert first == renamed != other


def constant_graph(path, value, input_name="images"):
    images = helper.make_tensor_value_info(input_name, TensorProto.FLOAT, [1, 3, 64, 64])
    output = helper.make_tensor_value_info("output", TensorProto.FLOAT, value.shape)
    weight = onnx.numpy_helper.from_array(value.astype(np.float32), "weight")
    graph = helper.make_graph([helper.make_node("Identity", ["weight"], ["output"])], "", [images], [output], [weight])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (np.ones((1, 1000)), "images"),  # a classifier
        (np.full((1, 84, 85), 0.5), "images"),  # YOLOX: one anchor a cell, whose boxes are not decoded
        (np.full((1, 56, 84), 9.0), "images"),  # keypoints, where the scores would be
        (np.full((1, 85, 22, 22), 0.5), "input.1"),
    ],
)
def test_an_unknown_layout_is_refused_with_its_inputs_and_outputs(tmp_path, value, name):
    with pytest.raises(DinoExtendError, match="not a known layout") as error:
        dino_extend.load(constant_graph(tmp_path / "other.onnx", value, name))
    assert f"takes {name} [1, 3, 64, 64] and gives output {list(value.shape)}" in str(error.value)


def test_another_task_is_refused(tmp_path):
    with pytest.raises(DinoExtendError, match="Its task is obb"):
        dino_extend.inspect(write_base(tmp_path / "base.onnx", "yolov8", task="obb"))


def test_weights_are_read_from_beside_the_file_and_from_nowhere_else(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, image = write_base(folder / "base.onnx", "yolov8"), photo(*SIZE)
    expected = client(path, "yolov8", image)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=256)
    assert_same(dino_extend.load(path).predict(image, 0.25), expected)
    (folder / "weights").rename(tmp_path / "weights")
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../weights" if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(DinoExtendError, match="must be beside it"):
        dino_extend.load(path)


def test_a_graph_in_a_checkpoint_cannot_name_other_files(tmp_path):
    path = write_base(tmp_path / "base.onnx", "yolov8")
    save_checkpoint(open_checkpoint(path), tmp_path / "base.pth")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=256)
    contents = torch.load(tmp_path / "base.pth")
    contents["dino_extend_base"]["graph"] = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    torch.save(contents, tmp_path / "base.pth")
    with pytest.raises(DinoExtendError, match="in another file"):
        dino_extend.load(tmp_path / "base.pth").predict(photo(*SIZE))


@pytest.mark.parametrize(
    ("module", "advice"),
    [("ultralytics.nn.tasks", "yolo export model={} format=onnx"), ("models.yolo", "export.py --weights {} ")],
)
def test_a_pickled_yolo_gets_the_line_that_exports_it(tmp_path, monkeypatch, module, advice):
    with zipfile.ZipFile(path := tmp_path / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", f"\x80\x02c{module}\nDetectionModel\n)\x81.".encode("latin-1"))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("It was unpickled."))
    with pytest.raises(DinoExtendError) as error:
        dino_extend.inspect(path)
    assert advice.format(path) in str(error.value)


def test_every_layout_has_a_sample():
    assert INTERFACES.keys() == LAYOUTS.keys()
