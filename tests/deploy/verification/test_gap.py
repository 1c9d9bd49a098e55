import pytest

from dino_extend.deploy.verification.gap import Cause, ClassGap, Gap, Trial, blame


@pytest.mark.parametrize(
    ("boxes", "ap", "compared", "agreeing", "passes"),
    [
        (100, 0.495, 100, 95, True),
        (100, 0.485, 100, 100, False),
        (100, 0.515, 100, 100, False),
        (100, 0.5, 100, 94, False),
        (5, 0.47, 5, 4, True),
        (5, 0.45, 5, 5, False),
        (5, 0.5, 5, 3, False),
    ],
)
def test_the_limits_of_one_point(boxes, ap, compared, agreeing, passes):
    assert ClassGap("cat", boxes, 0.5, ap, compared, agreeing).within(1) is passes


@pytest.mark.parametrize(
    ("ap", "agreeing", "passes"), [(0.46, 75, True), (0.9, 100, True), (0.44, 100, False), (0.5, 74, False)]
)
def test_a_rough_gap_counts_only_losses_and_allows_five_times_as_much(ap, agreeing, passes):
    assert ClassGap("cat", 100, 0.5, ap, 100, agreeing, rough=True).within(1) is passes


@pytest.mark.parametrize(
    ("size", "stretch", "blamed"),
    [
        ((-4, 98), (+3, 70), ["size"]),
        ((+3, 70), (-4, 98), ["stretch"]),
        ((-6, 100), (-0.1, 76), ["size"]),
        ((-12, 90), (-6, 70), ["size", "stretch"]),
        ((-3, 90), (-4, 90), ["stretch", "size"]),
        ((+1, 99), (+1, 60), ["stretch"]),
    ],
)
def test_the_blame_follows_the_table(size, stretch, blamed):
    """Each factor has its change in AP, and how many of 100 detections are still found."""
    trials = [
        Trial(
            Cause("preprocessing", factor, "", ""),
            Gap([ClassGap("cat", 100, 0.5, 0.5 + change / 100, 100, found, rough=True)], []),
        )
        for factor, (change, found) in {"size": size, "stretch": stretch}.items()
    ]
    assert [cause.factor for cause in blame(trials, 1, at_least_one=True)] == blamed
