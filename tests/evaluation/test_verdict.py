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


def test_a_change_within_the_noise_is_kept():
    comparison = labelled((50, 40, 39), (40, 30, 29), (50, 36, 38))
    assert 2 <= comparison.worst_drop <= 3
    assert str(comparison).startswith("Old classes: kept\n")
    assert "The worst is kind" in str(comparison) and comparison.to_json()["verdict"]["advice"] is None


def test_a_loss_within_the_tolerance_but_beyond_the_noise_is_a_small_loss_and_no_failure():
    comparison = labelled((200, 160, 152), images=200)
    assert comparison.intervals.per_class[0].high < 0 and comparison.failures == []
    assert str(comparison).startswith("Old classes: small loss\n  kind 0: AP 80.2 to 76.2 (-4.0; 95% interval")
    assert comparison.to_json()["verdict"]["status"] == "small loss" and "mode exact" in comparison.verdict.advice


@pytest.mark.parametrize(("detected", "status"), [(11, "not verified"), (14, "kept")])
def test_images_on_which_the_starting_model_hardly_works_verify_nothing(detected, status):
    assert labelled((50, detected, detected)).verdict.status == status  # 22.8 and 28.7 AP


def test_images_that_training_saw_verify_nothing_but_can_show_a_loss():
    same, worse = (replace(labelled((50, 40, after)), measures_seen=True).verdict for after in (40, 10))
    assert (same.status, same.reasons) == ("not verified", ["kind 0: training saw every validation image."])
    assert worse.status == "lost"


@pytest.mark.parametrize(
    ("boxes", "sunk", "status"), [(20, 20, "lost"), (20, 7, "lost"), (20, 5, "kept"), (8, 4, "kept")]
)
def test_scores_that_sink_under_the_threshold_are_a_loss_though_ap_stays(boxes, sunk, status):
    after = [found(CAT)] * (boxes - sunk) + [found((0, LEFT, 0.1))] * sunk
    comparison = compare_detections(image_set([[(0, LEFT)]] * boxes, 1), ["Cat"], [found(CAT)] * boxes, after, [0])
    reason = f"Cat: the scores fell, so that {boxes - sunk} objects are found at 0.5 where {boxes} were."
    assert comparison.worst_drop == 0 and comparison.verdict.status == status
    assert comparison.failures == [f"Old classes: lost. {reason}"] * (status == "lost")


@pytest.mark.parametrize("count", [7, 19])
def test_a_handful_of_the_starting_models_false_positives_never_makes_lost(count):
    comparison = unlabelled([found(DOG)] * count, [found()] * count)
    assert comparison.verdict.status == "not verified" and comparison.failures == []


@pytest.mark.parametrize("empty_images", [0, 20])
def test_boxes_in_one_image_give_no_interval_and_verify_nothing(empty_images):
    boxes = [(10 * at, 0, 10 * at + 8, 8) for at in range(8)]
    truth = image_set([[(0, box) for box in boxes]] + [[]] * empty_images, 1)
    same = [found(*((0, box, 0.9) for box in boxes))] + [found()] * empty_images
    comparison = compare_detections(truth, ["Cat"], same, same, [0])
    report = comparison.to_json()
    assert report["per_class"][0]["change_interval_points"] is report["old_mAP_change_interval_points"] is None
    assert comparison.verdict.reasons == ["Cat: boxes in one image only."] and "0.0 to" not in str(comparison)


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
        ((50, 1, 0), "under 25 AP on these images to begin with"),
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
    [(20, 20, "kept"), (20, 18, "kept"), (20, 16, "not verified"), (20, 10, "lost"), (4, 4, "not verified"),
     (9, 0, "not verified"), (10, 0, "lost"), (0, 0, "not verified"), (6, 10, "not verified")],
)  # fmt: skip
def test_held_out_images_decide_where_labels_are_lacking(before, after, status):
    sides = ([found(CAT, DOG)] * dogs + [found(CAT)] * (20 - dogs) for dogs in (before, after))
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
