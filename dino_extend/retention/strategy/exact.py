"""Mode `exact`: the detector is frozen, and a branch learns the new classes."""

from collections.abc import Mapping
from typing import Any, get_args

import torch

from dino_extend.checkpoint.detector import build_detector, is_transformers
from dino_extend.core.classes import short_list
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.dataset import Supervision
from dino_extend.models import Detector
from dino_extend.models.architecture import BranchDepth
from dino_extend.models.protocol import SHORT_DENOISING_GROUPS, LossOptions
from dino_extend.retention import pseudo_labels
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.probe import probe_ap
from dino_extend.retention.strategy.base import Retention, TrainingTargets, restore_bias
from dino_extend.retention.teacher import Teacher
from dino_extend.spec.migration import DEPTH_KEY
from dino_extend.spec.values import is_set, value_of

PROBE_AP = 0.1  # probes gave about 0 where a full run at that depth fell short, and 0.2 or more elsewhere
INFERENCE_COSTS = {
    "decoder": "adds only a small decoder to inference",
    "encoder": "adds a second encoder and a small decoder to inference",
    "backbone": "adds a whole second network to inference",
}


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

    def decide(self, teacher: Teacher) -> dict[str, Any]:
        """The shallowest branch whose frozen input shows the new classes."""
        if self.spec.train.retention.branch_depth != "auto":
            return super().decide(teacher)
        if is_transformers(self.checkpoint):
            # That branch reads the backbone's maps, which no encoder has narrowed to the old classes. It also starts
            # from random weights, and would show nothing in a probe's few steps.
            return {DEPTH_KEY: "decoder"}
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

    def _transformers_defaults(self) -> dict[str, Any]:
        """The branch starts from random weights."""
        return {} if is_set(self.spec, "train.optim.lr") else {"train.optim.lr_branch": 1e-3}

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
        return restore_bias(detector.with_branch(self.new_ids, depth), range(len(self.new_ids)))

    def targets(self, teacher: Teacher) -> TrainingTargets:
        supervision = pseudo_labels.only_classes(self.images, self.new_ids, self._replay_negatives())
        if not len(supervision.images.class_ids):
            raise DinoExtendError(
                f"train.retention.mode exact trains only {short_list([*self.trained_classes.values()])}, of which the "
                "training data has no boxes. Check the spelling in the data and in the checkpoint."
            )
        return TrainingTargets(supervision)

    def loss_options(self, supervision: Supervision, teacher: Teacher) -> LossOptions:
        return LossOptions(max_denoising_groups=SHORT_DENOISING_GROUPS)

    @property
    def fixed_views(self) -> int:
        return 0 if self.depth == "backbone" else value_of(self.spec, "train.retention.cached_views")

    def feature_cache(self, detector: Detector, teacher: Teacher) -> FeatureCache | None:
        return teacher.features(detector, self.depth) if self.fixed_views else None
