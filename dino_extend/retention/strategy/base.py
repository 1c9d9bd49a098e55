"""What a retention strategy is, and plain fine-tuning as the simplest."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dino_extend.checkpoint.detector import build_network
from dino_extend.checkpoint.layouts import TAO, Layout
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import to_train_at
from dino_extend.checkpoint.surgery import restore_bias
from dino_extend.core.classes import is_background, short_list, short_quoted
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.models.protocol import LossOptions, Student
from dino_extend.retention.projection import Projection
from dino_extend.retention.pseudo_labels import PseudoLabels
from dino_extend.retention.teacher import Teacher
from dino_extend.spec import Spec


class TrainingTargets(NamedTuple):
    supervision: Supervision
    pseudo_labels: PseudoLabels | None = None  # the teacher's part of it


@dataclass(frozen=True)
class Retention:
    """Plain fine-tuning: mode `off`, and the base class of the other strategies."""

    mode: ClassVar[str] = "off"
    trains_old_weights: ClassVar[bool] = True

    spec: Spec
    checkpoint: Checkpoint | None
    classes: Sequence[str]
    images: ImageSet  # those that are trained on
    is_replay: np.ndarray  # (images,) bool
    is_released_run: bool = False  # it resumes a run whose resume record is 1 or 2

    @property
    def new_ids(self) -> list[int]:
        return list(self.checkpoint.metadata.untrained_rows if self.checkpoint else range(len(self.classes)))

    @property
    def continued_ids(self) -> list[int]:
        """The classes whose add-on trains on."""
        return []

    @property
    def old_ids(self) -> list[int]:
        learnt = {*self.new_ids, *self.continued_ids}
        return [index for index, name in enumerate(self.classes) if index not in learnt and not is_background(name)]

    @property
    def layout(self) -> Layout:
        return self.checkpoint.layout if self.checkpoint else TAO

    def check_spec(self, findings: Findings) -> None:
        """Report the keys that this mode cannot honour."""
        if self.checkpoint and self.layout.takes_only_add_ons:
            findings.error(
                "only_add_ons",
                f"Mode {self.mode} trains the network itself, but {self.checkpoint.path} ({self.layout.title}) can "
                "only be run. Set train.retention.mode to exact, and name a class of the data in model.add_classes.",
            )
        if self.spec.train.folds:
            message = f"train.folds cross-validates only an add-on, and mode {self.mode} trains none."
            findings.error("folds", f"{message} Remove the key, and give dataset.val_data_sources.")
        if self.spec.model.class_replaces:
            message = f"model.class_replaces applies only to an add-on's classes, and mode {self.mode} trains none."
            findings.error("class_replaces", f"{message} Remove the key, or set train.retention.mode to exact.")

    def check_backbone_swap(self, old_backbone: str) -> None:
        """Raise if this mode cannot replace `old_backbone` with `model.backbone`."""

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        """Report the risk of forgetting. `label_gaps` describes, by name, the old classes that lack labels."""
        if label_gaps:
            message = (
                f"{short_quoted(label_gaps)} will be forgotten: with train.retention.mode off, objects with no box are "
                "taught as background. Set it to distill or exact to keep them."
            )
            findings.warn("forgetting", message, gap_lines(label_gaps))

    def defaults(self) -> Mapping[str, Any]:
        """The spec's values, by key, that suit this mode and this model better than TAO's."""
        return self.layout.defaults.off

    def schedule(self) -> Mapping[str, Any]:
        """More such values, which only a new run takes."""
        return {}

    def describe(self, training_size: Preprocessing, served_size: Preprocessing) -> str:
        """What the run trains, and what comes of it."""
        add_on_ids = self.checkpoint.metadata.add_on_ids if self.checkpoint else []
        names = short_list([self.classes[class_id] for class_id in add_on_ids])
        relearnt = f" It has no add-on, and learns {names} again from these images." if names else ""
        return f"The whole network trains at {training_size.size_text}.{relearnt}"

    def student(self, training_size: Preprocessing, served_size: Preprocessing) -> Student:
        """From the starting checkpoint."""
        assert self.checkpoint is not None
        network = build_network(to_train_at(self.checkpoint, training_size), self.spec.model)
        restore_bias(network, [*self.checkpoint.metadata.add_on_ids, *self.new_ids])
        return network

    def targets(self, teacher: Teacher) -> TrainingTargets:
        return TrainingTargets(Supervision.plain(self.images))

    def preview_targets(self, teacher: Teacher, shown: Collection[int], seed: int) -> TrainingTargets:
        """Like `targets`, but faster, and valid only for the images in `shown`."""
        return self.targets(teacher)

    def loss_options(self, supervision: Supervision, teacher: Teacher) -> LossOptions:
        return LossOptions()

    def projection(self, student: Student, teacher: Teacher) -> Projection | None:
        return None

    @property
    def fixed_views(self) -> int:
        """If not 0, each image is augmented in only so many ways, whose frozen features are cached."""
        return 0

    @property
    def steps_need_pixels(self) -> bool:
        return True

    @property
    def start_weight_share(self) -> float:
        """The starting weights' share in the weight average."""
        return 0.0

    def _replay_negatives(self) -> np.ndarray:
        """(images, classes) bool: the replay images that are taken to hold none of a class that is being learnt."""
        is_learnt = np.isin(np.arange(len(self.classes)), [*self.new_ids, *self.continued_ids])
        wanted = self.spec.train.retention.replay_negatives and self.checkpoint is not None
        return wanted & self.is_replay[:, None] & is_learnt & (self.images.coverage == Coverage.UNLABELLED)


def gap_lines(label_gaps: Mapping[str, str]) -> list[str]:
    return [f"{name}: {gap}" for name, gap in label_gaps.items()]
