import pytest
import torch

from dino_extend.core.batch import PaddedBoxes
from dino_extend.models.add_ons.running_prototypes import CLUSTERS, RunningPrototypes

BOX = torch.tensor([[0.25, 0.5, 0.5, 1 / 3]])  # the left half of the middle row
OBJECT = PaddedBoxes(BOX, *map(torch.tensor, ([0], [1.0], [False], [True])))
LOOKS = torch.eye(3)


def level(inside, around=LOOKS[2]):
    result = around[None, :, None, None].repeat(1, 1, 3, 4)
    result[0, :, 1, :2] = inside[:, None]
    return result


def shown(*looks):
    prototypes = RunningPrototypes(2, 3)
    for look in looks:
        prototypes.learn([level(look)], OBJECT)
    return prototypes


def loss_of(prototypes, *features):
    return prototypes([level(*features)], BOX[None])[0, 0].tolist()


def test_only_a_box_that_is_unlike_the_objects_of_its_class_loses_score():
    assert loss_of(shown(LOOKS[0]), LOOKS[0]) == [0, 0]
    assert loss_of(shown(LOOKS[0]), LOOKS[1]) == [pytest.approx(180, abs=1e-3), 0]  # the second has had no object


def test_new_surroundings_and_a_slightly_different_look_cost_nothing():
    assert loss_of(shown(LOOKS[0]), 5 * LOOKS[0] + LOOKS[1], LOOKS[1]) == [0, 0]


def test_a_class_of_two_looks_keeps_both():
    prototypes = shown(*LOOKS[[0, 0, 1, 1]])
    torch.testing.assert_close(prototypes.means[0], LOOKS[[0, 0, 1, 1]], atol=1e-4, rtol=0)
    assert [loss_of(prototypes, look)[0] < 1e-3 for look in LOOKS] == [True, True, False]


def test_a_rare_look_gets_a_prototype_of_its_own():
    prototypes = shown(*LOOKS[[0, 1, *[0] * 20]])
    assert [loss_of(prototypes, look)[0] == 0 for look in LOOKS] == [True, True, False]


def test_a_map_with_small_values_counts_as_much_as_one_with_large_values():
    prototypes = RunningPrototypes(1, 6)
    prototypes.learn([100 * level(LOOKS[0]), level(LOOKS[0])], OBJECT)
    first, second = (prototypes([100 * level(LOOKS[one]), level(LOOKS[1 - one])], BOX[None]).item() for one in range(2))
    assert first == pytest.approx(second, rel=1e-3) and first > 20


def test_the_loss_is_told_what_a_look_without_a_prototype_will_lose():
    prototypes = shown(*LOOKS[[0] * CLUSTERS + [0] * 20])
    lost = prototypes.learn([level(-LOOKS[0] + LOOKS[1])], OBJECT)
    assert lost.tolist() == loss_of(prototypes, -LOOKS[0] + LOOKS[1])[:1] and lost > 20
