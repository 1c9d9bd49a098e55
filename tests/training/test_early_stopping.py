import shutil

import pytest
import torch

from dino_extend import DinoExtendError, spec_text, train
from dino_extend.spec.train import EarlyStoppingSpec
from dino_extend.training.early_stopping import has_stalled
from dino_extend.training.identity import RUN_KEY
from dino_extend.training.module import Validation
from tests.training.runs import NO_VALIDATION, latest, output, saved_step, statuses, validation_scores, write_experiment

SCORES = [0.1, 0.3, 0.2, 0.3, 0.1, 0.1]  # by validation; the last gain is the second
RUN = ["dataset.batch_size=6", "train.keep_checkpoints=0", "train.early_stopping.patience=2", "train.num_epochs=6"]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """One step an epoch, with a resume in the middle of its patience."""
    spec = write_experiment(tmp_path_factory.mktemp("stopped"))
    score_pass = Validation.score_pass

    def scripted(record, epochs_done, *others):
        return score_pass(record, epochs_done, *others) | {"val_score": SCORES[epochs_done - 1]}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Validation, "score_pass", scripted)
        train(spec, [*RUN, "train.num_epochs=3"])
        yield spec, train(spec, RUN)


@pytest.fixture
def rerun(stopped, spec):
    shutil.copytree(output(stopped[0]), output(spec))
    return spec


@pytest.mark.parametrize(
    ("values", "keys", "stalled"),
    [
        ([1, 1, 1], {"patience": 2}, True),
        ([1, 1, 2], {"patience": 2}, False),
        ([1, 1, 2, 1], {"patience": 2}, False),
        ([1, 1.1, 1.2], {"patience": 2, "min_delta": 0.5}, True),
        ([1, 1.3, 1.6], {"patience": 2, "min_delta": 0.5}, False),
        ([1, 2, 3], {"patience": 2, "monitor": "val_mAP"}, True),
        ([3, 2, 1], {}, False),
    ],
)
def test_what_counts_as_a_gain(values, keys, stalled):
    metrics = [{"val_score": value, "val_mAP": 0} for value in values]
    assert has_stalled(metrics, EarlyStoppingSpec(**keys)) == stalled


@pytest.mark.slow
def test_patience_lasts_across_a_resume_and_the_run_ends_well(stopped):
    spec, result = stopped
    assert saved_step(result.checkpoint) == 4 and statuses(spec)[-1]["status"] == "SUCCESS"
    assert [entry["epoch"] for entry in result.comparison.history] == [1, 2, 3, 4] and result.report.exists()


@pytest.mark.slow
def test_a_rerun_trains_on_only_with_more_patience(stopped, rerun, capsys):
    before = latest(rerun).read_bytes()
    result = train(rerun, RUN)
    assert latest(rerun).read_bytes() == before and "Raise it to train on" in capsys.readouterr().err
    assert [entry["epoch"] for entry in result.comparison.history] == [1, 2, 3, 4]
    assert validation_scores(result.comparison) == validation_scores(stopped[1].comparison)  # both of the saved weights
    assert saved_step(train(rerun, [*RUN, "train.early_stopping.patience=3"]).checkpoint) == 5


@pytest.mark.slow
def test_a_stopped_run_is_finished_for_other_settings(rerun):
    with pytest.raises(DinoExtendError, match=r"finished run of another experiment: train.optim.lr was [^;]*$"):
        train(rerun, [*RUN, "train.optim.lr=0.1"])


@pytest.mark.slow
def test_a_setting_that_a_checkpoint_predates_or_that_is_only_written_out_is_no_change(rerun, capsys):
    contents = torch.load(latest(rerun), weights_only=True)
    del contents[RUN_KEY]["settings"]["dataset.augmentation.transforms"]
    torch.save(contents, latest(rerun))
    rerun.write_text(spec_text(rerun, RUN))
    result = train(rerun, ["train.optim.momentum=0.5"])
    assert saved_step(result.checkpoint) == 4 and "changed settings" not in capsys.readouterr().err


def test_it_needs_validation_data(spec):
    with pytest.raises(DinoExtendError, match="patience is set, but there is no validation data"):
        train(spec, [*RUN, NO_VALIDATION])
    assert not output(spec).exists()
