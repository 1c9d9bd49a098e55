"""Text files that name some of a source's images, one a line: the splits of Darknet, Pascal VOC and `init`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers.label_files import read_bytes
from dino_extend.spec import DataSource

FORMAT_VERSION = 1
_HEADER = "# dino-extend image list, format "


def list_contents(paths: Iterable[str], image_dir: Path) -> bytes:
    """A list of these images, which stays right when `image_dir` moves."""
    names = sorted({Path(os.path.relpath(path, image_dir)).as_posix() for path in paths})
    lines = [f"./{name}" if name.startswith(("#", " ")) else name for name in names]
    return os.fsencode("".join(f"{line}\n" for line in [f"{_HEADER}{FORMAT_VERSION}", *lines]))


def is_own_list(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER.encode()
    return False


def select_listed(annotations: Annotations, spec: DataSource, folder: ImageFolder, findings: Findings) -> Annotations:
    """Only the images that the source's `image_list` and `exclude_list` leave."""
    paths = [
        next(iter(folder.find(image.file_name)), str(folder.path / image.file_name)) for image in annotations.images
    ]
    kept = is_listed(paths, spec.image_list, folder, findings) if spec.image_list else np.ones(len(paths), bool)
    kept &= ~is_listed(paths, spec.exclude_list, folder, findings)
    if paths and not kept.any():
        lists = " and ".join(map(str, [*spec.image_list, *spec.exclude_list]))
        raise DinoExtendError(
            f"No image of {annotations.origin} is left by {lists}. Correct the source's image_list or exclude_list, "
            f"whose lines are paths in {folder.path}."
        )
    return annotations.select_images(kept)


def is_listed(paths: Sequence[str], lists: Iterable[Path], folder: ImageFolder, findings: Findings) -> np.ndarray:
    """(paths,) bool. A folder among `lists` stands for every image in it."""
    real_folder = cache(os.path.realpath)

    def key(path: str) -> str:
        """A folder may be reached through a link. A file that is a link is an image of its own."""
        parent, name = os.path.split(path)
        return f"{real_folder(parent)}{os.sep}{name}"

    keys, listed = list(map(key, paths)), set[str]()
    for path in lists:
        if path.is_dir():
            listed.update(key(one) for one in paths if os.path.normpath(one).startswith(f"{path}{os.sep}"))
            continue
        found = {line: _images_at(line, path.parent, folder) for line in _read_lines(path)}
        listed.update(key(image) for images in found.values() for image in images)
        if missing := [line for line, images in found.items() if not images]:
            findings.warn(
                "listed_image_missing",
                f"{path} names {counted(len(missing), 'image')} not found in {folder.path}. If they were renamed, "
                "rename them in the list too, or they change splits. Otherwise, delete those lines.",
                missing,
            )
    return np.array([one in listed for one in keys], bool)


def _read_lines(path: Path) -> list[str]:
    contents = read_bytes(path)
    is_utf16 = contents.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell's `>` writes
    text = contents.decode("utf-16", "replace") if is_utf16 else os.fsdecode(contents).removeprefix("\ufeff")
    lines = [line.strip() for line in text.split("\n")]
    if lines[0].startswith(_HEADER) and lines[0] != f"{_HEADER}{FORMAT_VERSION}":
        raise DinoExtendError(f"{path} was written by a later version of dino-extend. Upgrade to read it.")
    return [line.replace("\\", "/") for line in lines if line and not line.startswith("#") and "\0" not in line]


def _images_at(line: str, beside: Path, folder: ImageFolder) -> list[str]:
    """A line is a path, which is often another machine's, or a stem, which may hold dots.

    The path is tried beside the list before it is searched for, since it may name another source's image.
    """
    parts = line.split("/")
    endings = ("/".join(parts[start:]) for start in range(max(1, len(parts) - 1)))
    # Text, as pathlib is several times slower for each line.
    exact = next(filter(os.path.isfile, [f"{folder.path}/{line}", *(f"{beside}/{one}" for one in endings)]), None)
    if exact:
        return [exact]
    stems = folder.with_stem(line) or folder.with_stem(line.rpartition(".")[0] or line)
    return folder.find(line.lstrip("/")) or [str(folder.path / name) for name in stems]
