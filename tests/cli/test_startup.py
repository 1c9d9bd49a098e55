import subprocess
import sys
from pathlib import Path

from tests.tao_cases import tiny_checkpoint

HEAVY = {"torchvision", "torch._dynamo", "timm", "pytorch_lightning", "transformers", "scipy", "omegaconf"}
PROGRAM = """
import sys
from dino_extend.cli import app
app(["inspect", sys.argv[1]], standalone_mode=False)
app(["remap", sys.argv[1], "--add-class", "Bat", "--classes", "peoplenet"], standalone_mode=False)
print(*sys.modules)
"""


def test_inspect_and_remap_import_nothing_heavy_but_torch(tmp_path):
    line = [sys.executable, "-c", PROGRAM, tiny_checkpoint(tmp_path / "a.pth", 4)]
    done = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    imported = set(done.stdout.splitlines()[-1].split())
    assert (tmp_path / "a_add_bat.pth").is_file()
    assert "torch" in imported
    assert not imported & HEAVY
