"""Reading and writing videos with PyAV, and caching a video's frames as images."""

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.files import atomic_write, write_json
from dino_extend.core.memory import reading
from dino_extend.data.video_filters import Display, deinterlaced, with_usable_colors

DEFAULT_RATE = 25  # FFmpeg's own, for a stream that states none
TIME_BASE = Fraction(1, 60_000)  # holds the usual frame rates exactly, NTSC's too
BT601 = 6  # FFmpeg's number for the matrix that it converts RGB with
MICROSECOND = Fraction(1, 1_000_000)
MAX_PIXEL_ASPECT = 8  # cameras stay under 3, and a damaged header must not ask for gigabytes
LONGEST_GAP = 10  # seconds. In a transport stream, FFmpeg's own tools take a longer one for a jump of the clock
END_TOLERANCE = 0.1  # seconds by which an intact file may fall short of its stated duration, as sound is padded
TRANSPORT_PACKET_SIZES = (188, 192, 204)  # bytes

CACHE_VERSION = 2
CACHED_PER_SECOND = 2  # closer frames show nothing new


class Frame(NamedTuple):
    number: int  # from 0, among all the video's frames
    time: float  # seconds from the first frame
    image: Image.Image  # as a player shows it, in RGB


class Video:
    """A file's main video stream. Raises unless its first frame can be decoded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None  # what is wrong with the file, once `frames` has reached its end
        with self._opened() as stream:
            self.rate = _frame_rate(stream)  # frames a second
            seconds = (stream.container.duration or 0) / require("av").time_base
            self.stated_length: int | None = stream.frames or round(seconds * self.rate) or None  # in frames
            self.pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
            if not 1 / MAX_PIXEL_ASPECT <= self.pixel_aspect <= MAX_PIXEL_ASPECT:
                warn(f"{path} states a pixel aspect ratio of {self.pixel_aspect}, which is implausible and ignored.")
                self.pixel_aspect = Fraction(1)
            if next(self._decoded(stream), None) is None:
                raise DinoExtendError(f"{path} has no frame that can be decoded. Replace or remove it.")

    def count_frames(self) -> int:
        """Reads the whole file, but decodes nothing."""
        with self._opened() as stream:
            return sum(packet.stream is stream for packet in _packets(stream.container))

    def frames(self, stride: int = 1) -> Iterator[Frame]:
        """Every `stride`th frame, from the first. A damaged file gives the frames that it has, and then a warning."""
        with self._opened() as stream:
            display = Display(self.pixel_aspect)
            frames = map(with_usable_colors, _retimed(self._decoded(stream), stream))
            for number, frame in enumerate(deinterlaced(frames)):
                if number % stride == 0:
                    yield Frame(number, frame.time, display.image(frame))
        _warn_of_damage(self.path, self.damage)

    def _decoded(self, stream: Any) -> Iterator[Any]:
        """Cameras drop packets, so a damaged one does not end the video."""
        av, lost, flawed, end = require("av"), 0, 0, 0.0
        for packet in chain(_packets(stream.container), [None]):  # None flushes the decoder
            if packet is not None:
                end = max(end, _end_of(packet))  # of every stream, as the sound may outlast the last frame
                if packet.stream is not stream:
                    continue
            try:
                frames = stream.decode(packet)
            except MemoryError:
                raise
            except av.FFmpegError:
                lost += 1
                continue
            flawed += sum(frame.is_corrupt for frame in frames)
            yield from frames
        if missing := _missing_end(stream, end):
            self.damage = f"cut short: {missing}"
        elif lost:
            self.damage = f"damaged: {lost} of its frames cannot be decoded, and are left out"
        elif flawed:
            self.damage = f"damaged or cut short: {flawed} of its frames are incomplete"

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        av = require("av")
        try:
            with (
                reading(self.path, "Free some memory."),
                # By its whole path, since FFmpeg would take `cam:1.mp4` for a URL. Tags need not be UTF-8.
                av.open(str(self.path.absolute()), metadata_errors="replace") as container,
            ):
                if not container.streams.video:
                    raise DinoExtendError(f"{self.path} has no video stream. Replace or remove it.")
                yield container.streams.best("video") or container.streams.video[0]
        except (av.InvalidDataError, av.EOFError) as error:
            raise DinoExtendError(
                f"Cannot read the video {self.path}: it is cut short, damaged or not a video. Replace or remove it."
            ) from error
        except (av.FFmpegError, OSError) as error:
            raise DinoExtendError(
                f"Cannot read the video {self.path}: {error.strerror or error}. Check the path, or replace the file."
            ) from error


def _frame_rate(stream: Any) -> Fraction:
    is_raw = _has_flag(stream, "no_timestamps")  # FFmpeg gives such a stream its default as the average
    stated = stream.codec_context.framerate if is_raw else None
    return Fraction(stated or stream.average_rate or stream.guessed_rate or DEFAULT_RATE)


def _has_flag(stream: Any, name: str) -> bool:
    return bool(stream.container.format.flags & require("av").format.Flags[name].value)


def _packets(container: Any) -> Iterator[Any]:
    """Those of all streams that hold data, as far as the file makes sense."""
    with suppress(require("av").InvalidDataError):
        yield from (packet for packet in container.demux() if packet.size)


def _end_of(packet: Any) -> float:
    """In seconds."""
    return float((max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)) * (packet.time_base or 0))


def _missing_end(stream: Any, end: float) -> str | None:
    """How the file falls short of what its header states, if it does. Its packets last until `end` seconds."""
    container = stream.container
    if container.format.name == "avi":  # FFmpeg shortens the duration to fit the file, but keeps the count
        stated = float(stream.frames * stream.time_base)
    elif _has_flag(stream, "ts_discont") or _has_flag(stream, "no_timestamps"):  # their duration is a guess
        stated = 0.0
    else:
        stated = (container.duration or 0) / require("av").time_base
    if end < stated - END_TOLERANCE - 1 / _frame_rate(stream):  # the last frame may state no duration
        return f"it ends after {end:.1f} of its {stated:.1f} seconds"
    if container.format.name == "mpegts" and all(container.size % size for size in TRANSPORT_PACKET_SIZES):
        return "it ends within a packet"
    if any(entry.pos + entry.size > container.size for entry in stream.index_entries):
        return "its last frames are missing"
    return None


def _retimed(frames: Iterable[Any], stream: Any) -> Iterator[Any]:
    """On a clock that starts at 0 and always rises: where the file's stalls or jumps, a player shows the next frame."""
    period, longest_gap = 1 / _frame_rate(stream), LONGEST_GAP if _has_flag(stream, "ts_discont") else math.inf
    time, offset, previous = -period, Fraction(0), None
    for frame in frames:
        due = time + period
        ticks = frame.dts if stream.container.format.name == "avi" else frame.pts  # AVI stores only the decoding order
        if ticks is not None:  # a raw stream has no timestamps
            stamp = ticks * stream.time_base
            if previous is None or not 0 <= stamp - previous <= longest_gap:
                offset = due - stamp
            previous = stamp
            if stamp + offset > time:
                due = stamp + offset
        time = due
        frame.time_base, frame.pts = MICROSECOND, round(time / MICROSECOND)
        yield frame


