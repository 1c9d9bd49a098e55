"""The teacher: the starting model as it was before its new classes were added. Its detections are cached."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from dino_extend.checkpoint.detector import architecture_of, teacher_detector
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.detections import Detections
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.predict import predict_each
from dino_extend.models import Detector
from dino_extend.models.architecture import BranchDepth
from dino_extend.retention.cache import SAMPLE_SIDE, FeatureCache
from dino_extend.retention.disk_cache import Cache, content_key
from dino_extend.spec import Spec

SECOND_VIEW_SCALE = 0.9


class SecondView(Preprocessing):
    """Mirrored and a little smaller. Real objects are still detected in it, and most false positives are not."""

    def resize(self, image: Image.Image) -> Image.Image:
        size = [max(1, round(side * SECOND_VIEW_SCALE)) for side in self.input_size(*image.size)]
        return ImageOps.mirror(image).resize(size, Image.Resampling.BILINEAR)


@dataclass(frozen=True)
class Teacher:
    checkpoint: Checkpoint | None  # without one, nothing is ever detected
    spec: Spec
    preprocessing: Preprocessing
    device: torch.device
    cache: Cache
    workers: int = 0
    precision: str = "fp32"  # training's. Detections are always computed in fp32

    @cached_property
    def key(self) -> str:
        """Names the weights and the settings that decide its outputs."""
        assert self.checkpoint is not None
        parts = [self.checkpoint.fingerprint, architecture_of(self.checkpoint, self.spec.model)]
        if self.checkpoint.metadata.backbone:  # its code is not in the file, so only its outputs show a change
            image = torch.randn(3, SAMPLE_SIDE, SAMPLE_SIDE, generator=torch.Generator().manual_seed(0))
            with torch.no_grad():
                maps = teacher_detector(self.checkpoint, self.spec.model).frozen_features(image, "encoder")
            parts += [f"{level.abs().mean():.3g} {level.std():.3g}" for level in maps]
        return content_key(*parts)

    def load(self) -> Detector:
        """A frozen copy of the model, on the device."""
        assert self.checkpoint is not None
        return teacher_detector(self.checkpoint, self.spec.model).requires_grad_(False).to(self.device)

    def features(self, detector: Detector, depth: BranchDepth) -> FeatureCache:
        """For a `detector` whose frozen part is the teacher's."""
        return FeatureCache(detector, depth, self.key, self.cache, self.precision)

    def detect(self, paths: Sequence[Path], count: int, min_score: float, progress: str) -> list[Detections]:
        """Each image's top `count` detections. The ranks share the work, so all must call this together.

        An unreadable image gets no detections. Training reports it later.
        """
        if self.checkpoint is None or not paths:
            return [Detections.empty()] * len(paths)
        return map_across_ranks(lambda share: self._detect(share, count, min_score, progress), paths)

    def detect_again(
        self, paths: Sequence[Path], widths: Sequence[int], count: int, min_score: float
    ) -> list[Detections]:
        """As `detect`, in a `SecondView`. The boxes are mirrored back, for which each image's width is needed."""
        teacher = replace(self, preprocessing=SecondView(*astuple(self.preprocessing)))
        mirrored = teacher.detect(paths, count, min_score, "Confirming the old classes")
        return [
            replace(
                found, boxes=(found.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]).astype(np.float32)
            )
            for found, width in zip(mirrored, widths, strict=True)
        ]

    def _detect(self, paths: Sequence[Path], count: int, min_score: float, progress: str) -> list[Detections]:
        settings = (self.key, self.preprocessing, self.device.type, count, min_score)
        keys = [content_key(settings, _contents(path)) for path in paths]
        known = {key: _from_entry(entry) for key in keys if (entry := self.cache.get("detections", key))}
        if missing := {key: path for key, path in zip(keys, paths, strict=True) if key not in known}:
            results = predict_each(
                self.load(),
                list(missing.values()),
                self.preprocessing,
                count=count,
                batch_size=self.spec.dataset.batch_size,
                workers=self.workers,
                progress=progress,
            )
            for key, result in zip(missing, results, strict=True):
                if not isinstance(result, DinoExtendError):
                    known[key] = result.above(min_score)
                    self.cache.put("detections", key, _to_entry(known[key]))
        return [known.get(key, Detections.empty()) for key in keys]


def _contents(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _to_entry(found: Detections) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(getattr(found, name)) for name in ("boxes", "scores", "labels")}


def _from_entry(entry: dict[str, torch.Tensor]) -> Detections:
    """Copied, as a process can keep only so many files mapped."""
    return Detections(**{name: tensor.numpy().copy() for name, tensor in entry.items()})
