"""Paths that stand for several files: patterns such as `images/*.png`, and text files that list images."""

import glob
import os
import re
from pathlib import Path

from dino_extend.core.errors import DinoExtendError
from dino_extend.data.input_files import read_text


def is_pattern(path: Path) -> bool:
    return not os.path.exists(path) and any(mark in split_pattern(path)[1] for mark in "*?[")  # noqa: PTH110 (never raises)


def split_pattern(path: Path) -> tuple[Path, str]:
    """The folder that exists, whose own name may hold brackets, and the pattern within it."""
    folder = next(filter(os.path.exists, path.parents), path)
    return folder, str(path.relative_to(folder))


def matches(path: Path) -> list[Path]:
    """Sorted, and without hidden files. `**` stands for any subfolders."""
    folder, pattern = split_pattern(path)
    return sorted(folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207 (pathlib's takes hidden files)


def is_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and os.path.isfile(path)  # noqa: PTH113 (never raises)


def listed_paths(path: Path) -> list[Path]:
    """One a line. A relative one starts from the list's folder or, as in Darknet, from the working directory."""
    found = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if not (name := line.strip()) or name.startswith("# "):
            continue
        refuse_url(name)
        given = os.path.expanduser(name.strip('"').replace("\\", "/"))  # noqa: PTH111 (as above)
        if (place := next(filter(os.path.exists, (path.parent / given, Path.cwd() / given)), None)) is not None:
            found.append(Path(os.path.normpath(place)))
        elif not name.startswith("#"):
            raise DinoExtendError(f"{path}, line {number}: {name[:200]} does not exist. List one image's path a line.")
    return found


def refuse_url(path: str | Path) -> None:
    """Also one that was taken for a relative path, and so has lost a slash and gained a folder."""
    if url := re.search(r"(?:^|/)([a-z][a-z\d]+):/+(.+)", Path(path).as_posix(), re.IGNORECASE):
        raise DinoExtendError(f"{url[1]}://{url[2]} is a URL, and URLs are not opened. Download it, and give its path.")
