"""From images or a video to predictions: what `predict` and `inference` have in common."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dino_extend.core.classes import is_background, require_class
from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import with_progress
from dino_extend.data.images import ImageOrPath, probe_image
from dino_extend.data.video import Video
from dino_extend.evaluation.predict import predict_each
from dino_extend.evaluation.prediction import Prediction
from dino_extend.models.protocol import Predictor


def class_thresholds(
    classes: Sequence[str], by_name: Mapping[str, float], default: float, only: Sequence[str] = ()
) -> np.ndarray:
    """By class id. No score reaches that of a background class, or of one that `only` leaves out."""
    thresholds = np.full(len(classes), default, dtype=np.float32)
    for name, threshold in by_name.items():
        thresholds[require_class(classes, str(name))] = threshold
    thresholds[[is_background(name) for name in classes]] = np.inf
    if only:
        thresholds[~np.isin(range(len(classes)), [require_class(classes, name) for name in only])] = np.inf
    return thresholds


@dataclass(frozen=True)
class Runner:
    model: Predictor
    preprocessing: Preprocessing
    thresholds: np.ndarray  # by class id
    options: Mapping[str, Any]  # for `predict_each`

    def on_images(
        self, images: Sequence[ImageOrPath], progress: str | None = None
    ) -> Iterator[Prediction | DinoExtendError]:
        """An unreadable image gives its error."""
        results = predict_each(self.model, images, self.preprocessing, progress=progress, **self.options)
        for image, result in zip(images, results, strict=True):
            yield result if isinstance(result, DinoExtendError) else self._prediction(result, image)

    def on_video(self, video: Video, stride: int) -> Iterator[Prediction]:
        """Holds one batch of frames at a time."""
        total = video.stated_length and math.ceil(video.stated_length / stride)
        frames = iter(with_progress(video.frames(stride), f"Detecting in {video.path.name}", total))
        options = {**self.options, "workers": 0}
        while batch := list(islice(frames, options["batch_size"])):
            results = predict_each(self.model, [frame.image for frame in batch], self.preprocessing, **options)
            for frame, found in zip(batch, results, strict=True):
                assert isinstance(found, Detections)
                yield self._prediction(found, frame.image, frame.number, frame.time)

    def _prediction(
        self, found: Detections, image: ImageOrPath, frame: int | None = None, time: float | None = None
    ) -> Prediction:
        kept = found.above(self.thresholds[found.labels])
        size = probe_image(image)[0] if isinstance(image, Path) else image.size
        return Prediction(kept.boxes, kept.scores, kept.labels, self.model.classes, size, image, frame, time)
