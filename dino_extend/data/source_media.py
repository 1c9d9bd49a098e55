"""What `validate` says about a source's files, besides whether each can be read."""

from contextlib import suppress

from dino_extend.core.findings import Findings
from dino_extend.data.images import ImageFolder, UnreadableImageError, deep_mode
from dino_extend.data.media import describe_left_out
from dino_extend.data.source import Source

SAMPLE_SIZE = 64  # one camera's images are alike, so a few headers tell


def report_media(source: Source, findings: Findings) -> None:
    _warn_of_unused_media(source, findings)
    _note_deep_images(source, findings)


def _warn_of_unused_media(source: Source, findings: Findings) -> None:
    """Where an annotation file lists the images, the folder's other files are no part of the source."""
    spec = source.spec
    if spec.image_dir is None or spec.json_file or spec.fiftyone:
        return
    if left_out := ImageFolder(spec.image_dir).media.left_out(takes_videos=spec.label_dir is None):
        findings.warn("unsupported_media", *describe_left_out(left_out))


def _note_deep_images(source: Source, findings: Findings) -> None:
    cases, paths = [], source.files.paths
    for path in paths[:: max(1, len(paths) // SAMPLE_SIZE)]:
        with suppress(UnreadableImageError):  # which is reported as such
            cases += [f"{path} has {mode}"] if (mode := deep_mode(path)) else []
    if cases:
        message = (
            f"{source.annotations.origin} has images of more than 8 bits. One that fills under half of its type's "
            "range would be nearly flat in 8 bits, so it is scaled from its own darkest value to its brightest. "
            "A model that release 9a38dab stored keeps its own rule, and divides 16 bits by 257. "
            "A deployed model must be fed 8-bit images scaled alike."
        )
        findings.note("deep_images", message, cases)
