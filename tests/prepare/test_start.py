import re
import shutil

import pytest
import yaml

from dino_extend.prepare import prepare_training
from dino_extend.spec import load_spec
from tests.datasets import (
    BAT,
    OLD,
    coco,
    found,
    make_spec,
    one_box_each,
    prepare,
    write_coco,
    write_labels,
    write_remap,
)
from tests.tao_cases import tiny_checkpoint


@pytest.fixture
def bats(tmp_path):
    return write_coco(tmp_path, coco([*OLD, BAT], one_box_each("Person", BAT)))


@pytest.mark.parametrize("kind", ["named", "nameless"])
def test_the_remap_beside_the_checkpoint_is_used(request, kind, bats):
    base = request.getfixturevalue(kind)
    remap = write_remap(base, BAT)
    write_remap(base, "Drone", name="other.pth")
    write_remap(base, BAT, "Drone", name="more.pth")
    shutil.copy(remap, remap.with_name("same again.pth"))
    experiment = prepare(base, bats, num_classes=5)
    assert experiment.report.ok
    assert experiment.checkpoint.path == remap
    assert list(experiment.checkpoint.metadata.classes) == experiment.classes == [*OLD, BAT]
    assert experiment.train.class_ids.tolist() == [1, 4]
    assert str(remap) in found(experiment.report, "note")["start"]


@pytest.mark.parametrize("kind", ["named", "nameless"])
def test_num_classes_adds_the_class_in_memory(request, kind, bats):
    base = request.getfixturevalue(kind)
    before = base.read_bytes()
    experiment = prepare(base, bats, num_classes=5)
    assert experiment.report.ok
    assert experiment.classes == [*OLD, BAT]
    assert experiment.checkpoint.metadata.untrained_rows == (4,)
    assert "in memory" in found(experiment.report, "note")["start"]
    assert base.read_bytes() == before


@pytest.mark.parametrize("kind", ["named", "nameless"])
@pytest.mark.parametrize("num_classes", [None, 4, 6])
def test_otherwise_the_error_has_the_command(request, kind, bats, num_classes):
    base = request.getfixturevalue(kind)
    (error,) = found(prepare(base, bats, num_classes=num_classes).report, "error").values()
    assert f"dino-extend remap {base} --add-class 'Baseball bat'" in error


def test_an_unknown_class_gets_its_nearest_and_three_ways_out(named, tmp_path):
    source = write_coco(tmp_path, coco(["Persons"], one_box_each("Persons")))
    error = found(prepare(named, source).report, "error")["unknown_class"]
    assert "--add-class Persons" in error
    assert 'class_aliases: {"Persons": "Person"}' in error
    assert 'ignore_classes: ["Persons"]' in error


def test_two_different_remaps_are_not_chosen_between(named, bats):
    write_remap(named, BAT)
    write_remap(named, BAT, name="from_bag.pth", init_from="Bag")
    report = prepare(named, bats).report
    assert not report.ok
    assert "from_bag.pth" in found(report, "warning")["several_remaps"]


def test_a_remap_is_not_used_when_the_data_has_no_new_class(named, tmp_path):
    write_remap(named, BAT)
    experiment = prepare(named, write_coco(tmp_path, coco([*OLD, BAT], one_box_each("Bag"))))
    assert experiment.report.ok
    assert experiment.classes == OLD


def test_a_class_only_in_validation_is_a_note(named, tmp_path, bats):
    train = write_coco(tmp_path, coco(OLD, one_box_each("Bag"), prefix="t"), "old.json")
    experiment = prepare(named, train, val_data_sources=[bats])
    assert experiment.report.ok
    assert BAT in found(experiment.report, "note")["unknown_class"]
    assert experiment.val.class_ids.tolist() == [1]


def test_names_from_the_data_are_shown(nameless, bats):
    note = found(prepare(write_remap(nameless, BAT), bats).report, "note")["names_from_data"]
    assert [line.split(maxsplit=1) for line in note.splitlines()[3:]] == [
        [str(class_id), name] for class_id, name in enumerate([*OLD, BAT])
    ]


