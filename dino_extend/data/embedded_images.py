"""Writes out the images that labelme keeps in its JSON files: python -m dino_extend.data.embedded_images LABELS DIR."""

import base64
import sys
from pathlib import Path, PureWindowsPath

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write
from dino_extend.data.images import ImageFolder
from dino_extend.data.media import IMAGE_SUFFIXES
from dino_extend.data.readers.label_files import names_in, read_json
from dino_extend.data.readers.labelme import is_labelme, label_stem
from dino_extend.data.readers.shards import json_files


def write_embedded_images(labels: Path, folder: Path) -> list[Path]:
    """Each is named after its label file. One that `folder` already has is left as it is."""
    images, written = ImageFolder(folder), []
    for path in [labels / name for name in names_in(labels, ".json")] if labels.is_dir() else json_files(labels):
        contents, stem = read_json(path), label_stem(path, labels)
        if not is_labelme(contents) or not contents.get("imageData") or images.with_stem(stem):
            continue
        try:
            data = base64.b64decode(contents["imageData"])
        except (TypeError, ValueError) as error:
            raise DinoExtendError(f"The imageData of {path} is not Base64. Save it again in labelme.") from error
        suffix = PureWindowsPath(str(contents.get("imagePath"))).suffix.lower()
        name = stem if labels in path.parents else path.stem
        written.append(folder / (name + (suffix if suffix in IMAGE_SUFFIXES else ".png")))
        with atomic_write(written[-1]) as file:
            file.write(data)
    return written


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        print("Images written:", len(write_embedded_images(*map(Path, sys.argv[1:]))))
    except DinoExtendError as problem:
        sys.exit(f"Error: {problem}")
