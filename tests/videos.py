"""Small videos, written and read with PyAV itself."""

from fractions import Fraction
from pathlib import Path

import pytest
from PIL import Image


def make_video(path, images, milliseconds=None, rotation=0):
    """Lossless but for the colour space, and at 10 frames a second unless each frame's time is given."""
    av = pytest.importorskip("av")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "0", "preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = *images[0].size, "yuv444p"
        stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for image, time in zip(images, milliseconds or range(0, 100 * len(images), 100), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def grey_video(path, count, size=(64, 48), first=0):
    """Frame n has the grey level `first` + 4 n."""
    return make_video(path, [Image.new("RGB", size, (first + 4 * number,) * 3) for number in range(count)])


def read_video(path):
    """Each frame's time and image, as stored."""
    with pytest.importorskip("av").open(str(path)) as container:
        return [(frame.time, frame.to_image()) for frame in container.decode(video=0)]
