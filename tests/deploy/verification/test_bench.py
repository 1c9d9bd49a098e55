import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert, masks_to_boxes

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.verification.bench import Pipeline

PLAIN = Preprocessing((0, 0, 0), (1, 1, 1), stretch_to=(100, 100))


@pytest.mark.parametrize(("padding", "top"), [("corner", 10), ("centre", 35), (None, 20)])
def test_a_box_on_the_canvas_returns_to_its_place_in_the_image(padding, top):
    image = Image.new("RGB", (200, 100))
    image.paste("red", (40, 20, 120, 60))
    pipeline = Pipeline(PLAIN, bgr=True, padding=padding)
    corners = masks_to_boxes(pipeline(image)[2:] > 0.5) + torch.tensor([0, 0, 1, 1])
    assert corners[0, 1] == top
    restored = pipeline.without_padding(box_convert(corners / 100, "xyxy", "cxcywh"), image.size)
    assert restored[0].tolist() == pytest.approx([0.4, 0.4, 0.4, 0.4])


@pytest.mark.parametrize("antialias", [True, False])
def test_with_no_fault_it_is_the_preprocessing_of_training(antialias):
    image, preprocessing = (
        Image.effect_mandelbrot((90, 70), (-2, -1, 1, 1), 9).convert("RGB"),
        Preprocessing(short_side=48, antialias=antialias),
    )
    assert torch.equal(Pipeline(preprocessing)(image), preprocessing(image))
