"""Each fault is planted in the toy detector's export, and must be the one that is named."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image

import dino_extend
from dino_extend import DinoExtendError, gen_trt_engine
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.devices import pick_device
from dino_extend.core.onnx_files import read_onnx
from dino_extend.deploy.engine import build_engine, workspace_size
from dino_extend.deploy.graph import fix_batch
from dino_extend.deploy.onnx_runtime import OnnxRuntime
from dino_extend.deploy.precision import to_half
from dino_extend.spec import load_spec
from dino_extend.spec.tasks import EngineSpec
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.deploy import fake_tensorrt, faults
from tests.deploy.faults import after, as_taos, before, columns, metadata, plugin_form, report, titles

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return faults.toy_project(tmp_path_factory.mktemp("verify"), images=4)


@pytest.fixture(scope="module")
def larger(toy):
    """With enough boxes to tell what an input size costs."""
    source = write_scenes(toy.folder / "more", 10, seed=5, labelled=OLD_CLASSES)
    return replace(toy, spec=toy.spec | {"dataset": {"test_data_sources": source}})


def config(toy, path, *lines):
    """The exported config, and later lines that replace its keys."""
    labels = f"labelfile-path={toy.onnx.with_suffix('.labels.txt')}"
    path.write_text("\n".join([toy.onnx.with_suffix(".nvinfer.txt").read_text(), "[property]", labels, *lines]))
    return path


def test_a_correct_export_and_its_config_pass_with_the_metrics_of_evaluate(toy):
    result = toy.verify(deepstream_config=toy.onnx.with_suffix(".nvinfer.txt"))
    assert result.ok and not result.causes and "Passed" in str(result)
    written = report(result)
    total = written["routes"][0]["all"]
    assert written["format_version"] == 1 and total["agreeing"] == total["compared"] >= 10
    measured = dino_extend.evaluate(toy.spec, [f"evaluate.checkpoint={DETECTOR}"]).mAP
    assert total["reference_AP"] == measured and total["AP"] == pytest.approx(measured, abs=1e-3)
    assert [cost["factor"] for cost in written["factors"]] == ["deviation", "topk"] and not written["input_sizes"]


def test_taos_form_passes_with_its_plugin_and_fixed_batch(toy, tmp_path):
    result = toy.verify(plugin_form(tmp_path / "tao.onnx", lambda model: fix_batch(model, 3), as_taos))
    assert result.ok and not result.causes


@pytest.mark.parametrize(
    ("planted", "named", "said"),
    [
        ([after("pred_boxes", "Add", [0.05, 0, 0, 0])], ["graph"], "On the same input"),
        ([columns(1, 2, 0), as_taos], ["class order (shifted by -1)"], "circle is in column 0 (read as nothing)"),
        ([metadata(classes=("BG", "square", "circle"))], ["class order (permuted)"], "circle is in column 1"),
        ([columns(1), as_taos], ["class order (missing class)"], "no column for square"),
        (
            [before("Gather", [2, 1, 0], axis=1), faults.normalising, columns(0, 2, 1)],
            ["preprocessing (BGR)", "preprocessing (mean and deviation)", "class order (permuted)"],
            "expects pixels from 0 to 255",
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


def test_a_frozen_batch_shows_with_a_single_image(toy, tmp_path):
    source = write_scenes(tmp_path, 1, seed=5, labelled=OLD_CLASSES)
    lone = replace(toy, spec=toy.spec | {"dataset": {"test_data_sources": source}})
    assert titles(lone.verify(toy.changed(tmp_path / "m.onnx", after("pred_boxes", "Reshape", [1, -1, 4])))) == [
        "graph (batch)"
    ]


def test_fp16_passes_but_does_not_hide_a_wrong_graph(toy, tmp_path):
    result = toy.verify(plugin_form(tmp_path / "half.onnx", to_half))
    assert result.ok and not result.causes
    bad = plugin_form(tmp_path / "bad.onnx", to_half, after("pred_logits", "Sub", [0, 0, 4.0]))
    assert titles(toy.verify(bad)) == ["graph"]


def test_a_correct_export_at_a_nearby_size_passes_and_the_cost_is_told(larger):
    """As with TAO's defaults, which train at a short side of 800 and deploy at 960 x 544."""
    result = larger.verify(overrides=["dataset.augmentation.test_random_resize=80"])
    assert result.ok and not result.causes and "At 64 x 64, the checkpoint itself goes from" in str(result)
    (size,), (deployed,) = report(result)["input_sizes"], report(result)["routes"]
    assert size["all"]["reference_AP"] != size["all"]["AP"] == deployed["all"]["reference_AP"]
    assert deployed["against"] == size["name"] and deployed["all"]["agreement"] == 1


