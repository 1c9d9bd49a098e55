import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


@pytest.mark.slow
def test_every_part_that_a_cpu_can_run_passes():
    run = subprocess.run([sys.executable, SCRIPT, "--device", "cpu", "--small"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for expected in ("fp16: cpu-", "== Training in fp16\nloss ", "grid_sample", "peak memory, GB", "exact: mAP "):
        assert expected in run.stdout
    for expected in ("identical old outputs: True", "pseudo-labels; ", "agree with the CPU's", "checkpoint\nBoxes in"):
        assert expected in run.stdout
    assert "== add, accurate\nTime: " in run.stdout and "== add, fast\nTime: " in run.stdout
    assert "8 GB card\n" in run.stdout and "Trained dino_model_latest.pth" in run.stdout
    assert "== Engine in fp32, portable\nSkipped: " in run.stdout
