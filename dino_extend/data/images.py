"""Opening images, and finding them in folders."""

import os
import re
import unicodedata
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image

from dino_extend.core.deep_pixels import DEEP_PIXELS, DeepPixels
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.memory import SHRINK_IMAGE, has_room, reading
from dino_extend.data.bit_depth import MIN_COLOUR_LEVELS, is_deep_colour, is_deep_grey, to_bytes
from dino_extend.data.media import IMAGE, Media, foreign_kind, is_raw, is_video, kind_of, warn_of_left_out
from dino_extend.data.patterns import is_list, is_pattern, listed_paths, matches, refuse_url

ImageOrPath = Image.Image | Path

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
# Eight random hex digits. Outside Label Studio's own folder, those of a date are no such prefix.
_UPLOAD_PREFIX = re.compile(r"(?:upload/(?:\d+/)?|(?<![^/])(?!(?:19|20)\d{6}))[0-9a-f]{8}(?:-|__)(?=[^/]+$)")
_TAIL_BYTES = 4096
_DECODER_BYTES = 8  # that a decoder may need for each pixel, beside the image itself
_MAX_WEBP_PIXELS = 16383**2
_DEEP_MODES = {"F": "floats", "I": "signed or wide integers"}


class UnreadableImageError(DinoExtendError):
    """The fault is the file's, so a task may go on without it. Running out of memory is never this."""


def open_image(path: str | Path, deep_pixels: DeepPixels = DEEP_PIXELS) -> Image.Image:
    """The image in RGB, with its EXIF orientation applied. For a model, give its `deep_pixels`."""
    with _opened(path) as image:
        return upright(image, deep_pixels)


def upright(image: Image.Image, deep_pixels: DeepPixels = DEEP_PIXELS) -> Image.Image:
    """A copy in RGB, with its EXIF orientation applied."""
    _load(image)
    # Not ImageOps.exif_transpose, which writes the EXIF data again and fails on any tag of an odd type.
    turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    rgb = as_rgb(image, deep_pixels)
    rgb.info = {}  # so that nothing rotates it a second time
    return rgb if turn is None else rgb.transpose(turn)


def as_rgb(image: Image.Image, deep_pixels: DeepPixels = DEEP_PIXELS) -> Image.Image:
    """A plain conversion would clip deep grey to black or white."""
    _load(image)
    if not is_deep_grey(image):
        return image.convert("RGB")
    is_widened = (image.mode, image.format) == ("I", "PPM")  # Pillow gives its 16 bits as 32
    return Image.fromarray(to_bytes(np.asarray(image, np.uint16 if is_widened else None), deep_pixels)).convert("RGB")


def _load(image: Image.Image) -> None:
    loses_bits = is_deep_colour(image)
    image.load()
    if loses_bits and (levels := int(np.ptp(np.asarray(image.convert("RGB")))) + 1) <= MIN_COLOUR_LEVELS:
        raise UnreadableImageError(
            f"{getattr(image, 'filename', '') or 'An image'} is in 16-bit colour and uses little of that range. Pillow "
            f"reads only its upper 8 bits, which span {levels} of 256 levels. Scale it to 8 bits, or save it as grey."
        )


def deep_mode(path: str | Path) -> str | None:
    """What the file's pixels are, if `as_rgb` has to scale them."""
    with _opened(path) as image:
        return _DEEP_MODES.get(image.mode, "16 bits") if is_deep_grey(image) else None


def probe_image(path: str | Path) -> tuple[tuple[int, int], int]:
    """The (width, height) that `open_image` would give, and a positive number that equal files share.

    Reads the header and the last bytes. A file is decoded only if it does not end as its format should, or is in
    16-bit colour.
    """
    with _opened(path) as image:
        width, height = image.size
        # For a PNG, Pillow's own getexif decodes every pixel in case the data follows them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = orientation in _QUARTER_TURNS and image.format != "TIFF"  # Pillow turns a TIFF's size itself
        with Path(path).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = file.read()
        if not tail.endswith(_ENDINGS.get(image.format or "", b"")) or is_deep_colour(image):
            _load(image)
    return (height, width) if turned else (width, height), 1 + zlib.crc32(tail)


def list_images(paths: Iterable[str | Path]) -> list[Path]:
    """The files named, and the images of the folders, patterns and lists, in a stable order. Warns of other media."""
    found: list[Path] = []
    for path in map(Path, paths):
        files, others = _media_of(path)
        found += files
        warn_of_left_out(others)
    return found


def list_media(path: Path) -> list[Path]:
    """The file named, or the images and then the other media of a folder, a pattern or a list, readable or not."""
    files, others = _media_of(path)
    return [*files, *others]


def names_several(path: Path) -> bool:
    return os.path.isdir(path) or is_pattern(path) or is_list(path)  # noqa: PTH112 (never raises)


