import subprocess
import sys

import pytest

from benchmarks import annotations


@pytest.mark.slow
@pytest.mark.skipif(not annotations.OWN_MEMORY.exists(), reason="needs Linux's account of a process's own pages")
def test_a_loader_worker_does_not_copy_the_annotations():
    # In a process of its own: a fork of this one would also copy whatever other tests left for the garbage collector.
    command = [sys.executable, "-m", "benchmarks", "annotations", "--images=6000", "--boxes=180000"]
    last_row = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    assert last_row[:2] == ["6,000", "180,000"]
    assert float(last_row[-1]) < 25  # MB
