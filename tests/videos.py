"""Small videos, written and read with PyAV itself."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def make_video(path, images, milliseconds=None, rotation=0, mirrored=False, options=None, **codec_settings):
    """Lossless but for the colour space, and at 10 frames a second unless each frame's time is given."""
    av = pytest.importorskip("av")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"crf": "0", "preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = *images[0].size, "yuv444p"
        stream.codec_context.time_base = Fraction(1, 1000)
        for name, value in codec_settings.items():
            setattr(stream.codec_context, name, value)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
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


def noise_video(path, count=40, codec="libx264", sound_seconds=0):
    """At 30 frames a second, with B-frames if the codec has them. An MP4 file has its header first."""
    av, noise = pytest.importorskip("av"), np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    options = {"movflags": "faststart"} if Path(path).suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 30, width=64, height=48)
        sound = container.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(noise, 3 * number, 1))))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
    return Path(path)


def cut_short(path, share=0.6):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[: int(len(data) * share)])
    return Path(path)
