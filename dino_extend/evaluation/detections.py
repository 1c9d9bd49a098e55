"""What a model found in one picture."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Detections:
    """Best first."""

    boxes: np.ndarray  # (K, 4) float32 left, top, right, bottom in the original's pixels
    scores: np.ndarray  # (K,) float32
    rows: np.ndarray  # (K,) int64

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.rows[chosen])

    def entries(self) -> Iterator[tuple[list[float], float, int]]:
        """Each (box, score, row) as plain numbers."""
        return zip(self.boxes.tolist(), self.scores.tolist(), self.rows.tolist(), strict=True)

    def above(self, threshold: float | np.ndarray) -> "Detections":
        """Those that score at least `threshold`: one number, or one per detection."""
        return self[self.scores >= threshold]

    def of_rows(self, rows: Sequence[int]) -> "Detections":
        return self[np.isin(self.rows, rows)]

    def renumbered(self, new_rows: Mapping[int, int]) -> "Detections":
        """In the rows of another model, without those that `new_rows` gives no place."""
        kept = self.of_rows(list(new_rows))
        return replace(kept, rows=np.array([new_rows[row] for row in kept.rows], dtype=np.int64))


def coco_boxes(boxes: np.ndarray) -> list[list[float]]:
    """Corners as COCO's left, top, width, height."""
    corners = boxes.astype(np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()
