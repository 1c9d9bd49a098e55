"""What a second `train` does with a results folder."""

import shutil

import pytest
import torch

from dino_extend import DinoExtendError, remap, train
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.training.identity import FORMAT_VERSION, RUN_KEY
from tests.datasets import BAT
from tests.training.runs import NO_VALIDATION, changed, latest, output, saved_step, write_experiment

pytestmark = pytest.mark.slow

TWO_EPOCHS = "train.num_epochs=2"
DISTILL = "train.retention.mode=distill"


@pytest.fixture
def finished(spec, unbroken):
    """A spec whose folder holds two epochs. They were trained elsewhere, as if all files had then been moved."""
    shutil.copytree(unbroken(TWO_EPOCHS, DISTILL).checkpoint.parent, output(spec))
    return spec


def checkpoint_bytes(spec):
    return {file.name: file.read_bytes() for file in output(spec).glob("*.pth")}


@pytest.mark.parametrize("mode", ["distill", "off"])
def test_raising_the_epochs_gives_the_weights_of_an_unbroken_run(spec, unbroken, mode):
    mode = f"train.retention.mode={mode}"
    train(spec, [mode])
    resumed, expected = train(spec, [TWO_EPOCHS, mode]), unbroken(TWO_EPOCHS, mode)
    assert not changed(resumed.checkpoint, expected.checkpoint)
    assert not changed(resumed.best_checkpoint, expected.best_checkpoint)
    assert resumed.comparison.to_json() == expected.comparison.to_json()


def test_rerunning_a_finished_run_changes_no_checkpoint(finished, unbroken):
    before = checkpoint_bytes(finished)
    result = train(finished, [TWO_EPOCHS])
    assert checkpoint_bytes(finished) == before
    assert result.comparison.to_json() == unbroken(TWO_EPOCHS, DISTILL).comparison.to_json()


def test_the_final_weights_follow_a_rerun_that_trains_nothing(spec, unbroken, monkeypatch):
    train(spec, [NO_VALIDATION])
    with monkeypatch.context() as patched:  # a tiny model finds nothing to suggest a threshold for
        patched.setattr("dino_extend.training.validation.Validation.thresholds", {"Face": 0.25})
        assert open_checkpoint(train(spec).weights).metadata.thresholds == {"Face": 0.25}
    further = shutil.copy(unbroken(TWO_EPOCHS, DISTILL).checkpoint, latest(spec))  # as from another machine
    assert not changed(train(spec, [TWO_EPOCHS]).weights, further)


def test_a_finished_run_without_its_latest_checkpoint_names_the_numbered_one(finished):
    latest(finished).unlink()
    assert f"To resume from: {output(finished) / 'model_epoch_001.pth'}" in str(train(finished, [TWO_EPOCHS]))


def test_a_users_own_file_under_the_name_of_the_final_weights_is_kept(finished):
    shutil.copy(latest(finished), output(finished) / "dino_model_final.pth")
    before = checkpoint_bytes(finished)
    with pytest.raises(DinoExtendError, match=r"dino_model_final\.pth was not written by `train`"):
        train(finished, ["train.num_epochs=3"])
    assert checkpoint_bytes(finished) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.retention.mode=off", "holds another experiment: .* its retention mode"),
        ("dataset.batch_size=3", "its batch size"),
        ("train.seed=7", "its seed"),
        ("train.optim.lr=0.1", "finished run of another experiment: train.optim.lr was 0.0002 and is now 0.1"),
        ("train.num_epochs=1", "has trained for 2 epochs, but train.num_epochs is 1"),
    ],
)
def test_another_experiment_is_refused_and_nothing_is_touched(finished, override, message):
    before = {file: file.read_bytes() for file in output(finished).rglob("*") if file.is_file()}
    with pytest.raises(DinoExtendError, match=message):
        train(finished, [TWO_EPOCHS, override])
    assert {file: file.read_bytes() for file in output(finished).rglob("*") if file.is_file()} == before


def fix_a_label(spec):
    labels = spec.parent / "train" / "train.json"
    labels.write_text(labels.read_text().replace("30, 40", "31, 40", 1))


def test_other_labels_start_a_new_run_and_the_earlier_one_is_kept(finished, capsys):
    before = checkpoint_bytes(finished)
    fix_a_label(finished)
    result = train(finished)  # which is shorter than the earlier one, and so could not have resumed it
    assert saved_step(result.checkpoint) == 3 and [entry["epoch"] for entry in result.comparison.history] == [1]
    earlier = output(finished) / "earlier_1"
    assert {file.name: file.read_bytes() for file in earlier.glob("*.pth")} == before
    assert {"report.html", "plan.json", "experiment.yaml"} <= {file.name for file in earlier.iterdir()}
    assert "model_epoch_001.pth" not in checkpoint_bytes(finished)
    assert f"a new run starts. The earlier one is now in {earlier}" in capsys.readouterr().err


