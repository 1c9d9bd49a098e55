import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from dino_extend.core.errors import DinoExtendError
from dino_extend.data import images
from dino_extend.data.images import list_images, open_image, probe_image
from tests.datasets import SIZE, write_image


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("grey.jpg", "L", 100, (100, 100, 100)),
        ("cmyk.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("alpha.png", "RGBA", (10, 20, 30, 128), (10, 20, 30)),
        ("grey_alpha.png", "LA", (100, 255), (100, 100, 100)),
        ("deep.png", "I;16", 100 * 257, (100, 100, 100)),
        ("deep.pgm", "I;16", 100 * 257, (100, 100, 100)),
        ("deep.tif", "I;16", 100 * 257, (100, 100, 100)),
    ],
)
def test_every_mode_opens_as_rgb(tmp_path, name, mode, colour, expected):
    Image.new(mode, SIZE, colour).save(tmp_path / name)
    image = open_image(tmp_path / name)
    assert image.mode == "RGB"
    assert image.getpixel((5, 5)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_the_header_gives_the_upright_size(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = write_image(tmp_path / f"a{suffix}", exif=exif)
    assert probe_image(path)[0] == open_image(path).size == (SIZE[::-1] if orientation > 4 else SIZE)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_turns_the_pixels_as_pillow_does(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = write_image(tmp_path / name, exif=exif)
    with Image.open(path) as stored:
        assert np.array_equal(open_image(path), ImageOps.exif_transpose(stored))


def test_an_odd_exif_tag_does_not_stop_the_rotation(tmp_path):
    orientation, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert open_image(write_image(tmp_path / "a.jpg", exif=exif)).size == SIZE[::-1]


@pytest.mark.parametrize("read", [open_image, probe_image])
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("kept", [0, 10, 2000])
def test_a_truncated_image_is_named(tmp_path, read, name, kept):
    path = write_image(tmp_path / name)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DinoExtendError, match=name):
        read(path)


def test_data_after_a_jpeg_is_no_damage(tmp_path):
    path = write_image(tmp_path / "motion.jpg")
    path.write_bytes(path.read_bytes() + b"a phone's video")
    assert probe_image(path)[0] == SIZE


def test_an_image_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(DinoExtendError, match="more than 1,000 pixels"):
        open_image(write_image(tmp_path / "a.png"))


def test_listing_takes_files_and_folders_but_nothing_hidden(tmp_path):
    wanted = [write_image(tmp_path / "set" / name) for name in ("a.JPG", "deeper/b.png")]
    for name in ("._a.jpg", "notes.txt", "Thumbs.db"):
        (tmp_path / "set" / name).touch()
    write_image(tmp_path / "set" / ".cache" / "c.jpg")
    single = write_image(tmp_path / "z.jpg")
    assert list_images([single, str(tmp_path / "set")]) == [single, *wanted]
    with pytest.raises(DinoExtendError, match="nowhere does not exist"):
        list_images([tmp_path / "nowhere"])


def test_listing_follows_linked_folders_once(tmp_path):
    own = write_image(tmp_path / "set" / "a.jpg")
    write_image(tmp_path / "disk" / "b.jpg")
    (tmp_path / "set" / "more").symlink_to(tmp_path / "disk")
    (tmp_path / "disk" / "back").symlink_to(tmp_path / "set")
    assert list_images([tmp_path / "set"]) == [own, tmp_path / "set" / "more" / "b.jpg"]
