from dataclasses import replace

import pytest

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.comparison import compare_detections
from dino_extend.evaluation.metrics import score
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set

CLASSES, OLD_ROWS = ["BG", "Cat", "Dog", "Fox"], [0, 1, 2]
CAT, DOG, FOX = (1, LEFT, 0.9), (2, MIDDLE, 0.9), (3, RIGHT, 0.9)
ALL_LABELLED = image_set([[(1, LEFT), (2, MIDDLE), (3, RIGHT)]], 4)
DOG_UNLABELLED = image_set([[(1, LEFT), (3, RIGHT)]], 4)


def compared(images, before, after, **options):
    return compare_detections(images, CLASSES, [found(*before)], [found(*after)], OLD_ROWS, **options)


@pytest.mark.parametrize("images", [ALL_LABELLED, DOG_UNLABELLED], ids=["by AP", "by agreement"])
def test_forgetting_is_counted(images):
    kept, forgot = compared(images, [CAT, DOG], [CAT, DOG, FOX]), compared(images, [CAT, DOG], [CAT, FOX])
    assert (kept.worst, kept.worst_drop, kept.selection_score) == (None, 0, pytest.approx(1))
    assert (forgot.worst.name, forgot.worst_drop, forgot.selection_score) == pytest.approx(("Dog", 100, 0.5))


def test_a_gain_in_one_old_class_does_not_excuse_a_loss_in_another():
    assert compared(ALL_LABELLED, [DOG], [CAT, FOX]).selection_score == pytest.approx(0.5)


def test_with_no_old_classes_the_selection_score_is_map():
    after = [found(CAT, FOX)]
    comparison = compare_detections(ALL_LABELLED, CLASSES, [found()], after, [])
    assert comparison.selection_score == score(ALL_LABELLED, after, CLASSES).mAP == pytest.approx(2 / 3)


def test_with_no_new_classes_a_better_model_is_still_preferred():
    better, same = (
        compare_detections(ALL_LABELLED, CLASSES, [found(CAT)], [after], range(4)).selection_score
        for after in (found(CAT, DOG), found(CAT))
    )
    assert better > same


def test_agreement_is_named_as_such_and_is_never_shown_as_ap():
    comparison = compared(DOG_UNLABELLED, [DOG, (2, (0, 40, 20, 60), 0.8), (2, LEFT, 0.1)], [(2, MIDDLE, 0.35)])
    dog = comparison.to_json()["per_class"][1]
    assert dog["agreement"] == {"confident": 2, "survived": 1, "share": 0.5}
    assert dog["before"]["AP"] is dog["after"]["AP"] is dog["suggested_threshold"] is None
    assert "50.0%" in str(comparison)
    assert "Agreement is not accuracy" in str(comparison)


@pytest.mark.parametrize(
    "after", [(2, MIDDLE, 0.2), (2, LEFT, 0.9), (1, MIDDLE, 0.9)], ids=["faint", "moved", "renamed"]
)
def test_what_does_not_count_as_surviving(after):
    assert compared(DOG_UNLABELLED, [DOG], [after]).worst_drop == 100


def test_one_detection_cannot_stand_in_for_two():
    assert compared(DOG_UNLABELLED, [DOG, DOG], [DOG]).worst_drop == 50


def test_no_longer_mistaking_a_new_object_for_an_old_class_is_no_loss():
    assert compared(DOG_UNLABELLED, [DOG, (2, RIGHT, 0.9)], [DOG, FOX]).worst_drop == 0


def test_a_removed_class_has_lost_everything_even_if_no_image_shows_it():
    assert compared(DOG_UNLABELLED, [CAT], [CAT]).worst_drop == 0
    assert compared(DOG_UNLABELLED, [CAT], [CAT], removed_ids=[2]).worst_drop == 100


def table_of(comparison):
    table = next(part for part in str(comparison).split("\n\n") if part.startswith("Class "))
    return [line.split() for line in table.splitlines()]


def test_the_table_shows_points_and_no_interval_or_threshold_from_one_image():
    lines = table_of(compared(ALL_LABELLED, [CAT, DOG], [CAT, (3, RIGHT, 0.4567)]))
    assert lines[3] == ["Dog", "old", "1", "100.0", "0.0", "-100.0"]
    assert lines[4] == ["Fox", "new", "1", "100.0"]
    assert lines[5] == ["Mean", "of", "old", "100.0", "50.0", "-50.0"]
    assert lines[6] == ["Mean", "of", "new", "100.0"]


def test_the_input_size_is_printed_and_a_difference_is_named():
    comparison, small, large = compared(ALL_LABELLED, [CAT], [CAT]), *(Preprocessing(short_side=n) for n in (256, 378))
    assert comparison.to_json()["input_sizes"] is None
    same, resized = (replace(comparison, input_sizes=(small, after)) for after in (small, large))
    assert f"Input size: {small.size_text}." in str(same) and "differ" not in str(same)
    assert "The input sizes differ. Before: short side 256" in str(resized)
    sizes = resized.to_json()["input_sizes"]
    assert (sizes["before"]["short_side"], sizes["after"]["text"], sizes["differ"]) == (256, large.size_text, True)
    assert "mean or std differs" in str(replace(comparison, input_sizes=(small, replace(small, mean=(0, 0, 0)))))


def test_the_table_folds_the_classes_without_boxes_into_one_line():
    classes = [f"kind {class_id}" for class_id in range(91)]
    comparison = compare_detections(image_set([[(90, LEFT)]], 91), classes, [found()], [found()], range(90))
    row, mean, note = map(" ".join, table_of(comparison)[2:])
    assert row.startswith("kind 90 new") and mean.startswith("Mean of new")
    assert note.startswith("AP is not measured for the classes without boxes: kind 0, ") and "87 more" in note
    assert len(comparison.to_json()["per_class"]) == 91


def test_a_long_table_shows_the_largest_loss_however_many_classes_are_new():
    classes, every = [f"kind {class_id}" for class_id in range(100)], [(n, LEFT, 0.9) for n in range(100)]
    images, after = image_set([[(n, LEFT) for n in range(100)]], 100), found(*every[:41], *every[42:])
    rows = table_of(compare_detections(images, classes, [found(*every[:50])], [after], range(50)))[2:]
    assert [row[2] for row in rows[:8]] == ["new"] * 7 + ["old"] and rows[7][1] == "41"
    assert rows[16][:6] == ["Mean", "of", "old", "100.0", "98.0", "-2.0"]


def test_an_earlier_comparison_lends_its_baseline_only_if_it_is_of_all_the_images():
    first = compared(ALL_LABELLED, [CAT], [CAT])
    second = compared(ALL_LABELLED, [CAT], [DOG], earlier=first)
    assert second.old[0].before is first.old[0].before
    assert second.to_json() == compared(ALL_LABELLED, [CAT], [DOG]).to_json()
    both = ALL_LABELLED.select([0, 0])
    longer = compare_detections(both, CLASSES, [found(CAT), found()], [found()] * 2, OLD_ROWS, earlier=first)
    assert longer.old[0].before.ap == pytest.approx(51 / 101)
