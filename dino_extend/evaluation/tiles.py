"""Tiled inference for small objects: where an image is cut, and how its tiles' detections become one list."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from dino_extend.core.detections import Detections

Window = tuple[int, int, int, int]  # left, top, right, bottom in the image's pixels

MATCH_IOU = 0.5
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

    def windows(self, width: int, height: int) -> list[Window]:
        """The whole image, for objects that no tile holds, and then the tiles, if it is larger than one."""
        columns, rows = self._spans(width, self.size[0]), self._spans(height, self.size[1])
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
        is_large = (found[0].boxes[:, 2:] - found[0].boxes[:, :2] > self.overlap * np.array(self.size)).any(1)
        views = [_View(whole, found[0][is_large], np.zeros((is_large.sum(), 4), bool))]
        views += [_tile_view(index, each, tiles, whole) for index, each in enumerate(found[1:])]
        return _joined(views)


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


def _joined(views: Sequence[_View]) -> Detections:
    """An object has at most one detection from each view, so neighbours in a crowd stay apart."""
    found, cut = Detections.join([view.found for view in views]), np.concatenate([view.cut for view in views])
    owners = [index for index, view in enumerate(views) for _ in range(len(view.found))]
    objects = [{owner: member} for member, owner in enumerate(owners)]  # of each detection: its object's, by view
    for _, first, second in sorted(_matches(views), reverse=True):
        if objects[first].keys().isdisjoint(objects[second]):
            both = objects[first] | objects[second]
            for member in both.values():
                objects[member] = both
    boxes, kept = found.boxes.copy(), np.ones(len(found), bool)
    for members in {tuple(each.values()) for each in objects if len(each) > 1}:
        best, *others = ranked = sorted(members, key=lambda member: -found.scores[member])
        boxes[best], kept[others] = _whole_box(found.boxes[ranked], cut[ranked]), False
    merged = replace(found, boxes=boxes)[kept]
    return merged[np.argsort(-merged.scores, kind="stable")]


def _whole_box(boxes: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """Each side from the best of these (N, 4) boxes that is not cut there, or else the outermost."""
    outermost = (boxes * _OUTWARD).max(0) * _OUTWARD
    return np.where(cut.all(0), outermost, boxes[cut.argmin(0), range(4)])