def test_other_labels_with_another_change_or_a_named_checkpoint_are_refused(finished):
    before = checkpoint_bytes(finished)
    fix_a_label(finished)
    for override in ("train.seed=7", f"train.resume_training_checkpoint_path={latest(finished)}"):
        with pytest.raises(DinoExtendError, match="its training data"):
            train(finished, [TWO_EPOCHS, override])
    assert checkpoint_bytes(finished) == before


def test_a_run_from_another_remap_of_the_same_model_is_not_resumed(finished):
    other = remap(finished.with_name("base.pth"), BAT, init_from="Face", output=finished.with_name("other.pth")).output
    with pytest.raises(DinoExtendError, match=r"differs from this spec in its starting weights\."):
        train(finished, [TWO_EPOCHS, f"train.pretrained_model_path={other}"])


def test_the_folder_of_another_tool_is_refused(spec):
    output(spec).mkdir(parents=True)
    shutil.copy(spec.with_name("base.pth"), latest(spec))
    with pytest.raises(DinoExtendError, match="was not written by a training run"):
        train(spec)


def test_a_run_stored_by_a_later_format_version_is_refused(finished):
    contents = torch.load(latest(finished), weights_only=True)
    contents[RUN_KEY]["format_version"] = FORMAT_VERSION + 1
    torch.save(contents, latest(finished))
    before = checkpoint_bytes(finished)
    with pytest.raises(DinoExtendError, match="stored by a later version of dino-extend"):
        train(finished, ["train.num_epochs=3"])
    assert checkpoint_bytes(finished) == before


def test_the_starting_checkpoint_is_never_overwritten(finished):
    with pytest.raises(DinoExtendError, match="is an input"):
        train(finished, [f"train.pretrained_model_path={latest(finished)}"])


def test_a_changed_learning_rate_takes_effect_and_is_announced(finished, capsys):
    train(finished, ["train.num_epochs=3", "train.optim.lr_backbone=1e-6", "train.optim.lr_steps=[2]"])
    assert "train.optim.lr_backbone was 2e-05 and is now 1e-06" in capsys.readouterr().err
    groups = torch.load(latest(finished), weights_only=True)["optimizer_states"][0]["param_groups"]
    factors = {group["name"]: group["lr"] / group["initial_lr"] for group in groups}
    assert next(group["initial_lr"] for group in groups if group["name"] == "backbone") == 1e-6
    assert 0 < factors["backbone"] <= 0.1


@pytest.mark.parametrize("left", [["model_epoch_000.pth", "dino_model_best.pth"], ["dino_model_best.pth"]])
def test_without_the_latest_checkpoint_a_run_goes_on_from_what_is_left(finished, unbroken, left):
    for file in output(finished).glob("*.pth"):
        if file.name not in left:
            file.unlink()
    assert not changed(train(finished, [TWO_EPOCHS]).checkpoint, unbroken(TWO_EPOCHS, DISTILL).checkpoint)


def test_resuming_from_a_named_file_and_then_from_the_folder(finished, unbroken, tmp_path_factory, capsys):
    spec = write_experiment(tmp_path_factory.mktemp("elsewhere"))
    named = f"train.resume_training_checkpoint_path={output(finished) / 'model_epoch_000.pth'}"
    assert not changed(train(spec, [TWO_EPOCHS, named]).checkpoint, latest(finished))
    assert saved_step(train(spec, [TWO_EPOCHS, named]).checkpoint) == 6
    assert f"Resuming from {latest(spec)}" in capsys.readouterr().err


def test_weights_alone_cannot_be_resumed(spec):
    with pytest.raises(DinoExtendError, match=r"give it as train.pretrained_model_path instead"):
        train(spec, [f"train.resume_training_checkpoint_path={spec.with_name('base.pth')}"])


def test_a_run_from_before_plain_batches_goes_on_without_them(spec, unbroken, capsys):
    key, three_epochs = "dataset.augmentation.plain_share", "train.num_epochs=3"
    train(spec, [f"{key}=0"])
    contents = torch.load(latest(spec))
    del contents["dino_extend_optimizer"]["settings"][key]
    torch.save(contents, latest(spec))
    with pytest.raises(DinoExtendError, match=r"plain_share was 0\.0 and is now 0\.5"):
        train(spec, [f"{key}=0.5"])
    for overrides in ([], [f"{key}=0"], [TWO_EPOCHS], [three_epochs]):
        resumed = train(spec, overrides)
    assert "changed settings" not in capsys.readouterr().err
    assert not changed(resumed.checkpoint, unbroken(three_epochs, f"{key}=0").checkpoint)
