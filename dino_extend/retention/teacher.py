"""The teacher: the starting model as it was before its new classes were added. Its detections are cached."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from dino_extend.checkpoint.detector import architecture_of, build_detector, build_extended, build_network
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import published_part
from dino_extend.checkpoint.surgery import base_of
from dino_extend.core.detections import Detections
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.predict import predict_each
from dino_extend.models.protocol import Network
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.disk_cache import Cache, content_key
from dino_extend.spec import Spec

SECOND_VIEW_SCALE = 0.9
SAMPLE_SIDE = 128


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
    keeps_outputs: bool = False  # in the cache, for the validation of a student that has the same base

    @cached_property
    @torch.autocast("cpu", enabled=False)  # a training step may be the first to ask
    def base_key(self) -> str:
        """Names the base's weights and the settings that decide its outputs, whatever has been added to it."""
        assert self.checkpoint is not None
        base = base_of(self.checkpoint)
        heads = (tensor.float().numpy().tobytes() for key, tensor in base.tensors.items() if base.layout.role_of(key))
        parts = [self.checkpoint.base_fingerprint, *heads, architecture_of(base, self.spec.model)]
        if base.metadata.backbone:  # its code is not in the file, so only its outputs show a change
            image = torch.randn(1, 3, SAMPLE_SIDE, SAMPLE_SIDE, generator=torch.Generator().manual_seed(0))
            maps = self.load_base().cpu().feature_maps(image, "backbone")
            parts += [f"{level.abs().mean():.3g} {level.std():.3g}" for level in maps]
        return content_key(*parts)

    def load_base(self) -> Network:
        """A frozen copy without any add-ons, on the device."""
        assert self.checkpoint is not None
        return build_network(base_of(self.checkpoint), self.spec.model).requires_grad_(False).to(self.device)

    def features(self, *, for_training: bool) -> FeatureCache:
        """Validation's are in fp32, so that its detections are those of the loaded model."""
        return FeatureCache(self.base_key, self.cache, self.precision if for_training else None)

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
        assert self.checkpoint is not None
        metadata = self.checkpoint.metadata
        add_ons = (self.checkpoint.fingerprint, metadata.add_ons, metadata.replaces) if metadata.add_ons else ()
        base = self.base_key + self.checkpoint.layout.cache_salt
        settings = (base, add_ons, self.preprocessing, self.device.type, count, min_score)
        keys = [content_key(settings, _contents(path)) for path in paths]
        known = {key: _from_entry(entry) for key in keys if (entry := self.cache.get("detections", key))}
        if missing := {key: path for key, path in zip(keys, paths, strict=True) if key not in known}:
            build = build_extended if self.keeps_outputs else build_detector
            model = build(published_part(self.checkpoint), self.spec.model).to(self.device)
            options: dict[str, Any] = {
                "count": count,
                "batch_size": self.spec.dataset.batch_size,
                "workers": self.workers,
            }
            with model.caching(self.features(for_training=False)) if self.keeps_outputs else nullcontext():
                results = predict_each(model, list(missing.values()), self.preprocessing, progress=progress, **options)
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
