"""The study's bookkeeping, with made-up metrics in place of training."""

import sqlite3
import threading
from contextlib import closing

import pytest

from dino_extend import DinoExtendError, load_spec
from dino_extend.tuning.records import TrialMetrics, TrialRecord, winner

pytest.importorskip("optuna")

from dino_extend.tuning.space import Space
from dino_extend.tuning.study import SharedStudy, difference, explained_storage

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning", "ignore:Heartbeat of")

LR = "train.optim.lr"
LR_SPACE = {LR: {"low": 1e-5, "high": 1e-1, "log": True}}
DESCRIPTION = {"format_version": 1, "inputs": {"classes": "a"}, "space": {LR: [1, 2]}, "settings": {"train.seed": "1"}}
GOOD = TrialMetrics(1, 30.0, 0.0)


def worker(folder, entries=LR_SPACE, description=DESCRIPTION, **tune):
    return SharedStudy(folder, Space(load_spec({"tune": {"space": entries, **tune}})), description)


def run_all(study, metrics=lambda _: GOOD):
    while trial := study.begin_trial():
        study.finish(trial, metrics(trial.params), pruned=False)
    return study.records()


def age_heartbeats(study):
    with closing(sqlite3.connect(study.path)) as database, database:
        database.execute("UPDATE trial_heartbeats SET heartbeat = '2020-01-01 00:00:00'")


def test_the_count_is_the_studys_and_a_rerun_goes_on_as_if_unbroken(tmp_path):
    folder = tmp_path / "a b?c%20{d}#"
    assert len(run_all(worker(folder, num_trials=2))) == 2
    resumed = run_all(worker(folder, num_trials=4))
    assert resumed == run_all(worker(tmp_path / "unbroken", num_trials=4))
    assert resumed[0].values == {LR: 2e-4} and len({record.values[LR] for record in resumed}) == 4
    assert (folder / "study.db").stat().st_size and len(list(tmp_path.iterdir())) == 2


def test_a_small_space_is_tried_once_without_what_the_spec_refuses(tmp_path):
    crop = "dataset.augmentation.train_random_crop_"
    records = run_all(worker(tmp_path, {f"{crop}min": [384, 700], f"{crop}max": [600, 800]}))
    assert sorted(tuple(record.values.values()) for record in records) == [(384, 600), (384, 800), (700, 800)]


def test_the_search_learns_to_keep_within_the_limit(tmp_path):
    def metrics(point):  # the more it learns, the more it forgets; a fifth of the range is within the limit
        return TrialMetrics(1, 100 * point[LR], 10 * point[LR])

    records = run_all(worker(tmp_path, {LR: {"low": 0, "high": 1}}, num_trials=24), metrics)
    assert sum(record.figures.drop <= 2 for record in records[12:]) > 6
    assert 15 < winner(records, 2).figures.new_ap <= 20


def test_only_a_finished_trial_within_the_limit_wins():
    trials = [("finished", 90, 2.1), ("pruned", 80, 0), ("finished", 0, 2), ("finished", 0, 1)]
    records = [TrialRecord(n, status, {}, TrialMetrics(1, ap, drop)) for n, (status, ap, drop) in enumerate(trials)]
    assert [winner(records, limit) for limit in (3, 2, 0.5)] == [records[0], records[3], None]


@pytest.mark.parametrize("prune", [True, False])
def test_a_trial_is_weak_if_it_learns_less_or_forgets_too_much(tmp_path, prune):
    study = worker(tmp_path, prune=prune)
    for _ in range(3):
        trial = study.begin_trial()
        assert not any(study.is_weak(trial, TrialMetrics(epoch, 30, 0)) for epoch in (1, 2))
        study.finish(trial, GOOD, pruned=False)
    cases = [TrialMetrics(2, 20, 0), TrialMetrics(2, 50, 3), TrialMetrics(2, 40, 1), TrialMetrics(1, 0, 0)]
    assert [study.is_weak(study.begin_trial(), metrics) for metrics in cases] == [prune, prune, False, False]


def test_a_killed_trial_is_run_again_but_only_once(tmp_path):
    first, second = (worker(tmp_path, num_trials=1) for _ in range(2))
    lost = first.begin_trial()
    assert second.begin_trial() is None
    age_heartbeats(first)
    assert second.begin_trial().params == lost.params
    with first.running(lost):  # it was only suspended
        first.finish(lost, GOOD, pruned=False)
    age_heartbeats(first)
    assert [record.status for record in run_all(first)] == ["killed", "failed"]


def test_the_heartbeat_keeps_a_long_trial(tmp_path, monkeypatch):
    monkeypatch.setattr("dino_extend.tuning.study.HEARTBEAT_SECONDS", 0.01)
    study = worker(tmp_path, num_trials=1)
    trial, beat, beaten = study.begin_trial(), study._beat, threading.Event()
    age_heartbeats(study)
    monkeypatch.setattr(study, "_beat", lambda trial: (beat(trial), beaten.set()))
    with study.running(trial):
        assert beaten.wait(60)
    assert [record.status for record in run_all(study)] == ["running"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": {"classes": "b"}}, "differs from this spec in its classes"),
        ({"space": {LR: [1, 3]}}, "searches another space: it differs in train.optim.lr"),
        ({"settings": {"train.seed": "2", "train.newer": "3"}}, "train.seed was 1 and is now 2"),
    ],
)
def test_another_experiment_is_refused_once_there_is_a_result(tmp_path, change, message):
    mistaken = worker(tmp_path, {LR: [1, 2]}, DESCRIPTION | change)
    with pytest.raises(DinoExtendError, match="a bad spec"), mistaken.running(mistaken.begin_trial()):
        raise DinoExtendError("a bad spec")
    assert [record.status for record in run_all(worker(tmp_path, num_trials=1))] == ["finished"]
    with pytest.raises(DinoExtendError, match=f"{message}. Go back to its spec, or .* tune.results_dir=NAME"):
        mistaken.begin_trial()


def test_a_later_format_is_refused():
    assert "later version" in difference({"format_version": 99}, DESCRIPTION)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "study.db").write_text("trial,status\n" * 100)
    with pytest.raises(DinoExtendError, match=r"study.db: file is not a database"), explained_storage(tmp_path):
        worker(tmp_path)
