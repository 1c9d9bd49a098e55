import numpy as np

from dino_extend.reviewing.selection import Candidate, choose


def candidate(doubt, degrees):
    return Candidate(doubt, np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]))


def test_empty_scenes_and_look_alikes_are_passed_over():
    pool = [candidate(0, 30 * at) for at in range(3, 9)] + [candidate(4, 0)] * 9 + [candidate(1, 30), candidate(3, 60)]
    assert [pool[at].doubt for at in choose(pool, 3)] == [4, 3, 1]


def test_the_sample_is_spread_over_the_pool_and_is_the_same_each_time():
    pool = [Candidate(1 + at, one) for at, one in enumerate(np.eye(100))]
    chosen = choose(pool, 20)
    assert chosen == choose(pool, 20) == sorted(set(chosen), reverse=True)
    assert len(chosen) == 20 and 5 <= sum(at < 50 for at in chosen) <= 15


def test_look_alikes_make_up_the_number_and_none_is_chosen_twice():
    chosen = choose([candidate(0, 0), candidate(0, 0), candidate(0, 90)], 5)
    assert sorted(chosen) == [0, 1, 2] and chosen[-1] != 2
