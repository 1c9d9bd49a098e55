import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dino_extend.data.dataset import BatchPlanner

SIZES = np.array([[100, 50], [50, 100]] * 8)


def plans(planner, epoch):
    planner.set_epoch(epoch)
    return list(planner)


@given(st.integers(1, 16), st.integers(1, 5), st.integers(1, 4))
def test_ranks_get_as_many_batches_and_together_every_image(count, batch_size, ranks):
    planners = [BatchPlanner(SIZES[:count], batch_size, 0, ranks, rank) for rank in range(ranks)]
    dealt = [list(planner) for planner in planners]
    assert {len(own) for own in dealt} == {len(planners[0])}
    seen = [index for own in dealt for plan in own for index in plan.indices]
    assert set(seen) == set(range(count)) and len(seen) <= count + (ranks - 1) * batch_size


def test_batches_are_of_one_shape_and_change_with_the_epoch():
    planner = BatchPlanner(SIZES, 4, seed=0)
    assert all(len({index % 2 for index in plan.indices}) == 1 for plan in plans(planner, 0))
    assert plans(planner, 0) == plans(planner, 0) != plans(planner, 1)


def test_a_resumed_epoch_begins_with_the_batches_that_were_left():
    unbroken, resumed = BatchPlanner(SIZES, 4, seed=0), BatchPlanner(SIZES, 4, seed=0)
    resumed.start_at(epoch=2, batches_done=1)
    assert list(resumed)[:3] == plans(unbroken, 2)[1:]
    assert plans(resumed, 3) == plans(unbroken, 3)
