"""Digests of a run's data, which follow its content and neither its file names nor its order."""

import hashlib
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from dino_extend.core.progress import with_progress
from dino_extend.data.image_set import ImageSet

IMAGE_DIGEST_LENGTH = 16  # hex digits; every checkpoint stores one for each training image
SHORT_LENGTH, SAMPLE_SIZE = 8, 256  # of the digests by which an add-on knows its images
_FILES_AT_ONCE = 256  # bounds both the queue and the wait after Ctrl-C


@dataclass(frozen=True)
class DataIdentity:
    by_image: dict[str, list[str]]  # by path, a digest of the file and its labels for each time that it is listed
    former: str  # what earlier releases stored: a digest of the names and the labels, in their order
    files: dict[str, str]  # by path, the short digest of the file alone

    @staticmethod
    def of(images: ImageSet, former: ImageSet) -> "DataIdentity":
        """Reads every file once."""
        # Adding 0 makes -0.0 the same as 0.0.
        rows = np.column_stack([images.boxes, images.class_ids, images.crowd]).astype("<f8") + 0
        rows = rows[np.lexsort([*rows.T, images.owners()])]
        paths, by_image = images.paths(), dict[str, list[str]]()
        files = file_digests(paths)
        for index, contents in enumerate(files):
            digest = hashlib.sha256(contents.encode() + images.coverage[index].tobytes())
            digest.update(rows[images.span(index)].tobytes())
            by_image.setdefault(str(paths[index]), []).append(digest.hexdigest()[:IMAGE_DIGEST_LENGTH])
        return DataIdentity(
            by_image,
            _former_digest(former),
            {str(path): one[:SHORT_LENGTH] for path, one in zip(paths, files, strict=True)},
        )

    @cached_property
    def images(self) -> str:
        """Every image's digest, sorted, with spaces between them."""
        return " ".join(sorted(digest for digests in self.by_image.values() for digest in digests))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.images.encode()).hexdigest()


def short_digests(paths: list[Path]) -> list[str]:
    return [digest[:SHORT_LENGTH] for digest in file_digests(paths)]


def sample_of(*digests: Iterable[str]) -> tuple[str, ...]:
    """The lowest are a fair sample, and remain one when sets are joined."""
    return tuple(sorted(set().union(*digests))[:SAMPLE_SIZE])


def is_mostly_among(sample: Collection[str], digests: Iterable[str]) -> bool:
    return bool(sample) and len(set(digests).intersection(sample)) >= 0.9 * len(sample)


def file_digest(path: Path) -> str:
    """Empty for a file that cannot be read, which whatever uses the file reports."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def file_digests(paths: list[Path]) -> list[str]:
    """Threads hide a network disk's latency, and hashing frees the GIL."""
    with ThreadPoolExecutor() as pool:
        chunks = (paths[start : start + _FILES_AT_ONCE] for start in range(0, len(paths), _FILES_AT_ONCE))
        digests = (digest for chunk in chunks for digest in pool.map(file_digest, chunk))
        return list(with_progress(digests, "Identifying the images", len(paths)))


def _former_digest(images: ImageSet) -> str:
    digest = hashlib.sha256(b"/".join(map(os.path.basename, images.encoded_paths.tolist())))
    for column in (images.starts, images.boxes, images.class_ids, images.crowd, images.coverage):
        digest.update(column.tobytes())
    return digest.hexdigest()
