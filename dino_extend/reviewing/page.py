"""The review as one page that holds its images and needs no server."""

import base64
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import printable
from dino_extend.core.progress import with_progress
from dino_extend.data import decisions
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.evaluation.crops import crop_around, jpeg_url
from dino_extend.evaluation.drawing import class_color
from dino_extend.evaluation.matching import overlaps
from dino_extend.evaluation.mistakes import Box
from dino_extend.evaluation.report import templates
from dino_extend.reviewing.contents import LIKELY, Contents

# The page stays under about 30 MB. The JSON has them all, and the next review shows the next suspects.
MAX_SUSPECTS, MAX_MISTAKES = 600, 100  # the latter of each kind
MIN_OF_CLASS = 10  # so that a common class does not push a rare one off the page
MAX_NEARBY = 30  # labels in one crop
POOL_IMAGE_SIZE = (1280, 1024)

Entry = dict[str, Any]


def review_id(contents: Contents) -> str:
    """Equal for reviews that ask the same questions. The browser keeps a page's decisions under it."""
    suspects = [(contents.digests[one.image], one.label, one.proposal) for one in contents.suspects]
    pool = [(one.image.digest, list(one.proposals.entries())) for one in contents.to_label]
    return hashlib.sha256(json.dumps([contents.classes, suspects, pool]).encode()).hexdigest()[:8]


def render_page(contents: Contents, exported: Sequence[str], decisions_file: str, command: str | None) -> str:
    """`exported` has the copy of each image to label, from the page's folder."""
    classes, mistakes = contents.classes, contents.mistakes
    suspects = _first(contents.suspects, [one.label or one.proposal for one in contents.suspects], MAX_SUSPECTS)
    worst = [
        one
        for each in mistakes.by_kind.values()
        for one in _first(each, [one.label or one.detection for one in each], MAX_MISTAKES)
    ]
    data = {
        "file": {
            "format": decisions.FORMAT,
            "format_version": decisions.FORMAT_VERSION,
            "review": review_id(contents),
            "proposed_by": contents.proposer,
            "classes": classes,
        },
        "saveAs": decisions_file,
        "mistakeCount": sum(map(len, mistakes.by_kind.values())),
        "colors": [class_color(class_id) for class_id in range(len(classes))],
        "thresholds": {"suspects": LIKELY, "pool": round(float(np.median(contents.thresholds)), 2)},
        "suspects": _with_crops(
            [one.to_json(contents.images, classes) | {"sha256": contents.digests[one.image]} for one in suspects],
            contents.images,
            [one.image for one in suspects],
        ),
        "mistakes": _with_crops(
            [one.to_json(mistakes.images, classes) | {"caption": one.caption(classes)} for one in worst],
            mistakes.images,
            [one.image for one in worst],
        ),
        "pool": [
            one.to_json(classes)
            | {"name": one.image.name, "sha256": one.image.digest, "exported": path, "window": [0, 0, *one.size]}
            | {"url": jpeg_url(open_image(one.image.path), POOL_IMAGE_SIZE)}
            for one, path in zip(contents.to_label, exported, strict=True)
        ],
    }
    environment = templates()
    assert environment.loader
    script = environment.loader.get_source(environment, "review.js")[0]
    return environment.get_template("review.html").render(
        contents=contents,
        data=data,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        command=command,
    )


def _first(entries: Sequence[Any], boxes: Sequence[Box | None], limit: int) -> list[Any]:
    """In their order: `limit` of them, among which the first few of each class."""
    class_ids, places = np.array([box.class_id for box in boxes if box], int), np.zeros(len(entries), int)
    for class_id in np.unique(class_ids):
        places[class_ids == class_id] = np.arange((class_ids == class_id).sum())
    return [entries[at] for at in np.sort(np.minimum(places, MIN_OF_CLASS).argsort(kind="stable")[:limit])]


def _with_crops(entries: Sequence[Entry], images: ImageSet, owners: Sequence[int]) -> list[Entry]:
    """Each image is opened once."""
    for index in with_progress(sorted(set(owners)), "Writing the page"):
        try:
            image = images.open(index)
        except DinoExtendError as error:
            warn(f"The page leaves out an image. {error}")
            continue
        for entry in (entry for entry, owner in zip(entries, owners, strict=True) if owner == index):
            boxes = [entry[key]["box"] for key in ("label", "proposal", "detection") if entry.get(key)]
            crop, labels = crop_around(image, boxes), images.boxes[images.span(index)]
            # Without its neighbours, a box on an object that has a label already would look like a missing one.
            nearby = labels[overlaps(labels, np.array([crop.window]))[:, 0] > 0][:MAX_NEARBY].round().tolist()
            entry |= crop._asdict() | {"name": printable(images.path(index).name), "nearby": nearby}
    return [entry for entry in entries if "url" in entry]
