"""The output folder of `review`. A later review replaces its page, and nothing that a person may have worked on."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from dino_extend.core.classes import file_stem
from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import coco_boxes
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, json_text, printable, write_text, write_together
from dino_extend.core.partial_files import remove_abandoned
from dino_extend.reviewing.contents import Contents
from dino_extend.scaffold.parts import numbered

PAGE, JSON, ANNOTATIONS = "review.html", "review.json", "annotations.json"
_UNFINISHED = "<!DOCTYPE html><title>Review - dino-extend</title><p>This review did not finish. Run it again.\n"


@dataclass(frozen=True)
class ReviewFolder:
    path: Path

    def check(self, inputs: Iterable[Path]) -> None:
        page = self.path / PAGE
        is_ours = page.is_file() and b"<title>Review - dino-extend</title>" in _start_of(page)
        if self.path.is_dir():
            remove_abandoned(self.path)
        if self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir()) and not is_ours):
            raise DinoExtendError(
                f"{self.path} holds files that `review` did not write. Choose a new or empty folder with -o."
            )
        if clash := next((path for path in inputs if path in (self.path, page, self.path / JSON)), None):
            raise DinoExtendError(
                f"{clash} is an input, and inputs are never overwritten. Choose another folder with -o."
            )
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise DinoExtendError(f"Cannot write in {self.path}, as {existing} is not a writable folder. Change -o.")

    def decisions_file(self, review_id: str) -> Path:
        """Each review has its own, as `add` goes on reading the earlier ones."""
        return self.path / f"decisions_{review_id}.json"

    def export(self, contents: Contents) -> tuple[Path | None, list[Path]]:
        """The images to label with their proposed boxes, as a COCO dataset. Returns its file, and the copies."""
        if not contents.to_label:
            return None, []
        if not (self.path / PAGE).exists():  # so that an interrupted run leaves a folder that the next one takes
            write_text(self.path / PAGE, _UNFINISHED)
        names = [
            f"{rank:03}_{_stem(one.image.video, one.image.frame, one.image.path)}{printable(one.image.path.suffix)}"
            for rank, one in enumerate(contents.to_label, 1)
        ]
        text = json_text(_as_coco(contents, names).to_json(), indent=None).encode()
        files = (self.path / numbered("export", number) / ANNOTATIONS for number in count(1))
        file = next(
            path for path in files if not path.parent.exists() or (path.is_file() and path.read_bytes() == text)
        )
        copies = [file.parent / "images" / name for name in names]
        for one, copy in zip(contents.to_label, copies, strict=True):
            if not copy.exists():
                with atomic_write(copy) as target:
                    target.write(one.image.path.read_bytes())
        write_together({file: text})
        return file, copies

    def write(self, page: str, contents: object) -> None:
        write_together({self.path / PAGE: page.encode(), self.path / JSON: json_text(contents).encode()})


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2000)


def _stem(video: Path | None, frame: int | None, path: Path) -> str:
    stem = file_stem([printable((video or path).stem)])
    return f"{stem}_{frame:06}" if video else stem


def _as_coco(contents: Contents, names: list[str]) -> CocoWriter:
    """Ids count from 1, as labelling tools expect."""
    description = f"Model-labelled: the boxes that are marked model_labelled were proposed by {contents.proposer}."
    coco = CocoWriter(
        dict(enumerate(contents.classes, 1)), description, contributor=f"Model-labelled by {contents.proposer}"
    )
    for number, (one, name) in enumerate(zip(contents.to_label, names, strict=True), 1):
        coco.add_image(number, file_name=name, width=one.size[0], height=one.size[1], sha256=one.image.digest)
        found = one.proposals.above(contents.thresholds[one.proposals.labels])
        for box, score, label in zip(
            coco_boxes(found.boxes), found.scores.tolist(), found.labels.tolist(), strict=True
        ):
            coco.add_box(
                number, label + 1, [round(side, 2) for side in box], model_labelled=True, score=round(score, 4)
            )
    return coco
