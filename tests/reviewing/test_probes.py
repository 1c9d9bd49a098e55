"""On made-up features, in which a box's descriptor says what is in it."""

from types import SimpleNamespace

import pytest
import torch
from torchvision.ops import box_convert

from dino_extend.models.add_ons.accurate.encoders import Features
from dino_extend.reviewing import probes
from dino_extend.reviewing.probes import Probes
from dino_extend.reviewing.selection import describe
from dino_extend.reviewing.suspects import find_suspects
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, image_set, noise_image

COUNT = 20
WIDTH = 3 + 3 * COUNT
ENCODERS = SimpleNamespace(num_boxes=3, text_width=1, descriptor_width=WIDTH, patch_width=2, norm=torch.nn.LayerNorm(1))


def features(number, kinds=(1, 1, 1)):
    """A cat, a dog and a wall. Each box also has a dimension of its own, by which a probe can learn any label."""
    boxes = box_convert(torch.tensor([LEFT, MIDDLE, RIGHT]) / torch.tensor([96, 64] * 2), "xyxy", "cxcywh")
    descriptors = torch.zeros(3, WIDTH)
    descriptors[:, :3], descriptors[:, 3 + 3 * number : 6 + 3 * number] = (
        4 * torch.tensor(kinds).diag(),
        8 * torch.eye(3),
    )
    return Features(boxes[None], torch.tensor([[[0, -3.0]] * 3]), descriptors[None], torch.empty(0), torch.empty(0))


def probes_of(folder, changed):
    paths = [noise_image(folder / f"{chr(97 + number)}.png", seed=number) for number in range(COUNT)]
    images = image_set([changed.get(number, [(0, LEFT), (1, MIDDLE)]) for number in range(COUNT)], 2, paths)
    return Probes(ENCODERS, lambda path: features(paths.index(path)), torch.ones(2, 1), images)


@pytest.mark.parametrize("fitted", [COUNT, 12])
def test_wrong_labels_are_found_although_a_probe_could_learn_them_by_heart(tmp_path, monkeypatch, fitted):
    monkeypatch.setattr(probes, "MAX_FITTED", fitted)
    own = probes_of(tmp_path, {3: [(0, LEFT)], 8: [(1, LEFT), (1, MIDDLE)]})
    suspects = find_suspects(own.images, own.out_of_fold()[0])
    assert {(one.kind, one.image, one.proposal.class_id) for one in suspects[:2]} == {
        ("missing", 3, 1),
        ("misnamed", 8, 0),
    }


def test_a_rare_class_keeps_its_images_among_those_that_are_fitted(monkeypatch):
    monkeypatch.setattr(probes, "MAX_FITTED", 6)
    images = image_set([[(0, LEFT)]] * 50 + [[(1, LEFT)]] * 2 + [[]] * 2, 2)
    assert probes._fitted_sample(images)[2:] == [50, 51, 52, 53]


def test_an_image_of_faint_objects_is_doubted_more_than_one_of_clear_objects(tmp_path):
    add_on = probes_of(tmp_path, {}).fit(range(COUNT - 1))
    clear, faint = (describe(add_on, features(COUNT - 1, kinds), {}) for kinds in ((1, 1, 1), (0.2, 0.2, 1)))
    assert faint.doubt > 2 * clear.doubt
