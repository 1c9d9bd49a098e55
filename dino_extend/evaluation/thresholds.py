"""The score at which to keep a class's detections."""

import numpy as np
from scipy.special import expit, logit

from dino_extend.evaluation.matching import Matches

# Fewer say little: one box would put the threshold at its own score.
MIN_BOXES, MIN_IMAGES = 10, 3
MIN_F1 = 0.2  # below this no threshold works, and a low one would flood every image
NEAR_BEST = 0.97  # of the best F1
STEP = 0.05
_LOGITS = np.arange(-140, 141) * STEP


def suggested_threshold(matches: Matches, min_boxes: int = MIN_BOXES) -> float | None:
    """The middle of the scores whose F1 at IoU 0.5 is near the best, which holds better than the best itself."""
    counted, boxes = ~matches.ignored[0], len(matches.box_owners)
    scores, hits = matches.scores[counted], matches.hits[0, counted]
    if boxes < min_boxes or len(set(matches.box_owners.tolist())) < MIN_IMAGES:
        return None
    kept = np.searchsorted(-scores, -expit(_LOGITS), side="right")
    f1 = 2 * np.append(0, hits.cumsum())[kept] / (kept + boxes)
    if f1.max() < MIN_F1:
        return None
    good = _LOGITS[f1 >= NEAR_BEST * f1.max()]
    return float(expit(good[len(good) // 2]))


def shift_to_half(threshold: float) -> float:
    """What to add to a class's logits so that this suggested threshold becomes 0.5."""
    return -round(float(logit(threshold)) / STEP) * STEP