def _media_of(path: Path) -> tuple[list[Path], dict[Path, str]]:
    """The images, and what each other media file is."""
    if not os.path.exists(path):  # noqa: PTH110 (as above)
        refuse_url(path)
        if not is_pattern(path):
            raise DinoExtendError(f"{path} does not exist. Give an image or a folder of images.")
    if not names_several(path):
        return [path], {}
    if os.path.isdir(path):  # noqa: PTH112 (as above)
        media = ImageFolder(path).media
        return [path / name for name in media.images], media.left_out()
    named = listed_paths(path) if is_list(path) else matches(path)
    files = [file for one in named for file in ([one / name for name in files_below(one)] if one.is_dir() else [one])]
    kinds = {file: kind for file in files if (kind := kind_of(file))}
    if not kinds:
        raise DinoExtendError(f"{path} {'lists' if is_list(path) else 'matches'} no image. Check the path.")
    others = {file: kind for file, kind in kinds.items() if kind != IMAGE}
    return [file for file in kinds if file not in others], others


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
    if is_raw(path):
        raise _not_an_image(path)
    pixels = 0
    with reading(path, SHRINK_IMAGE), warnings.catch_warnings(action="ignore"):  # on odd EXIF data and large sizes
        try:
            with Image.open(path) as image:
                if (pixels := image.width * image.height) > MAX_PIXELS:
                    raise UnreadableImageError(too_large)
                if image.format == "EPS":  # Pillow would run Ghostscript on it
                    raise _not_an_image(path)
                yield image
        except Image.DecompressionBombError as error:
            raise UnreadableImageError(too_large) from error
        except Image.UnidentifiedImageError as error:
            raise _not_an_image(path) from error
        except (OSError, SyntaxError, ValueError, RuntimeError, IndexError) as error:
            if _lacked_memory(error, pixels):
                raise MemoryError from error
            cause = getattr(error, "strerror", None) or error
            raise UnreadableImageError(f"Cannot read the image {path}: {cause}. Replace or remove it.") from error


def _lacked_memory(error: Exception, pixels: int) -> bool:
    """Most decoders report a failed allocation as broken data, so only the memory that is left tells the two apart."""
    if "could not create decoder" in str(error):  # WebP allocates before its size is known
        pixels = _MAX_WEBP_PIXELS
    return "memory" in str(getattr(error, "strerror", None) or error) or not has_room(1 + _DECODER_BYTES * pixels)


def _not_an_image(path: str | Path) -> UnreadableImageError:
    if is_video(path):
        return UnreadableImageError(
            f"{path} is a video, where an image belongs. `inference`, `predict_video` and "
            "train.retention.replay_sources take videos."
        )
    if kind := foreign_kind(path):
        return UnreadableImageError(f"{path} is {kind}. To read it as an image, convert it to PNG or JPEG.")
    return UnreadableImageError(f"{path} is not an image, or its header is damaged. Replace or remove it.")


class ImageFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def media(self) -> Media:
        """Listed only when needed, as the folder may be huge."""
        return Media.among(self.path, files_below(self.path))

    @property
    def names(self) -> list[str]:
        """Every image in and below the folder."""
        return self.media.images

    def find(self, file_name: str) -> list[str]:
        """The full paths of the files that fit best. More than one means that the name is ambiguous."""
        name = file_name.replace("\\", "/")
        direct = os.path.join(self.path, name)  # noqa: PTH118 - pathlib is several times slower, per image
        if os.path.isfile(direct):  # noqa: PTH113
            return [direct]
        fits = _best_fits(name.strip(), self._by_name) or _best_fits(_path_in_url(name), self._by_name)
        if not fits and is_upload(name):
            fits = self._by_uploaded_name.get(_uploaded_name(_path_in_url(name)), [])
        return [str(self.path / fit) for fit in fits]

    def with_stem(self, stem: str) -> list[str]:
        """The relative names of the images that a label file belongs to, given its name without the suffix.

        Failing those, of other media files, so that the error says what they are and not that they are missing.
        """
        fits = _best_fits(stem, self._by_stem) or _best_fits(stem, self._others_by_stem)
        return self._by_uploaded_stem.get(_uploaded_name(stem), []) if not fits and is_upload(stem) else fits

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[str]]:
        return _by_ending({name: _as_uploaded(Path(name).name) for name in self.names})

    @cached_property
    def _by_uploaded_stem(self) -> dict[str, list[str]]:
        return _by_ending({name: _as_uploaded(Path(name).stem) for name in self.names})

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        return _by_ending({name: name for name in (*self.names, *self.media.others)})

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        return _by_stem(self.names)

    @cached_property
    def _others_by_stem(self) -> dict[str, list[str]]:
        return _by_stem(self.media.others)


def is_upload(path: str) -> bool:
    """Whether the name is one that Label Studio gave to an uploaded file."""
    return _UPLOAD_PREFIX.search(path) is not None


def _uploaded_name(path: str) -> str:
    return _as_uploaded(_UPLOAD_PREFIX.split(path)[-1])


def _as_uploaded(name: str) -> str:
    """Label Studio turns spaces into underscores, and drops brackets and other punctuation."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).casefold().strip().replace(" ", "_"))


def _path_in_url(url: str) -> str:
    """Label Studio serves local files as `?d=PATH`. Any other query, such as a signature, is no part of the name."""
    return unquote(url.rpartition("?d=")[2].partition("?")[0])


def _endings(path: str) -> list[str]:
    """a/b/c gives a/b/c, b/c and c. Windows ignores case, and macOS decomposes accents."""
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    return _by_ending({name: os.path.splitext(name)[0] for name in names})  # noqa: PTH122 - as in `find`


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
