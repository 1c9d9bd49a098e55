"""The teacher: the starting model as it was before its new classes were added, and the cache of its detections."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from dino_extend.checkpoint.architecture import read_architecture
from dino_extend.checkpoint.detector import teacher_detector
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.detections import Detections
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.predict import predict_each
from dino_extend.spec import Spec


class DetectionCache:
    """Detections keyed by image and teacher settings. Runs that share a cache run the teacher once per image."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Hashable, Path], Detections] = {}

    def get(self, settings: Hashable, image: Path) -> Detections | None:
        return self._entries.get((settings, image))

    def put(self, settings: Hashable, image: Path, found: Detections) -> None:
        self._entries[settings, image] = found


@dataclass(frozen=True)
class Teacher:
    checkpoint: Checkpoint | None  # without one, nothing is ever detected
    spec: Spec
    preprocessing: Preprocessing
    device: torch.device
    workers: int = 0
    cache: DetectionCache = field(default_factory=DetectionCache)

    def detect(self, paths: Sequence[Path], count: int, min_score: float, progress: str) -> list[Detections]:
        """Each image's top `count` detections. The ranks share the work, so all must call this together.

        An unreadable image gets no detections. Training reports it later.
        """
        checkpoint = self.checkpoint
        if checkpoint is None or not paths:
            return [Detections.empty()] * len(paths)
        architecture = read_architecture(checkpoint, self.spec.model)
        settings = repr((checkpoint.trained_fingerprint, architecture, self.preprocessing, count, min_score))

        def run(share: Sequence[Path]) -> list[Detections]:
            model, batch_size = teacher_detector(checkpoint, self.spec.model), self.spec.dataset.batch_size
            results = predict_each(
                model.to(self.device),
                share,
                self.preprocessing,
                count=count,
                batch_size=batch_size,
                workers=self.workers,
                progress=progress,
            )
            return [Detections.empty() if isinstance(one, DinoExtendError) else one.above(min_score) for one in results]

        known = {path: found for path in paths if (found := self.cache.get(settings, path)) is not None}
        if missing := [path for path in paths if path not in known]:
            for path, found in zip(missing, map_across_ranks(run, missing), strict=True):
                self.cache.put(settings, path, found)
                known[path] = found
        return [known[path] for path in paths]
