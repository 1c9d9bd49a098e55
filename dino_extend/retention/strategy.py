"""One strategy per `train.retention.mode`. It owns everything that differs between the modes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, ClassVar, NamedTuple, get_args

import numpy as np
import torch

from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.layouts import Role
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import BIAS_DROP
from dino_extend.core.classes import is_background, quoted, require_class, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.models import Detector
from dino_extend.models.architecture import BranchDepth
from dino_extend.models.backbones.trust import swaps
from dino_extend.models.protocol import Distillation, LossOptions
from dino_extend.retention import pseudo_labels
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.head_tuning import HeadTuning
from dino_extend.retention.probe import probe_ap
from dino_extend.retention.pseudo_labels import PseudoLabels
from dino_extend.retention.teacher import Teacher
from dino_extend.spec import Spec
from dino_extend.spec.migration import DEPTH_KEY, MODE_KEY
from dino_extend.spec.values import keeps_old_classes, value_of

if TYPE_CHECKING:
    from dino_extend.retention.callbacks import HeadRefit, WeightAveraging

TEACHER_DETECTIONS = 300  # per image; generous, since everything else is trained as background
PREVIEW_THRESHOLD_IMAGES = 64
NEW_CLASS_SHARE = 1 / 6  # new classes are weighted up towards this share of the targets' total weight
MAX_NEW_CLASS_WEIGHT = 4.0
REPLAY_CLASS_WEIGHT = 4.0  # of the distilled scores. On images of the new classes, more than 1 slows their learning
# Distilling on the new classes' own images slows their learning. A shorter run cannot afford that, and forgets less.
LONG_EPOCH_STEPS = 33
BRANCH_DENOISING_GROUPS = 10
AUTO_MAX_IMAGES = 256  # a class that is rarer than 5 objects in so many is hard to hold anyway
AUTO_CHUNK = 32
PROBE_AP = 0.1  # probes gave about 0 where a full run at that depth fell short, and 0.2 or more elsewhere
INFERENCE_COSTS = {
    "decoder": "adds only a small decoder to inference",
    "encoder": "adds a second encoder and a small decoder to inference",
    "backbone": "adds a whole second network to inference",
}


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

    def with_spec(self, spec: Spec) -> "Retention":
        """The strategy of another spec, for the same model and images."""
        return strategy_of(spec)(spec, self.checkpoint, self.classes, self.images, self.is_replay)

    def check_spec(self, findings: Findings) -> None:
        """Report the keys that this mode cannot honour."""

    def check_backbone_swap(self, old_backbone: str) -> None:
        """Raise if this mode cannot replace `old_backbone` with `model.backbone`."""

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        """Report the risk of forgetting. `label_gaps` describes, by name, the old classes that lack labels."""
        if label_gaps:
            message = (
                f"{quoted(label_gaps)} will be forgotten: with train.retention.mode off, objects with no box are "
                "taught as background. Set it to distill or exact to keep them."
            )
            findings.warn("forgetting", message, _gap_lines(label_gaps))

    def decide(self, teacher: Teacher) -> dict[str, str]:
        """A value, by key, for what the spec leaves to `auto`. It says which, and why."""
        return {}

    def prepare_model(self, detector: Detector) -> Detector:
        """The student, from the starting checkpoint's detector."""
        branch_ids = list(chain.from_iterable(queries.columns for queries in detector.query_sets[1:]))
        if branch_ids:
            notice(
                f"{', '.join(self.classes[index] for index in branch_ids)} had an exact branch. The result is an "
                "ordinary detector without one, which learns them again from these images. To keep the branch as "
                "it is, set train.retention.mode to exact."
            )
        return _restore_bias(detector.without_branches(), [*self.new_ids, *branch_ids])

    def targets(self, teacher: Teacher) -> TrainingTargets:
        return TrainingTargets(Supervision.plain(self.images))

    def preview_targets(self, teacher: Teacher, shown: Collection[int], seed: int) -> TrainingTargets:
        """Like `targets`, but faster, and valid only for the images in `shown`."""
        return self.targets(teacher)

    def loss_options(self, supervision: Supervision, teacher: Teacher) -> LossOptions:
        return LossOptions()

    def head_tuning(self, supervision: Supervision, options: LossOptions, teacher: Teacher) -> HeadTuning | None:
        """`options` are training's."""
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
        refits = train.retention.refit and keeps_old_classes(self.spec) and train.optim.lr > 0 and not train.is_dry_run
        refit_ids = [index for index, own in enumerate(self.trained_classes) if refits and own in self.new_ids]
        return averaging, HeadRefit(detector, averaging, refit_ids, supervision, preprocessing, features)

    def _replay_negatives(self) -> np.ndarray:
        """(images, classes) bool: the replay images that are taken to hold none of a new class."""
        is_new = np.isin(np.arange(len(self.classes)), self.new_ids)
        wanted = self.spec.train.retention.replay_negatives and self.checkpoint is not None
        return wanted & self.is_replay[:, None] & is_new & (self.images.coverage == Coverage.UNLABELLED)


