import json
import shutil
from copy import deepcopy
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dino_extend import DinoExtendError, export, load, toy, verify
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.boxes import suppress_duplicates
from dino_extend.core.detections import QuerySet
from dino_extend.deploy import checked_export
from dino_extend.deploy.metadata import read_metadata
from dino_extend.ops.onnx_plugin import PLUGIN
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import with_add_on
from tests.deploy.graphs import altered, onnx
from tests.tao_cases import tiny_checkpoint

SMALL = ["export.input_width=64", "export.input_height=48"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 12, seed=0, labelled=toy.OLD_CLASSES)


@pytest.fixture
def spec(scenes, tmp_path):
    """That of a run which has left the toy detector."""
    (tmp_path / "train").mkdir()
    shutil.copy(toy.DETECTOR, tmp_path / "train" / "dino_model_final.pth")
    return {"results_dir": str(tmp_path), "dataset": {"val_data_sources": [scenes]}}


@pytest.fixture(scope="module")
def traces():
    return {}


@pytest.fixture(autouse=True)
def each_trace_once(traces, monkeypatch):
    """Tracing is most of the time, and several tests export one model."""
    trace = checked_export.trace

    def remembered(detector, metadata, size, opset):
        key = (metadata.fingerprint, metadata.added_background, size, opset)
        if key not in traces:
            traces[key] = trace(detector, metadata, size, opset)
        model = deepcopy(traces[key])
        onnx.helper.set_model_props(model, metadata.to_properties())
        return model

    monkeypatch.setattr(checked_export, "trace", remembered)


def opened(result):
    model = onnx.load(result.onnx_file, load_external_data=False)
    onnx.checker.check_model(model)
    return model, read_metadata({entry.key: entry.value for entry in model.metadata_props})


def interface(model):
    return {
        each.name: [side.dim_param or side.dim_value for side in each.type.tensor_type.shape.dim]
        for each in (*model.graph.input, *model.graph.output)
    }


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "status.json"}


def last_status(folder):
    return json.loads((folder / "status.json").read_text().splitlines()[-1])["status"]


@pytest.mark.slow
def test_a_training_spec_exports_what_it_trained_at_its_size(spec, tmp_path):
    result = export(spec)
    model, metadata = opened(result)
    queries = metadata.query_sets[0].size
    assert interface(model) == {
        "inputs": ["batch", 3, 64, 64],
        "pred_logits": ["batch", queries, 3],
        "pred_boxes": ["batch", queries, 4],
    }
    operators = {node.op_type for node in model.graph.node}
    assert "LayerNormalization" in operators and not operators & {"GridSample", PLUGIN, "If", "Loop"}
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 17)]
    assert metadata.classes == result.classes == ("BG", "circle", "square")
    assert metadata.preprocessing.stretch_to == result.input_size == (64, 64)
    assert set(contents(tmp_path / "export")) == {path.name for path in astuple(result.files)}
    assert result.checks.parity.ok(1e-4) and "on 8 images" in str(result)
    assert last_status(tmp_path / "export") == "SUCCESS"
    assert "64 x 64 (from the checkpoint's size" in str(result)
    assert "infer-dims=3;64;64" in result.files.nvinfer.read_text()
    assert "deepstream_tao_apps/post_processor" in str(result) and "wrong boxes for this one's 3" in str(result)


@pytest.mark.slow
def test_add_ons_with_their_own_encoder_backbone_and_size_make_one_file_that_verifies(spec, tmp_path):
    trained = {"noise": 0.01, "bias": 4}  # so that no part of an add-on equals the base's
    first = with_add_on(open_checkpoint(toy.DETECTOR), "a", depth="encoder", size=96, **trained)
    save_checkpoint(with_add_on(first, "b", depth="backbone", **trained), tmp_path / "deep.pth")
    result = export(spec, checkpoint=tmp_path / "deep.pth")
    assert [each.columns for each in opened(result)[1].query_sets] == [(1, 2), (3,), (4,)]
    assert result.checks.parity.ok(1e-4)
    verified = verify(tmp_path / "deep.pth", result.onnx_file, spec)
    assert verified.ok and "Input size: 64 x 64 (Checkpoint: short side 64" in str(verified)
    assert json.loads(verified.report_file.with_suffix(".json").read_text())["model_input_size"]["stretch_to"] == [
        64,
        64,
    ]


