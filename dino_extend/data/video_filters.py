"""From decoded frames to what a player shows, with FFmpeg's filters."""

import math
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby
from typing import Any

from PIL import Image

from dino_extend.core.errors import require
from dino_extend.data.bit_depth import to_bytes

Filter = tuple[str, str | None]  # its name and its arguments

# Colour tags, by their numbers in ITU-T H.273.
UNSPECIFIED, BT2020 = 2, 9
HDR_TRANSFERS = (16, 18)  # PQ and HLG
KNOWN_MATRICES = (0, 1, 4, 5, 6, 7, BT2020)  # those that the scale filter converts
# HDR's reference white becomes white. The perceptual intent would make it mid-grey, to leave room for highlights.
_TO_SDR = ":out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
_TURNS: dict[int, list[Filter]] = {  # by degrees clockwise
    0: [],
    90: [("transpose", "clock")],
    180: [("hflip", None), ("vflip", None)],
    270: [("transpose", "cclock")],
}


def with_usable_colors(frame: Any) -> Any:
    """Cameras write reserved values into the colour tags, which players ignore and the filters refuse."""
    if frame.color_trc not in HDR_TRANSFERS:
        frame.color_trc = frame.color_primaries = UNSPECIFIED
    elif frame.color_primaries in (0, UNSPECIFIED, 3):
        frame.color_primaries = BT2020
    if frame.colorspace not in KNOWN_MATRICES:
        frame.colorspace = BT2020 if frame.color_trc in HDR_TRANSFERS else UNSPECIFIED
    return frame


def deinterlaced(frames: Iterable[Any]) -> Iterator[Any]:
    """One frame for each, at its time. The filter looks at a frame's neighbours, so it needs them all."""
    for (is_interlaced, *_), run in groupby(frames, lambda frame: (frame.interlaced_frame, *_format(frame))):
        if is_interlaced:
            yield from _filtered(run, [("bwdif", "mode=send_frame")])
        else:
            yield from run


def _filtered(frames: Iterator[Any], filters: list[Filter]) -> Iterator[Any]:
    first = next(frames)
    graph = _graph(first, filters)
    for frame in chain([first], frames, [None]):  # None flushes the graph
        graph.push(frame)
        while True:
            try:
                yield graph.pull()
            except (BlockingIOError, EOFError):
                break


class Display:
    """Turns one video's frames into RGB images: with square pixels, in SDR, and as the display matrix says."""

    def __init__(self, pixel_aspect: Fraction) -> None:
        self.pixel_aspect = pixel_aspect
        self._format: tuple = ()
        self._graph: Any = None

    def image(self, frame: Any) -> Image.Image:
        # FFmpeg would keep only the upper 8 bits of a thermal camera's frame.
        is_deep = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
        if _format(frame) != self._format:  # kept between frames, as HDR's lookup table takes seconds to build
            width = max(1, round(frame.width * self.pixel_aspect))
            colors = _TO_SDR if frame.color_trc in HDR_TRANSFERS and not is_deep else ""
            scale = ("scale", f"w={width}:h={frame.height}:flags=bilinear{colors}")
            filters = [scale, ("format", "gray16le" if is_deep else "rgb24"), *_orientation(frame)]
            self._format, self._graph = _format(frame), _graph(frame, filters)
        self._graph.push(frame)
        shown = self._graph.pull()
        if is_deep:
            return Image.fromarray(to_bytes(shown.to_ndarray(format="gray16le"))).convert("RGB")
        return shown.to_image()


def _format(frame: Any) -> tuple:
    """What a filter graph is built for. Recordings that were joined can change it half-way."""
    colors = frame.colorspace, frame.color_range, frame.color_trc
    return frame.width, frame.height, frame.format.name, frame.rotation, *colors


def _orientation(frame: Any) -> list[Filter]:
    """The display matrix as a mirror and then a turn. PyAV's `rotation` cannot tell a mirror from a half turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))  # (x, y) is shown at (a x + c y, b x + d y)
    is_mirrored = a * d < b * c
    degrees = round(math.degrees(math.atan2(-b, -a) if is_mirrored else math.atan2(b, a))) % 360
    angle = math.radians(degrees)
    turn = _TURNS.get(degrees, [("rotate", f"{angle}:ow=rotw({angle}):oh=roth({angle})")])
    return [("hflip", None), *turn] if is_mirrored else turn


def _graph(frame: Any, filters: list[Filter]) -> Any:
    graph = require("av").filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base=str(frame.time_base),
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    graph.link_nodes(source, *(graph.add(*each) for each in filters), graph.add("buffersink")).configure()
    return graph