class Distill(Retention):
    """The whole detector learns. The teacher's pseudo-labels, features and queries hold the old classes in place."""

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        if label_gaps:
            message = (
                f"{quoted(label_gaps)} would be forgotten by plain fine-tuning. With train.retention.mode distill, "
                "the teacher's detections stand in for the missing labels."
            )
            findings.note("forgetting", message, _gap_lines(label_gaps))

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
            iou_targets=tuple((~is_new).tolist()),
            distillation=self._distillation(supervision, teacher) if self.is_replay.any() or self._is_long else None,
        )

    @property
    def _is_long(self) -> bool:
        """By the epoch and not the run, so that raising train.num_epochs gives the weights of an unbroken run."""
        batches = math.ceil(len(self.images) / self.spec.dataset.batch_size)
        return batches / self.spec.train.accumulate_grad_batches >= LONG_EPOCH_STEPS

    def head_tuning(self, supervision: Supervision, options: LossOptions, teacher: Teacher) -> HeadTuning | None:
        distillation = options.distillation or self._distillation(supervision, teacher)
        if distillation is None:
            return None
        features = FeatureCache(distillation.teacher, "decoder", teacher.key, teacher.cache)
        return HeadTuning(self.spec, supervision, teacher.preprocessing, options, distillation, features)

    def _distillation(self, supervision: Supervision, teacher: Teacher) -> Distillation | None:
        """On the replay images, or else on those with old objects.

        Outside its own domain the teacher's outputs are arbitrary, and holding them stops the student from learning.
        """
        weight, images = self.spec.train.retention.distill_weight, supervision.images
        if not weight or self.checkpoint is None or not self.old_ids:
            return None
        if swaps(self.checkpoint.metadata.backbone, self.spec.model):  # its features do not line up with the teacher's
            return None
        chosen, class_weight = np.flatnonzero(self.is_replay), REPLAY_CLASS_WEIGHT
        if not len(chosen):
            owners = images.owners()
            chosen, class_weight = np.unique(owners[np.isin(images.class_ids, self.old_ids) & ~supervision.ignored]), 1
        return Distillation(teacher.load(), weight, set(map(str, images.select(chosen).paths())), class_weight)

    @property
    def start_weight_share(self) -> float:
        averages = self.checkpoint is not None and value_of(self.spec, "train.ema.enabled")
        return self.spec.train.retention.old_weight_share if averages else 0.0

    def _partly_labelled(self) -> list[int]:
        """The images whose labels do not cover every old class."""
        return np.flatnonzero((self.images.coverage[:, self.old_ids] != Coverage.COMPLETE).any(1)).tolist()

    def _pseudo_labelled(self, teacher: Teacher, indices: Sequence[int]) -> TrainingTargets:
        labels = self._label(teacher, indices) if self.old_ids else None
        supervision = pseudo_labels.as_labelled(self.images, self._replay_negatives())
        return TrainingTargets(pseudo_labels.with_pseudo_labels(supervision, labels) if labels else supervision, labels)

    def _label(self, teacher: Teacher, indices: Sequence[int]) -> PseudoLabels:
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


