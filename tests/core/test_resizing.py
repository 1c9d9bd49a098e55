import numpy as np
import pytest
import torch
from PIL import Image

from dino_extend.core.resizing import resized

IMAGES = torch.rand(2, 3, 37, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore")  # the tracer's, for sizes that become constants
@pytest.mark.parametrize("size", [(32, 18), (21, 11), (100, 50), (90, 20), (64, 30), (1, 1)])
def test_the_eager_and_the_traced_form_are_pillows_bilinear_filter(size):
    planes = [Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in IMAGES.flatten(0, 1).numpy()]
    expected = torch.from_numpy(np.stack(planes)).unflatten(0, (2, 3))
    traced = torch.jit.trace(lambda images: resized(images, size), IMAGES[:1], check_trace=False)
    assert "upsample" not in str(traced.graph)
    for found in (resized(IMAGES, size), traced(IMAGES)):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_the_same_size_changes_nothing_and_the_number_type_stays():
    assert resized(IMAGES, (64, 37)) is IMAGES
    assert resized(IMAGES.half(), (32, 18)).dtype == torch.float16
