"""The images to label, with any labels that they already have, and the COCO file that adds the model's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import coco_boxes
from dino_extend.core.display import warn
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Boxes, BoxList
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.data.images import probe_image
from dino_extend.data.source import Source, load_source
from dino_extend.prepare.alignment import align, join_images
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.prepare.report import raise_on_errors
from dino_extend.retention.pseudo_labels import PseudoLabels, add_to_coco
from dino_extend.spec import DataSource

FORMAT_VERSION = 1


def read_labels(labels: Path, image_dir: Path) -> Source:
    """A COCO file, or a folder of label files."""
    findings, key = Findings(), "label_dir" if labels.is_dir() else "json_file"
    source = load_source("train", DataSource.model_validate({"image_dir": image_dir, key: labels}), findings)
    raise_on_errors(findings)
    for finding in findings.at("warning"):
        if finding.kind != "no_label_file":  # those are the images to label
            warn(str(finding))
    return source


@dataclass(frozen=True)
class Draft:
    classes: list[str]  # those to label, and then any others that have boxes
    wanted: int  # how many are to be labelled
    images: ImageSet
    given: Boxes  # the boxes of `images` as they were read, with their scores and marks

    @classmethod
    def start(cls, names: Sequence[str], source: Source | None) -> Self:
        if source is None:
            return cls(list(names), len(names), join_images([], len(names)), BoxList().finish())
        vocabulary, annotations = Vocabulary({}, ()), source.annotations
        classes = [*names, *vocabulary.lacking([source], names)]
        aligned = align(source, classes, vocabulary, Findings())
        # A labelling tool also lists the images that nobody has reached. But where a model has been over them, an
        # image without boxes is empty, and the false positives that someone deleted must not come back.
        if not annotations.boxes.model_labelled.any():
            unreached = np.array([image.absent is None for image in annotations.images])
            unreached[annotations.boxes.images] = False
            aligned.images.coverage[unreached] = Coverage.UNLABELLED
        return cls(classes, len(names), aligned.images, aligned.boxes)

    def unfinished(self) -> list[Path]:
        """The images that are not completely labelled for the wanted classes."""
        lacking = (self.images.coverage[:, : self.wanted] != Coverage.COMPLETE).any(1)
        return self.images.select(np.flatnonzero(lacking)).paths()

    def with_unlabelled(self, paths: Sequence[Path]) -> Self:
        unlabelled = replace(
            join_images([], len(self.classes)),
            encoded_paths=np.array([os.fsencode(path) for path in paths], dtype=bytes),
            sizes=np.array([probe_image(path)[0] for path in paths], dtype=np.int64).reshape(-1, 2),
            coverage=np.full((len(paths), len(self.classes)), Coverage.UNLABELLED, np.uint8),
            starts=np.zeros(len(paths) + 1, np.int64),
        )
        return replace(self, images=ImageSet.join([self.images, unlabelled]))

    def as_coco(self, labels: PseudoLabels, image_dir: Path, model: str) -> CocoWriter:
        """Ids count from 1, as labelling tools expect."""
        description = f"Model-labelled: the boxes that are marked model_labelled were proposed by {model}."
        thresholds = {self.classes[class_id]: threshold for class_id, threshold in labels.thresholds.items()}
        record = {"format_version": FORMAT_VERSION, "model": model, "thresholds": thresholds}
        # FiftyOne's export drops the description, and keeps the contributor.
        info = {"contributor": f"Model-labelled by {model}", "dino_extend": record}
        coco, images = CocoWriter(dict(enumerate(self.classes, 1)), description, **info), self.images
        for index, (width, height) in enumerate(images.sizes.tolist()):
            name = Path(os.path.relpath(images.path(index), image_dir)).as_posix()
            lvis = self._lvis_fields(index, labels)
            coco.add_image(index + 1, file_name=name, width=width, height=height, **lvis)
        bboxes = np.round(coco_boxes(self.given.corners), 4).tolist()
        columns = (images.owners().tolist(), images.class_ids.tolist(), bboxes, images.crowd)
        for index, (image, class_id, bbox, crowd) in enumerate(zip(*columns, strict=True)):
            coco.add_box(image + 1, class_id + 1, bbox, iscrowd=crowd, **self.given.provenance(index))
        add_to_coco(coco, labels, first_category_id=1)
        return coco

    def _lvis_fields(self, index: int, labels: PseudoLabels) -> dict[str, Any]:
        """A class that only the given labels have must not count as absent from the images that they do not cover."""
        coverage = self.images.coverage[index].copy()
        coverage[: self.wanted] = Coverage.COMPLETE
        if (coverage == Coverage.COMPLETE).all():
            return {}
        absent = coverage == Coverage.COMPLETE
        given = self.images.class_ids[self.images.span(index)]
        absent[np.concatenate([given, labels.confident[index].labels, labels.uncertain[index].labels])] = False
        lists = {"neg_category_ids": absent, "not_exhaustive_category_ids": coverage == Coverage.INCOMPLETE}
        return {key: (np.flatnonzero(chosen) + 1).tolist() for key, chosen in lists.items()}
