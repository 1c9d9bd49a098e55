"""Images of more than 8 bits, from files, arrays, Datasets and videos."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from dino_extend import load
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.arrays import as_images
from dino_extend.data.bit_depth import to_bytes
from dino_extend.data.images import open_image, probe_image
from dino_extend.data.user_dataset import UserDataset, write_source
from dino_extend.data.video import Video
from dino_extend.toy import DETECTOR
from tests.datasets import coco, found, one_box_each, prepare, write_coco

RAMP = np.tile(np.linspace(0, 1, 100), (80, 1))
LEVELS = (255 * RAMP).round()
DEEP = {
    "12bit.png": (4095 * RAMP).round().astype(np.uint16),
    "thermal.png": (50000 + 700 * RAMP).round().astype(np.uint16),
    "thermal.tif": (50000 + 700 * RAMP).round().astype(">u2"),
    "full.png": (65535 * RAMP).round().astype(np.uint16),
    "signed.tif": (2000 * RAMP - 1000).round().astype(np.int32),
    "unit.tif": RAMP.astype(np.float32),
    "kelvin.tif": (290 + 15 * RAMP).astype(np.float32),
    "radiance.tif": (1e-7 * RAMP).astype(np.float32),
}


def assert_is_ramp(image):
    assert image.mode == "RGB"
    assert abs(np.asarray(image) - LEVELS[..., None]).max() <= 1


@pytest.mark.parametrize("name", DEEP)
def test_a_file_its_array_and_its_pillow_image_fill_the_8_bits(tmp_path, name):
    pixels = DEEP[name]
    Image.fromarray(pixels).save(tmp_path / name)
    with Image.open(tmp_path / name) as opened:
        forms = [opened, pixels, pixels[..., None], torch.tensor(pixels.astype(np.float32))[None]]
        for image in (open_image(tmp_path / name), *as_images(forms)):
            assert_is_ramp(image)


@pytest.mark.parametrize("mark", [np.nan, -np.inf, -9999, 0, 3e38])
def test_missing_values_do_not_flatten_the_rest(mark):
    pixels = DEEP["kelvin.tif"].copy()
    pixels[:30] = mark
    assert np.ptp(to_bytes(pixels)[30:]) >= 165
    assert set(to_bytes(pixels)[:30].flat) == {255 if mark > 0 else 0}


def test_an_image_that_had_8_bits_gets_them_back_however_dull():
    dull = (100 + 9 * RAMP).astype(np.uint8)
    for widened in (dull.astype(np.uint16) * 257, dull.astype(np.float32) / 255):
        assert np.array_equal(to_bytes(widened), dull)
    assert np.array_equal(np.asarray(as_images(dull.astype(np.int64))[0])[..., 0], dull)


def test_an_image_that_fills_half_its_range_keeps_its_brightness():
    assert to_bytes((0.2 + 0.6 * RAMP).astype(np.float32))[0, [0, -1]].tolist() == [51, 204]


def write_colour_png(path, grey):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in grey)
    header = struct.pack(">IIBBBBB", *grey.shape[::-1], 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


@pytest.mark.parametrize("read", [open_image, probe_image])
def test_16_bit_colour_is_refused_only_if_it_would_be_flat(tmp_path, read):
    assert_is_ramp(open_image(write_colour_png(tmp_path / "full.png", DEEP["full.png"])))
    with pytest.raises(DinoExtendError, match=r"narrow.png is in 16-bit colour.* 16 of 256 levels"):
        read(write_colour_png(tmp_path / "narrow.png", DEEP["12bit.png"]))


def test_a_flat_colour_array_is_warned_of_and_a_deep_one_refused(capsys):
    colour = DEEP["12bit.png"][..., None].repeat(3, 2)
    as_images((colour // 256).astype(np.float32) / 255)
    assert not capsys.readouterr().err
    as_images(colour / 65535)
    assert "nearly flat in 8 bits" in capsys.readouterr().err
    with pytest.raises(DinoExtendError, match="uint16 has values from 0 to 4095"):
        as_images(colour)


@pytest.mark.parametrize("name", ["thermal.png", "signed.tif", "kelvin.tif"])
def test_a_dataset_of_deep_grey_is_scaled(tmp_path, name):
    write_source(UserDataset([(DEEP[name], None)], ["BG"]), tmp_path)
    assert_is_ramp(open_image(next(tmp_path.glob("*.png"))))


def test_a_dataset_of_flat_colour_is_refused(tmp_path):
    with pytest.raises(DinoExtendError, match="nearly flat in 8 bits"):
        write_source(UserDataset([(DEEP["12bit.png"][..., None].repeat(3, 2), None)], ["BG"]), tmp_path)


def test_a_16_bit_grey_video_is_scaled(tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "thermal.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.width, stream.height, stream.pix_fmt = 100, 80, "gray16le"
        container.mux(stream.encode(av.VideoFrame.from_ndarray(DEEP["thermal.png"], format="gray16le")))
        container.mux(stream.encode())
    assert_is_ramp(next(Video(tmp_path / "thermal.mkv").frames()).image)


def test_validation_states_the_rule(tmp_path):
    contents = coco(["Person"], one_box_each("Person"))
    contents["images"][0]["file_name"] = "kelvin.tif"
    source = write_coco(tmp_path, contents, images=False)
    Image.fromarray(DEEP["kelvin.tif"]).save(tmp_path / "images" / "kelvin.tif")
    note = found(prepare(None, source, model={"backbone": "resnet_50"}).report, "note")["deep_images"]
    assert "from its own darkest value to its brightest" in note and "kelvin.tif has floats" in note


@pytest.mark.parametrize("rule", ["usual_or_own_range", "divided_by_257"])
def test_checkpoints_store_their_rule(rule):
    stored = Metadata(("BG",), preprocessing=Preprocessing(deep_pixels=rule)).to_stored()
    assert Metadata.from_stored(stored, "a.pth").preprocessing.deep_pixels == rule


def test_the_demos_detector_scales_an_image_by_its_own_range():
    assert load(DETECTOR).preprocessing.deep_pixels == "usual_or_own_range"


@pytest.mark.parametrize("name", ["12bit.png", "float.tif", "thermal.png"])
def test_the_ball_of_the_shared_images_stands_out(shared, name):
    assert np.ptp(np.asarray(open_image(shared / "inputs/deep-grey-images/images" / name))) >= 128
