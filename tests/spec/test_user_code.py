import math
import sys
from fractions import Fraction

import pytest

from dino_extend.core.errors import DinoExtendError
from dino_extend.spec.target import Target
from dino_extend.spec.user_code import instantiate, resolve


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("name", ["xml.dom.minidom.Node.TEXT_NODE", "xml.dom.minidom:Node.TEXT_NODE"])
def test_a_name_may_pass_through_modules_and_classes(name):
    assert resolve(name, "key") == 3


def test_nested_entries_are_built_and_constants_are_not_called():
    half = {"_target_": "fractions.Fraction", "numerator": "1", "denominator": "2"}
    entry = Target({"_target_": "builtins.dict", "items": [half], "by_name": {"pi": {"_target_": "math.pi"}}})
    assert instantiate(entry, "key") == {"items": [Fraction(1, 2)], "by_name": {"pi": math.pi}}


def test_a_file_finds_its_neighbours_and_runs_again_only_once_edited(tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("ONE = 1")
    file = tmp_path / "my file.py"
    file.write_bytes(b"\xef\xbb\xbffrom neighbour_of_mine import ONE\r\nvalue = [ONE]\r\n")
    assert resolve(f"{file}:value", "key") is resolve(f"{file}:value", "key")
    file.write_text("value = [2]")
    assert resolve(f"{file}:value", "key") == [2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ColorJitter", "Write package.module.name"),
        ("mine.py", "Write package.module.name"),
        ("not_installed:make", r"No package called not_installed .* write not_installed.py:make"),
        ("fractions.Fractoin", r"fractions has no Fractoin. Did you mean Fraction\?"),
        ("/nowhere/mine.py:make", "Cannot read /nowhere/mine.py"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(DinoExtendError, match=f"the.key: cannot find {name}. .*{message}"):
        resolve(name, "the.key")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def make(:", r"SyntaxError: .*mine.py, line 1"),
        ("\nimport not_installed", r"No module named 'not_installed' \(.*mine.py, line 2\)"),
        ("raise SystemExit(2)", "SystemExit: 2"),
        ("def make():\n    pass", r"make\(size=3\) failed with TypeError: .*unexpected keyword argument 'size'"),
        ("def make(size):\n    return 1 / 0", r"ZeroDivisionError: division by zero \(.*mine.py, line 2\)"),
        ("make = 5", "cannot be called"),
    ],
)
def test_a_failure_in_a_file_names_the_key_and_the_line(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(DinoExtendError, match=f"the.key: .*{message}"):
        instantiate(Target({"_target_": f"{tmp_path / 'mine.py'}:make", "size": 3}), "the.key")


def test_a_failure_inside_dino_extend_is_blamed_on_the_users_line(tmp_path):
    (tmp_path / "mine.py").write_text("from dino_extend.core.classes import name_key\nname_key(5)")
    with pytest.raises(DinoExtendError, match=r"TypeError: .*mine.py, line 2\)"):
        resolve(f"{tmp_path / 'mine.py'}:make", "the.key")
