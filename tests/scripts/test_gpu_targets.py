"""The verdicts, on made-up measurements."""

import gpu_targets
import pytest

from benchmarks.attention import Benchmark as Attention
from benchmarks.attention import Measurement
from benchmarks.step import STEP, Benchmark, Workload


def verdict(check, *arguments):
    try:
        return check(*arguments).splitlines()[-1]
    except AssertionError as error:
        return str(error).splitlines()[-1]


@pytest.mark.parametrize(
    ("op_loads", "speedup", "expected"), [(True, 1.4, "Met: 1.3x"), (True, 1.2, "Missed"), (False, 3, "Missed: 4.0x")]
)
def test_attention_is_held_to_the_peer_that_loads(monkeypatch, op_loads, speedup, expected):
    measured = Attention("", Measurement(1, 1), Measurement(speedup, 1), "peer")
    monkeypatch.setattr(gpu_targets, "cuda_op_loads", lambda _: op_loads)
    monkeypatch.setattr(gpu_targets.attention, "benchmark", lambda *_, **__: measured)
    assert verdict(gpu_targets.check_attention, "peer.py").startswith(expected)


@pytest.mark.parametrize(("theirs", "expected"), [(2.1, "Met"), (1.9, "Missed")])
def test_the_step_says_what_tao_ran_on(monkeypatch, theirs, expected):
    measured = Benchmark(Workload(), {STEP: [1, theirs]}, work=1, throughput=1)
    monkeypatch.setattr(gpu_targets, "cuda_op_loads", lambda _: False)
    monkeypatch.setattr(gpu_targets.step, "benchmark", lambda *_: measured)
    line = verdict(gpu_targets.check_step, Workload(), "peer.py")
    assert line.startswith(expected) and "grid_sample" in line
