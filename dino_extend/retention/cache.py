"""Caches on disk, keyed by content: of the teacher's detections, and of the features that a branch is trained on."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import safetensors.torch
import torch
from filelock import FileLock
from rich.filesize import decimal
from safetensors import SafetensorError
from torch import Tensor

from dino_extend.core.batch import unpadded
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write
from dino_extend.models import Detector
from dino_extend.models.architecture import BranchDepth
from dino_extend.models.layers import evaluating
from dino_extend.models.protocol import FrozenFeatures
from dino_extend.spec import Spec

FORMAT_VERSION = 1  # part of every key, so an entry of another version is never found
RESERVED_BYTES = 2 * 10**9  # left free on the disk, for checkpoints
SAMPLE_SIDE = 128


def content_key(*parts: object) -> str:
    """Bytes and memory views count by their content, and all else by its repr."""
    digest = hashlib.sha256()
    for part in (FORMAT_VERSION, *parts):
        digest.update(part if isinstance(part, bytes | memoryview) else repr(part).encode())
    return digest.hexdigest()


def cache_folder(spec: Spec) -> Path:
    return spec.train.retention.cache_dir or spec.results_dir / "cache"


class Cache:
    """One memory-mapped safetensors file per entry, so an interrupted pass keeps what it had done.

    What does not fit on the disk is not stored. With no folder, nothing is.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._full_for: set[str] = set()  # the kinds of which an entry did not fit

    def get(self, kind: str, key: str) -> dict[str, Tensor] | None:
        try:
            return safetensors.torch.load_file(self._path(self.folder, kind, key)) if self.folder else None
        except (OSError, SafetensorError):  # absent or damaged, and computed again either way
            return None

    def put(self, kind: str, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self.folder is None or kind in self._full_for:
            return
        contents = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        if len(contents) <= self.room():
            with suppress(DinoExtendError):
                with atomic_write(self._path(self.folder, kind, key)) as file:
                    file.write(contents)
                return
        if not self._full_for:
            notice(
                f"The cache in {self.folder} is full or read-only, so the rest is computed whenever it is needed. "
                "The results are the same. To save that time, set train.retention.cache_dir to a disk with room."
            )
        self._full_for.add(kind)

    @contextmanager
    def locked(self, kind: str, key: str) -> Iterator[None]:
        """Makes other processes wait for this entry, where the folder takes a lock."""
        with ExitStack() as held:
            if self.folder:
                with suppress(OSError, NotImplementedError):
                    held.enter_context(FileLock(self._path(self.folder, kind, key).with_suffix(".lock")))
            yield

    @contextmanager
    def temporary(self) -> Iterator["Cache"]:
        """Another on the same disk, which is deleted afterwards."""
        folder = self.folder and self.folder / f"temporary_{uuid4().hex}"
        try:
            yield Cache(folder)
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def room(self) -> int:
        """In bytes."""
        if self.folder is None:
            return 0
        existing = next(filter(os.path.exists, (self.folder, *self.folder.parents)))
        return max(0, shutil.disk_usage(existing).free - RESERVED_BYTES)

    @staticmethod
    def _path(folder: Path, kind: str, key: str) -> Path:
        return folder / kind / f"{key}.safetensors"


class FeatureCache:
    """Runs the frozen part of a detector once per input. Features are the same whether or not they were stored."""

    def __init__(
        self, detector: Detector, depth: BranchDepth, model_key: str, cache: Cache, precision: str = "fp32"
    ) -> None:
        self.detector, self.depth, self.model_key, self.cache = detector, depth, model_key, cache
        self.precision = precision  # in which the features are computed, unless they are wanted in fp32

    def of_image(self, image: Tensor, dtype: torch.dtype = torch.float16) -> list[Tensor]:
        """The (H, W, C) maps of one normalised (3, H, W) image, on its device, rounded to `dtype`."""
        pixels = image.cpu().contiguous().numpy()
        precision = "fp32" if dtype == torch.float32 else self.precision
        key = content_key(self.model_key, self.depth, dtype, precision, image.device.type, pixels.shape, pixels.data)
        stored = self.cache.get("features", key)
        if stored is None:
            limit = torch.finfo(dtype).max
            maps = (level.float().clamp(-limit, limit).to("cpu", dtype) for level in self._compute(image, precision))
            stored = {str(index): level for index, level in enumerate(maps)}
            self.cache.put("features", key, stored)
        return [stored[str(index)].to(image.device).float() for index in range(len(stored))]

    def of_batch(
        self, images: Tensor, padding_mask: Tensor | None, dtype: torch.dtype = torch.float16
    ) -> FrozenFeatures:
        """Each image is run without its padding, so its features do not depend on the rest of its batch."""
        return FrozenFeatures(self.depth, [self.of_image(image, dtype) for image in unpadded(images, padding_mask)])

    def announce(self, views: int, training_pixels: int, validation_pixels: int, *, device: torch.device) -> None:
        """Say how much room the features of so many input pixels take, in fp16 and in fp32."""
        if self.cache.folder is None:
            return
        maps = self._compute(torch.zeros(3, SAMPLE_SIDE, SAMPLE_SIDE, device=device), "fp32")
        per_pixel = sum(level.numel() for level in maps) / SAMPLE_SIDE**2
        size = per_pixel * (2 * views * training_pixels + 4 * validation_pixels)
        room = self.cache.room()
        rest = "" if size <= room else f" There is room for {decimal(room)} more; the rest is computed in every epoch."
        notice(
            f"The frozen features take about {decimal(int(size))} in {self.cache.folder}, which can be deleted at any "
            f"time.{rest} The branch trains on {views} fixed views of each image; to use the spec's random scales "
            "and crops instead, without a cache, set train.retention.cached_views to 0."
        )

    def _compute(self, image: Tensor, precision: str) -> list[Tensor]:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float16
        # Autocast's cache would hand training a cast weight that has no gradient.
        autocast = torch.autocast(image.device.type, dtype, enabled=precision != "fp32", cache_enabled=False)
        with torch.no_grad(), evaluating(self.detector), autocast:
            return self.detector.frozen_features(image, self.depth)