@pytest.mark.parametrize(("size", "factor"), [((32, 32), "size"), ((128, 32), "stretch")])
def test_a_costly_size_fails_and_is_told_from_a_costly_shape(larger, tmp_path, size, factor):
    result = larger.verify(plugin_form(tmp_path / "sized.onnx", size=size))
    assert not result.ok and titles(result) == [f"preprocessing ({factor})"]
    written = report(result)
    assert written["routes"][0]["ok"] and "An input size may cost 5 AP" in str(result)
    assert [cost["all"]["AP"] for cost in written["factors"]] == pytest.approx([written["routes"][0]["all"]["AP"]])


def test_the_cost_of_a_size_can_be_accepted(toy, tmp_path):
    model = plugin_form(tmp_path / "small.onnx", size=(32, 32))
    assert toy.verify(model, ["evaluate.input_width=32", "evaluate.input_height=32"]).ok


def test_a_spec_that_normalises_otherwise_is_named(toy):
    result = toy.verify(overrides=["dataset.augmentation.input_std=[1,1,1]"])
    assert not result.ok and titles(result) == ["preprocessing (deviation)"]
    assert toy.verify(overrides=["dataset.augmentation.input_std=[1,1,1]"], tolerance=100).ok


def test_tied_proposals_do_not_fail_a_correct_export(toy, tmp_path):
    checkpoint = open_checkpoint(DETECTOR)
    level = {key: torch.zeros_like(value) for key, value in checkpoint.tensors.items() if "enc_out_class_embed" in key}
    save_checkpoint(replace(checkpoint, tensors=checkpoint.tensors | level), tmp_path / "tied.pth")
    model = plugin_form(tmp_path / "tied.onnx", checkpoint=tmp_path / "tied.pth")
    result = dino_extend.verify(tmp_path / "tied.pth", model, toy.spec)
    assert result.ok and not result.causes and report(result)["routes"][0]["only_ties"]
    assert titles(toy.verify(model)) == ["graph (other weights)", "graph"]


def test_a_real_class_0_is_lost_to_taos_parser(toy, tmp_path):
    model = toy.changed(tmp_path / "no_background.onnx", columns(1, 2), as_taos)
    (tmp_path / "labels.txt").write_text("circle\nsquare\n")
    nvinfer = config(toy, tmp_path / "nvinfer.txt", "labelfile-path=labels.txt", "num-detected-classes=2")
    result = toy.verify(model, deepstream_config=nvinfer)
    assert titles(result) == ["class order (class 0)"] and report(result)["routes"][0]["ok"]


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        (["offsets=0;0;0"], ["preprocessing (mean)"]),
        (["net-scale-factor=0.0039215"], ["preprocessing (deviation)"]),
        (["[class-attrs-all]", "topk=1"], ["postprocessing (topk)"]),
        (
            ["infer-dims=3;65;65", "num-detected-classes=2"],
            ["preprocessing (infer-dims)", "class order (num-detected-classes)"],
        ),
        (
            ["model-color-format=1", "offsets=103.53;116.28;123.675", "labelfile-path=classmap.txt"],
            ["preprocessing (BGR)", "class order (labels)"],
        ),
    ],
)
def test_a_fault_in_the_config_is_named(toy, tmp_path, lines, named):
    (tmp_path / "classmap.txt").write_text("circle\nsquare\n")
    result = toy.verify(deepstream_config=config(toy, tmp_path / "nvinfer.txt", *lines), tolerance=0.5)
    assert not result.ok and titles(result)[0] == named[0] and set(named) <= set(titles(result))
    assert report(result)["routes"][0]["ok"]


def test_what_deepstream_cannot_parse_fails_at_any_tolerance(toy, tmp_path):
    lines = ["custom-lib-path=libnvds_infercustomparser.so", "num-detected-classes=4", "filter-out-class-ids=0;2"]
    result = toy.verify(deepstream_config=config(toy, tmp_path / "nvinfer.txt", *lines), tolerance=100)
    assert not result.ok
    assert [cause.factor for cause in result.causes] == [
        "custom-lib-path",
        "num-detected-classes",
        "filter-out-class-ids",
    ]
    assert "\n  cd deepstream_tao_apps/post_processor\n" in str(result)
    assert [entry["AP"] > 0 for entry in report(result)["routes"][1]["per_class"]] == [True, False]


