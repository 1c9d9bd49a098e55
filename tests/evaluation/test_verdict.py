from dataclasses import replace

import pytest

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.comparison import compare_detections
from dino_extend.evaluation.held_out import check_held_out
from tests.evaluation.scenes import LEFT, MIDDLE, found, image_set

CLASSES, OLD = ["Cat", "Dog", "Fox"], [0, 1]
CAT, DOG = (0, LEFT, 0.9), (1, LEFT, 0.9)
SIZE = Preprocessing(short_side=256)


def labelled(*counts, images=60):
    """For each old class (boxes, detected before, detected after), with at most one box per image."""
    names = [f"kind {class_id}" for class_id in range(len(counts))]

    def present(column, index):
        return [id_ for id_, count in enumerate(counts) if (index + 7 * id_) % images < count[column]]

    truth = image_set([[(id_, LEFT) for id_ in present(0, index)] for index in range(images)], len(names))
    before, after = (
        [found(*((id_, LEFT, 0.9) for id_ in present(column, index))) for index in range(images)] for column in (1, 2)
    )
    return compare_detections(truth, names, before, after, range(len(names)))


def unlabelled(before=(), after=()):
    return compare_detections(image_set([[]] * len(before), 3), CLASSES, before, after, OLD)


def with_held_out(comparison, before, after):
    classes = comparison.classes
    images = image_set([[]] * len(before), len(classes))
    return replace(comparison, held_out=check_held_out(images, classes, before, after, OLD, {}))


def test_a_small_loss_is_kept():
    comparison = labelled((50, 40, 39), (40, 30, 29), (50, 36, 38))
    assert 2 <= comparison.worst_drop <= 3
    assert str(comparison).startswith("Old classes: kept\n")
    assert "The worst is kind" in str(comparison) and comparison.to_json()["verdict"]["advice"] is None


def test_a_large_loss_is_lost_with_its_figures_and_the_fix():
    verdict = labelled((50, 36, 13), (50, 36, 36)).verdict
    assert [entry.status for entry in verdict.per_class.values()] == ["lost", "kept"]
    assert verdict.status == "lost" and verdict.reasons[1].startswith("kind 0: AP 72.3 to 26.7 (-45.5; 95% interval")
    assert "train.retention.replay_sources" in verdict.advice


@pytest.mark.parametrize("boxes", [1, 6])
def test_one_class_wiped_out_among_80_is_lost(boxes):
    verdict = labelled(*[(6, 6, 6)] * 79, (boxes, boxes, 0), images=6).verdict
    assert verdict.status == "lost" and verdict.reasons[0].startswith("kind 79: AP 100.0 to 0.0")


def test_a_small_loss_in_every_class_is_lost_by_the_mean():
    verdict = labelled(*[(50, 40, 38)] * 6).verdict
    assert {entry.status for entry in verdict.per_class.values()} == {"kept"}
    assert verdict.status == "lost" and verdict.reasons[0].startswith("Mean of old")


def test_the_mean_of_one_class_has_the_tolerance_of_a_class():
    assert labelled((50, 40, 38)).verdict.status == "kept"


@pytest.mark.parametrize(
    ("counts", "reason"),
    [
        ((10, 10, 9), "may be noise"),
        ((4, 4, 4), "fewer than 5 validation boxes"),
        ((50, 1, 0), "a loss could not show"),
        ((0, 0, 0), "no validation boxes"),
    ],
)
def test_weak_evidence_is_not_verified(counts, reason):
    verdict = labelled((50, 40, 40), counts).verdict
    assert verdict.status == "not verified" and reason in verdict.per_class[1].detail
    assert "labelled images of kind 1 to dataset.val_data_sources" in verdict.advice


def test_no_change_with_a_wide_interval_is_not_verified():
    cat, nothing = [found(CAT)] * 4, [found()] * 4
    verdict = compare_detections(image_set([[(0, LEFT)]] * 8, 1), ["Cat"], cat + nothing, nothing + cat, [0]).verdict
    assert verdict.status == "not verified" and "leaves room for a large loss" in verdict.reasons[0]