def stored(path, **changes):
    checkpoint = open_checkpoint(toy.DETECTOR)
    save_checkpoint(replace(checkpoint, metadata=replace(checkpoint.metadata, **changes)), path)
    return path


@pytest.mark.slow
def test_without_images_the_size_is_for_those_of_training(tmp_path):
    assert export(checkpoint=stored(tmp_path / "m.pth", image_size=(300, 400))).input_size == (64, 85)


@pytest.mark.slow
def test_images_that_no_one_size_suits_are_refused(scenes, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number, path in enumerate(sorted(Path(scenes["image_dir"]).iterdir())):
        size = (1024, 256) if number % 3 else (256, 256)
        Image.open(path).resize((256, 256)).crop((0, 0, *size)).save(photos / path.name)
    options = {"checkpoint": toy.DETECTOR, "images": photos, "output": tmp_path / "m.onnx"}
    with pytest.raises(DinoExtendError, match=r"to 256 x 64 changes the detections.*--end-to-end"):
        export(**options)
    assert list(tmp_path.iterdir()) == [photos]


@pytest.mark.slow
def test_stored_nms_is_in_the_graph(spec, scenes, tmp_path, traces):
    traces.clear()
    checkpoint = stored(tmp_path / "m.pth", nms_classes=("square",), thresholds={"square": 0.25})
    result = export(spec, checkpoint=checkpoint)
    traces.clear()
    assert "[class-attrs-2]\npre-cluster-threshold=0.25" in result.files.nvinfer.read_text()
    plain, images = load(toy.DETECTOR), sorted(Path(scenes["image_dir"]).iterdir())
    inputs = torch.stack([plain.preprocessing(Image.open(path)) for path in images])
    with torch.no_grad():
        logits, boxes = plain(inputs)
    wanted = torch.stack([logits[..., 0], suppress_duplicates(logits, boxes)[..., 1]], dim=-1)
    assert not wanted.equal(logits)
    torch.testing.assert_close(load(result.onnx_file)(inputs).pred_logits[..., 1:], wanted, atol=1e-3, rtol=0)
    assert verify(checkpoint, result.onnx_file, spec, deepstream_config=result.files.nvinfer).ok


@pytest.mark.slow
def test_nvidias_files_are_for_tao_or_on_request_and_never_go_stale(tmp_path, capsys):
    from benchmarks.families import write_random_model

    folder = write_random_model("detr", tmp_path / "detr")
    result = export(checkpoint=folder)
    assert sorted(tmp_path.iterdir()) == [folder, result.onnx_file] and result.files.nvinfer is None
    assert "DeepStream" not in str(result) + capsys.readouterr().err
    assert "dino-extend inference" in str(result) and "--end-to-end" in str(result)
    assert len(export(checkpoint=folder, deepstream=True).files.paths) == 5
    assert export(checkpoint=folder, classes=["a", "b"]).files.labels.read_text() == "BG\na\nb\n"


def test_taos_keys_with_the_plugin_and_a_fixed_batch(spec, tmp_path, capsys):
    (tmp_path / "m.engine").touch()
    spec["export"] = {"opset_version": 12, "batch_size": 4, "onnx_file": "???", "checkpoint": "???", "gpu_id": 0}
    model, _ = opened(export(spec, output=tmp_path / "m.onnx", plugin=True))
    assert PLUGIN in {node.op_type for node in model.graph.node}
    assert {shape[0] for shape in interface(model).values()} == {4}
    said = capsys.readouterr().err
    assert "12 is raised to 17" in said and "m.engine was built from an earlier export" in said


def test_a_spec_from_another_machine_is_checked_on_generated_images(spec, tmp_path, capsys):
    spec["dataset"] = {
        "val_data_sources": [{"image_dir": str(tmp_path / "no"), "json_file": str(tmp_path / "no.json")}]
    }
    result = export(spec, ["export.on_cpu=false", "export.input_width=64", "export.input_height=64"])
    said = capsys.readouterr().err
    assert "no.json" in said and "checked on generated ones" in said and "on_cpu does not choose" in said
    assert "on generated images" in str(result)


def test_fp16_is_judged_by_ap_and_agreement(spec):
    result = export(spec, fp16=True)
    half = result.checks.half
    assert half.confident > 20 and half.torch_mAP > 0.5 and half.onnx_mAP == pytest.approx(half.torch_mAP, abs=0.01)
    assert opened(result)[1].fp16 and result.onnx_file.name == "dino_model_final_fp16.onnx"


@pytest.mark.parametrize("fault", [np.float32(-3), np.float32("nan")])
def test_an_fp16_graph_that_loses_detections_is_refused(spec, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(checked_export, "to_half", lambda m: m.CopyFrom(altered(m, "pred_logits", "Add", fault)))
    with pytest.raises(DinoExtendError, match=r"FP16 changes.*Export it in FP32"):
        export(spec, fp16=True)
    assert not contents(tmp_path / "export")


def test_an_fp16_graph_that_loses_one_class_names_it(spec, monkeypatch):
    fault = np.float32([0, 0, -4])
    monkeypatch.setattr(checked_export, "to_half", lambda m: m.CopyFrom(altered(m, "pred_logits", "Add", fault)))
    with pytest.raises(DinoExtendError, match=r"the loss is large in .?square"):
        export(spec, fp16=True)


def test_a_mismatch_leaves_an_earlier_export_as_it_was(spec, tmp_path, monkeypatch):
    export(spec)
    before, trace = contents(tmp_path / "export"), checked_export.trace
    monkeypatch.setattr(checked_export, "trace", lambda *a: altered(trace(*a), "pred_boxes", "Add", np.float32(0.01)))
    for output in (None, tmp_path / "export" / "new.onnx"):
        with pytest.raises(DinoExtendError, match=r"boxes by up to 1\.0e-02.*No model was written"):
            export(spec, ["inference.conf_threshold=0.1"], output=output)
    assert contents(tmp_path / "export") == before and last_status(tmp_path / "export") == "FAILURE"


def test_an_interruption_leaves_an_earlier_export_as_it_was(spec, tmp_path, monkeypatch):
    export(spec)
    before, rename = contents(tmp_path / "export"), Path.replace

    def interrupted(source, target):
        if target.suffix == ".onnx":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(spec, classes=["ring", "box"])
    assert contents(tmp_path / "export") == before


@pytest.mark.slow
def test_a_checkpoint_alone_whose_class_0_is_not_background(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    checkpoint = tiny_checkpoint(tmp_path / "it's ${x}.pth", ["cat", "dog"])
    result = export(None, SMALL, checkpoint=checkpoint, fp16=True)
    model, metadata = opened(result)
    assert result.onnx_file == tmp_path / "it's ${x}_fp16.onnx" and len(list(tmp_path.iterdir())) == 6
    assert interface(model)["pred_logits"] == ["batch", 20, 3]
    assert metadata.added_background and metadata.query_sets == (QuerySet(20, (1, 2)),)
    assert (result.files.labels.read_text(), result.files.classmap.read_text()) == ("BG\ncat\ndog\n", "cat\ndog\n")
    said = capsys.readouterr().err
    assert "leading BG column" in said and "only its raw outputs were compared" in said


@pytest.mark.slow
def test_an_unnamed_class_0_is_taos_background(tmp_path, scenes, capsys):
    one_image = f"{scenes['image_dir']}/0001.jpg"
    result = export(None, SMALL, checkpoint=tiny_checkpoint(tmp_path / "m.pth", 3), images=one_image)
    assert result.classes == ("BG", "class_1", "class_2") and "on 1 image:" in str(result)
    assert "lacks class names" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("export.opset_version=21", "from 17 to 20"),
        ("export.input_channel=1", "DINO takes 3"),
        ("export.format=xdl", "only onnx"),
        ("export.onnx_file=m.etlt", r"ends in \.onnx"),
    ],
)
def test_what_cannot_be_exported_is_refused(spec, override, message):
    with pytest.raises(DinoExtendError, match=message):
        export(spec, [override])


def test_a_folder_without_images_is_refused(spec, tmp_path):
    with pytest.raises(DinoExtendError, match="no images in"):
        export(spec, images=tmp_path / "train")


def test_inputs_are_never_overwritten(tmp_path):
    checkpoint, names = tiny_checkpoint(tmp_path / "m.pth"), tmp_path / "m.labels.txt"
    names.write_text("BG\na\nb\n")
    (tmp_path / "link.onnx").symlink_to(checkpoint)
    for arguments in ({"classes": names}, {"output": tmp_path / "link.onnx"}):
        with pytest.raises(DinoExtendError, match="never overwritten"):
            export(checkpoint=checkpoint, **arguments)
