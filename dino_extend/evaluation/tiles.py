"""Tiled inference for small objects: where an image is cut, and how its tiles' detections become one list."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.images import ImageOrPath, UnreadableImageError, probe_image

Window = tuple[int, int, int, int]  # left, top, right, bottom in the image's pixels

MAX_TILES = 2500  # of one image
MATCH_IOU = 0.5
PIECE_INSIDE = 0.8  # the least share of a piece's area that lies in its object's box
PIECE_SIDE = 0.4  # of a tile's side: pieces tend to be longer, and the objects that tiles are for shorter
SURE_SCORE = 0.6  # from this score, a large object displaces even pieces that score more
EDGE = 0.01  # of a tile's side: a box that ends this near to its edge may go on beyond it
_OUTWARD = np.array([-1, -1, 1, 1])


class _View(NamedTuple):
    window: np.ndarray  # (4,)
    found: Detections  # in the image's pixels
    cut: np.ndarray  # (K, 4) bool: the sides at which the window ends, and the object may not


@dataclass(frozen=True)
class Tiling:
    size: tuple[int, int]  # width and height, in the image's pixels
    overlap: float  # the least share of a side that neighbours have in common

    def check(self, images: Sequence[ImageOrPath]) -> None:
        """Raises if any would have too many tiles, before time is spent on the others."""
        for image in images:
            with suppress(UnreadableImageError):  # which is reported in its turn
                if isinstance(image, Path):
                    self.windows(*probe_image(image)[0], name=image)
                else:
                    self.windows(*image.size)

    def windows(self, width: int, height: int, name: object = "An image") -> list[Window]:
        """The whole image, for objects that no tile holds, and then the tiles, if it is larger than one."""
        columns, rows = self._spans(width, self.size[0]), self._spans(height, self.size[1])
        if (count := len(columns) * len(rows)) > MAX_TILES:
            raise DinoExtendError(
                f"{name} ({width} x {height}) would have {count:,} tiles of {self.size[0]} x {self.size[1]} at an "
                f"overlap of {self.overlap:g}, but the limit is {MAX_TILES:,}. Raise tile_size, or lower tile_overlap."
            )
        tiles = [(left, top, right, bottom) for top, bottom in rows for left, right in columns]
        return tiles if len(tiles) == 1 else [(0, 0, width, height), *tiles]

    def _spans(self, length: int, side: int) -> list[tuple[int, int]]:
        side = min(side, length)
        steps = math.ceil((length - side) / max(1, side * (1 - self.overlap)))
        return [
            (start, start + side) for start in np.linspace(0, length - side, steps + 1).round().astype(int).tolist()
        ]

    def merge(self, windows: Sequence[Window], found: Sequence[Detections]) -> Detections:
        """Each window's detections, in its own pixels, as the image's. An object seen in several becomes one box."""
        if len(windows) == 1:
            return found[0]
        whole, tiles = np.array(windows[0]), np.array(windows[1:])
        # The shrunken image adds only false positives among objects so small that some tile is sure to hold them.
        is_large = (_sides(found[0].boxes) > self.overlap * np.array(self.size)).any(1)
        views = [_View(whole, found[0][is_large], np.zeros((is_large.sum(), 4), bool))]
        views += [_tile_view(index, each, tiles, whole) for index, each in enumerate(found[1:])]
        return _joined(views, np.array(self.size))


def _tile_view(index: int, found: Detections, tiles: np.ndarray, whole: np.ndarray) -> _View:
    """Without the fragments of objects that another tile shows more of."""
    found = replace(found, boxes=found.boxes + np.tile(tiles[index, :2], 2).astype(np.float32))
    margins = EDGE * np.tile(tiles[:, 2:] - tiles[:, :2], 2)
    gaps = (tiles - found.boxes[:, None]) * _OUTWARD  # (K, tiles, 4) from a box's sides out to a tile's
    cut = (gaps < margins) & (tiles != whole)
    cuts = cut.sum(2)
    kept = ~((gaps > -margins).all(2) & (cuts < cuts[:, index, None])).any(1)
    return _View(tiles[index], found[kept], cut[kept, index])


def _matches(views: Sequence[_View]) -> Iterator[tuple[float, int, int]]:
    """Pairs of detections, numbered through all the views, that agree in the area that both their windows show."""
    starts = np.cumsum([0, *(len(view.found) for view in views)])
    windows = np.array([view.window for view in views])
    for first, view in enumerate(views):
        lows, highs = np.maximum(view.window[:2], windows[:, :2]), np.minimum(view.window[2:], windows[:, 2:])
        for second in np.flatnonzero((lows < highs).all(1)[:first]).tolist():
            a, b, bounds = view.found, views[second].found, (np.tile(lows[second], 2), np.tile(highs[second], 2))
            iou = box_iou(*(torch.from_numpy(each.boxes.clip(*bounds)) for each in (a, b))).numpy()
            i, j = np.nonzero((iou > MATCH_IOU) & (a.labels[:, None] == b.labels))
            strengths = iou[i, j] * np.minimum(a.scores[i], b.scores[j])
            yield from zip(strengths.tolist(), (starts[first] + i).tolist(), (starts[second] + j).tolist(), strict=True)


def _objects(views: Sequence[_View]) -> set[tuple[int, ...]]:
    """The detections that several views have of one object. Each gives at most one, so a crowd stays apart."""
    owners = [index for index, view in enumerate(views) for _ in range(len(view.found))]
    objects = [{owner: member} for member, owner in enumerate(owners)]  # of each detection: its object's, by view
    for _, first, second in sorted(_matches(views), reverse=True):
        if objects[first].keys().isdisjoint(objects[second]):
            both = objects[first] | objects[second]
            for member in both.values():
                objects[member] = both
    return {tuple(each.values()) for each in objects if len(each) > 1}


def _joined(views: Sequence[_View], tile_size: np.ndarray) -> Detections:
    """The first view is the whole image."""
    found, cut = Detections.join([view.found for view in views]), np.concatenate([view.cut for view in views])
    in_image = np.arange(len(found)) < len(views[0].found)
    exceeds_tile = in_image & (_sides(found.boxes) > tile_size).any(1)
    boxes, kept = found.boxes.copy(), np.ones(len(found), bool)
    seen_in_image, seen_uncut = in_image.copy(), cut.sum(1) == 0
    for members in _objects(views):
        best, *others = ranked = sorted(members, key=lambda member: -found.scores[member])
        credible = [member for member in ranked if found.scores[member] >= found.scores[best] / 2]
        seen_in_image[best], seen_uncut[best] = seen_in_image[credible].any(), seen_uncut[credible].any()
        # A tile that lies within an object makes up the sides that it cannot see.
        whole = next((member for member in credible if exceeds_tile[member]), None)
        boxes[best] = _whole_box(found.boxes[ranked], cut[ranked]) if whole is None else found.boxes[whole]
        kept[others] = False
    merged = replace(found, boxes=boxes)
    kept &= seen_in_image | ~_are_pieces(merged, seen_uncut, found[exceeds_tile], tile_size)
    return merged[kept][np.argsort(-merged.scores[kept], kind="stable")]


def _whole_box(boxes: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """The best of these (N, 4) boxes, with each cut side moved out: to the best that is not cut, or the outermost."""
    outward = boxes * _OUTWARD
    sides = np.where(cut.all(0), outward.max(0), outward[cut.argmin(0), range(4)])
    return np.maximum(sides, outward[0]) * _OUTWARD  # a side that moved in could pass the opposite one


def _are_pieces(found: Detections, seen_uncut: np.ndarray, large: Detections, tile_size: np.ndarray) -> np.ndarray:
    """Which lie in a `large` object, and show two of three signs: its class, a long side, and no tile that holds them.

    One sign is not enough, as a small object may stand in front of a large one.
    """
    sides, pieces = _sides(found.boxes), np.zeros(len(found), bool)
    signs = (sides > PIECE_SIDE * tile_size).any(1).astype(int) + ~seen_uncut
    for box, score, label in large.entries():
        inside = _sides(found.boxes.clip(box[:2] * 2, box[2:] * 2)).prod(1) > PIECE_INSIDE * sides.prod(1)
        pieces |= inside & (signs + (found.labels == label) >= 2) & (found.scores.clip(max=SURE_SCORE) <= score)
    return pieces


def _sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2]
