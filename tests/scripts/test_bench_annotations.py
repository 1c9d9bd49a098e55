import pytest
from bench_annotations import OWN_MEMORY, measure, worker_growth


@pytest.mark.slow
@pytest.mark.skipif(not OWN_MEMORY.exists(), reason="needs Linux's account of a process's own pages")
def test_a_loader_worker_does_not_copy_the_annotations():
    *_, images = measure(images=6_000, boxes=180_000)
    assert len(images) == 6_000
    assert worker_growth(images) < 25  # MB; as Python objects, the boxes alone would take over 100
