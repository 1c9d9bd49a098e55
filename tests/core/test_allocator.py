import os
import platform
import subprocess
import sys

import pytest

from dino_extend.core import allocator
from dino_extend.core.allocator import HUGE_PAGES_SUPPORT, HUGE_PAGES_SWITCH

# The small tensors stand for autograd's records, which outlive the activations between them.
CHURN = """
import dino_extend
dino_extend.load
import resource, torch

before, kept = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
for _ in range(30):
    large = torch.ones(2**24)
    kept += [torch.ones(100) for _ in range(100)]
    del large
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024, torch.ones(2**24).data_ptr() % 4096)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_large_tensors_leave_no_holes_and_pytorch_sees_the_switch():
    fresh = {name: value for name, value in os.environ.items() if name != HUGE_PAGES_SWITCH}
    run = subprocess.run([sys.executable, "-c", CHURN], env=fresh, capture_output=True, text=True, check=True)
    megabytes, offset_in_page = map(int, run.stdout.split())
    assert megabytes < 2 * 64
    assert offset_in_page == 0 or not HUGE_PAGES_SUPPORT.exists()  # with the switch on, it starts on a page


@pytest.mark.parametrize(("supported", "users", "expected"), [(True, None, "1"), (True, "0", "0"), (False, None, None)])
def test_huge_pages_need_the_system_and_yield_to_the_user(tmp_path, monkeypatch, supported, users, expected):
    monkeypatch.setattr(allocator, "HUGE_PAGES_SUPPORT", tmp_path if supported else tmp_path / "absent")
    monkeypatch.setattr(os, "environ", {HUGE_PAGES_SWITCH: users} if users else {})
    allocator.tune_allocator()
    assert os.environ.get(HUGE_PAGES_SWITCH) == expected
