"""Mode `distill`: the whole detector learns, and the teacher holds the old classes in place."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from dino_extend.core.classes import require_class, short_quoted
from dino_extend.core.detections import Detections
from dino_extend.core.display import notice
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage
from dino_extend.models.backbones.trust import swaps
from dino_extend.models.protocol import Distillation, LossOptions, Network, Student
from dino_extend.retention import pseudo_labels
from dino_extend.retention.projection import Projection
from dino_extend.retention.pseudo_labels import PseudoLabels
from dino_extend.retention.strategy.base import Retention, TrainingTargets, gap_lines
from dino_extend.retention.teacher import Teacher
from dino_extend.spec.values import is_set, value_of

TEACHER_DETECTIONS = 300  # per image; generous, since everything else is trained as background
PREVIEW_THRESHOLD_IMAGES = 64
NEW_CLASS_SHARE = 1 / 6  # new classes are weighted up towards this share of the targets' total weight
MAX_NEW_CLASS_WEIGHT = 4.0


class Distill(Retention):
    """The whole detector learns. The teacher's pseudo-labels, features and queries hold the old classes in place."""

    mode = "distill"

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        if label_gaps:
            message = (
                f"{short_quoted(label_gaps)} would be forgotten by plain fine-tuning. With train.retention.mode "
                "distill, the teacher's detections stand in for the missing labels."
            )
            findings.note("forgetting", message, gap_lines(label_gaps))

    def defaults(self) -> Mapping[str, Any]:
        family = self.layout.defaults
        values = dict(family.projected if self._projects and family.projected else family.distill)
        if is_set(self.spec, "train.optim.lr_backbone"):
            values.pop("model.train_backbone", None)
        return values

    def student(self, training_size: Preprocessing, served_size: Preprocessing) -> Network:
        assert self.checkpoint is not None
        student = cast(Network, super().student(training_size, served_size))
        if learnt := [*self.checkpoint.metadata.add_on_ids, *self.new_ids]:
            student.train_only_classes(learnt)
            student.add_nms(learnt)  # a short run does not teach it to avoid duplicates
        if self._projects:  # a bias or a norm acts on every input alike, so no update of it can spare the old domain
            projected = {layer.weight for layer in student.projected_layers().values()}
            for name, weight in student.named_parameters():
                weight.requires_grad &= weight in projected or student.parameter_group(name) != "detector"
        return student

    def targets(self, teacher: Teacher) -> TrainingTargets:
        targets = self._pseudo_labelled(teacher, self._partly_labelled())
        if targets.pseudo_labels:
            pseudo_labels.describe(self.images, targets.pseudo_labels, self.classes)
        return targets

    def preview_targets(self, teacher: Teacher, shown: Collection[int], seed: int) -> TrainingTargets:
        """An image's pseudo-labels depend on the other images only through the thresholds that are not fixed."""
        images, lacking = self.images, self._partly_labelled()
        asked = set(shown).intersection(lacking)
        open_ids = sorted(set(self.old_ids) - self._fixed_thresholds().keys())
        if (images.coverage[np.ix_(sorted(asked), open_ids)] != Coverage.COMPLETE).any():
            others = np.random.default_rng(seed).permutation(sorted(set(lacking) - asked)).tolist()
            asked.update(others[: max(0, PREVIEW_THRESHOLD_IMAGES - len(asked))])
            if len(asked) < len(lacking):
                notice(
                    f"The teacher runs on {len(asked)} of {len(lacking):,} images to estimate its thresholds. "
                    "Training uses them all, so a box that scores near a threshold may be marked otherwise there. "
                    "With train.retention.thresholds set for each old class, the sheet is exact and quicker."
                )
        return self._pseudo_labelled(teacher, sorted(asked))

    def loss_options(self, supervision: Supervision, teacher: Teacher) -> LossOptions:
        """Pseudo-labels can far outnumber the new boxes, so those get more weight."""
        if self.checkpoint is None:
            return LossOptions()
        counts = supervision.object_counts()
        is_new = np.isin(np.arange(len(counts)), self.new_ids)
        weight = NEW_CLASS_SHARE / (1 - NEW_CLASS_SHARE) * counts[~is_new].sum() / max(counts[is_new].sum(), 1)
        weights = np.where(is_new, np.clip(weight, 1, MAX_NEW_CLASS_WEIGHT), 1.0)
        return LossOptions(
            class_weights=tuple(weights.tolist()),
            iou_targets=tuple((~is_new).tolist()) if self.is_released_run else (),  # they sink scores
            distillation=self._distillation(teacher),
        )

    @property
    def _projects(self) -> bool:
        """Only replay images show the old domain without the new objects, which must stay free to be learnt."""
        is_distilled = self.is_replay.any() and self.spec.train.retention.distill_weight > 0
        return bool(is_distilled and self.old_ids and self.layout.defaults.projected)

    def projection(self, student: Student, teacher: Teacher) -> Projection | None:
        if not self._projects or self.spec.train.is_dry_run:
            return None
        replay = np.random.default_rng(0).permutation(np.flatnonzero(self.is_replay))
        return Projection.of(cast(Network, student), teacher, self.images.select(replay).paths())

    def _distillation(self, teacher: Teacher) -> Distillation | None:
        """On the replay images. On the new classes' own, it would slow their learning and hold on to mistakes."""
        weight, replay = self.spec.train.retention.distill_weight, self.images.select(np.flatnonzero(self.is_replay))
        if not (weight and len(replay) and self.checkpoint and self.old_ids):
            return None
        if swaps(self.checkpoint.metadata.backbone, self.spec.model):  # its features do not line up with the teacher's
            return None
        base = teacher.load_base()
        is_open = torch.from_numpy(replay.coverage[:, : len(base.classes)] != Coverage.COMPLETE)
        pairs = zip(replay.paths(), is_open, strict=True)
        return Distillation(base, weight, {str(path): classes for path, classes in pairs if classes.any()})

    @property
    def start_weight_share(self) -> float:
        averages = self.checkpoint is not None and value_of(self.spec, "train.ema.enabled")
        return self.spec.train.retention.old_weight_share if averages else 0.0

    def _partly_labelled(self) -> list[int]:
        """The images whose labels do not cover every old class."""
        return np.flatnonzero((self.images.coverage[:, self.old_ids] != Coverage.COMPLETE).any(1)).tolist()

    def _pseudo_labelled(self, teacher: Teacher, indices: Sequence[int]) -> TrainingTargets:
        labels = self.label(teacher, indices) if self.old_ids else None
        supervision = pseudo_labels.as_labelled(self.images, self._replay_negatives())
        return TrainingTargets(pseudo_labels.with_pseudo_labels(supervision, labels) if labels else supervision, labels)

    def label(self, teacher: Teacher, indices: Sequence[int]) -> PseudoLabels:
        """The other images get no pseudo-labels, and do not affect the thresholds."""
        images, limits = self.images, (TEACHER_DETECTIONS, pseudo_labels.MIN_SCORE)

        def for_every_image(asked: Sequence[int], found: Sequence[Detections]) -> list[Detections]:
            by_image = dict(zip(asked, found, strict=True))
            return [by_image.get(index, Detections.empty()) for index in range(len(images))]

        paths = [images.path(index) for index in indices]
        first, second = for_every_image(indices, teacher.detect(paths, *limits, "Labelling old classes")), None
        fixed = self._fixed_thresholds()
        if self.spec.train.retention.confirm_labels:
            lowest = min([pseudo_labels.THRESHOLD_RANGE[0], *fixed.values()])
            asked = [index for index in indices if len(first[index].above(lowest))]
            paths, widths = [images.path(index) for index in asked], images.sizes[asked, 0].tolist()
            second = for_every_image(asked, teacher.detect_again(paths, widths, *limits))
        return pseudo_labels.make_pseudo_labels(images, first, self.old_ids, fixed, second)

    def _fixed_thresholds(self) -> dict[int, float]:
        thresholds = self.spec.train.retention.thresholds
        return {require_class(self.classes, name): value for name, value in thresholds.items()}