def test_padding_is_named(toy, tmp_path):
    labels = json.loads((toy.folder / "scenes/annotations.json").read_bytes())
    for entry in labels["images"]:
        wide = Image.new("RGB", (512, 256), "gray")
        wide.paste(Image.open(toy.folder / "scenes/images" / entry["file_name"]))
        wide.save(tmp_path / entry["file_name"])
        entry["width"] = wide.width
    (tmp_path / "wide.json").write_text(json.dumps(labels))
    source = {"image_dir": tmp_path, "json_file": tmp_path / "wide.json"}
    spec = toy.spec | {"dataset": {"test_data_sources": source, "augmentation": {"test_random_resize": 32}}}
    nvinfer = config(toy, tmp_path / "nvinfer.txt", "maintain-aspect-ratio=1", "symmetric-padding=1")
    result = replace(toy, spec=spec).verify(deepstream_config=nvinfer, tolerance=0)
    assert not result.ok and "preprocessing (pad)" in titles(result) and "Padded to 64 x 64" in str(result)


def test_the_page_shows_the_worst_images_and_keeps_names_as_text(toy, tmp_path):
    model = toy.changed(tmp_path / "<b>.onnx", columns(0, 2, 1))
    result = toy.verify(model, output=tmp_path / "out")
    assert titles(result) == ["class order (permuted)"] and "circle is in column 2 (read as square)" in str(result)
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("data:image/jpeg") == 2 * len(report(result)["worst_images"]) > 0
    assert "&lt;b&gt;.onnx" in page and "<b>.onnx" not in page and "<script" not in page


def test_wrong_arguments_are_explained(toy):
    with pytest.raises(DinoExtendError, match="Give the checkpoint first"):
        dino_extend.verify(toy.onnx, DETECTOR, toy.spec)
    with pytest.raises(DinoExtendError, match="tolerance is nan"):
        toy.verify(tolerance=float("nan"))
    with pytest.raises(DinoExtendError, match="no images to verify on"):
        dino_extend.verify(DETECTOR, toy.onnx, {"results_dir": toy.folder})


# gen_trt_engine, against a stand-in for TensorRT.


@pytest.fixture(scope="module")
def engine_toy(tmp_path_factory):
    return faults.toy_project(tmp_path_factory.mktemp("engine"), images=3)


@pytest.fixture
def trt(monkeypatch):
    return fake_tensorrt.install(monkeypatch)


@pytest.fixture
def build(engine_toy, tmp_path):
    def run(*settings, onnx_file=engine_toy.onnx, spec=engine_toy.spec | {"export": {"checkpoint": DETECTOR}}):
        settings = [f"onnx_file={onnx_file}", f"trt_engine={tmp_path / 'engine_toy.engine'}", *settings]
        return gen_trt_engine(spec, [f"gen_trt_engine.{setting}" for setting in settings])

    return run


def test_an_engine_is_built_with_taos_keys_verified_and_usable(engine_toy, trt, build, tmp_path):
    sizes = [f"tensorrt.{name}_batch_size={size}" for name, size in (("min", 2), ("opt", 3), ("max", 4))]
    result = build(*sizes, "tensorrt.data_type=FP16", "tensorrt.workspace_size=64")
    assert result.ok and result.verification.reference == "Checkpoint" and result.precision == "FP16"
    assert (trt.built.flags, trt.built.workspace) == (["FP16"], 64 * 2**20)
    assert trt.built.shapes == [(size, 3, 64, 64) for size in (2, 3, 4)]
    on_engine = dino_extend.evaluate(engine_toy.spec, [f"evaluate.trt_engine={result.engine_file}"])
    assert on_engine.mAP == dino_extend.evaluate(engine_toy.spec, [f"evaluate.checkpoint={engine_toy.onnx}"]).mAP > 0.5
    images = f"dataset.infer_data_sources.image_dir={engine_toy.folder / 'scenes/images'}"
    found = dino_extend.inference(engine_toy.spec, [f"inference.trt_engine={result.engine_file}", images])
    assert found.classes == ["BG", "circle", "square"] and len(found.detections) == 3


def test_with_no_checkpoint_or_images_it_is_compared_with_the_onnx_file(engine_toy, trt, build, tmp_path, capsys):
    result = build(spec={"results_dir": tmp_path})
    assert result.ok and result.verification.reference == "ONNX" and "not measured" in str(result)
    assert "generated ones are used" in capsys.readouterr().err
    trt.miscompile = after("pred_boxes", "Add", 0.1)
    result = build(spec={"results_dir": tmp_path})
    assert not result.ok and titles(result.verification) == ["graph"] and "do not deploy" in str(result)


