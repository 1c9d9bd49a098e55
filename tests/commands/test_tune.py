import csv
import json
import signal

import pytest
import torch

from dino_extend import DinoExtendError, DinoModule, load_spec, train, tune
from dino_extend.evaluation.comparison import Comparison
from dino_extend.retention import teacher
from dino_extend.tuning.settings import SETTINGS
from tests.add_ons import write_add_on
from tests.datasets import coco, one_box_each, write_coco
from tests.training.runs import CLASSES, NO_VALIDATION, processes, validation_scores, write_experiment

pytest.importorskip("optuna")
pytestmark = pytest.mark.slow

LR = "train.optim.lr"
ONE_STEP = ["dataset.batch_size=6", "tune.max_drop=100"]
SEARCH = [*ONE_STEP, f"tune.space.{LR}=[2e-4,1e-3]", "tune.num_trials=2"]
PATIENCE = 300  # seconds; only a hang takes so long


@pytest.fixture
def spec(tmp_path):
    return write_experiment(tmp_path)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """The spec, the result, the teacher's passes, and each trial's validation scores."""
    spec, passes, scores = write_experiment(tmp_path_factory.mktemp("tune") / "50% done?"), [], []
    predict = teacher.predict_each
    checkpoints = "train.callbacks=[{_target_: pytorch_lightning.callbacks.ModelCheckpoint}]"
    overrides = [*SEARCH, checkpoints, f"train.results_dir={spec.parent / 'own'}", "train.optim.momentum=0.5"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teacher, "predict_each", lambda *a, **k: passes.append(k["progress"]) or predict(*a, **k))
        patch.setattr(DinoModule, "on_fit_end", lambda module: scores.append(validation_scores(module.comparison)))
        return spec, overrides, tune(spec, overrides), passes, scores


def test_trials_leave_metrics_and_a_table_but_no_weights(searched):
    spec, _, result, _, scores = searched
    rows = list(csv.DictReader(result.table.read_text().splitlines()))
    assert [(row["status"], row[LR]) for row in rows] == [("finished", "0.0002"), ("finished", "0.001")]
    for trial in result.trials:
        folder = result.table.with_name(f"trial_00{trial.number}")
        report = json.loads((folder / "report.json").read_text())
        assert (trial.figures.new_ap, trial.figures.drop) == (100 * report["new_mAP"], report["worst_drop_points"])
        assert load_spec(folder / "experiment.yaml").train.optim.lr == trial.values[LR]
    assert scores[0] != scores[1] and f"Trial {result.best.number} is best" in str(result)
    assert [file.name for file in spec.parent.rglob("*") if file.suffix in (".pth", ".ckpt")] == ["base.pth"]


def test_a_study_can_train_an_add_on_on_and_its_best_spec_names_it(spec, capsys):
    add_on = write_add_on(spec.with_name("base.pth"), CLASSES[-1], spec.with_name("bat.safetensors"))
    result = tune(spec, [*SEARCH, "tune.num_trials=1", "train.retention.mode=exact"], add_ons=add_on)
    assert f"The add-on for {CLASSES[-1]} trains on" in capsys.readouterr().err
    assert load_spec(result.best_spec).train.add_ons == [add_on]


def test_the_teacher_makes_each_pass_once(searched):
    assert sorted(searched[3]) == [
        "Confirming the old classes",
        "Labelling old classes",
        "Measuring the starting model",
    ]


def test_the_best_spec_trains_the_best_trial_again(searched, capsys):
    _, _, result, _, scores = searched
    trained = train(result.best_spec, ["train.callbacks=[]", f"results_dir={result.table.parents[3] / 'again'}"])
    assert validation_scores(trained.comparison) == scores[result.best.number]
    assert (
        load_spec(result.best_spec).task_dir("train")
        == result.table.with_name(f"best_00{result.best.number}") / "train"
    )
    assert "no effect" not in capsys.readouterr().err


def test_a_rerun_may_change_the_machine_but_not_the_experiment(searched):
    spec, overrides, result, *_ = searched
    again = tune(spec, [*overrides, "dataset.workers=1", "tune.num_trials=3"])
    assert again.trials == result.trials and "no other point to try" in str(again)
    other = write_coco(spec.parent / "other", coco(CLASSES, one_box_each(CLASSES[-1]), "v"))
    for change, message in [
        ("train.num_epochs=2", "train.num_epochs was 1 and is now 2"),
        (f"dataset.val_data_sources=[{json.dumps(other)}]", "its validation data"),
    ]:
        with pytest.raises(DinoExtendError, match=message):
            tune(spec, [*overrides, change])


def test_a_limit_that_no_trial_meets_can_be_raised(spec, monkeypatch):
    monkeypatch.setattr(Comparison, "worst_drop", 5.0)
    assert tune(spec, [*SEARCH, "tune.num_trials=1"]).best_spec.exists()
    strict = tune(spec, [*SEARCH, "tune.num_trials=1", "tune.max_drop=4"])
    assert not strict.ok and not strict.table.with_name("best.yaml").exists()
    assert "No trial is within tune.max_drop (4 points): the closest lost 5.00" in str(strict)
    assert tune(spec, [*SEARCH, "tune.num_trials=1", "tune.max_drop=5"]).ok