@pytest.mark.parametrize(
    "categories", [dict(enumerate([*OLD[1:], BAT])), [BAT, *OLD], ["Person", BAT], [*OLD, "Ball", BAT]]
)
@pytest.mark.parametrize("start_from_remap", [False, True])
def test_any_other_listing_asks_for_the_names(nameless, tmp_path, categories, start_from_remap):
    remap = write_remap(nameless, BAT)
    source = write_coco(tmp_path, coco(categories, one_box_each("Person", BAT)))
    errors = found(prepare(remap if start_from_remap else nameless, source).report, "error")
    assert list(errors) == ["unnamed_rows"]
    assert "model.classes" in errors["unnamed_rows"]


def test_training_sources_that_disagree_name_nothing(nameless, tmp_path, bats):
    other = write_coco(tmp_path, coco(["BG", "Bag", "Face", "Person", BAT], one_box_each(BAT), "o"), "other.json")
    assert "unnamed_rows" in found(prepare(nameless, bats, other, num_classes=5).report, "error")
    assert prepare(nameless, bats, val_data_sources=[other], num_classes=5).classes == [*OLD, BAT]


def test_formats_without_ids_name_nothing(nameless, tmp_path):
    lines = "\n".join(f"{name} 0 0 0 10 20 40 60 0 0 0 0 0 0 0" for name in "ABCD")
    assert "unnamed_rows" in found(prepare(nameless, write_labels(tmp_path, {"a.txt": lines})).report, "error")


def test_the_specs_names_reach_a_nameless_remap(nameless, tmp_path):
    remap = write_remap(nameless, BAT)
    source = write_coco(tmp_path, coco([BAT, "Person"], one_box_each(BAT, "Person")))
    experiment = prepare(nameless, source, model={"classes": "peoplenet"})
    assert (experiment.checkpoint.path, experiment.train.class_ids.tolist()) == (remap, [4, 1])


def test_a_roboflow_parent_can_stand_for_the_background(nameless, tmp_path):
    contents = coco(dict(enumerate(["Person", "Person", "Face", "Bag"])), one_box_each("Person"))
    for category in contents["categories"]:
        category["supercategory"] = "Person" if category["id"] else "none"
    experiment = prepare(nameless, write_coco(tmp_path, contents))
    assert (experiment.classes, experiment.train.class_ids.tolist()) == (OLD, [1])


def test_with_no_detector_the_classes_come_from_the_data(tmp_path):
    first = write_coco(tmp_path, coco({7: "Dog", 3: "background", 5: "Cat"}, one_box_each("Dog", "Cat")))
    second = write_coco(tmp_path, coco(["Emu", "dog"], one_box_each("Emu", "dog"), "s"), "second.json")
    experiment = prepare(None, first, second)
    assert experiment.report.ok
    assert experiment.checkpoint is None
    assert (experiment.classes, experiment.train.class_ids.tolist()) == (["BG", "Cat", "Dog", "Emu"], [2, 1, 3, 2])


def test_the_motivating_spec_needs_only_its_paths_changed(shared, nameless, bats):
    spec = yaml.safe_load((shared / "tao" / "specs" / "add_baseball_bat.yaml").read_text())
    spec["dataset"] |= {"train_data_sources": [bats], "val_data_sources": [bats]}
    spec["train"]["pretrained_model_path"] = str(nameless)
    remap = write_remap(nameless, BAT)
    experiment = prepare_training(load_spec(spec))
    assert experiment.report.ok
    assert (experiment.checkpoint.path, experiment.classes) == (remap, [*OLD, BAT])
    assert "model.num_queries is 100" in found(experiment.report, "note")["spec_contradiction"]


@pytest.mark.parametrize("kind", ["named", "nameless"])
@pytest.mark.parametrize("override", ["train.fresh_classes=true", "dataset.num_classes=3", "dataset.num_classes=2"])
def test_fine_tuning_to_the_datas_own_classes(request, kind, override, tmp_path):
    source = write_coco(tmp_path, coco(["Bag", BAT], one_box_each("Bag", BAT)))
    spec = make_spec(request.getfixturevalue(kind), source, retention={"mode": "off"})
    experiment = prepare_training(load_spec(spec, [override]))
    assert experiment.report.ok and experiment.classes == ["BG", "Bag", BAT]
    assert experiment.retention.old_ids == ([1] if kind == "named" else [])
    assert "data's own classes" in found(experiment.report, "note")["start"]


