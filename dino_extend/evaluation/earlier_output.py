"""Clears what an earlier `inference` wrote from its folder, and nothing else."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dino_extend.core.display import notice
from dino_extend.core.files import printable, write_json
from dino_extend.core.findings import counted
from dino_extend.core.partial_files import remove_abandoned

UNFINISHED_FILE = ".unfinished.json"  # stands in for the index until that is written


def clear_earlier_output(index: Path, subfolders: Iterable[str], planned: Collection[str]) -> None:
    """Call before the first write. `planned` has this run's files, which are noted in case it is interrupted."""
    folder, unfinished = index.parent, index.with_name(UNFINISHED_FILE)
    earlier, coming = _indexed(index) | _indexed(unfinished), set(map(printable, planned))
    write_json(unfinished, {"format_version": 1, "files": sorted(earlier | coming)}, indent=None)
    index.unlink(missing_ok=True)
    removed: set[str] = set()
    for subfolder in subfolders:
        # Going by what the folders hold, no entry of an index can lead outside them.
        for path in sorted([folder / subfolder, *(folder / subfolder).rglob("*")], reverse=True):
            name = printable(path.relative_to(folder).as_posix())
            if path.is_dir():
                remove_abandoned(path)
                if any(each.startswith(f"{name}/") for each in removed):
                    with suppress(OSError):
                        path.rmdir()  # if it is now empty
            elif name in earlier:
                path.unlink(missing_ok=True)
                removed.add(name)
    if gone := removed - coming:
        notice(f"Removed {counted(len(gone), 'file')} of an earlier run from {folder}. Use -o to keep runs apart.")


def _indexed(path: Path) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # absent, damaged or not inference's
        index: dict[str, Any] = json.loads(path.read_bytes())
        images = [entry[key] for entry in index.get("images", []) for key in ("annotated", "labels")]
        videos = [entry[key] for entry in index.get("videos", []) for key in ("annotated", "detections")]
        return {*images, *videos, *index.get("files", [])}
    return set()
