"""Applies the decisions of reviews to sources that have been read. No label file changes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, Boxes, BoxList, Category, ImageRecord
from dino_extend.data.checks import check_images
from dino_extend.data.decisions import DecidedImage, Decision, Decisions, NamedBox, read_all
from dino_extend.data.identity import file_digest, file_digests
from dino_extend.data.source import Source
from dino_extend.evaluation.matching import overlaps
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.spec import DataSource

KIND = "decisions"  # of the findings, and the format of the sources that hold a pool's images
SAME_BOX = 0.5  # pixels on each side, which allows for an export to another format


def with_decisions(
    sources: Sequence[Source],
    paths: Sequence[Path],
    vocabulary: Vocabulary,
    findings: Findings,
    *,
    takes_incomplete: bool = True,
) -> list[Source]:
    """The sources with their labels corrected and, if one is for training, a source of each file's new images.

    `takes_incomplete` is false for training that learns every object without a box as background.
    """
    result, trains = list(sources), any(source.role == "train" for source in sources)
    with findings.catching(KIND):
        files = read_all(list(paths))
        digests = [file_digests(list(map(Path, source.files.paths))) for source in sources] if files else []
        for path, decisions in files.items():
            labelled = {one for source, own in zip(result, digests, strict=True) if _is_labelled(source) for one in own}
            editor = _Editor(decisions, vocabulary)
            result = [editor.edited(*each) for each in zip(result, digests, strict=True)]
            # An image of the pool that has been labelled since keeps those labels.
            new = [one for one in decisions.images if one.exported and one.sha256 not in labelled and _teaches(one)]
            relabelled = [
                one.image for one in decisions.images if one.exported and one.sha256 in labelled and _teaches(one)
            ]
            if relabelled and trains:
                message = (
                    f"{path}: left out the decisions on {counted(len(relabelled), 'image')} that your data has labels "
                    "for now. Those labels count, so delete from them any box that you rejected."
                )
                findings.warn(KIND, message, relabelled)
            if not takes_incomplete and (unfit := [one.image for one in new if not one.complete]):
                new = [one for one in new if one.complete]
                message = (
                    f"{path}: left out {counted(len(unfit), 'image')} not marked complete, as plain fine-tuning would "
                    "learn any object without a box as background. Mark them on the review page, and save again."
                )
                findings.warn(KIND, message, unfit)
            if new and trains:
                result.append(_pool_source(path, decisions, new, findings))
                digests.append([one.sha256 for one in new])
            editor.report(path, labelled, new, findings, is_all_data=trains)
        if files:
            return _without_repeats(result, digests)
    return result


def _is_labelled(source: Source) -> bool:
    return source.annotations.format != "none"


def _teaches(image: DecidedImage) -> bool:
    return image.complete or any(decision.accepted for decision in image.decisions)


def _without_repeats(sources: Sequence[Source], digests: Sequence[Sequence[str]]) -> list[Source]:
    """An image that now has labels leaves the unlabelled replay images, which would contradict them."""
    pairs = list(zip(sources, digests, strict=True))
    decided = {one for source, own in pairs if source.annotations.format == KIND for one in own}
    result = []
    for source, own in pairs:
        kept = np.array([_is_labelled(source) or one not in decided for one in own], bool)
        if kept.all():
            result.append(source)
        elif kept.any():
            result.append(
                replace(source, annotations=source.annotations.select_images(kept), files=source.files.select(kept))
            )
    return result


def _pool_source(path: Path, decisions: Decisions, images: Sequence[DecidedImage], findings: Findings) -> Source:
    """Only a complete image has background. A box that was left open in one is an ignore region."""
    names, records, boxes = decisions.classes, [], BoxList()
    for index, image in enumerate(images):
        shown = set()
        for decision in image.decisions:
            if (box := decision.proposal) and (decision.accepted or (decision.accepted is None and image.complete)):
                score = np.nan if box.score is None else box.score
                boxes.add(index, names.index(box.name), box.box, not decision.accepted, np.nan, True, score)
                shown.add(names.index(box.name))
        absent = tuple(at for at in range(len(names)) if at not in shown and image.complete)
        partial = () if image.complete else tuple(sorted(shown))
        records.append(ImageRecord(index + 1, str(_located(path, image)), None, absent, partial))
    categories = [Category(number, name) for number, name in enumerate(names, 1)]
    annotations = Annotations(path, KIND, categories, records, boxes.finish())
    files = check_images(annotations, None, findings)
    corners, limits = annotations.boxes.corners, np.tile(files.sizes[annotations.boxes.images], 2)
    if (outside := (corners > limits + 1).any(1)).any():
        raise DinoExtendError(
            f"{path} has the box {corners[outside][0].tolist()}, which is outside its image "
            f"{files.paths[annotations.boxes.images[outside][0]]}. Save the decisions again from the review page."
        )
    folder = os.path.commonpath([Path(one).parent for one in files.paths])
    return Source("train", DataSource(image_dir=Path(folder), json_file=path), annotations, files)


def _located(path: Path, image: DecidedImage) -> Path:
    places = (Path(image.image), path.parent / str(image.exported))
    if found := next(
        (place for place in places if "\0" not in str(place) and file_digest(place) == image.sha256), None
    ):
        return found
    raise DinoExtendError(
        f"{path} has decisions on {image.image}, which is gone or has changed. Put it back, or keep the file in the "
        f"review's folder, which has a copy as {image.exported}."
    )


class _Editor:
    """Corrects labelled images. A decision counts only while the labels there are those that the person saw."""

    def __init__(self, decisions: Decisions, vocabulary: Vocabulary) -> None:
        self.classes, self.vocabulary = list(map(vocabulary.meaning, decisions.classes)), vocabulary
        self.wanted = {one.sha256: one for one in decisions.images if not one.exported and _teaches(one)}
        self.applied: set[tuple[str, Decision]] = set()
        self.stale: dict[str, None] = {}

    def edited(self, source: Source, digests: Sequence[str]) -> Source:
        if not _is_labelled(source) or self.wanted.keys().isdisjoint(digests):
            return source
        annotations, added = source.annotations, BoxList()
        boxes, kept = annotations.boxes, np.ones(len(annotations.boxes), bool)
        class_ids = self.vocabulary.class_ids((category.name for category in annotations.categories), self.classes)
        box_ids = np.array([-1 if each is None else each for each in class_ids], int)[boxes.categories]
        # A first box of a category would make it count as labelled in every image of the source.
        usable = range(len(class_ids)) if source.spec.labelled_classes or annotations.format == KIND else ()
        category_of = {class_ids[at]: at for at in (*usable, *source.boxed_categories) if class_ids[at] is not None}
        for image, digest in enumerate(digests):
            for decision in self.wanted[digest].decisions if digest in self.wanted else ():
                own = np.flatnonzero((boxes.images == image) & (box_ids >= 0) & ~boxes.crowd & kept)
                label, proposal = decision.label, decision.proposal
                if not decision.accepted or self._is_done(decision, boxes.corners[own], box_ids[own]):
                    continue
                old = own[self._same(label, boxes.corners[own], box_ids[own])][:1] if label else own[:0]
                is_taken = not label and proposal and _near(proposal, boxes.corners[own]).any()
                category = category_of.get(self._class_id(proposal)) if proposal else None
                if (label and not len(old)) or is_taken or (proposal and category is None):
                    self.stale[f"{source.files.paths[image]}: {_describe(decision)}"] = None
                    continue
                kept[old] = False
                if proposal and category is not None:
                    corners = np.minimum(proposal.box, np.tile(source.files.sizes[image], 2))
                    if not (corners[2:] > corners[:2]).all():
                        raise DinoExtendError(
                            f"The decisions put a box at {list(proposal.box)}, outside {source.files.paths[image]}. "
                            "Save them again from the review page."
                        )
                    added.add(image, category, tuple(corners), model_labelled=True, score=proposal.score or np.nan)
                self.applied.add((digest, decision))
        columns = zip(vars(boxes.select(kept)).values(), vars(added.finish()).values(), strict=True)
        joined = Boxes(*map(np.concatenate, columns))
        annotations = replace(annotations, boxes=joined.select(np.argsort(joined.images, kind="stable")))
        return replace(source, annotations=annotations, boxed_elsewhere=frozenset(source.boxed_categories))

    def _class_id(self, box: NamedBox) -> int | None:
        return self.vocabulary.class_ids([box.name], self.classes)[0]

    def _same(self, box: NamedBox, corners: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        return (np.abs(corners - box.box).max(1) <= SAME_BOX) & (class_ids == self._class_id(box))

    def _is_done(self, decision: Decision, corners: np.ndarray, class_ids: np.ndarray) -> bool:
        """Whether the label file has since been corrected to the same effect."""
        label, proposal = decision.label, decision.proposal
        if label and self._same(label, corners, class_ids).any():
            return False
        if proposal is None:
            return label is not None and not _near(label, corners).any()
        return bool((_near(proposal, corners) & (class_ids == self._class_id(proposal))).any())

    def report(
        self, path: Path, present: set[str], new: Sequence[DecidedImage], findings: Findings, *, is_all_data: bool
    ) -> None:
        complete = sum(one.complete for one in new)
        done = [f"corrected {counted(len(self.applied), 'label')}"] * bool(self.applied)
        done += [f"added {counted(len(new), 'image')} ({complete:,} complete)"] * bool(new and is_all_data)
        findings.note(KIND, f"{path}: {' and '.join(done) or 'no decision changes this data'}.")
        if self.stale:
            message = (
                f"{path}: left out {counted(len(self.stale), 'decision')}, as the labels there have changed since the "
                "review. The labels count as they are now. To check them, run `review` again."
            )
            findings.warn(KIND, message, self.stale)
        if is_all_data and (absent := [one.image for digest, one in self.wanted.items() if digest not in present]):
            message = (
                f"{path}: left out the decisions on {counted(len(absent), 'image')} that the training and validation "
                "data lack, or that have been edited since the review."
            )
            findings.note(KIND, message, absent)


def _near(box: NamedBox, corners: np.ndarray) -> np.ndarray:
    return overlaps(np.array([box.box]), corners)[0] >= SAME_OBJECT_IOU


def _describe(decision: Decision) -> str:
    box = decision.label or decision.proposal
    assert box is not None
    return f"{box.name} at {[round(side) for side in box.box]}"
