from types import SimpleNamespace

import numpy as np
import pytest

from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.identity import sample_of
from dino_extend.models.add_ons.config import AddOnConfig, DenseConfig
from dino_extend.reviewing.subject import Subject


def digests(count):
    return [f"{number:08x}" for number in np.random.default_rng(0).integers(2**32, size=count)]


def unseen(name, images, trained_on, parts, held=False):
    add_on = AddOnConfig("dog", DenseConfig(), (1,), Preprocessing(), trained_on=sample_of(trained_on))
    subject = Subject(None, SimpleNamespace(metadata=Metadata(("cat", "dog"), add_ons=(add_on,))), None)
    return subject.unseen([name], images, np.array(parts), np.broadcast_to(held, len(images))).tolist()


def test_an_add_on_knows_its_images_whatever_the_splits_say():
    images = digests(4)
    assert unseen("dog", images, images[1:3], [0, 0, 1, 1], [False, False, True, True]) == [True, False, False, True]


def test_a_base_has_only_the_splits_to_go_by():
    assert unseen("cat", digests(2), [], [0, 1], [False, True]) == [False, True]


@pytest.mark.parametrize("held", [False, True])
def test_past_the_size_of_its_sample_no_training_image_passes_for_unseen(held):
    images = digests(1200)
    assert unseen("dog", images, images[:1000], [0] * 1000 + [1] * 200, held) == [False] * 1000 + [True] * 200
    assert not any(unseen("dog", images, images[:1000], [0] * 1200, held)[:1000])
