"""What a retention strategy is, and plain fine-tuning as the simplest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from dino_extend.checkpoint.detector import is_transformers
from dino_extend.checkpoint.layouts import Role
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import BIAS_DROP
from dino_extend.core.classes import is_background, short_list, short_quoted
from dino_extend.core.display import notice
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.models import Detector
from dino_extend.models.protocol import LossOptions
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.head_tuning import HeadTuning
from dino_extend.retention.projection import Projection
from dino_extend.retention.pseudo_labels import PseudoLabels
from dino_extend.retention.teacher import Teacher
from dino_extend.spec import Spec
from dino_extend.spec.migration import left_open
from dino_extend.spec.values import applies, as_typed, keeps_old_classes, value_of

if TYPE_CHECKING:
    from dino_extend.retention.callbacks import HeadRefit, WeightAveraging


_FRAMEWORKS = {"idea": "IDEA's code", "mmdetection": "MMDetection", "transformers": "transformers"}


class TrainingTargets(NamedTuple):
    supervision: Supervision
    pseudo_labels: PseudoLabels | None = None  # the teacher's part of it


@dataclass(frozen=True)
class Retention:
    """Plain fine-tuning: mode `off`, and the base class of the other strategies."""

    trains_old_weights: ClassVar[bool] = True

    spec: Spec
    checkpoint: Checkpoint | None
    classes: Sequence[str]
    images: ImageSet  # those that are trained on
    is_replay: np.ndarray  # (images,) bool

    @property
    def new_ids(self) -> list[int]:
        return list(self.checkpoint.metadata.untrained_rows if self.checkpoint else range(len(self.classes)))

    @property
    def old_ids(self) -> list[int]:
        new = set(self.new_ids)
        return [index for index, name in enumerate(self.classes) if index not in new and not is_background(name)]

    @property
    def trained_classes(self) -> dict[int, str]:
        """By class id, in the order in which the targets number them."""
        return dict(enumerate(self.classes))

    @property
    def framework(self) -> str:
        """The one that the starting model came from."""
        return _FRAMEWORKS.get(self.checkpoint.layout.name, "TAO") if self.checkpoint else "TAO"

    def with_spec(self, spec: Spec) -> "Retention":
        """The strategy of another spec, for the same model and images."""
        from dino_extend.retention.strategy import strategy_of  # which imports the subclasses

        return strategy_of(spec)(spec, self.checkpoint, self.classes, self.images, self.is_replay)

    def check_spec(self, findings: Findings) -> None:
        """Report the keys that this mode cannot honour."""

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

    def decide(self, teacher: Teacher) -> dict[str, Any]:
        """A value, by key, for some of what the spec leaves open. It says which, and why. Call it until none come."""
        defaults = self._transformers_defaults() if is_transformers(self.checkpoint) else {}
        if values := {key: value for key, value in left_open(self.spec, defaults).items() if applies(self.spec, key)}:
            listed = ", ".join(f"{key}={as_typed(value)}" for key, value in values.items())
            notice(f"These are the defaults for transformers' detectors: {listed}.")
        return values

    def _transformers_defaults(self) -> dict[str, Any]:
        """TAO's rates are too high for these."""
        return {"train.optim.lr": 5e-5, "train.optim.lr_backbone": 5e-6}

    def prepare_model(self, detector: Detector) -> Detector:
        """The student, from the starting checkpoint's detector."""
        branch_ids = list(chain.from_iterable(queries.columns for queries in detector.query_sets[1:]))
        if branch_ids:
            notice(
                f"{short_list([self.classes[index] for index in branch_ids])} had an exact branch. The result is an "
                "ordinary detector without one, which learns them again from these images. To keep the branch as "
                "it is, set train.retention.mode to exact."
            )
        return restore_bias(detector.without_branches(), [*self.new_ids, *branch_ids])

    def targets(self, teacher: Teacher) -> TrainingTargets:
        return TrainingTargets(Supervision.plain(self.images))

    def preview_targets(self, teacher: Teacher, shown: Collection[int], seed: int) -> TrainingTargets:
        """Like `targets`, but faster, and valid only for the images in `shown`."""
        return self.targets(teacher)

    def loss_options(self, supervision: Supervision, teacher: Teacher) -> LossOptions:
        return LossOptions()

    def projection(self, student: Detector, teacher: Teacher) -> Projection | None:
        return None

    def head_tuning(
        self, supervision: Supervision, options: LossOptions, teacher: Teacher, projection: Projection | None = None
    ) -> HeadTuning | None:
        """`options` and `projection` are training's."""
        return None

    @property
    def fixed_views(self) -> int:
        """If not 0, each image is augmented in only so many ways."""
        return 0

    def feature_cache(self, detector: Detector, teacher: Teacher) -> FeatureCache | None:
        """For the part of `detector` that is frozen."""
        return None

    @property
    def start_weight_share(self) -> float:
        """The starting weights' share in the weight average."""
        return 0.0

    def callbacks(
        self,
        detector: Detector,
        fresh: Collection[str],
        supervision: Callable[[], Supervision],
        preprocessing: Preprocessing,
        features: FeatureCache | None,
    ) -> tuple["WeightAveraging", "HeadRefit"]:
        """The class heads and the parameters in `fresh` are not averaged with their starting values."""
        # Imported here so that `validate` does not load Lightning.
        from dino_extend.retention.callbacks import HeadRefit, WeightAveraging

        train = self.spec.train
        names = {name for name, _ in detector.named_parameters() if detector.parameter_group(name) != "class_heads"}
        decay = train.ema.decay if value_of(self.spec, "train.ema.enabled") else 0.0
        averaging = WeightAveraging(detector, decay, self.start_weight_share, names.difference(fresh))
        refit_ids = [index for index, own in enumerate(self.trained_classes) if self._refits and own in self.new_ids]
        return averaging, HeadRefit(detector, averaging, refit_ids, supervision, preprocessing, features)

    @property
    def _refits(self) -> bool:
        train = self.spec.train
        return train.retention.refit and keeps_old_classes(self.spec) and train.optim.lr > 0 and not train.is_dry_run

    def _replay_negatives(self) -> np.ndarray:
        """(images, classes) bool: the replay images that are taken to hold none of a new class."""
        is_new = np.isin(np.arange(len(self.classes)), self.new_ids)
        wanted = self.spec.train.retention.replay_negatives and self.checkpoint is not None
        return wanted & self.is_replay[:, None] & is_new & (self.images.coverage == Coverage.UNLABELLED)


def restore_bias(detector: Detector, class_ids: Sequence[int]) -> Detector:
    """Undo the low bias with which `remap` silenced new classes. It would not recover within a short run."""
    detector.shift_class_bias(class_ids, BIAS_DROP[Role.HEAD], BIAS_DROP[Role.PROPOSAL_HEAD])
    return detector


def gap_lines(label_gaps: Mapping[str, str]) -> list[str]:
    return [f"{name}: {gap}" for name, gap in label_gaps.items()]
