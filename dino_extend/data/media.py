"""Which files are images, which are videos, and what the media files are that cannot be read."""

import mimetypes
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from dino_extend.core.display import warn
from dino_extend.core.findings import MAX_CASES_PRINTED, counted

IMAGE, VIDEO = "an image", "a video"

# Images by their names alone, so that a large folder is listed quickly and a damaged file is reported when it is read.
IMAGE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp"})
VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".h264", ".h265", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
    | {".264", ".265", ".3g2", ".3gp", ".asf", ".dav", ".hevc", ".m2ts", ".mjpeg", ".mjpg", ".mxf", ".ogv", ".vob"}
    | {".y4m"}
)
# Many of these are TIFF files, of which Pillow would read the thumbnail.
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw", ".nef"}
    | {".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
_TEXT_SUFFIXES = frozenset({".csv", ".json", ".md", ".txt", ".xml", ".yaml", ".yml"})
_RAW = "a camera's RAW image"
_TIFF = "a TIFF image that is damaged or of a kind that Pillow lacks, such as 64-bit or multi-band floats"
_FOREIGN: dict[str, tuple[tuple[str, ...], bytes | None]] = {  # its suffixes, and a pattern of its first bytes
    "a HEIC image": ((".heic", ".heif", ".hif"), rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)"),
    "a DICOM image": ((".dcm", ".dicom"), rb".{128}DICM"),
    "a JPEG XL image": ((".jxl",), rb"\0\0\0\x0cJXL "),
    "a JPEG XR image": ((".jxr", ".wdp"), None),
    "an OpenEXR image": ((".exr",), rb"v/1\x01"),
    "a Radiance HDR image": ((), rb"#\?(RADIANCE|RGBE)"),
    "a NIfTI volume": ((".nii", ".nii.gz"), None),
    "a microscope's image": ((".czi", ".lif", ".nd2"), None),
    "an SVG drawing": ((".svg", ".svgz"), rb"\s*<svg"),
    "a PostScript drawing": ((".eps", ".ps"), rb"%!PS"),
    "a PDF document": ((".pdf",), rb"%PDF"),
}
_VIDEO_START = rb"....ftyp(?!M4A|avi[fs])|\x1aE\xdf\xa3|RIFF....AVI "
_HEAD_BYTES = 132
# Pillow only recognises these. For EPS it would run Ghostscript on the file.
_UNDECODED = frozenset({"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"})


def is_video(path: str | Path) -> bool:
    return _suffix(path) in VIDEO_SUFFIXES


def is_raw(path: str | Path) -> bool:
    return _suffix(path) in RAW_SUFFIXES


def kind_of(path: str | Path) -> str | None:
    """IMAGE, VIDEO, what another media file is (such as "a HEIC image"), or None for any other file."""
    suffix = _suffix(path)
    if suffix in IMAGE_SUFFIXES:
        return IMAGE
    if suffix in VIDEO_SUFFIXES:
        return VIDEO
    if suffix in _TEXT_SUFFIXES or not Path(path).is_file():
        return None
    return IMAGE if not is_raw(path) and _pillow_opens(path) else foreign_kind(path)


def foreign_kind(path: str | Path) -> str | None:
    """What a file is that Pillow cannot read. Its content counts first, since phones name HEIC files .jpg."""
    if is_raw(path):
        return _RAW
    head, name = b"", Path(path).name.lower()
    with suppress(OSError), Path(path).open("rb") as file:
        head = file.read(_HEAD_BYTES)
    by_content = [kind for kind, (_, start) in _FOREIGN.items() if start and re.match(start, head, re.DOTALL)]
    if kinds := by_content or [kind for kind, (suffixes, _) in _FOREIGN.items() if name.endswith(suffixes)]:
        return kinds[0]
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _TIFF
    media_type = mimetypes.guess_type(f"file{_suffix(path)}", strict=False)[0] or ""
    if media_type.startswith("video/") or re.match(_VIDEO_START, head, re.DOTALL):
        return "a video, under a suffix that is not read as one"
    if media_type.startswith("image/") and _suffix(path) not in IMAGE_SUFFIXES:
        return f"an image ({media_type}) that is damaged or that Pillow cannot read"
    return None


def _pillow_opens(path: str | Path) -> bool:
    named = Image.registered_extensions().get(_suffix(path))
    # A format with no signature, such as TGA, would take many a file for its own.
    formats = [name for name, (_, accepts) in Image.OPEN.items() if accepts or name == named]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            return image.format not in _UNDECODED
    except (Image.DecompressionBombError, MemoryError):
        return True  # reading it says what is wrong
    except Exception:  # a plugin can raise anything on a file that only begins as its format does
        return False


def _suffix(path: str | Path) -> str:
    """Several times faster than pathlib's, which counts in a folder of a million files."""
    return "." + str(path).rpartition(".")[2].lower()


class Media(NamedTuple):
    """Some files of one folder, by their names there."""

    folder: Path
    images: list[str]
    others: dict[str, str]  # what each is: VIDEO, or a kind that cannot be read

    @staticmethod
    def among(folder: Path, names: Iterable[str]) -> "Media":
        kinds = {name: kind for name in names if (kind := kind_of(f"{folder}/{name}"))}
        images = [name for name, kind in kinds.items() if kind == IMAGE]
        return Media(folder, images, {name: kind for name, kind in kinds.items() if kind != IMAGE})

    def left_out(self, *, takes_videos: bool = False) -> dict[Path, str]:
        return {self.folder / name: kind for name, kind in self.others.items() if kind != VIDEO or not takes_videos}


def describe_left_out(kinds: dict[Path, str]) -> tuple[str, list[str]]:
    """A message and its cases. Those begin with one file of each kind, since only the first few are printed."""
    firsts = {kind: path for path, kind in reversed(kinds.items())}
    cases = [f"{path} is {kinds[path]}" for path in dict.fromkeys([*reversed(firsts.values()), *kinds])]
    count = counted(len(kinds), "file")
    return f"Left out {count} that cannot be read as images. To use one, convert it to PNG, JPEG or TIFF.", cases


def warn_of_left_out(kinds: dict[Path, str]) -> None:
    if kinds:
        message, cases = describe_left_out(kinds)
        more = [f"and {len(cases) - MAX_CASES_PRINTED:,} more"] * (len(cases) > MAX_CASES_PRINTED)
        warn("\n    ".join([message, *cases[:MAX_CASES_PRINTED], *more]))
