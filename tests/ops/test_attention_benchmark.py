import pytest

from benchmarks.attention import benchmark


@pytest.mark.slow
def test_the_benchmark_measures_both_sides(cpu_kernels):
    result = benchmark("cpu", repeats=1, level_shapes=[(6, 8), (3, 4)])
    batch, queries, heads, channels, points = 2, 60, 8, 32, 8
    output_and_gradients = 4 * batch * queries * heads * (2 * channels + 3 * points)
    assert output_and_gradients <= result.ours.peak_bytes < result.theirs.peak_bytes
    assert f"{result.speedup:.1f}x" in str(result)
