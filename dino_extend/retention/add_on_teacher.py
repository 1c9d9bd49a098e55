"""An accurate add-on as the teacher of a fast one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dino_extend.checkpoint.add_on_file import extended
from dino_extend.checkpoint.detector import build_extended
from dino_extend.checkpoint.stored_size import with_stored_size
from dino_extend.checkpoint.surgery import base_of
from dino_extend.core.classes import find_class, short_quoted
from dino_extend.core.detections import Detections
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.predict import predict_each
from dino_extend.retention.pseudo_labels import CLEAR_SCORE, PseudoLabels, make_pseudo_labels
from dino_extend.retention.teacher import Teacher


def add_on_labels(path: Path, teacher: Teacher, images: ImageSet, classes: Mapping[int, str]) -> PseudoLabels:
    """Its detections of `classes`. In a labelled image, one that has no box may be a missed object, and is ignored."""
    assert teacher.checkpoint is not None
    base = with_stored_size(base_of(teacher.checkpoint), teacher.preprocessing)
    model = build_extended(extended(base, path), teacher.spec.model).to(teacher.device)
    own_ids = {class_id: find_class(model.classes, name) for class_id, name in classes.items()}
    if lacking := [classes[class_id] for class_id, own in own_ids.items() if own is None]:
        raise DinoExtendError(f"The teacher {path} lacks {short_quoted(lacking)}. Give an add-on for every new class.")
    new_ids = {own: class_id for class_id, own in own_ids.items() if own is not None}

    def detect(paths: Sequence[Path]) -> list[Detections]:
        with model.caching(teacher.features(for_training=True)), model.without_base():
            results = predict_each(model, paths, teacher.preprocessing, progress="Labelling with the teacher")
            return [one.renumbered(new_ids) if isinstance(one, Detections) else Detections.empty() for one in results]

    found, is_labelled = map_across_ranks(detect, images.paths()), images.coverage == Coverage.COMPLETE
    blind = replace(images, coverage=np.full_like(images.coverage, Coverage.UNLABELLED))
    labels = make_pseudo_labels(blind, found, list(classes), dict.fromkeys(classes, CLEAR_SCORE))
    for index, (sure, unsure) in enumerate(zip(labels.confident, labels.uncertain, strict=True)):
        is_open = ~is_labelled[index]
        labels.confident[index] = sure[is_open[sure.labels]]
        labels.uncertain[index] = Detections.join([sure[~is_open[sure.labels]], unsure[is_open[unsure.labels]]])
    return labels
