import bench_scale
import pytest


@pytest.mark.parametrize("work", [bench_scale.scoring, bench_scale.pseudo_labels], ids=lambda work: work.__name__)
def test_the_generated_detections_give_results_worth_comparing(work):
    assert max(work(8, 5)["result"]) > 0


@pytest.mark.slow
def test_evaluate_runs_with_the_stand_in():
    measured = bench_scale.evaluate(12, real_model=False)
    assert len(measured["result"]) == bench_scale.EVALUATED_CLASSES and measured["gigabytes"] >= 0
