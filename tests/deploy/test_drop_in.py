"""A base's ONNX file and its add-ons as one graph."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.checkpoint.encoders import accurate_config
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.onnx_files import opset_of, properties_of, shape_of
from dino_extend.deploy.drop_in.rows import Joiner
from dino_extend.deploy.runtime import open_model
from dino_extend.models.add_ons.config import PretrainedConfig
from dino_extend.models.opaque.layouts import LAYOUTS
from dino_extend.toy import DETECTOR
from tests.encoders import write_encoders
from tests.onnx_bases import (
    LISTED,
    NAMES,
    SIZE,
    assert_same,
    client,
    edited,
    of_labels,
    photo,
    run,
    write_add_on,
    write_backbone,
    write_base,
)

pytestmark = pytest.mark.slow
OLD, NEW = [0, 1, 2], [3, 4]


def joined(base, *add_ons):
    return dino_extend.combine(base, add_ons, output=base.with_name(f"{base.stem}_joined.onnx")).weights


def image_for(layout):
    return photo(*{"y": (128, 71), "u": SIZE}.get(layout[0], (200, 90)))


def head_of(kind, folder):
    if kind == "accurate":
        return accurate_config(*(Path(each.partition("=")[2]) for each in write_encoders(folder)))
    return PretrainedConfig(str(write_backbone(folder / "backbone")), 64) if kind == "pretrained" else None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_client_finds_the_old_detections_and_the_add_ons(tmp_path, layout):
    base, image = write_base(tmp_path / "base.onnx", layout), image_for(layout)
    add_on = write_add_on(base, "dog", "elk")
    result = joined(base, add_on)
    found = client(result, layout, image, 0.5)
    assert_same(of_labels(client(result, layout, image, 0.3), OLD), client(base, layout, image, 0.3))
    assert_same(dino_extend.load(result).predict(image, 0.5), found)
    expected = of_labels(dino_extend.load(base, add_ons=[add_on]).predict(image, 0.5), NEW)
    # A client's own NMS, or its one class a row, may drop some. None may be moved or made up.
    own, others = (
        np.column_stack([each.boxes / 100, each.scores, each.labels]) for each in (of_labels(found, NEW), expected)
    )
    assert len(own) >= 3 and np.abs(own[:, None] - others).max(2).min(1).max() < 1e-3
    assert own[0] == pytest.approx(others[0], abs=1e-3)

    before, after = onnx.load(base), onnx.load(result)
    onnx.checker.check_model(after, full_check=True)
    assert list(after.graph.input) == list(before.graph.input)
    assert [each.name for each in after.graph.output] == [each.name for each in before.graph.output]
    assert properties_of(after)["names"] == str(dict(enumerate([*NAMES, "dog", "elk"])))
    assert result.with_suffix(".labels.txt").read_text().split() == [*NAMES, "dog", "elk"]


@pytest.mark.parametrize("layout", ["yolov8", "rt-detr"])
def test_two_onnx_detectors_become_one(tmp_path, layout):
    base, other = write_base(tmp_path / "base.onnx", "yolov8"), write_base(tmp_path / "other.onnx", layout)
    renamed = dino_extend.remap(other, classes=["dog", "elk", "fox"], output=tmp_path / "renamed.onnx").output
    result, image = joined(base, renamed), photo(*SIZE)
    onnx.checker.check_model(onnx.load(result))
    assert_same(of_labels(client(result, "yolov8", image, 0.3), OLD), client(base, "yolov8", image, 0.3))
    found, expected = of_labels(client(result, "yolov8", image, 0.3), [3, 4, 5]), client(other, layout, image, 0.3)
    own, others = (np.column_stack([one.boxes / 100, one.scores, one.labels % 3]) for one in (found, expected))
    assert len(own) >= 3 and np.abs(own[:, None] - others).max(2).min(1).max() < 1e-2
    assert layout != "yolov8" or len(own) == len(others)
    assert dino_extend.load(result).classes == [*NAMES, "dog", "elk", "fox"]


def test_the_old_graph_and_its_rows_are_untouched(tmp_path):
    base = write_base(tmp_path / "base.onnx", "yolov8", license="AGPL-3.0")
    combined = dino_extend.combine(base, write_add_on(base, "dog"), output=tmp_path / "out.onnx")
    before, after = onnx.load(base), onnx.load(combined.weights)
    assert after.graph.node[: len(before.graph.node) - 1] == before.graph.node[:-1]  # the last one's output is renamed
    assert after.graph.initializer[: len(before.graph.initializer)] == before.graph.initializer[:]
    assert properties_of(after)["license"] == "AGPL-3.0" and "AGPL-3.0" in str(combined)
    images = np.random.default_rng(0).random((1, 3, 96, 128), np.float32)
    (old,), (new,) = run(base, images), run(combined.weights, images)
    assert new.shape == (1, 8, 252 + 300) and shape_of(after.graph.output[0]) in (new.shape, (1, 8, None))
    assert np.array_equal(new[:, :7, :252], old)
    assert not new[:, 7, :252].any() and new[:, 4:7, 252:].max() < 1e-20


@pytest.mark.parametrize("kind", ["maps", "pretrained", "accurate"])
def test_a_free_batch_and_size_stay_free(tmp_path, kind):
    base = write_base(tmp_path / "base.onnx", "yolov8", free=(0, 2))
    add_on = write_add_on(base, "dog", head=head_of(kind, tmp_path))
    result, model = joined(base, add_on), dino_extend.load(base, add_ons=[add_on])
    assert shape_of(onnx.load(result).graph.input[0]) == (None, 3, None, None)
    for width, height in ((64, 32), (160, 192)):
        images = torch.stack([model.preprocessing.normalise(photo(width, height, seed)) for seed in range(3)])
        (old,), (new,) = run(base, images.numpy()), run(result, images.numpy())
        assert new[:, :7, : old.shape[2]] == pytest.approx(old, abs=1e-4)
        with torch.no_grad():
            logits, boxes = (part[:, 300:] for part in model(images))
        for own, scores, expected in zip(new[..., old.shape[2] :], logits[..., 3].sigmoid(), boxes, strict=True):
            assert own[7].max() == pytest.approx(float(scores.max()), abs=1e-4)
            assert own[:4, own[7].argmax()] / ([width, height] * 2) == pytest.approx(
                expected[scores.argmax()].numpy(), abs=1e-4
            )


@pytest.mark.parametrize(("kind", "opset", "expected"), [("maps", 12, 12), ("accurate", 12, 17), ("maps", 21, 21)])
def test_the_opset_rises_only_if_an_add_on_needs_that(tmp_path, kind, opset, expected):
    base, image = write_base(tmp_path / "base.onnx", "yolov5", opset=min(opset, 20)), image_for("yolov5")
    if opset > 20:
        onnx.save(onnx.version_converter.convert_version(onnx.load(base), opset), base)
    result = joined(base, write_add_on(base, "dog", head=head_of(kind, tmp_path)))
    assert opset_of(onnx.load(result)) == expected
    assert_same(of_labels(client(result, "yolov5", image), OLD), client(base, "yolov5", image))
    assert open_checkpoint(result).base_fingerprint == open_checkpoint(base).base_fingerprint


def test_half_precision_and_a_fixed_batch_stay(tmp_path):
    base = write_base(tmp_path / "base.onnx", "yolov8", half=True, batch=2)
    images = np.random.default_rng(0).random((2, 3, 96, 128)).astype(np.float16)
    (old,), (new,) = run(base, images), run(joined(base, write_add_on(base, "dog")), images)
    assert new.dtype == np.float16 and new[:, 7].max() > 0.5
    assert new[:, 4:7, :252] == pytest.approx(old[:, 4:], abs=0.01)


def test_a_list_keeps_its_length_and_its_order_and_most_of_its_rows(tmp_path):
    base, images = write_base(tmp_path / "base.onnx", "yolo-end-to-end"), np.zeros((1, 3, 96, 128), np.float32)
    (old,), (new,) = run(base, images), run(joined(base, write_add_on(base, "dog", bias=30)), images)
    assert new.shape == old.shape and (np.diff(new[0, :, 4]) <= 0).all()
    assert np.array_equal(new[new[..., 5] < 3], old[0, : LISTED * 2 // 3])


def test_a_softmax_client_keeps_the_rows_that_a_sigmoid_client_does(tmp_path):
    base = write_base(tmp_path / "base.onnx", "rf-detr")
    images = np.random.default_rng(0).standard_normal((1, 3, 96, 128), np.float32)
    old, new = (torch.from_numpy(run(path, images)[1][0]) for path in (base, joined(base, write_add_on(base, "dog"))))
    assert torch.allclose(new[: len(old)].softmax(1)[:, :3], old.softmax(1))
    by_softmax, by_sigmoid = new[len(old) :].softmax(1)[:, 1:] > 0.5, new[len(old) :].sigmoid() > 0.5
    assert torch.equal(by_softmax, by_sigmoid[:, 1:]) and 0 < by_sigmoid[:, 3].sum() == by_sigmoid.sum() < 300
    assert new[len(old) :, :3].sigmoid().max() < 1e-5


@pytest.mark.parametrize("layout", ["yolov8", "rt-detr", "rf-detr"])
def test_a_class_replaces_a_label_on_its_objects(tmp_path, layout):
    base, image = write_base(tmp_path / "base.onnx", layout), image_for(layout)
    add_on = write_add_on(base, "drone", replaces={"drone": ["bee"]}, bias=6)
    found, before = client(joined(base, add_on), layout, image, 0.35), client(base, layout, image, 0.35)
    expected = dino_extend.load(base, add_ons=[add_on]).predict(image, 0.35)
    assert len(of_labels(found, [1]).labels) < len(of_labels(before, [1]).labels)
    assert_same(of_labels(found, [1]), of_labels(expected, [1]), least=1)


def test_a_drop_in_file_opens_again_and_takes_a_further_class(tmp_path):
    base, image = write_base(tmp_path / "base.onnx", "yolov8"), image_for("yolov8")
    dog, elk = write_add_on(base, "dog"), write_add_on(base, "elk")
    first = joined(base, dog)
    described = dino_extend.inspect(first)
    assert described.classes == (*NAMES, "dog") and list(described.add_ons) == ["dog"]
    in_turn = joined(first, elk)
    assert onnx.load(in_turn).graph == onnx.load(joined(base, dog, elk)).graph
    assert set(client(in_turn, "yolov8", image).labels) == {*OLD, *NEW}


def test_a_drop_in_file_runs_without_its_encoders_and_holds_them_once(tmp_path):
    base, head = write_base(tmp_path / "base.onnx", "yolov8"), head_of("accurate", tmp_path / "encoders")
    dog, elk = (write_add_on(base, name, head=head) for name in ("dog", "elk"))
    softmaxes = []
    for add_ons in ([dog], [dog, elk]):
        result = joined(base, *add_ons)
        softmaxes.append(sum(node.op_type == "Softmax" for node in onnx.load(result).graph.node))
    assert softmaxes[0] == softmaxes[1] > 0
    shutil.rmtree(tmp_path / "encoders")
    image = image_for("yolov8")
    assert_same(dino_extend.load(result).predict(image, 0.25), client(result, "yolov8", image))


@pytest.mark.parametrize("layout", ["yolov8", "rt-detr"])
def test_a_drop_in_file_that_was_edited_is_a_base_like_any_other(tmp_path, layout):
    base, image = write_base(tmp_path / "base.onnx", layout), image_for(layout)
    first = edited(joined(base, write_add_on(base, "dog")), lambda model: setattr(model.graph, "name", "optimised"))
    described = dino_extend.inspect(first)
    assert described.classes == (*NAMES, "dog") and not described.add_ons
    second = joined(first, write_add_on(first, "elk", head=head_of("pretrained", tmp_path), bias=-3))
    assert_same(of_labels(client(second, layout, image, 0.3), range(4)), client(first, layout, image, 0.3))


def test_remap_renames_and_drops_an_add_ons_class_but_not_the_bases(tmp_path):
    base, image = write_base(tmp_path / "base.onnx", "yolov8"), image_for("yolov8")
    result = joined(base, write_add_on(base, "dog"))
    renamed = dino_extend.remap(result, rename_class="ant=termite").output
    assert renamed.suffix == ".onnx" and "termite" in properties_of(onnx.load(renamed))["names"]
    assert_same(client(renamed, "yolov8", image), client(result, "yolov8", image))
    assert onnx.load(dino_extend.remap(result, drop_class="dog").output).graph == onnx.load(base).graph
    with pytest.raises(DinoExtendError, match="cannot be dropped"):
        dino_extend.remap(result, drop_class="cow")


@pytest.mark.parametrize("plugin", [False, True])
def test_an_export_of_ours_is_a_base_and_stays_an_export(tmp_path, plugin):
    base = dino_extend.export(checkpoint=DETECTOR, output=tmp_path / "base.onnx", plugin=plugin).onnx_file
    result, image = joined(base, write_add_on(base, "dog", head=head_of("pretrained", tmp_path))), photo(64, 64)
    old = dino_extend.load(base)
    assert open_model(result).classes == [*old.classes, "dog"]
    found = dino_extend.load(result).predict(image, 0.001)
    assert_same(of_labels(found, range(len(old.classes))), old.predict(image, 0.001))
    assert "dog" in found.names


def test_an_add_on_that_reads_maps_fits_only_its_own_graph(tmp_path):
    add_on = write_add_on(write_base(tmp_path / "base.onnx", "yolov8"), "dog")
    with pytest.raises(DinoExtendError, match="has other weights"):
        joined(write_base(tmp_path / "other.onnx", "yolov8", seed=1), add_on)


def test_a_graph_that_differs_from_pytorch_is_not_written(tmp_path, monkeypatch):
    base, forward = write_base(tmp_path / "base.onnx", "yolov8"), Joiner.forward

    def mistraced(self, images, *others):
        return forward(self, images.flip(3) if torch.jit.is_tracing() else images, *others)

    monkeypatch.setattr(Joiner, "forward", mistraced)
    with pytest.raises(DinoExtendError, match="new classes' outputs differ"):
        joined(base, write_add_on(base, "dog"))
    assert not list(tmp_path.glob("*joined*"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format_version":1}', '"format_version":2}', "upgrade"), ('"base_lengths"', '"lengths"', "damaged")],
)
def test_a_later_or_damaged_record_is_refused(tmp_path, old, new, message):
    base = write_base(tmp_path / "base.onnx", "yolov8")

    def damage(model):
        model.metadata_props[-1].value = model.metadata_props[-1].value.replace(old, new)

    with pytest.raises(DinoExtendError, match=message):
        dino_extend.load(edited(joined(base, write_add_on(base, "dog")), damage))
