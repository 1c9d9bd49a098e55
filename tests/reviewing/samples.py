"""The contents of a review, from detections that are written out by hand."""

import numpy as np

from dino_extend.data.identity import file_digest
from dino_extend.evaluation.mistakes import find_mistakes
from dino_extend.reviewing.contents import Contents, ToLabel
from dino_extend.reviewing.pool import PoolImage
from dino_extend.reviewing.suspects import find_suspects


def contents_of(images, detections, classes, pool):
    """`pool` has the proposals by path."""
    halves = np.full(len(classes), 0.5)
    to_label = [ToLabel(PoolImage(path, file_digest(path)), (96, 64), 1.0, found) for path, found in pool.items()]
    mistakes, digests = find_mistakes(images, detections, classes, halves), list(map(file_digest, images.paths()))
    suspects = find_suspects(images, detections)
    return Contents("m.pth", classes, images, digests, mistakes, "", suspects, to_label, len(pool), "m.pth", halves)
