"""The release's command lines still run."""

import json
import shlex

import pytest

from tests.compatibility.release import FILES, read_json, run_cli

FLAGS = read_json(FILES / "expected/flags.json")
NAMES = "--classes BG,circle,square,triangle"
SHORT = "-e train.yaml train.retention.mode=distill train.num_epochs=1"

# A command line, the library that it needs, and a file that it writes.
LINES = [
    ("--version", None, None),
    (f"inspect remap.pth {NAMES}", None, None),
    ("remap distill.pth --add-class star", None, "distill_add_star.pth"),
    (
        f"remap distill.pth --add-class a --add-class b --init-from triangle --rename-class circle=ring "
        f"--drop-class square {NAMES} -o out.pth",
        None,
        "out.pth",
    ),
    (f"init remap.pth data --output new.yaml {NAMES}", None, "new.yaml"),
    ("spec --schema", None, None),
    ("spec --experiment_spec train.yaml train.seed=1", None, None),
    (f"validate {SHORT} --write-fixed fixed", None, "fixed"),
    (f"preview {SHORT} --count 2 -o sheet.png", None, "sheet.png"),
    (f"train {SHORT}", None, "results/train/dino_model_latest.pth"),
    (f"tune {SHORT} tune.num_trials=1", "optuna", "results/tune/best.yaml"),
    ("evaluate --experiment_spec_file train.yaml evaluate.checkpoint=exact.pth", None, "results/evaluate/results.json"),
    (f"inference distill.pth data/val/images --threshold 0.2 {NAMES} -o out", None, "out/detections.json"),
    ("inference factory.pth data/val/images/1.png --backbone backbone.py:Backbone -o out", None, "out/labels/1.txt"),
    (
        "inference -e train.yaml inference.checkpoint=distill.pth "
        "dataset.infer_data_sources.image_dir=[data/val/images]",
        None,
        "results/inference/detections.json",
    ),
    ("compare remap.pth distill.pth -e train.yaml --max-drop 100", None, "results/compare/report.html"),
    (f"export distill.pth --images data/val/images --plugin --fp16 {NAMES} -o out.onnx", "onnxruntime", "out.onnx"),
    (
        "verify distill.pth export/distill.onnx -e train.yaml --deepstream-config export/distill.nvinfer.txt "
        "--tolerance 2 -o out",
        "onnxruntime",
        "out/report.json",
    ),
]


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_accepted(command):
    """An unknown flag is refused even beside `--help`, which keeps the command from running."""
    arguments = [word for flag, takes_value in FLAGS[command].items() for word in [flag, *["1"] * takes_value]]
    assert run_cli(command, *arguments)[0] == 0
    assert run_cli(command, "--unknown", *arguments)[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("line", "library", "written"), LINES, ids=[line.split()[0] for line, *_ in LINES])
def test_a_command_line_runs(files, monkeypatch, line, library, written):
    if library:
        pytest.importorskip(library)
    monkeypatch.chdir(files)
    status, printed = run_cli(*shlex.split(line))
    assert status == 0
    assert printed
    assert written is None or (files / written).exists()


def test_validate_prints_only_json_and_exits_1_on_errors(files):
    status, printed = run_cli("validate", "-e", files / "train.yaml", "--json", "dataset.class_aliases.circle=ring")
    assert (status, json.loads(printed)["ok"]) == (1, False)


@pytest.mark.parametrize(
    "line", ["view -e absent.yaml --checkpoint a.pth --port 5152", "gen_trt_engine -e absent.yaml"]
)
def test_a_command_that_needs_a_browser_or_a_gpu_gets_as_far_as_its_spec(line):
    assert run_cli(*line.split())[0] == 1
