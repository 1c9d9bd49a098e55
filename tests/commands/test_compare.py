import json
from dataclasses import replace

import pytest

from dino_extend import DinoExtendError, compare, evaluate
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import add_classes, drop_rows, with_names
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.toy import OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.evaluation.scenes import labelled_project
from tests.sizes import toy_storing
from tests.tao_cases import tiny_checkpoint

CLASSES = ["BG", "Cat", "Dog"]


@pytest.fixture
def old(tmp_path):
    return tiny_checkpoint(tmp_path / "old.pth", CLASSES)


@pytest.fixture
def spec(tmp_path, old):
    return labelled_project(tmp_path, old, {"Dog": 1, "Cat": 2})


def saved(checkpoint, name, **metadata):
    path = checkpoint.path.with_name(name)
    save_checkpoint(replace(checkpoint, metadata=replace(checkpoint.metadata, **metadata)), path)
    return path


def metrics(result, side):
    return {change.name: getattr(change, side).ap for change in result.comparison.old}


def evaluated(spec, checkpoint):
    scores = evaluate(spec, [f"evaluate.checkpoint={checkpoint}"]).scores
    return {entry.name: entry.ap for entry in scores.listed().values()}


def test_a_checkpoint_loses_nothing_against_itself(spec, old, tmp_path):
    result = compare(old, str(old), spec, max_drop=0)
    assert result.ok
    assert "Passed" in str(result)
    assert result.report_file == tmp_path / "results/compare/report.html"
    report = json.loads(result.report_file.with_suffix(".json").read_bytes())
    assert report["old_mAP_before"] == report["old_mAP_after"] > 0
    assert report["gained"] == report["lost"] == {}


def test_classes_are_matched_by_name_and_max_drop_is_in_points(spec, old):
    new = saved(with_names(open_checkpoint(old), ["BG", "Dog", "Cat"]), "swapped.pth")
    result = compare(old, new, spec)
    before, after = evaluated(spec, old), evaluated(spec, new)
    assert (metrics(result, "before"), metrics(result, "after")) == (before, after)
    drop = 100 * max(before[name] - after[name] for name in before)
    assert drop > 0.1
    assert [result.ok, *(compare(old, new, spec, max_drop=drop + margin).ok for margin in (0.1, -0.1))] == [
        True,
        True,
        False,
    ]


def test_a_class_that_the_new_model_lacks_has_lost_everything(spec, old):
    result = compare(old, saved(drop_rows(open_checkpoint(old), [1]), "no_cat.pth"), spec, max_drop=1)
    (cat,) = [change for change in result.comparison.old if change.status == "removed"]
    assert (cat.name, cat.after.ap, cat.drop) == ("Cat", 0, 100 * evaluated(spec, old)["Cat"])
    assert not result.ok
    assert "Failed" in str(result)


def test_a_nameless_old_model_takes_the_names_of_its_classes_from_the_new(spec, old, tmp_path, capsys):
    new = saved(add_classes(open_checkpoint(old), ["Fox"]), "new.pth")
    result = compare(tiny_checkpoint(tmp_path / "nameless.pth", 3), new, spec)
    assert metrics(result, "before") == evaluated(spec, old)
    assert "nameless.pth lacks class names" in capsys.readouterr().err
    with pytest.raises(DinoExtendError, match=r"wide\.pth has no class names"):
        compare(tiny_checkpoint(tmp_path / "wide.pth", 9), new, spec)


def test_untrained_classes_are_not_old(spec, old):
    remapped = saved(add_classes(open_checkpoint(old), ["Fox"]), "remapped.pth")
    assert [change.name for change in compare(remapped, remapped, spec).comparison.new] == ["Fox"]


def test_model_classes_names_the_starting_model_but_not_the_trained_one(spec, old, tmp_path):
    grown = add_classes(open_checkpoint(old), ["Fox"])
    new = saved(grown, "trained.pth", untrained_rows=(), preprocessing=Preprocessing(short_side=64))
    result = compare(tiny_checkpoint(tmp_path / "nameless.pth", 3), new, spec, ["model.classes=BG,Cat,Dog"])
    assert result.comparison.classes == [*CLASSES, "Fox"]


def test_each_model_has_its_own_preprocessing_unless_the_spec_sets_it(spec, old):
    new = saved(
        open_checkpoint(old), "other_mean.pth", preprocessing=Preprocessing(mean=(0.9, 0.1, 0.9), short_side=64)
    )
    old = saved(open_checkpoint(old), "usual_mean.pth", preprocessing=Preprocessing(short_side=64))
    own, shared = compare(old, new, spec), compare(old, new, spec, ["dataset.augmentation.input_mean=[0.5,0.5,0.5]"])
    assert metrics(own, "before") != metrics(own, "after") == evaluated(spec, new)
    assert metrics(shared, "before") == metrics(shared, "after")


def test_max_drop_does_not_pass_when_nothing_could_be_checked(old, tmp_path):
    spec = labelled_project(tmp_path, old, {"Cat": 1})
    unrelated = saved(with_names(open_checkpoint(old), ["BG", "Elk", "Owl"]), "unrelated.pth")
    with pytest.raises(DinoExtendError, match="cannot check Elk, Owl"):
        compare(unrelated, unrelated, spec, ["evaluate.conf_threshold=1"], max_drop=5)


@pytest.mark.parametrize("max_drop", [-1, float("nan")])
def test_max_drop_must_be_a_number_of_points(max_drop):
    with pytest.raises(DinoExtendError, match="0 or more"):
        compare("old.pth", "new.pth", {}, max_drop=max_drop)


@pytest.fixture
def enlarged(tmp_path):
    """The toy detector as if it had been extended at twice its size, and that run's spec."""
    source = write_scenes(tmp_path / "scenes", 6, seed=0, labelled=OLD_CLASSES)
    dataset = {"test_data_sources": source, "augmentation": {"test_random_resize": 128}}
    new = toy_storing(tmp_path / "new.pth", Preprocessing(short_side=128))
    return new, {"results_dir": str(tmp_path / "results"), "dataset": dataset}


@pytest.mark.parametrize(
    ("stored", "message"), [(Preprocessing(short_side=64), "runs at its own input size"), (None, "hurts it")]
)
def test_the_baseline_does_not_run_at_the_size_that_hurts_the_new_model(enlarged, tmp_path, capsys, stored, message):
    result = compare(toy_storing(tmp_path / "toy.pth", stored), *enlarged, max_drop=3)
    assert [size.short_side for size in result.comparison.input_sizes] == [64, 128]
    assert not result.ok and message in capsys.readouterr().err


@pytest.mark.parametrize(("stored", "message"), [(Preprocessing(short_side=64), "may score low"), (None, "hurts it")])
def test_a_size_that_is_asked_for_is_used_with_a_warning(enlarged, tmp_path, capsys, stored, message):
    asked = ["dataset.augmentation.test_random_resize=128"]
    result = compare(toy_storing(tmp_path / "toy.pth", stored), *enlarged, asked, max_drop=3)
    assert [size.short_side for size in result.comparison.input_sizes] == [128, 128]
    assert message in capsys.readouterr().err
