import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from dino_extend.ops import TOLERANCES, check_kernel, cpu

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def build_wheel(folder, compiler):
    """Builds a source archive from a clean copy, then the wheel from that."""
    source = folder / "source"
    shutil.copytree(ROOT / "dino_extend", source / "dino_extend", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(command, env={**os.environ, "CC": compiler}, cwd=folder, check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def test_the_wheel_holds_a_working_library(compiler, tmp_path, monkeypatch):
    with build_wheel(tmp_path, compiler) as wheel:
        library = wheel.extract("dino_extend/ops/csrc/attention.abi3.so", tmp_path)
    monkeypatch.setattr(cpu, "LIBRARY_FOLDER", Path(library).parent)
    assert max(check_kernel("cpu").values()) < TOLERANCES[torch.float32]


def test_the_wheel_builds_without_a_compiler(tmp_path):
    with build_wheel(tmp_path, "false") as wheel:
        names = wheel.namelist()
    assert "dino_extend/ops/reference.py" in names
    assert not [name for name in names if name.endswith(".so")]
