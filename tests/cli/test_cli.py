"""The command line's own part: arguments in, text and an exit status out. The API is replaced."""

import io
import json
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock, call

import pytest

import dino_extend
from dino_extend.cli import main

COMMANDS = ["demo", "inspect", "remap", "validate", "train", "evaluate", "inference", "compare"]
SAVE_MEMORY = "Free some, or lower the batch size, the input size or dataset.workers."
ROOT = Path(__file__).parents[2]
SPEC, A, B, OUT = Path("s.yaml"), Path("a.pth"), Path("b.pth"), Path("out")
NO_ADD_ONS = {"add_ons": ()}
INFERENCE = NO_ADD_ONS | {"only_classes": ()}
LABEL = NO_ADD_ONS | {
    "output": Path("labels.json"),
    **dict.fromkeys(["model", "labels", "threshold", "classes", "backbone"]),
}


@pytest.fixture
def api(monkeypatch):
    function = MagicMock()
    function.return_value.__str__.return_value = "the [result]"
    function.return_value.ok = True
    monkeypatch.setattr(
        dino_extend, "__getattr__", lambda name: lambda *args, **kwargs: function(name, *args, **kwargs)
    )
    return function


def run(line):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line))
    return stop.value.code


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("demo", call("demo", Path("demo-results"))),
        ("demo -o out", call("demo", OUT)),
        ("label out --text a --text 'b=c d'", call("label", [OUT], ["a", "b=c d"], **LABEL)),
        ("label out --model m --threshold .2", call("label", [OUT], (), **LABEL | {"model": "m", "threshold": 0.2})),
        ("label out --threshold a=.2", call("label", [OUT], (), **LABEL | {"threshold": {"a": 0.2}})),
        (
            "review m out --pool a.pth --count 5 --unseen --decisions b.pth --merge a,b=c --set k=v",
            call(
                "review",
                "m",
                [OUT],
                pool=[A],
                output=Path("review"),
                count=5,
                unseen=True,
                decisions=[B],
                merge={"c": ["a", "b"]},
                ignore=(),
                classes=None,
                add_ons=(),
                overrides=["k=v"],
            ),
        ),
        ("inspect a.pth --classes coco", call("inspect", A, classes="coco", **NO_ADD_ONS)),
        (
            "remap a.pth --add-class 'A bat' --add-class x --rename-class p=q --drop-class r --init-from s -o out "
            "--input-size 256 --keep-class k --merge-class 'a, b=c' --fresh-classes f,g "
            "--replace-label n=a,b --add-on x",
            call(
                "remap",
                A,
                ["A bat", "x"],
                output=OUT,
                classes=None,
                init_from="s",
                rename_class={"p": "q"},
                drop_class=["r"],
                input_size="256",
                keep_class=["k"],
                merge_class={"c": ["a", "b"]},
                fresh_classes="f,g",
                replace_label={"n": ["a", "b"]},
                add_ons=["x"],
            ),
        ),
        (
            "init a.pth out --input-size 256 --fresh-classes",
            call(
                "init",
                A,
                OUT,
                output=Path("train.yaml"),
                classes=None,
                input_size="256",
                fresh_classes=True,
                **NO_ADD_ONS,
            ),
        ),
        ("validate -e s.yaml a=1 --write-fixed out", call("validate", SPEC, ["a=1"], write_fixed=OUT, **NO_ADD_ONS)),
        ("train a=1 -e s.yaml +b=[1,2]", call("train", SPEC, ["a=1", "+b=[1,2]"], **NO_ADD_ONS)),
        ("train --experiment_spec s.yaml", call("train", SPEC, (), **NO_ADD_ONS)),
        ("evaluate --experiment_spec_file=s.yaml", call("evaluate", SPEC, (), **NO_ADD_ONS)),
        (
            "inference -e s.yaml a=1",
            call("inference", SPEC, ["a=1"], output=None, threshold=None, classes=None, backbone=None, **INFERENCE),
        ),
        (
            "inference a.pth x=1.jpg dir -o out --threshold 0 --classes a,b --backbone m.py:f --only-class a",
            call(
                "inference",
                checkpoint="a.pth",
                images=["x=1.jpg", "dir"],
                output=OUT,
                threshold=0,
                classes="a,b",
                backbone="m.py:f",
                only_classes=["a"],
                **NO_ADD_ONS,
            ),
        ),
        (
            "compare a.pth b.pth -e s.yaml a=1 --max-drop 2",
            call("compare", A, B, SPEC, ["a=1"], max_drop=2, **NO_ADD_ONS),
        ),
        ("combine a.pth x --add-on y -o out", call("combine", A, ["x", "y"], output=OUT, classes=None)),
    ],
)
def test_a_command_is_one_call_whose_result_is_printed(api, capsys, line, expected):
    assert run(line) == 0
    assert api.call_args_list == [expected]
    assert capsys.readouterr().out == "the [result]\n"


