"""Finding the picture that an annotation means, whatever machine wrote its path."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from dino_extend.data.images import files_below, is_image_name


class PictureFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def names(self) -> list[str]:
        """Every picture in and below the folder. Listed only when needed, as the folder may be huge."""
        return [name for name in files_below(self.path) if is_image_name(name)]

    def find(self, file_name: str) -> list[str]:
        """The full paths of the files that fit best. More than one means that the name is ambiguous."""
        name = file_name.replace("\\", "/")
        direct = os.path.join(self.path, name)  # noqa: PTH118 - pathlib is several times slower, per picture
        if os.path.isfile(direct):  # noqa: PTH113
            return [direct]
        fits = _best_fits(name.strip(), self._by_name) or _best_fits(_path_in_url(name), self._by_name)
        return [str(self.path / fit) for fit in fits]

    def with_stem(self, stem: str) -> list[str]:
        """The relative names of the pictures that a label file belongs to, given its name without the suffix."""
        return _best_fits(stem, self._by_stem)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        return _by_ending({name: name for name in self.names})

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        return _by_ending({name: name.rpartition(".")[0] for name in self.names})


def _path_in_url(url: str) -> str:
    """Label Studio serves local files as `?d=PATH`. Any other query, such as a signature, is no part of the name."""
    return unquote(url.rpartition("?d=")[2].partition("?")[0])


def _endings(path: str) -> list[str]:
    """a/b/c gives a/b/c, b/c and c. Windows ignores case, and macOS decomposes accents."""
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _by_ending(keys: dict[str, str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for name, key in keys.items():
        endings = _endings(key)
        for ending in ("/" + endings[0], *endings):  # a leading slash marks the whole relative path
            index[ending].append(name)
    return index


def _best_fits(path: str, index: dict[str, list[str]]) -> list[str]:
    """The files that share the longest ending with `path`."""
    endings = _endings(path)
    return next((index[ending] for ending in ("/" + endings[0], *endings) if ending in index), [])
