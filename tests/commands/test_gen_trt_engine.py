"""Against a stand-in for TensorRT, since no GPU is at hand."""

import sys

import pytest

import dino_extend
from dino_extend import DinoExtendError, gen_trt_engine
from dino_extend.core.devices import pick_device
from dino_extend.deploy import engine as engine_runtime
from dino_extend.deploy.engine import build_engine
from dino_extend.deploy.onnx_runtime import OnnxRuntime, read_onnx
from dino_extend.spec.tasks import EngineSpec
from dino_extend.toy import DETECTOR
from tests.deploy import fake_tensorrt, faults
from tests.deploy.faults import after, titles

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return faults.toy_project(tmp_path_factory.mktemp("engine"), images=3)


@pytest.fixture
def trt(monkeypatch):
    return fake_tensorrt.install(monkeypatch)


@pytest.fixture
def build(toy, tmp_path):
    def run(*settings, onnx_file=toy.onnx, spec=toy.spec | {"export": {"checkpoint": DETECTOR}}):
        settings = [f"onnx_file={onnx_file}", f"trt_engine={tmp_path / 'toy.engine'}", *settings]
        return gen_trt_engine(spec, [f"gen_trt_engine.{setting}" for setting in settings])

    return run


def test_an_engine_is_built_with_taos_keys_verified_and_usable(toy, trt, build, tmp_path):
    sizes = [f"tensorrt.{name}_batch_size={size}" for name, size in (("min", 2), ("opt", 3), ("max", 4))]
    result = build(*sizes, "tensorrt.data_type=FP16", "tensorrt.workspace_size=64")
    assert result.ok and result.verification.reference == "Checkpoint" and result.precision == "FP16"
    assert (trt.built.flags, trt.built.workspace) == (["FP16"], 64 * 2**20)
    assert trt.built.shapes == [(size, 3, 64, 64) for size in (2, 3, 4)]
    on_engine = dino_extend.evaluate(toy.spec, [f"evaluate.trt_engine={result.engine_file}"])
    assert on_engine.mAP == dino_extend.evaluate(toy.spec, [f"evaluate.checkpoint={toy.onnx}"]).mAP > 0.5
    images = f"dataset.infer_data_sources.image_dir={toy.folder / 'scenes/images'}"
    found = dino_extend.inference(toy.spec, [f"inference.trt_engine={result.engine_file}", images])
    assert found.classes == ["BG", "circle", "square"] and len(found.detections) == 3


def test_with_no_checkpoint_or_images_it_is_compared_with_the_onnx_file(toy, trt, build, tmp_path, capsys):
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


def test_tensorrt_11_takes_fp16_only_from_the_file(toy, build, monkeypatch, tmp_path):
    fake_tensorrt.install(monkeypatch, "11.0.0")
    with pytest.raises(DinoExtendError, match="export --fp16"):
        build("tensorrt.data_type=fp16")
    spec = toy.spec | {"export": {"checkpoint": DETECTOR, "fp16": True, "batch_size": 2}}
    dino_extend.export(spec)
    result = gen_trt_engine(spec)  # it finds the file under the name of that form
    assert result.ok and result.precision == "FP16" and result.engine_file.name == "detector_fp16.engine"


def test_a_failed_build_leaves_the_earlier_engine(toy, trt, build, tmp_path):
    (tmp_path / "toy.engine").write_bytes(b"earlier")
    with pytest.raises(DinoExtendError, match="workspace_size"):
        build("tensorrt.workspace_size=1")
    with pytest.raises(DinoExtendError, match="No importer for Magic"):
        build(onnx_file=toy.changed(tmp_path / "odd.onnx", after("pred_boxes", "Magic", 2.0)))
    with pytest.raises(DinoExtendError, match="never overwritten"):
        build(f"trt_engine={toy.onnx}")
    with pytest.raises(DinoExtendError, match="does not calibrate"):
        build("tensorrt.data_type=int8")
    with pytest.raises(DinoExtendError, match=r"absent\.json"):
        build(spec=toy.spec | {"dataset": {"val_data_sources": {"image_dir": tmp_path, "json_file": "absent.json"}}})
    for key in ("onnx_file", "trt_engine"):
        with pytest.raises(DinoExtendError, match=rf"gen_trt_engine\.{key}: still \?\?\?"):
            gen_trt_engine(toy.spec | {"gen_trt_engine": {key: "???"}})
    assert (tmp_path / "toy.engine").read_bytes() == b"earlier"


def test_the_timing_cache_grows_but_another_file_is_left_alone(toy, trt, tmp_path):
    cache = tmp_path / "timings"
    for start, end in ((b"t", b"tt"), (b"notes", b"notes")):
        cache.write_bytes(start)
        build_engine(OnnxRuntime(read_onnx(toy.onnx), toy.onnx), tmp_path / "e.engine", EngineSpec(timing_cache=cache))
        assert cache.read_bytes() == end


def test_an_engine_from_trtexec_is_verified_and_a_stale_record_ignored(toy, trt, tmp_path, capsys):
    engine = tmp_path / "toy.engine"
    build_engine(OnnxRuntime(read_onnx(toy.onnx), toy.onnx), engine, EngineSpec())
    fake_tensorrt.foreign_engine(toy.onnx, engine, [[2, 3, 64, 64]] * 3)
    assert toy.verify(engine).ok and "describes an earlier engine" in capsys.readouterr().err
    engine.write_bytes(b"cut")
    with pytest.raises(DinoExtendError, match="built for another GPU"):
        toy.verify(engine)


def test_what_is_lacking_is_named(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(DinoExtendError, match="pip install tensorrt"):
        build()
    fake_tensorrt.install(monkeypatch, "8.6.1")
    with pytest.raises(DinoExtendError, match="version 10 or later"):
        build()
    fake_tensorrt.install(monkeypatch)
    monkeypatch.setattr(engine_runtime, "pick_device", pick_device)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(DinoExtendError, match="PyTorch sees none"):
        build()