@pytest.mark.parametrize("kind", ["named", "nameless"])
def test_a_smaller_num_classes_drops_nothing_until_the_advised_key_is_set(request, kind, tmp_path):
    source = write_coco(tmp_path, coco(["biscuits", "soda"], one_box_each("biscuits", "soda")))
    spec = make_spec(request.getfixturevalue(kind), source, num_classes=3)
    (error,) = found(prepare_training(load_spec(spec)).report, "error").values()
    assert "train.fresh_classes: true" in error and "--add-class" not in error
    experiment = prepare_training(load_spec(spec, ["train.fresh_classes=true"]))
    assert experiment.report.ok and experiment.classes == ["BG", "biscuits", "soda"]


@pytest.mark.parametrize("num_classes", [None, 4])
def test_ids_from_one_leave_class_zero_to_the_background(nameless, tmp_path, num_classes):
    source = write_coco(tmp_path, coco(OLD[1:], one_box_each("Bag", "Person")))
    experiment = prepare(nameless, source, num_classes=num_classes)
    assert experiment.report.ok
    assert (experiment.classes, experiment.train.class_ids.tolist()) == (OLD, [3, 1])
    assert "ids_remapped" not in found(experiment.report, "note")


@pytest.mark.parametrize("remapped", [False, True])
def test_ids_from_one_with_a_new_class(nameless, tmp_path, remapped):
    if remapped:
        write_remap(nameless, BAT)
    source = write_coco(tmp_path, coco([*OLD[1:], BAT], one_box_each("Person", BAT)))
    experiment = prepare(nameless, source, num_classes=None if remapped else 5)
    assert experiment.report.ok and experiment.checkpoint.metadata.untrained_rows == (4,)
    assert (experiment.classes, experiment.train.class_ids.tolist()) == ([*OLD, BAT], [1, 4])


@pytest.mark.parametrize(
    "categories", [dict(enumerate(OLD[1:])), {1: "Person", 2: "Face", 7: "Bag"}, OLD[:2] + OLD[3:]]
)
def test_other_ids_do_not_imply_a_background(nameless, tmp_path, categories):
    source = write_coco(tmp_path, coco(categories, one_box_each("Person")))
    assert list(found(prepare(nameless, source).report, "error")) == ["unnamed_rows"]


@pytest.mark.parametrize("categories", [[BAT], {1: "Person", 4: BAT}, [BAT, "Face", "Person"]])
def test_the_line_that_the_error_gives_makes_the_spec_run(nameless, tmp_path, categories):
    spec = make_spec(nameless, write_coco(tmp_path, coco(categories, one_box_each(BAT))), num_classes=5)
    error = found(prepare_training(load_spec(spec)).report, "error")["unnamed_rows"]
    spec["model"] = yaml.safe_load(re.search(r"(?m)^ +classes: .+$", error)[0])
    experiment = prepare_training(load_spec(spec))
    assert experiment.report.ok and experiment.classes == [*OLD, BAT]


def test_the_line_has_a_place_for_each_class_of_an_unknown_model(tmp_path):
    source = write_coco(tmp_path, coco([BAT], one_box_each(BAT)))
    report = prepare(tiny_checkpoint(tmp_path / "a.pth", 3), source, num_classes=4).report
    assert "  classes: [BG, NAME_1, NAME_2]\n" in found(report, "error")["unnamed_rows"]


def test_advice_stays_short_with_many_new_classes(named, tmp_path):
    names = [f"product {number}" for number in range(200)]
    source = write_coco(tmp_path, coco(names, [[(name, [10, 20, 30, 40]) for name in names]]))
    error = found(prepare(named, source).report, "error")["unknown_class"]
    assert "dataset.num_classes: 204" in error and len(error) < 1000


def test_names_that_could_be_off_by_one_are_a_question_with_two_answers(nameless, tmp_path):
    source = write_coco(tmp_path, coco([*OLD[1:], BAT], one_box_each(BAT)))
    question = found(prepare(nameless, source).report, "error")["no_background"]
    assert '"Person", or the background?' in question
    as_listed, usual = (yaml.safe_load(line) for line in question.splitlines() if line.strip().startswith("classes:"))
    for keys, classes in (({"model": as_listed}, [*OLD[1:], BAT]), ({"model": usual, "num_classes": 5}, [*OLD, BAT])):
        experiment = prepare(nameless, source, **keys)
        assert experiment.report.ok and experiment.classes == classes
    assert prepare(nameless, source, num_classes=5).report.ok
