import pytest

import dino_extend
from tests.training.runs import write_experiment


@pytest.mark.slow
def test_a_run_with_fewer_queries_resumes_and_saves_that_many(tmp_path, capsys):
    spec = write_experiment(tmp_path)
    dino_extend.train(spec, ["model.max_queries=8"])
    result = dino_extend.train(spec, ["model.max_queries=8", "train.num_epochs=2"])
    assert "Resuming" in capsys.readouterr().err
    assert dino_extend.load(result.checkpoint).architecture.num_queries == 8
