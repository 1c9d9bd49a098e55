"""Each fault is planted in the toy detector's export, and must be the one that is named."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.toy import DETECTOR

pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

from tests.deploy import faults  # noqa: E402
from tests.deploy.faults import after, as_taos, before, columns, metadata, report, titles  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return faults.toy_project(tmp_path_factory.mktemp("verify"))


def config(toy, path, *lines):
    """The exported config, and later lines that replace its keys."""
    labels = f"labelfile-path={toy.onnx.with_suffix('.labels.txt')}"
    path.write_text("\n".join([toy.onnx.with_suffix(".nvinfer.txt").read_text(), "[property]", labels, *lines]))
    return path


def exported(toy, path, checkpoint=DETECTOR, overrides=(), **options):
    return dino_extend.export(toy.spec, overrides, checkpoint=checkpoint, output=path, **options).onnx_file


def test_a_correct_export_passes_with_the_figures_of_evaluate(toy):
    result = toy.verify()
    assert result.ok and not result.causes and "Passed" in str(result)
    written = report(result)
    total = written["routes"][0]["all"]
    assert written["format_version"] == 1 and total["agreeing"] == total["compared"] >= 10
    measured = dino_extend.evaluate(toy.spec, [f"evaluate.checkpoint={DETECTOR}"]).mAP
    assert total["reference_AP"] == measured and total["AP"] == pytest.approx(measured, abs=1e-3)


def test_taos_form_passes_with_its_plugin_and_fixed_batch(toy, tmp_path):
    model = onnx.load(exported(toy, tmp_path / "plugin.onnx", overrides=["export.batch_size=3"], plugin=True))
    as_taos(model)
    onnx.save(model, tmp_path / "tao.onnx")
    result = toy.verify(tmp_path / "tao.onnx")
    assert result.ok and not result.causes


@pytest.mark.parametrize(
    ("planted", "named", "said"),
    [
        ([after("pred_boxes", "Add", [0.05, 0, 0, 0])], ["graph"], "On the same input"),
        ([columns(0, 2, 1)], ["class order (permuted)"], "circle is in column 2 (read as square)"),
        ([columns(1, 2, 0), as_taos], ["class order (shifted by -1)"], "circle is in column 0 (read as nothing)"),
        ([metadata(classes=("BG", "square", "circle"))], ["class order (permuted)"], "circle is in column 1"),
        ([columns(1), as_taos], ["class order (missing class)"], "no column for square"),
        ([faults.normalising], ["preprocessing (mean and deviation)"], "pixels from 0 to 255"),
        (
            [before("Gather", [2, 1, 0], axis=1), faults.normalising, columns(0, 2, 1)],
            ["preprocessing (BGR)", "preprocessing (mean and deviation)", "class order (permuted)"],
            "expects blue, green, red",
        ),
        (
            [metadata(preprocessing=lambda stored: replace(stored.preprocessing, mean=(0.0, 0.0, 0.0)))],
            ["preprocessing (mean)"],
            "offsets=123.675;116.28;103.53",
        ),
        ([faults.overflowing], ["precision (FP16)"], "overflows"),
    ],
)
def test_a_planted_fault_is_named(toy, tmp_path, planted, named, said):
    result = toy.verify(toy.changed(tmp_path / "faulty.onnx", *planted))
    assert not result.ok and titles(result) == named
    assert said in " ".join(str(result).split())


def test_equal_ap_does_not_excuse_other_scores(toy, tmp_path):
    result = toy.verify(toy.changed(tmp_path / "timid.onnx", after("pred_logits", "Sub", 3.0)))
    total = report(result)["routes"][0]["all"]
    assert total["AP"] == pytest.approx(total["reference_AP"], abs=1e-3)
    assert not result.ok and titles(result) == ["graph"]


def test_a_fault_that_shows_only_in_batches_fails(toy, tmp_path):
    result = toy.verify(toy.changed(tmp_path / "mixing.onnx", after("pred_boxes", "CumSum", 0)))
    assert not result.ok and titles(result) == ["graph (batch)"]


def test_fp16_passes_but_does_not_hide_a_wrong_graph(toy, tmp_path):
    half = replace(toy, onnx=exported(toy, tmp_path / "half.onnx", fp16=True))
    result = half.verify()
    assert result.ok and not result.causes
    assert titles(half.verify(half.changed(tmp_path / "bad.onnx", after("pred_logits", "Sub", [0, 0, 4.0])))) == [
        "graph"
    ]


@pytest.mark.parametrize(("width", "height", "factor"), [(32, 32, "size"), (128, 32, "stretch")])
def test_an_export_at_another_size_is_told_from_one_of_another_shape(toy, tmp_path, width, height, factor):
    size = [f"input_width={width}", f"input_height={height}"]
    model = exported(toy, tmp_path / "sized.onnx", overrides=[f"export.{key}" for key in size])
    result = toy.verify(model)
    assert not result.ok and titles(result) == [f"preprocessing ({factor})"]
    written = report(result)
    assert [cost["all"]["AP"] for cost in written["factors"]] == pytest.approx([written["routes"][0]["all"]["AP"]])
    assert toy.verify(model, [f"evaluate.{key}" for key in size]).ok


def test_a_spec_that_normalises_otherwise_is_named(toy):
    result = toy.verify(overrides=["dataset.augmentation.input_std=[1,1,1]"])
    assert not result.ok and titles(result) == ["preprocessing (deviation)"]
    assert toy.verify(overrides=["dataset.augmentation.input_std=[1,1,1]"], tolerance=100).ok


def test_tied_proposals_do_not_fail_a_correct_export(toy, tmp_path):
    checkpoint = open_checkpoint(DETECTOR)
    level = {key: torch.zeros_like(value) for key, value in checkpoint.tensors.items() if "enc_out_class_embed" in key}
    save_checkpoint(replace(checkpoint, tensors=checkpoint.tensors | level), tmp_path / "tied.pth")
    model = exported(toy, tmp_path / "tied.onnx", tmp_path / "tied.pth")
    result = dino_extend.verify(tmp_path / "tied.pth", model, toy.spec)
    assert result.ok and not result.causes and report(result)["routes"][0]["only_ties"]
    assert titles(toy.verify(model)) == ["graph (other weights)", "graph"]


def test_a_real_class_0_is_lost_to_taos_parser(toy, tmp_path):
    model = toy.changed(tmp_path / "no_background.onnx", columns(1, 2), as_taos)
    (tmp_path / "labels.txt").write_text("circle\nsquare\n")
    result = toy.verify(model, deepstream_config=config(toy, tmp_path / "nvinfer.txt", "labelfile-path=labels.txt"))
    assert titles(result) == ["class order (class 0)"] and report(result)["routes"][0]["ok"]


def test_the_exported_config_passes_and_its_one_scale_is_scored(toy):
    result = toy.verify(deepstream_config=toy.onnx.with_suffix(".nvinfer.txt"))
    assert result.ok and not result.causes
    assert [cost["factor"] for cost in report(result)["factors"]] == ["deviation", "topk"]


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        (["model-color-format=1", "offsets=103.53;116.28;123.675"], "preprocessing (BGR)"),
        (["offsets=0;0;0"], "preprocessing (mean)"),
        (["net-scale-factor=0.0039215"], "preprocessing (deviation)"),
        (["labelfile-path=classmap.txt"], "class order (labels)"),
        (["num-detected-classes=2"], "class order (num-detected-classes)"),
        (["infer-dims=3;65;65"], "preprocessing (infer-dims)"),
        (["[class-attrs-all]", "topk=1"], "postprocessing (topk)"),
    ],
)
def test_a_fault_in_the_config_is_named(toy, tmp_path, lines, named):
    (tmp_path / "classmap.txt").write_text("circle\nsquare\n")
    result = toy.verify(deepstream_config=config(toy, tmp_path / "nvinfer.txt", *lines), tolerance=0.5)
    assert not result.ok and titles(result)[0] == named
    assert report(result)["routes"][0]["ok"]


def test_padding_is_named_on_pictures_without_labels(toy, tmp_path):
    for path in sorted((toy.folder / "scenes/images").iterdir()):
        Image.open(path).crop((0, 0, 256, 128)).save(tmp_path / path.name)
    spec = {"results_dir": tmp_path / "results", "dataset": {"infer_data_sources": {"image_dir": str(tmp_path)}}}
    size = ["dataset.augmentation.test_random_resize=32"]
    nvinfer = config(toy, tmp_path / "nvinfer.txt", "maintain-aspect-ratio=1", "symmetric-padding=1")
    result = dino_extend.verify(DETECTOR, toy.onnx, spec, size, deepstream_config=nvinfer)
    assert not result.ok and "preprocessing (pad)" in titles(result) and "not measured" in str(result)
    assert report(result)["routes"][1]["all"]["AP"] is None


def test_the_page_shows_the_worst_pictures_and_keeps_names_as_text(toy, tmp_path):
    model = toy.changed(tmp_path / "<b>.onnx", columns(0, 2, 1))
    result = toy.verify(model, output=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("data:image/jpeg") == 2 * len(report(result)["worst_images"]) > 0
    assert "&lt;b&gt;.onnx" in page and "<b>.onnx" not in page and "<script" not in page


def test_wrong_arguments_are_explained(toy):
    with pytest.raises(DinoExtendError, match="Give the checkpoint first"):
        dino_extend.verify(toy.onnx, DETECTOR, toy.spec)
    with pytest.raises(DinoExtendError, match="tolerance is nan"):
        toy.verify(tolerance=float("nan"))
    with pytest.raises(DinoExtendError, match="no pictures to verify on"):
        dino_extend.verify(DETECTOR, toy.onnx, {"results_dir": toy.folder})