def test_trials_that_fail_or_are_weak_do_not_end_the_study(spec, monkeypatch):
    def step(module, *arguments, real=DinoModule.training_step):
        if module.spec.train.optim.lr == 0.5:
            raise torch.OutOfMemoryError
        return real(module, *arguments)

    monkeypatch.setattr(DinoModule, "training_step", step)
    monkeypatch.setattr("dino_extend.tuning.study.SharedStudy.is_weak", lambda *_: True)
    result = tune(spec, [*ONE_STEP, f"tune.space.{LR}=[2e-4,0.5,1e30]", "train.num_epochs=2"])
    assert {trial.values[LR]: (trial.status, trial.failure) for trial in result.trials} == {
        2e-4: ("pruned", ""),
        0.5: ("failed", "It ran out of memory."),
        1e30: ("failed", "It diverged."),
    }
    assert result.trials[0].figures.epochs == 1 and "No trial has finished" in str(result)


def test_values_that_cannot_be_built_fail_one_trial_unless_the_spec_may_be_at_fault(spec):
    search = [*ONE_STEP, "tune.space.train.freeze=[[],[bakbone]]"]
    with pytest.raises(DinoExtendError, match="no part of the model"):
        tune(spec, [*search, "train.freeze=[bakbone]"])
    result = tune(spec, [*search, f"tune.results_dir={spec.parent / 'fixed'}"])
    assert [trial.status for trial in result.trials] == ["finished", "failed"]
    assert "names 'bakbone'" in result.trials[1].failure


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_stops_the_study_and_its_trial_is_run_again(spec, monkeypatch, capsys, number, ending):
    overrides, handler = [*SEARCH, "tune.num_trials=1"], signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(DinoModule, "on_train_batch_start", lambda *_: signal.raise_signal(number))
        tune(spec, overrides)
    assert "The same command goes on" in capsys.readouterr().err and signal.getsignal(number) == handler
    first, second = tune(spec, overrides).trials
    assert (first.status, second.status) == ("interrupted", "finished") and first.values == second.values


def work(spec, barrier):
    """Starts with the other worker, and goes through each trial in step with it."""
    torch.set_num_threads(1)
    DinoModule.on_train_start = lambda _: barrier.wait(PATIENCE)
    barrier.wait(PATIENCE)
    tune(spec, [*ONE_STEP, "tune.num_trials=4"])


def test_two_processes_share_a_new_study(spec):
    context = processes()
    barrier = context.Barrier(2)
    workers = [context.Process(target=work, args=(spec, barrier)) for _ in range(2)]
    try:
        for process in workers:
            process.start()
        for process in workers:
            process.join(PATIENCE)
    finally:
        for process in workers:
            process.kill()
    assert [process.exitcode for process in workers] == [0, 0]
    folder = spec.parent / "results" / "tune"
    rows = list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["finished"] * 4 and len({row[LR] for row in rows}) == 4
    lrs = [load_spec(file).train.optim.lr for file in sorted(folder.glob("trial_*/experiment.yaml"))]
    assert lrs == [float(row[LR]) for row in rows]


def test_what_cannot_be_scored_is_refused_before_anything_is_written(spec, monkeypatch):
    old_only = write_coco(spec.parent / "old", coco(CLASSES[:-1], one_box_each("Person"), "v"))
    old_training = write_coco(spec.parent / "more", coco(CLASSES[:-1], one_box_each("Person")))
    for overrides, message in [
        ([NO_VALIDATION], "Add dataset.val_data_sources"),
        ([f"dataset.val_data_sources=[{json.dumps(old_only)}]"], "AP of Baseball bat, of which .* has no boxes"),
        (
            [
                f"dataset.train_data_sources=[{json.dumps(old_training)}]",
                f"dataset.val_data_sources=[{json.dumps(old_only)}]",
                "dataset.num_classes=null",
            ],
            "has none to learn",
        ),
        (["train.is_dry_run=true"], "each trial is a whole run"),
        ([f"tune.space.{LR}=[-1]"], "cannot be -1"),
    ]:
        with pytest.raises(DinoExtendError, match=message):
            tune(spec, overrides)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(DinoExtendError, match="one device, not 2"):
        tune(spec)
    assert not (spec.parent / "results").exists()


def test_a_study_from_before_plain_batches_goes_on_without_them(spec, monkeypatch):
    key = "dataset.augmentation.plain_share"
    with monkeypatch.context() as earlier:
        earlier.setattr("dino_extend.tuning.study.SETTINGS", [name for name in SETTINGS if name != key])
        tune(spec, [*SEARCH, "tune.num_trials=1", f"{key}=0"])
    with pytest.raises(DinoExtendError, match=r"plain_share was 0\.0 and is now 0\.9"):
        tune(spec, [*SEARCH, f"{key}=0.9"])
    result = tune(spec, SEARCH)
    for path in (result.best_spec, result.table.with_name("trial_001") / "experiment.yaml"):
        assert load_spec(path).dataset.augmentation.plain_share == 0
