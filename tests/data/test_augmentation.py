from random import Random

import pytest
import torch
from PIL import Image

from dino_extend.core.batch import Labels
from dino_extend.data.augmentation import augment, leave_plain
from dino_extend.spec import AugmentationSpec

RECIPE = AugmentationSpec(
    scales=[96, 128],
    train_random_resize=[150],
    train_random_crop_min=60,
    train_random_crop_max=140,
    random_resize_max_size=160,
)
BOX = (20, 30, 70, 60)


def painted_image():
    image = Image.new("RGB", (200, 120))
    image.paste("white", BOX)
    flags = {"is_pseudo": torch.tensor([True]), "ignored": torch.tensor([True])}
    return image, Labels(torch.tensor([BOX]).float(), torch.tensor([2]), torch.tensor([0.7]), **flags)


def augmented(own, shared, recipe=RECIPE):
    return augment(*painted_image(), recipe, Random(own), Random(shared))


def test_boxes_follow_the_image():
    kept = 0
    for seed in range(100):
        image, labels = augmented(seed, -seed - 1000)
        assert max(image.size) <= 161 and min(image.size) <= 128
        painted = image.point(lambda value: 255 * (value > 127)).getbbox()
        if painted:
            kept += 1
            assert labels.boxes[0].tolist() == pytest.approx(painted, abs=2)
            assert (labels.class_ids.item(), labels.ignored.item()) == (2, True)
        else:
            assert ((labels.boxes[:, 2:] - labels.boxes[:, :2]).amin(1) < 2).all()
    assert 60 < kept < 100


def test_images_of_one_size_stay_so_within_a_batch():
    sizes = [{augmented(own, shared)[0].size for own in range(4)} for shared in range(12)]
    assert all(len(batch) == 1 for batch in sizes)
    assert len(set().union(*sizes)) > 3


def test_an_image_smaller_than_the_crop_is_used_whole():
    recipe = RECIPE.model_copy(update={"train_random_crop_min": 500, "train_random_crop_max": 600})
    assert all(len(augmented(seed, seed, recipe=recipe)[1].class_ids) == 1 for seed in range(10))


def test_fixed_random_crop_caps_both_sides():
    recipe = RECIPE.model_copy(update={"fixed_random_crop": 48})
    assert {augmented(seed, seed, recipe=recipe)[0].size for seed in range(5)} == {(48, 48)}


@pytest.mark.parametrize(("in_use", "expected"), [((100, 60), (100, 60)), ((1333, 800), (160, 96))])
def test_a_plain_image_is_as_in_use_but_within_the_recipes_largest_size(in_use, expected):
    image, labels = leave_plain(*painted_image(), RECIPE, Random(0), in_use)
    assert image.size == expected
    assert labels.boxes[0].tolist() == pytest.approx([side * expected[0] / 200 for side in BOX])


def test_fixed_random_crop_caps_a_plain_image_too():
    recipe = RECIPE.model_copy(update={"fixed_random_crop": 48})
    assert leave_plain(*painted_image(), recipe, Random(0), (100, 60))[0].size == (48, 48)
