import numpy as np
import torch
from PIL import Image

from dino_extend.core.batch import Labels, Sample, collate
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.drawing import Kind, draw_detections, unpack
from tests.evaluation.scenes import found

CLASSES = ["BG", "Käfer"]


def test_a_box_gets_its_colour_and_width_on_a_copy():
    image = Image.new("RGB", (100, 100))
    drawn = draw_detections(image, found((1, (20, 40, 80, 90), 0.9)), CLASSES, colors={1: "red"}, outline_width=2)
    assert [drawn.getpixel((x, 70)) for x in range(19, 23)] == [(0, 0, 0), (255, 0, 0), (255, 0, 0), (0, 0, 0)]
    assert image.getbbox() is None


def test_background_is_not_drawn():
    assert draw_detections(Image.new("RGB", (50, 50)), found((0, (5, 5, 40, 40), 0.9)), CLASSES).getbbox() is None


def test_the_label_of_an_empty_box_in_a_corner_stays_in_the_image():
    def painted(box):
        drawn = draw_detections(Image.new("RGB", (200, 100)), found((1, box, 0.9)), CLASSES)
        return np.asarray(drawn).any(axis=2).sum()

    assert painted((200, 0, 200, 0)) > 0.9 * painted((50, 50, 50, 50)) > 0


def test_a_pseudo_label_that_scores_1_is_not_drawn_as_ground_truth():
    is_pseudo, ignored = torch.tensor([[True, False, True, False], [True, True, False, False]])
    labels = Labels(torch.full((4, 4), 0.5), torch.ones(4, dtype=torch.long), torch.ones(4), is_pseudo, ignored)
    batch = collate([Sample(torch.zeros(3, 8, 8), labels, torch.ones(2, dtype=torch.bool), "a.png")])
    (sample,) = unpack(batch, Preprocessing())
    assert [mark.kind for mark in sample.marks] == [Kind.UNCERTAIN, Kind.CROWD, Kind.MODEL_LABELLED, Kind.REAL]
