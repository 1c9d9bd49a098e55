import numpy as np

from dino_extend.reviewing.selection import Candidate, choose


def candidate(doubt, degrees):
    return Candidate(doubt, np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]))


def test_the_most_doubtful_comes_first_and_its_look_alike_last():
    assert choose([candidate(4, 1), candidate(5, 0), candidate(1, 90), candidate(3, 60)], 3) == [1, 3, 2]


def test_without_any_doubt_unlike_images_are_chosen_and_none_twice():
    assert choose([candidate(0, 0), candidate(0, 0), candidate(0, 90)], 5) == [0, 2, 1]