def test_a_loss_outranks_a_class_that_is_not_verified_and_both_are_named():
    verdict = labelled((50, 40, 0), (0, 0, 0)).verdict
    assert verdict.status == "lost" and verdict.reasons[1] == "Not verified: kind 1: no validation boxes."


def test_a_long_list_of_losses_is_cut_short():
    assert labelled(*[(20, 20 - number, 0) for number in range(9)], images=20).verdict.reasons[6:] == [
        "kind 5, kind 6, kind 7, kind 8: see report.json."
    ]


def test_a_removed_class_is_lost():
    assert compare_detections(image_set([], 3), CLASSES, [], [], OLD, removed_ids=[1]).verdict.status == "lost"


def test_agreement_on_validation_images_can_show_a_loss_but_verifies_nothing():
    both = [found(CAT, DOG)] * 20
    assert unlabelled(both, both).verdict.status == "not verified"
    lost = unlabelled(both, [found(CAT)] * 20).verdict
    assert (lost.status, lost.per_class[1].basis) == ("lost", "validation agreement")


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [(10, 10, "kept"), (10, 9, "kept"), (10, 8, "not verified"), (10, 5, "lost"), (4, 4, "not verified"),
     (4, 0, "not verified"), (0, 0, "not verified"), (6, 10, "not verified")],
)  # fmt: skip
def test_held_out_images_decide_where_labels_are_lacking(before, after, status):
    sides = ([found(CAT, DOG)] * dogs + [found(CAT)] * (10 - dogs) for dogs in (before, after))
    verdict = with_held_out(unlabelled(), *sides).verdict
    assert (verdict.per_class[0].status, verdict.per_class[1].status, verdict.status) == ("kept", status, status)
    assert ("not with ground truth" in " ".join(verdict.reasons)) == (status == "kept")


def test_labels_outrank_held_out_images_which_outrank_unlabelled_validation_images():
    same, gone = [found(CAT, DOG)] * 10, [found((0, MIDDLE, 0.1))] * 10
    assert with_held_out(labelled((50, 40, 10), (50, 40, 40)), same, same).verdict.status == "lost"
    assert with_held_out(labelled((50, 40, 40), (50, 40, 40)), same, gone).verdict.status == "kept"
    assert with_held_out(labelled((4, 4, 1), (50, 40, 40)), same, same).verdict.status == "not verified"
    assert with_held_out(unlabelled(same, gone), same, same).verdict.status == "kept"


@pytest.mark.parametrize(
    ("same_weights", "sizes", "status"),
    [
        (True, (SIZE, SIZE), "kept"),
        (False, (SIZE, SIZE), "not verified"),
        (True, (SIZE, Preprocessing(short_side=378)), "not verified"),
        (True, (SIZE, replace(SIZE, mean=(0, 0, 0))), "not verified"),
        (True, None, "not verified"),
    ],
)
def test_identical_outputs_need_the_same_weights_and_the_same_preprocessing(same_weights, sizes, status):
    report = replace(unlabelled(), same_weights=range(3 * same_weights), input_sizes=sizes).to_json()
    assert (report["verdict"]["status"], report["old_outputs_identical"]) == (status, status == "kept")


def test_a_loss_at_another_size_points_to_the_size():
    resized = replace(labelled((50, 40, 10)), same_weights=range(3), input_sizes=(SIZE, Preprocessing()))
    assert resized.verdict.status == "lost" and resized.verdict.advice.startswith("The input size changed")


def test_without_old_classes_there_is_no_verdict():
    comparison = compare_detections(image_set([[(0, LEFT)]], 3), CLASSES, [found()], [found(CAT)], [])
    assert comparison.verdict is comparison.to_json()["verdict"] is None
    assert "Old classes" not in str(comparison)