def _warn_of_damage(path: Path, damage: str | None) -> None:
    if damage:
        warn(f"{path} is {damage}. If there is an intact copy, use that.")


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
        last_tick = max(last_tick + 1, round(time / TIME_BASE))  # the encoder needs times that rise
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
    with suppress(OSError, ValueError, LookupError, TypeError):  # absent or damaged, and made again either way
        stored = json.loads(index.read_bytes())
        files = [index.with_name(name) for name in stored["checksums"]]
        if _checksums(files) == stored["checksums"]:
            _warn_of_damage(path, stored["damage"])
            return files
    video, files = Video(path), []
    stride = max(1, math.ceil(video.count_frames() / limit), round(video.rate / CACHED_PER_SECOND))
    notice(f"One frame in {stride} of {path} is being written to {index.parent}.")
    for frame in video.frames(stride):  # to the end, where any damage is reported
        if len(files) < limit:
            files.append(index.with_name(f"{key}_{frame.number:06}.jpg"))  # the release's runs knew images by name
            with atomic_write(files[-1]) as file:
                frame.image.save(file, "JPEG", quality=95)
    write_json(index, {"checksums": _checksums(files), "damage": video.damage})
    return files


def _checksums(files: Iterable[Path]) -> dict[str, int]:
    return {file.name: zlib.crc32(file.read_bytes()) for file in files}


def _content_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DinoExtendError(f"Cannot read the video {path}: {error.strerror}. Check the path.") from error
