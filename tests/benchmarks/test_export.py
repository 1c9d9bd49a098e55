import pytest

from benchmarks.export import benchmark, random_detector
from tests.tao_cases import tiny_architecture

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


@pytest.mark.slow
def test_it_reports_the_parity_and_both_sides():
    report = benchmark(random_detector(tiny_architecture()), (64, 48), repeats=1)
    assert "Agree: scores differ" in report and "PyTorch" in report and "ONNX Runtime" in report
