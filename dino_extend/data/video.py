"""Reading and writing videos with PyAV, and caching a video's frames as images."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.files import atomic_write, write_json
from dino_extend.core.memory import reading
from dino_extend.data.bit_depth import to_bytes

DEFAULT_RATE = 25  # FFmpeg's own, for a stream that states none
TIME_BASE = Fraction(1, 60_000)  # holds the usual frame rates exactly, NTSC's too
BT601 = 6  # FFmpeg's number for the matrix that it converts RGB with

CACHE_VERSION = 1
CACHED_PER_SECOND = 2  # closer frames show nothing new


class Frame(NamedTuple):
    number: int  # from 0, among all the video's frames
    time: float  # seconds from the first frame
    image: Image.Image  # upright, in RGB


class Video:
    """A file's main video stream. Raises unless its first frame can be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as stream:
            self.rate = Fraction(stream.average_rate or stream.guessed_rate or DEFAULT_RATE)  # frames a second
            seconds = (stream.container.duration or 0) / require("av").time_base
            self.stated_length: int | None = stream.frames or round(seconds * self.rate) or None  # in frames
        next(self.frames())

    def count_frames(self) -> int:
        """Reads the whole file, but decodes nothing."""
        with self._opened() as stream:
            return sum(packet.size > 0 for packet in stream.container.demux(stream))

    def frames(self, stride: int = 1) -> Iterator[Frame]:
        """Every `stride`th frame, from the first."""
        start = None
        for number, frame in enumerate(self._decoded()):
            time = float(number / self.rate) if frame.time is None else frame.time  # a raw stream has no timestamps
            start = time if start is None else start
            if number % stride == 0:
                yield Frame(number, time - start, _as_image(frame).rotate(frame.rotation, expand=True))
        if start is None:
            raise DinoExtendError(f"{self.path} has no frame that can be decoded. Replace or remove it.")

    def _decoded(self) -> Iterator[Any]:
        """Cameras drop packets, so a damaged one does not end the video."""
        damaged = 0
        with self._opened() as stream:
            for packet in stream.container.demux(stream):
                try:
                    yield from packet.decode()
                except require("av").InvalidDataError:
                    damaged += 1
        if damaged:
            warn(f"{self.path} is damaged: {damaged} of its frames cannot be decoded, and are left out.")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        av = require("av")
        try:
            # By its whole path, since FFmpeg would take `cam:1.mp4` for a URL.
            with reading(self.path, "Free some memory."), av.open(str(self.path.absolute())) as container:
                if not container.streams.video:
                    raise DinoExtendError(f"{self.path} has no video stream. Replace or remove it.")
                yield container.streams.best("video") or container.streams.video[0]
        except (av.FFmpegError, OSError) as error:
            raise DinoExtendError(
                f"Cannot read the video {self.path}: {error.strerror or error}. Check the path, or replace the file."
            ) from error


def _as_image(frame: Any) -> Image.Image:
    """FFmpeg would keep only the upper 8 bits of a thermal camera's frame."""
    if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
        return Image.fromarray(to_bytes(frame.to_ndarray(format="gray16le"))).convert("RGB")
    return frame.to_image()


@contextmanager
def write_video(path: Path, rate: Fraction) -> Iterator[Callable[[Image.Image, float], None]]:
    """Gives a function that adds an RGB image, at a time in seconds, to an MP4 file. The write is atomic."""
    av, last_tick = require("av"), -1

    def add(image: Image.Image, time: float) -> None:
        nonlocal last_tick
        image = ImageOps.expand(image, (0, 0, image.width % 2, image.height % 2))  # 4:2:0 needs even sides
        if last_tick < 0:  # PyAV scales later frames to this size
            stream.width, stream.height = image.size
        frame = av.VideoFrame.from_image(image)
        last_tick = max(last_tick + 1, round(time / TIME_BASE))  # a recording's clock can stall or jump back
        frame.pts, frame.time_base = last_tick, TIME_BASE
        container.mux(stream.encode(frame))

    try:
        with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
            codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
            stream = container.add_stream(codec, rate.limit_denominator(1001), {"preset": "veryfast", "crf": "20"})
            stream.pix_fmt, stream.codec_context.time_base, stream.codec_context.colorspace = (
                "yuv420p",
                TIME_BASE,
                BT601,
            )
            yield add
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise DinoExtendError(f"Cannot encode {path}: {error.strerror}. Try a video with smaller frames.") from error


def cached_frames(path: Path, limit: int, cache: Path) -> list[Path]:
    """At most `limit` evenly spaced frames as JPEG files, which are written once for a video's content."""
    key = f"{_content_hash(path)[:16]}_{limit}"
    index = cache.absolute() / f"frames_v{CACHE_VERSION}" / key / "frames.json"
    with suppress(OSError, ValueError):  # absent or damaged, and made again either way
        files = [index.with_name(name) for name in json.loads(index.read_bytes())]
        if all(file.is_file() for file in files):
            return files
    video, files = Video(path), []
    stride = max(1, math.ceil(video.count_frames() / limit), round(video.rate / CACHED_PER_SECOND))
    notice(f"One frame in {stride} of {path} is being written to {index.parent}.")
    for _, frame in zip(range(limit), video.frames(stride), strict=False):
        files.append(index.with_name(f"{key}_{frame.number:06}.jpg"))  # the release's runs knew images by name
        with atomic_write(files[-1]) as file:
            frame.image.save(file, "JPEG", quality=95)
    write_json(index, [file.name for file in files])
    return files


def _content_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DinoExtendError(f"Cannot read the video {path}: {error.strerror}. Check the path.") from error
