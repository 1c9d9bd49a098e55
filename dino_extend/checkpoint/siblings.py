"""Finding what `remap` made from a checkpoint, so that `train` can pick it up."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dino_extend.checkpoint.metadata import METADATA_KEY, Metadata
from dino_extend.checkpoint.reading import read_file
from dino_extend.checkpoint.store import Checkpoint, open_checkpoint
from dino_extend.errors import DinoExtendError

CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt")


def find_remaps(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The files beside `checkpoint` that hold its trained weights and further, untrained rows."""
    if checkpoint.path is None:
        return []
    return [
        open_checkpoint(path)
        for path, metadata in _our_files_beside(checkpoint.path)
        if len(metadata.untrained_rows) > len(checkpoint.metadata.untrained_rows)
        and metadata.source_fingerprint == checkpoint.trained_fingerprint
    ]


def _our_files_beside(source: Path) -> Iterator[tuple[Path, Metadata]]:
    for path in sorted(source.parent.iterdir()):
        if path.suffix.lower() in CHECKPOINT_SUFFIXES and path.is_file() and not path.samefile(source):
            with suppress(DinoExtendError):  # someone else's file, or a broken one, is no concern of this run
                contents = read_file(path, mmap=True)
                if isinstance(contents, dict) and METADATA_KEY in contents:
                    yield path, Metadata.from_stored(contents[METADATA_KEY], path)
