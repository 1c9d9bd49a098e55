"""Opening images, and finding them in folders."""

import os
import unicodedata
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from PIL import ExifTags, Image

from dino_extend.core.errors import DinoExtendError

ImageOrPath = Image.Image | Path

IMAGE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp"})
VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".h264", ".h265", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
MAX_PIXELS = 170_000_000  # just under the size at which Pillow itself refuses
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TAIL_BYTES = 4096


def open_image(path: str | Path) -> Image.Image:
    """The image in RGB, with its EXIF orientation applied."""
    with _opened(path) as image:
        return upright(image)


def upright(image: Image.Image) -> Image.Image:
    """A copy in RGB, with its EXIF orientation applied."""
    image.load()
    # Not ImageOps.exif_transpose, which writes the EXIF data again and fails on any tag of an odd type.
    turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    rgb = as_rgb(image)
    rgb.info = {}  # so that nothing rotates it a second time
    return rgb if turn is None else rgb.transpose(turn)


def as_rgb(image: Image.Image) -> Image.Image:
    """A plain conversion would clip 16-bit grey to white."""
    is_deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    return (image.convert("I").point(lambda value: value / 257) if is_deep else image).convert("RGB")


def probe_image(path: str | Path) -> tuple[tuple[int, int], int]:
    """The (width, height) that `open_image` would give, and a positive number that equal files share.

    Reads the header and the last bytes. Only a file that does not end as its format should is decoded.
    """
    with _opened(path) as image:
        width, height = image.size
        # For a PNG, Pillow's own getexif decodes every pixel in case the data follows them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = orientation in _QUARTER_TURNS and image.format != "TIFF"  # Pillow turns a TIFF's size itself
        with Path(path).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = file.read()
        if not tail.endswith(_ENDINGS.get(image.format or "", b"")):
            image.load()
    return (height, width) if turned else (width, height), 1 + zlib.crc32(tail)


def list_images(paths: Iterable[str | Path]) -> list[Path]:
    """The files named, and the images in and below the folders named, in a stable order."""
    found: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            found += [path / name for name in files_below(path) if is_image_name(name)]
        elif path.exists():
            found.append(path)
        else:
            raise DinoExtendError(f"{path} does not exist. Give an image or a folder of images.")
    return found


def is_image_name(name: str) -> bool:
    return "." + name.rpartition(".")[2].lower() in IMAGE_SUFFIXES


def is_video(path: str | Path) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def list_videos(path: Path) -> list[Path]:
    """The video named, or those in and below the folder named."""
    return list(filter(is_video, [path / name for name in files_below(path)] if path.is_dir() else [path]))


def files_below(folder: Path) -> list[str]:
    """Sorted relative paths with forward slashes. Hidden files, such as macOS's `._a.jpg`, are left out."""
    names = []
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link in a circle, or a second name for a folder
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        names += [prefix + name for name in files if not name.startswith(".")]
    return sorted(names)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit. Shrink it or cut it into tiles."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's remarks on odd EXIF data and large sizes
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise DinoExtendError(too_large)
                yield image
    except Image.DecompressionBombError as error:
        raise DinoExtendError(too_large) from error
    except Image.UnidentifiedImageError as error:
        if is_video(path):
            raise DinoExtendError(
                f"{path} is a video, where an image belongs. `inference`, `predict_video` and "
                "train.retention.replay_sources take videos."
            ) from error
        raise DinoExtendError(f"{path} is not an image, or its header is damaged. Replace or remove it.") from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DinoExtendError(f"Cannot read the image {path}: {cause}. Replace or remove it.") from error


class ImageFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def names(self) -> list[str]:
        """Every image in and below the folder. Listed only when needed, as the folder may be huge."""
        return [name for name in files_below(self.path) if is_image_name(name)]

    def find(self, file_name: str) -> list[str]:
        """The full paths of the files that fit best. More than one means that the name is ambiguous."""
        name = file_name.replace("\\", "/")
        direct = os.path.join(self.path, name)  # noqa: PTH118 - pathlib is several times slower, per image
        if os.path.isfile(direct):  # noqa: PTH113
            return [direct]
        fits = _best_fits(name.strip(), self._by_name) or _best_fits(_path_in_url(name), self._by_name)
        return [str(self.path / fit) for fit in fits]

    def with_stem(self, stem: str) -> list[str]:
        """The relative names of the images that a label file belongs to, given its name without the suffix."""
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