@pytest.mark.parametrize(
    "line",
    [
        "inspect a.pth",
        "remap a.pth",
        "label out",
        "init a.pth out",
        "validate -e s.yaml",
        "preview -e s.yaml",
        "train -e s.yaml",
        "tune -e s.yaml",
        "view -e s.yaml",
        "evaluate -e s.yaml",
        "inference -e s.yaml",
        "inference a.pth dir",
        "compare a.pth b.pth -e s.yaml",
        "export a.pth",
        "verify a.pth b.onnx -e s.yaml",
    ],
)
def test_add_ons_are_passed_on_in_their_order(api, line):
    assert run(f"{line} --add-on y --add-on x") == 0
    assert api.call_args.kwargs["add_ons"] == ["y", "x"]


@pytest.mark.parametrize(
    "line", ["validate -e s.yaml", "train -e s.yaml", "compare a.pth b.pth -e s.yaml --max-drop 1"]
)
def test_a_failed_check_prints_its_report_and_exits_1(api, capsys, line):
    api.return_value.ok = False
    assert run(line) == 1
    assert capsys.readouterr().out == "the [result]\n"


def test_json_is_alone_on_stdout(api, capsys):
    api.return_value.to_json.return_value = {"ok": True}
    api.side_effect = lambda *args, **kwargs: print("chatter") or api.return_value
    assert run("validate -e s.yaml --json") == 0
    assert json.loads(capsys.readouterr().out) == {"ok": True}


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (dino_extend.DinoExtendError("Fix it."), 1, "Error: Fix it.\n"),
        (OSError(28, "No space left", "a.pth"), 1, "Error: [Errno 28] No space left: 'a.pth'\n"),
        (MemoryError(), 1, f"Error: Ran out of memory. {SAVE_MEMORY}\n"),
        (
            RuntimeError("can't allocate memory\nC++"),
            1,
            f"Error: Ran out of memory (can't allocate memory). {SAVE_MEMORY}\n",
        ),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_problem_is_one_message(api, capsys, error, status, message):
    api.side_effect = error
    assert run("train -e s.yaml") == status
    assert capsys.readouterr() == ("", message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("label out --threshold high", "NAME=SCORE"),
        ("label out --threshold 0.2 --threshold a=0.3", "NAME=SCORE"),
        ("train", "Missing option '-e'"),
        ("inference a.pth", "a checkpoint and then images"),
        ("inference a.pth b.jpg --threshold 50", "--threshold"),
        ("remap a.pth --rename-class p", "OLD=NEW"),
        ("remap a.pth --rename-class p=q --rename-class p=r", "two new names"),
    ],
)
def test_wrong_usage_runs_nothing(api, capsys, line, message):
    assert run(line) == 2
    assert message in capsys.readouterr().err
    api.assert_not_called()


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "dino_extend", *command.split(), "--help"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith(f"Usage: dino-extend {command}")
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "dino_extend.spec"}  # recent Typer imports pydantic for itself


def test_version(capsys, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"dino-extend": "1.2.3"}.get)
    assert run("--version") == 0
    assert capsys.readouterr().out == "dino-extend 1.2.3\n"


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(dino_extend, "__getattr__", lambda _: lambda *args, **kwargs: "Café")
    with pytest.raises(SystemExit):
        main(["inspect", "a.pth"])
    assert terminal.buffer.getvalue() == b"Caf\\xe9\n"
