import numpy as np
import pytest
from PIL import Image

from dino_extend.data.images import open_image
from tests.datasets import BOX, CORNERS, coco, found, load, named_boxes, write_coco

ONLY_UPRIGHT, ONLY_STORED = [5, 70, 20, 28], [70, 5, 28, 20]  # the images are stored as 100 x 80


def load_rotated(tmp_path, *images):
    """Each image is an orientation and a box or None, which is white in the stored pixels."""
    contents = coco(["Cat"], [[("Cat", box)] if box else [] for _, box in images])
    (tmp_path / "images").mkdir()
    for entry, (orientation, box) in zip(contents["images"], images, strict=True):
        image, exif, (left, top, width, height) = Image.new("L", (100, 80)), Image.Exif(), box or BOX
        image.paste(255, (left, top, left + width, top + height))
        exif[274] = orientation
        image.save(tmp_path / "images" / entry["file_name"], exif=exif, quality=100)
    return load(write_coco(tmp_path, contents))


def test_one_box_that_fits_only_the_upright_image_settles_the_source(tmp_path):
    source, findings = load_rotated(tmp_path, (6, ONLY_UPRIGHT), (8, BOX))
    assert [corners for _, _, corners in named_boxes(source)] == [[5, 70, 25, 98], CORNERS]
    assert "2 images" in found(findings, "note")["exif_size"] and not findings.at("error")


def test_boxes_drawn_on_the_stored_pixels_turn_with_every_orientation(tmp_path):
    source, findings = load_rotated(tmp_path, (6, ONLY_STORED), *((orientation, BOX) for orientation in range(1, 9)))
    objects = [Image.fromarray(np.asarray(open_image(path))[..., 0] > 127).getbbox() for path in source.files.paths]
    assert [tuple(corners) for _, _, corners in named_boxes(source)] == objects
    assert "rotated with the image" in found(findings, "note")["exif_size"] and not findings.at("error")


@pytest.mark.parametrize("others", [[], [(6, ONLY_UPRIGHT), (6, ONLY_STORED)]])
def test_a_box_that_fits_either_way_stays_an_error(tmp_path, others):
    _, findings = load_rotated(tmp_path, (6, BOX), (6, None), *others)
    error = found(findings, "error")["size_mismatch"]
    assert "1 image with" in error and "p1.jpg" in error and "EXIF" in error
