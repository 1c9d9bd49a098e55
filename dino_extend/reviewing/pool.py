"""The unlabelled images and video frames that a review chooses from."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dino_extend.core.classes import short_list
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import printable
from dino_extend.data.identity import file_digests
from dino_extend.data.images import list_media
from dino_extend.data.media import IMAGE, VIDEO, kind_of, warn_of_left_out
from dino_extend.data.video import cached_frames
from dino_extend.labelling.sheet import SHEET_SUFFIX

MAX_IMAGES = 20_000  # each takes about a second on a CPU
MAX_FRAMES, MIN_FRAMES = 300, 10  # of all the videos together, and of each


class PoolImage(NamedTuple):
    path: Path  # a frame's is in the cache
    digest: str
    video: Path | None = None

    @property
    def frame(self) -> int | None:
        return int(self.path.stem.rpartition("_")[2]) if self.video else None

    @property
    def name(self) -> str:
        return printable(f"{self.video.name}, frame {self.frame}" if self.video else self.path.name)


def list_pool(given: Sequence[Path], output: Path) -> dict[Path, str]:
    """The kind of each file, which is IMAGE or VIDEO. Earlier reviews' copies in `output` are no part of it."""
    files = [file for path in given for file in list_media(path) if not file.name.endswith(SHEET_SUFFIX)]
    kinds = {file: kind for file in files if not file.is_relative_to(output) and (kind := kind_of(file))}
    warn_of_left_out({file: kind for file, kind in kinds.items() if kind not in (IMAGE, VIDEO)})
    usable = {file: kind for file, kind in kinds.items() if kind in (IMAGE, VIDEO)}
    names = short_list(list(map(str, given)))
    if given and not usable:
        raise DinoExtendError(f"There are no images or videos in {names}. Check --pool.")
    if (count := sum(MIN_FRAMES if kind == VIDEO else 1 for kind in usable.values())) > MAX_IMAGES:
        raise DinoExtendError(
            f"The pool {names} has {count:,} images and frames, and the limit is {MAX_IMAGES:,}. Give --pool a "
            "subfolder, a pattern or a .txt list of some."
        )
    return usable


def pool_images(kinds: dict[Path, str], labelled: Collection[str], cache: Path) -> list[PoolImage]:
    """Each content once, and without the images whose digests are `labelled`."""
    files = [(path, None) for path, kind in kinds.items() if kind == IMAGE]
    entries = [*files, *_frames([path for path, kind in kinds.items() if kind == VIDEO], cache)]
    distinct: dict[str, PoolImage] = {}
    for (path, video), digest in zip(entries, file_digests([path for path, _ in entries]), strict=True):
        if not digest or digest not in labelled:  # reading an unreadable one says why
            distinct.setdefault(digest or str(path), PoolImage(path, digest, video))
    return list(distinct.values())


def _frames(videos: Sequence[Path], cache: Path) -> Iterator[tuple[Path, Path]]:
    for video in videos:
        try:
            frames = cached_frames(video, max(MIN_FRAMES, math.ceil(MAX_FRAMES / len(videos))), cache)
        except DinoExtendError as error:
            warn(f"Skipped. {error}")
        else:
            yield from ((frame, video) for frame in frames)