class Exact(Retention):
    """The detector is frozen, and a branch with its own queries learns the new classes."""

    trains_old_weights = False

    @property
    def trained_classes(self) -> dict[int, str]:
        return {class_id: self.classes[class_id] for class_id in self.new_ids}

    @property
    def depth(self) -> BranchDepth:
        depth = self.spec.train.retention.branch_depth
        assert depth != "auto", "`decide` comes first"
        return depth

    @property
    def _may_train_backbone(self) -> bool:
        return self.spec.model.train_backbone and "backbone" not in self.spec.train.freeze

    def decide(self, teacher: Teacher) -> dict[str, str]:
        """The shallowest branch whose frozen input shows the new classes."""
        if self.spec.train.retention.branch_depth != "auto":
            return {}
        if self.spec.train.is_dry_run:
            notice(f"A dry run does not probe the branch's depth, and tries decoder. To try another, set {DEPTH_KEY}.")
            return {DEPTH_KEY: "decoder"}
        supervision = self.targets(teacher).supervision
        depths = [depth for depth in get_args(BranchDepth) if depth != "backbone" or self._may_train_backbone]
        chosen, results = depths[-1], {}
        for depth in depths[:-1]:
            if (ap := self.probe(depth, supervision, teacher)) is not None:
                results[depth] = f"{depth} {100 * ap:.0f}"
            if ap is None or ap >= PROBE_AP:
                chosen = depth
                break
        trial = f"AP in a short probe: {', '.join(results.values())} ({100 * PROBE_AP:.0f} needed)"
        reason = trial if results else "Too few images show the new classes to try other depths"
        notice(f"{reason}. Using {DEPTH_KEY}={chosen}, which {INFERENCE_COSTS[chosen]}.")
        return {DEPTH_KEY: chosen}

    def probe(self, depth: BranchDepth, supervision: Supervision, teacher: Teacher) -> float | None:
        assert self.checkpoint is not None
        with torch.random.fork_rng(devices=[]):
            trial = self._with_branch(build_detector(self.checkpoint, self.spec.model), depth).to(teacher.device)
        features = teacher.features(trial, depth)
        return probe_ap(trial, features, supervision, teacher.preprocessing, self.loss_options(supervision, teacher))

    def check_spec(self, findings: Findings) -> None:
        if self.spec.model.max_queries:
            findings.error(
                "max_queries",
                "model.max_queries would change the old outputs, which train.retention.mode exact keeps as they are. "
                "Remove model.max_queries, or use distill.",
            )
        if self.spec.train.retention.branch_depth == "backbone" and not self._may_train_backbone:
            findings.error(
                "frozen_branch",
                f"{DEPTH_KEY} is backbone, but model.train_backbone or train.freeze keeps the backbone from "
                "training. Choose encoder, or let the backbone train: the old classes keep their own frozen copy.",
            )

    def check_backbone_swap(self, old_backbone: str) -> None:
        raise DinoExtendError(
            f"train.retention.mode exact keeps the old outputs as they are, so it cannot swap {old_backbone} "
            f"for {self.spec.model.backbone}. Use distill, or keep the backbone."
        )

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        if self.checkpoint is None:
            problem = "there is no starting detector. Set train.pretrained_model_path"
        elif not self.new_ids:
            problem = f"{self.checkpoint.path} has none. Add one with `dino-extend remap --add-class`"
        else:
            message = "With train.retention.mode exact, the old classes cannot change, so they need no labels."
            findings.note("forgetting", message)
            return
        message = f"train.retention.mode exact trains only newly added classes, and {problem}, or use distill."
        findings.error("nothing_to_train", message)

    def prepare_model(self, detector: Detector) -> Detector:
        return self._with_branch(detector, self.depth)

    def _with_branch(self, detector: Detector, depth: BranchDepth) -> Detector:
        return _restore_bias(detector.with_branch(self.new_ids, depth), range(len(self.new_ids)))

    def targets(self, teacher: Teacher) -> TrainingTargets:
        supervision = pseudo_labels.only_classes(self.images, self.new_ids, self._replay_negatives())
        if not len(supervision.images.class_ids):
            raise DinoExtendError(
                f"train.retention.mode exact trains only {', '.join(self.trained_classes.values())}, of which the "
                "training data has no boxes. Check the spelling in the data and in the checkpoint."
            )
        return TrainingTargets(supervision)

    def loss_options(self, supervision: Supervision, teacher: Teacher) -> LossOptions:
        return LossOptions(max_denoising_groups=BRANCH_DENOISING_GROUPS)

    @property
    def fixed_views(self) -> int:
        return 0 if self.depth == "backbone" else value_of(self.spec, "train.retention.cached_views")

    def feature_cache(self, detector: Detector, teacher: Teacher) -> FeatureCache | None:
        return teacher.features(detector, self.depth) if self.fixed_views else None


