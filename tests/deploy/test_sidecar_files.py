import configparser
import os
import subprocess
from dataclasses import replace

import pytest

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.metadata import ExportMetadata
from dino_extend.deploy.nvinfer import ClassLimit, read_nvinfer
from dino_extend.deploy.sidecar_files import ExportFiles, sidecar_texts
from dino_extend.spec import load_spec

METADATA = ExportMetadata(("BG", "Baseball bat", 'nut; "M6"'), Preprocessing(), False, (), "")


def texts_of(path, *overrides, **changes):
    files = ExportFiles.beside(path)
    return files, sidecar_texts(files, replace(METADATA, **changes), (960, 544), load_spec({}, overrides))


def parsed(text):
    config = configparser.ConfigParser(interpolation=None)
    config.read_string(text)
    return config


def trtexec_call(path, *overrides, **changes):
    """The folder and the arguments that a stand-in for trtexec is run with."""
    files, texts = texts_of(path, *overrides, **changes)
    files.trtexec.write_text(texts[files.trtexec])
    stand_in = path.with_name("trtexec")
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" "$PWD" "$@"\n')
    stand_in.chmod(0o755)
    search_path = {"PATH": f"{path.parent}:{os.environ['PATH']}"}
    return subprocess.check_output(["sh", files.trtexec, "--verbose"], env=search_path, text=True).splitlines()


def test_labels_start_at_class_0_and_the_classmap_at_class_1(tmp_path, capsys):
    files, texts = texts_of(tmp_path / "m.onnx")
    assert texts[files.labels] == 'BG\nBaseball bat\nnut, "M6"\n'
    assert texts[files.classmap] == 'Baseball bat\nnut; "M6"\n'
    assert "semicolon" in capsys.readouterr().err


def test_the_config_has_nvidias_values_for_imagenet(tmp_path, capsys):
    files, texts = texts_of(tmp_path / "m.onnx")
    config = parsed(texts[files.nvinfer])
    expected = {
        "offsets": "123.675;116.28;103.53",
        "infer-dims": "3;544;960",
        "num-detected-classes": "3",
        "maintain-aspect-ratio": "0",
        "model-color-format": "0",
        "cluster-mode": "4",
        "labelfile-path": "m.labels.txt",
    }
    assert expected.items() <= dict(config["property"]).items()
    assert config.getfloat("property", "net-scale-factor") == pytest.approx(1 / (255 * 0.226))
    assert config.getint("class-attrs-all", "topk") == 200
    assert "up to 1.3% off" in capsys.readouterr().err


@pytest.mark.parametrize(("suggested", "threshold"), [("null", 0.31), ("true", 0.31), ("false", 0.6)])
def test_the_config_has_each_classs_stored_threshold(tmp_path, suggested, threshold):
    overrides = ("inference.conf_threshold=0.6", f"inference.suggested_thresholds={suggested}")
    files, texts = texts_of(tmp_path / "m.onnx", *overrides, thresholds={'nut; "M6"': 0.31, "gone": 0.1})
    files.nvinfer.write_text(texts[files.nvinfer])
    config = read_nvinfer(files.nvinfer)
    assert [config.limit(column) for column in (1, 2)] == [ClassLimit(0.6, 200), ClassLimit(threshold, 200)]


def test_the_config_follows_the_models_own_normalisation(tmp_path, capsys):
    files, texts = texts_of(tmp_path / " a\\b;c.onnx", preprocessing=Preprocessing((0.5, 0.4, 0), (0.5,) * 3))
    values = parsed(texts[files.nvinfer])["property"]
    assert values["offsets"] == "127.5;102;0" and float(values["net-scale-factor"]) == pytest.approx(1 / 127.5)
    assert values["onnx-file"] == r"\sa\\b;c.onnx"
    assert "one scale" not in capsys.readouterr().err


def test_the_config_names_taos_parser_library_and_says_how_to_build_it(tmp_path):
    files, texts = texts_of(tmp_path / "m.onnx")
    assert parsed(texts[files.nvinfer])["property"]["custom-lib-path"].endswith("/libnvds_infercustomparser_tao.so")
    assert "deepstream_tao_apps/post_processor" in texts[files.nvinfer]


@pytest.mark.parametrize(("fp16", "strongly_typed"), [(True, "1"), (False, None)])
def test_nvinfer_never_chooses_the_fp16_layers(tmp_path, fp16, strongly_typed):
    files, texts = texts_of(tmp_path / "m.onnx", fp16=fp16)
    values = parsed(texts[files.nvinfer])["property"]
    assert (values.get("strongly-typed"), values["network-mode"]) == (strongly_typed, "0")


@pytest.mark.parametrize(
    ("override", "batch", "workspace"),
    [
        ("export.batch_size=-1", 1, 1024),
        ("export.batch_size=4", 4, 4096),
        ("gen_trt_engine.batch_size=2", 2, 2048),
        ("gen_trt_engine.tensorrt.max_batch_size=8", 1, 8192),
        ("gen_trt_engine.tensorrt.workspace_size=500", 1, 500),
        ("gen_trt_engine.tensorrt.workspace_size=0", 1, 2**20),
    ],
)
def test_the_configs_workspace_fits_the_batch(tmp_path, override, batch, workspace):
    files, texts = texts_of(tmp_path / "m.onnx", override)
    values = parsed(texts[files.nvinfer])["property"]
    assert (values.getint("batch-size"), values.getint("workspace-size")) == (batch, workspace)


def test_a_file_name_reaches_trtexec_as_text(tmp_path):
    name = 'it\'s $HOME; a "model"'
    assert trtexec_call(tmp_path / f"{name}.onnx", "gen_trt_engine.tensorrt.max_batch_size=8") == [
        str(tmp_path),
        f"--onnx={name}.onnx",
        f"--saveEngine={name}.engine",
        "--minShapes=inputs:1x3x544x960",
        "--optShapes=inputs:1x3x544x960",
        "--maxShapes=inputs:8x3x544x960",
        "--verbose",
    ]


def test_a_fixed_batch_has_no_shapes_and_fp16_keeps_its_types(tmp_path):
    assert trtexec_call(tmp_path / "m.onnx", "export.batch_size=4", fp16=True)[3:] == ["--stronglyTyped", "--verbose"]
