from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageOps

from dino_extend.data.video import Video
from tests.videos import make_video

av = pytest.importorskip("av")


def marked(size=(64, 32)):
    image = Image.new("RGB", size)
    image.paste("white", (0, 0, 16, 8))
    return image


def encoded(path, codec, frames, options=None, **settings):
    with av.open(str(path), "w") as container:
        size = {"width": frames[0].width, "height": frames[0].height}
        stream = container.add_stream(codec, 25, options, pix_fmt=frames[0].format.name, **size, **settings)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_frame_is_turned_and_mirrored_as_the_file_asks(tmp_path, rotation, mirrored):
    (frame,) = Video(make_video(tmp_path / "a.mp4", [marked()], rotation=rotation, mirrored=mirrored)).frames()
    turned = marked().rotate(rotation, expand=True)
    np.testing.assert_allclose(frame.image, np.array(ImageOps.mirror(turned) if mirrored else turned, int), atol=3)


def test_any_other_angle_loses_no_corner(tmp_path):
    (frame,) = Video(make_video(tmp_path / "a.mp4", [marked()], rotation=30)).frames()
    expected = marked().rotate(30, expand=True)
    assert frame.image.size == pytest.approx(expected.size, abs=2)
    assert frame.image.point(lambda value: value > 128).getbbox() == pytest.approx(expected.getbbox(), abs=2)


@pytest.mark.parametrize(
    ("aspect", "rotation", "size"),
    [("2", 0, (128, 32)), ("3/4", 0, (48, 32)), ("2", 90, (32, 128)), ("99", 0, (64, 32))],
)
def test_pixels_become_square(tmp_path, aspect, rotation, size):
    path = make_video(tmp_path / "a.mp4", [marked()], rotation=rotation, sample_aspect_ratio=Fraction(aspect))
    assert [frame.image.size for frame in Video(path).frames()] == [size]


@pytest.mark.parametrize("tag", ["transfer_characteristics", "colour_primaries", "matrix_coefficients"])
def test_a_reserved_colour_tag_is_ignored(tmp_path, tag):
    path = make_video(tmp_path / "a.mkv", [marked()])
    with av.open(str(path)) as source, (tmp_path / "a.h264").open("wb") as copy:
        stream = source.streams.video[0]
        retag = av.BitStreamFilterContext(f"h264_mp4toannexb,h264_metadata={tag}=3", stream)
        copy.writelines(bytes(each) for packet in source.demux() for each in retag.filter(packet))
    (frame,) = Video(tmp_path / "a.h264").frames()
    np.testing.assert_allclose(frame.image, np.array(marked(), int), atol=3)


def test_a_size_may_change_half_way(tmp_path):
    sizes = [(64, 32), (32, 48)]
    parts = [make_video(tmp_path / "part.ts", [marked(size)] * 2).read_bytes() for size in sizes]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert [frame.image.size for frame in Video(tmp_path / "a.ts").frames(stride=2)] == sizes


@pytest.mark.slow
@pytest.mark.parametrize(("transfer", "white", "grey"), [(16, 0.58, 0.38), (18, 0.75, 0.38)], ids=["PQ", "HLG"])
def test_hdr_has_the_white_and_grey_of_sdr(tmp_path, transfer, white, grey):
    planes = np.full((3, 32, 64), 512, np.uint16)
    planes[0, :, :32], planes[0, :, 32:] = 64 + 876 * white, 64 + 876 * grey
    frame = av.VideoFrame(64, 32, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(values.tobytes())
    path = encoded(tmp_path / "a.mkv", "ffv1", [frame], color_trc=transfer, color_primaries=9, colorspace=9)
    (shown,) = Video(path).frames()
    assert min(shown.image.getpixel((8, 8))) > 245
    assert shown.image.getpixel((56, 8)) == pytest.approx((112,) * 3, abs=15)


def test_interlaced_frames_lose_their_combs_and_keep_their_times(tmp_path):
    frames = []
    for number in range(5):
        pixels = np.zeros((48, 128, 3), np.uint8)
        for field in (0, 1):
            left = 10 * (2 * number + field)
            pixels[1 - field :: 2, left : left + 16] = 255
        frames.append(av.VideoFrame.from_ndarray(pixels).reformat(format="yuv422p"))
    path = encoded(tmp_path / "a.mp4", "libx264", frames, {"x264-params": "bff=1", "crf": "5"})
    shown = list(Video(path).frames(stride=2))
    assert [frame.time for frame in shown] == pytest.approx([0, 0.08, 0.16])
    assert shown[1].image.point(lambda value: value > 128).getbbox() == (40, 0, 56, 48)