class Auto(Distill):
    """Stands for `distill` or `exact` until the teacher has looked at the images."""

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        if self._why_no_branch():
            super().check_data(label_gaps, findings)
        elif label_gaps:
            message = (
                f"{quoted(label_gaps)} would be forgotten by plain fine-tuning. With train.retention.mode auto, "
                "training uses distill if the images show every old class, and otherwise exact."
            )
            findings.note("forgetting", message, _gap_lines(label_gaps))

    def decide(self, teacher: Teacher) -> dict[str, str]:
        if not self.old_ids:
            return {MODE_KEY: "distill"}
        reason = self._why_no_branch()
        if not reason and (absent := self._absent_classes(teacher)):
            notice(
                f"Retention mode auto chose exact, as the images show fewer than {pseudo_labels.MIN_OBJECTS} clear "
                f"objects of {short_list([self.classes[index] for index in absent])}, which distill could lose. "
                "The old outputs stay identical, but TAO cannot load the result. For a file that TAO loads, add "
                "images that show those classes, labelled or not, as train.retention.replay_sources."
            )
            return {MODE_KEY: "exact"}
        reason = reason or "the images show every old class"
        notice(f"Retention mode auto chose distill, as {reason}. The result is an ordinary detector, which TAO loads.")
        return {MODE_KEY: "distill"}

    def _why_no_branch(self) -> str | None:
        if self.checkpoint is None or not self.images.box_counts()[self.new_ids].any():
            return "there is no new class to train a branch for"
        if self.spec.model.max_queries or swaps(self.checkpoint.metadata.backbone, self.spec.model):
            return "model.max_queries or model.swap_backbone changes the old outputs"
        return None

    def _absent_classes(self, teacher: Teacher) -> list[int]:
        """The teacher stops as soon as it has seen enough of every class. Replay images come first."""
        counts = self.images.box_counts()
        order = np.random.default_rng(0).permutation(self._partly_labelled()).astype(int)
        order = order[np.argsort(~self.is_replay[order], kind="stable")][:AUTO_MAX_IMAGES].tolist()
        for start in range(0, len(order), AUTO_CHUNK):
            if (counts[self.old_ids] >= pseudo_labels.MIN_OBJECTS).all():
                break
            counts += self._label(teacher, order[start : start + AUTO_CHUNK]).clear_counts
        return [class_id for class_id in self.old_ids if counts[class_id] < pseudo_labels.MIN_OBJECTS]


_STRATEGIES: dict[str, type[Retention]] = {"off": Retention, "distill": Distill, "exact": Exact, "auto": Auto}


def strategy_of(spec: Spec) -> type[Retention]:
    return _STRATEGIES[spec.train.retention.mode]


def _restore_bias(detector: Detector, class_ids: Sequence[int]) -> Detector:
    """Undo the low bias with which `remap` silenced new classes. It would not recover within a short run."""
    detector.shift_class_bias(class_ids, BIAS_DROP[Role.HEAD], BIAS_DROP[Role.PROPOSAL_HEAD])
    return detector


def _gap_lines(label_gaps: Mapping[str, str]) -> list[str]:
    return [f"{name}: {gap}" for name, gap in label_gaps.items()]
