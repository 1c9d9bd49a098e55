"""The authors and licences of Open Images' images, which FiftyOne's zoo downloads but leaves out of its samples."""

import csv
from collections.abc import Sequence
from pathlib import Path

from dino_extend.core.classes import short_list
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError

# Open Images' column -> the field of a COCO image entry.
_FIELDS = {
    "Author": "author",
    "AuthorProfileURL": "author_url",
    "Title": "title",
    "OriginalLandingURL": "source_url",
    "License": "license_url",
}


def attributions(paths: Sequence[str]) -> list[dict[str, str]]:
    """The fields of each image. Only one in the zoo's layout, `data/ID.jpg` beside `metadata/`, has any."""
    images = [(path.parent.parent / "metadata" / "image_ids.csv", path.stem) for path in map(Path, paths)]
    found: dict[tuple[Path, str], dict[str, str]] = {image: {} for image in images}
    for table in filter(Path.is_file, {table for table, _ in images}):
        try:
            with table.open(encoding="utf-8-sig", newline="") as file:
                for row in csv.DictReader(file):  # one at a time: the train split has 1.7 million
                    if (image := (table, row.get("ImageID", ""))) in found:
                        found[image] = {field: row[column] for column, field in _FIELDS.items() if row.get(column)}
        except (OSError, UnicodeDecodeError, csv.Error) as error:
            raise DinoExtendError(
                f"Cannot read the images' authors in {table} ({error}). Remove it, and the zoo fetches it again."
            ) from error
        if unknown := [name for (own, name), fields in found.items() if own == table and "author" not in fields]:
            warn(f"{table} names no author for {short_list(unknown, 3)}. Find out whom to credit before you use them.")
    return [found[image] for image in images]