@pytest.mark.parametrize(
    ("fault", "named"),
    [(after("pred_boxes", "Add", 0.012), "precision (FP16)"), (faults.overflowing, "precision (FP16)")],
)
def test_errors_of_fp16s_kind_are_put_down_to_precision(trt, build, fault, named):
    trt.miscompile = fault
    result = build("tensorrt.data_type=fp16")
    assert not result.ok and titles(result.verification) == [named]


def test_tensorrt_11_takes_fp16_only_from_the_file(engine_toy, build, monkeypatch, tmp_path):
    fake_tensorrt.install(monkeypatch, "11.0.0")
    with pytest.raises(DinoExtendError, match="export --fp16"):
        build("tensorrt.data_type=fp16")
    spec = engine_toy.spec | {"export": {"checkpoint": DETECTOR, "fp16": True, "batch_size": 2}}
    dino_extend.export(spec)
    result = gen_trt_engine(spec)  # it finds the file under the name of that form
    assert result.ok and result.precision == "FP16" and result.engine_file.name == "detector_fp16.engine"


def test_a_failed_build_leaves_the_earlier_engine(engine_toy, trt, build, tmp_path):
    (tmp_path / "engine_toy.engine").write_bytes(b"earlier")
    with pytest.raises(DinoExtendError, match="workspace_size"):
        build("tensorrt.workspace_size=1")
    with pytest.raises(DinoExtendError, match="No importer for Magic"):
        build(onnx_file=engine_toy.changed(tmp_path / "odd.onnx", after("pred_boxes", "Magic", 2.0)))
    with pytest.raises(DinoExtendError, match="never overwritten"):
        build(f"trt_engine={engine_toy.onnx}")
    with pytest.raises(DinoExtendError, match="does not calibrate"):
        build("tensorrt.data_type=int8")
    with pytest.raises(DinoExtendError, match=r"absent\.json"):
        build(
            spec=engine_toy.spec
            | {"dataset": {"val_data_sources": {"image_dir": tmp_path, "json_file": "absent.json"}}}
        )
    for key in ("onnx_file", "trt_engine"):
        with pytest.raises(DinoExtendError, match=rf"gen_trt_engine\.{key}: still \?\?\?"):
            gen_trt_engine(engine_toy.spec | {"gen_trt_engine": {key: "???"}})
    assert (tmp_path / "engine_toy.engine").read_bytes() == b"earlier"


def test_the_default_workspace_fits_the_largest_batch(engine_toy, trt, tmp_path):
    spec = load_spec(load_spec({}), ["gen_trt_engine.tensorrt.max_batch_size=8"])
    build_engine(OnnxRuntime(read_onnx(engine_toy.onnx), engine_toy.onnx), tmp_path / "e.engine", spec.gen_trt_engine)
    assert trt.built.workspace == 8 * 2**30
    assert workspace_size(spec.gen_trt_engine.tensorrt, (2, 1088, 1920)) == 8 * 1024


def test_the_timing_cache_grows_but_another_file_is_left_alone(engine_toy, trt, tmp_path):
    cache = tmp_path / "timings"
    for start, end in ((b"t", b"tt"), (b"notes", b"notes")):
        cache.write_bytes(start)
        build_engine(
            OnnxRuntime(read_onnx(engine_toy.onnx), engine_toy.onnx),
            tmp_path / "e.engine",
            EngineSpec(timing_cache=cache),
        )
        assert cache.read_bytes() == end


def test_an_engine_from_trtexec_is_verified_and_a_stale_record_ignored(engine_toy, trt, tmp_path, capsys):
    engine = tmp_path / "engine_toy.engine"
    build_engine(OnnxRuntime(read_onnx(engine_toy.onnx), engine_toy.onnx), engine, EngineSpec())
    fake_tensorrt.foreign_engine(engine_toy.onnx, engine, [[2, 3, 64, 64]] * 3)
    assert engine_toy.verify(engine).ok and "describes an earlier engine" in capsys.readouterr().err
    engine.write_bytes(b"cut")
    with pytest.raises(DinoExtendError, match="built for another GPU"):
        engine_toy.verify(engine)


def test_what_is_lacking_is_named(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(DinoExtendError, match="pip install tensorrt"):
        build()
    fake_tensorrt.install(monkeypatch, "8.6.1")
    with pytest.raises(DinoExtendError, match="version 10 or later"):
        build()
    fake_tensorrt.install(monkeypatch)
    monkeypatch.setattr("dino_extend.deploy.engine.pick_device", pick_device)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(DinoExtendError, match="PyTorch sees none"):
        build()
