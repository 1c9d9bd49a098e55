"""Mode `exact`: the base is frozen, and add-ons learn."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from dino_extend.checkpoint.add_on_file import unused_name
from dino_extend.checkpoint.detector import architecture_of, extended_to_train
from dino_extend.checkpoint.encoders import accurate_config
from dino_extend.checkpoint.pretrained import pretrained_config
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import add_ons_of, with_add_ons, with_replaced_labels
from dino_extend.core.classes import file_stem, name_key, short_list
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import CANVAS_STEP, MIN_SIDE, Preprocessing
from dino_extend.data.image_set import Coverage
from dino_extend.models.add_ons.config import AccurateConfig, AddOnConfig, DenseConfig, HeadConfig, PretrainedConfig
from dino_extend.models.add_ons.kinds import RECIPES, head_for
from dino_extend.models.extended import Extended
from dino_extend.retention.add_on_teacher import add_on_labels
from dino_extend.retention.pseudo_labels import as_labelled, with_pseudo_labels
from dino_extend.retention.strategy.base import Retention, TrainingTargets
from dino_extend.retention.teacher import Teacher
from dino_extend.spec.migration import DEPTH_KEY, MODE_KEY
from dino_extend.spec.values import is_set, value_of

SIZE_KEY = "dataset.augmentation.test_random_resize"
MAX_OWN_SIDE = 512


class Exact(Retention):
    """The new classes get an add-on of their own. One whose classes have boxes in the data trains on."""

    mode, trains_old_weights = "exact", False

    @property
    def start(self) -> Checkpoint:
        assert self.checkpoint is not None, "`check_data` refuses that"
        return self.checkpoint

    @cached_property
    def continued_ids(self) -> list[int]:
        """A parent class has a box on each object of its subclass, which is no wish to train it."""
        parents = {name_key(name) for name in self.spec.model.class_parents.values()}
        counts = self.images.select(np.flatnonzero(~self.is_replay)).box_counts()
        add_on_ids = self.checkpoint.metadata.continuable_ids if self.checkpoint else []
        return [each for each in add_on_ids if counts[each] and name_key(self.classes[each]) not in parents]

    @property
    def learnt_ids(self) -> list[int]:
        """Without boxes of any, the new classes stay untrained."""
        return [*self.continued_ids, *self.new_ids * bool(self.images.box_counts()[self.new_ids].any())]

    @property
    def learning_heads(self) -> list[HeadConfig]:
        return [config.head for config, _ in self._parts(Preprocessing()) if self._learns(config)]

    def _learns(self, config: AddOnConfig) -> bool:
        return config.columns[0] in self.learnt_ids

    def _parts(self, size: Preprocessing) -> list[tuple[AddOnConfig, Mapping[str, Tensor]]]:
        """The result's add-ons. The classes that the data lacks stay behind in a frozen copy, so they cannot drift."""
        parts: list[tuple[AddOnConfig, Mapping[str, Tensor]]] = []
        for config, tensors in add_ons_of(self.start):
            frozen = config.renumbered({each: each for each in config.columns if each not in self.continued_ids})
            firsts = {config.outputs_of(each)[0]: each for each in config.columns if each in self.continued_ids}
            learning = map(firsts.get, range(len(config.class_ids)))
            both = (frozen, replace(config, class_ids=tuple(learning), input_size=_size_of(config.head, size)))
            parts += [(part, tensors) for part in both if part.columns]
        if new_ids := [class_id for class_id in self.learnt_ids if class_id not in self.continued_ids]:
            name = unused_name(file_stem(self.classes[class_id] for class_id in new_ids), self.start)
            parts.append((AddOnConfig(name, self._new_head, tuple(new_ids), _size_of(self._new_head, size)), {}))
        return parts

    @cached_property
    def _new_head(self) -> HeadConfig:
        retention = self.spec.train.retention
        if retention.add_on == "accurate":
            return accurate_config(retention.encoders.detector, retention.encoders.backbone)
        architecture = architecture_of(self.start, self.spec.model)
        if (maps := getattr(architecture, "feature_map_names", None)) is None:
            return head_for(architecture, retention.branch_depth, has_stem=not self.is_released_run)
        return (
            DenseConfig(has_stem=True, maps=maps) if maps else pretrained_config(retention.fast_backbone, self._side())
        )

    def _side(self) -> int:
        """For a fast add-on's own backbone: the spec's, or about the long side at which the base sees the images."""
        if is_set(self.spec, SIZE_KEY):
            return max(MIN_SIDE, self.spec.dataset.augmentation.test_random_resize)
        size = self.start.metadata.preprocessing or Preprocessing()
        seen = max(size.input_size(*self.images.typical_size() or (MAX_OWN_SIDE, MAX_OWN_SIDE)))
        return min(MAX_OWN_SIDE, math.ceil(seen / CANVAS_STEP) * CANVAS_STEP)

    def check_spec(self, findings: Findings) -> None:
        model, train = self.spec.model, self.spec.train
        if model.max_queries:
            findings.error(
                "max_queries",
                "model.max_queries would change the old outputs, which train.retention.mode exact keeps as they are. "
                "Remove model.max_queries, or use distill.",
            )
        if train.folds and max(train.num_gpus, len(train.gpu_ids)) * train.num_nodes > 1:
            findings.error("folds", "train.folds runs on one device. Set train.num_gpus to 1, or remove the key.")
        if train.retention.branch_depth == "backbone" and not (model.train_backbone and "backbone" not in train.freeze):
            findings.error(
                "frozen_branch",
                f"{DEPTH_KEY} is backbone, but model.train_backbone or train.freeze keeps the backbone from "
                "training. Choose auto, or let the backbone train: the old classes keep their own frozen copy.",
            )

        if self.checkpoint and self.layout.takes_only_add_ons:
            self._check_shared_input(findings)

    def _check_shared_input(self, findings: Findings) -> None:
        """An add-on that becomes part of the base's graph gets the same input, and cannot copy that graph."""
        path, own = self.start.path, self.start.metadata.preprocessing
        if self.spec.train.retention.branch_depth != "auto":
            findings.error(
                "frozen_branch", f"{DEPTH_KEY} copies a part of {path}, which can only be run. Remove the key."
            )
        is_resized = own is not None and self.spec.preprocessing(own).size_text != own.size_text
        if own and is_resized and any(isinstance(head, DenseConfig) for head in self.learning_heads):
            findings.error(
                "input_size_changed",
                f"The add-on reads the features of {path}, and so must have its input size ({own.size_text}). "
                f"Remove {SIZE_KEY} and random_resize_max_size.",
            )

    def check_backbone_swap(self, old_backbone: str) -> None:
        raise DinoExtendError(
            f"train.retention.mode exact keeps the old outputs as they are, so it cannot swap {old_backbone} "
            f"for {self.spec.model.backbone}. Use distill, or keep the backbone."
        )

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        if self.checkpoint is None:
            problem = "there is no starting detector. Set train.pretrained_model_path"
        elif not self.new_ids and not self.checkpoint.metadata.add_ons:
            problem = f"{self.checkpoint.path} has none. Name a new class in model.add_classes"
        elif not self.learnt_ids:
            names = short_list([self.classes[each] for each in (*self.start.metadata.add_on_ids, *self.new_ids)])
            problem = f"the training data has no boxes of {names}. Check the spelling in the data and in the model"
        else:
            findings.note(
                "forgetting", "With an add-on (mode exact), the old classes cannot change, and need no labels."
            )
            with findings.catching("class_replaces"):
                self._to_train(Preprocessing(), Preprocessing())
            return
        message = f"train.retention.mode exact trains only an add-on's classes, and {problem}, or use distill."
        findings.error("nothing_to_train", message)

    def defaults(self) -> Mapping[str, Any]:
        rates = [rate for head in self.learning_heads if (rate := RECIPES[head.kind].learning_rate)]
        return {"train.optim.lr_branch": min(rates)} if rates and not is_set(self.spec, "train.optim.lr") else {}

    def schedule(self) -> Mapping[str, Any]:
        """That of the newest add-on. A spec that names its own epochs, or when its learning rates drop, keeps them."""
        spec, recipe = self.spec, RECIPES[self.learning_heads[-1].kind]
        has_drops = any(is_set(spec, f"train.optim.{key}") for key in ("lr_steps", "lr_step_size", "lr_decay"))
        values = {**recipe.values, **({} if has_drops else {"train.optim.lr_scheduler": "Cosine"})}
        if not is_set(spec, "train.num_epochs"):
            images, epochs = len(self._useful_images()), values.get("train.num_epochs", spec.train.num_epochs)
            steps_per_pass = math.ceil(images / spec.dataset.batch_size / spec.train.accumulate_grad_batches)
            values["train.repeats"] = max(1, round(recipe.steps * math.sqrt(images) / steps_per_pass / epochs))
        return values

    def describe(self, training_size: Preprocessing, served_size: Preprocessing) -> str:
        names = {
            f"A new {self.spec.train.retention.add_on} add-on learns {{}}": [
                each for each in self.learnt_ids if each not in self.continued_ids
            ],
            "The add-on for {} trains on": self.continued_ids,
            "The labels of {} go unused": [each for each in self.old_ids if self.images.box_counts()[each]],
        }
        new, continued, unused = (
            text.format(short_list([self.classes[each] for each in ids])) + ". " if ids else ""
            for text, ids in names.items()
        )
        sizes = f"The input size is {served_size.size_text}"
        if training_size.size_text != served_size.size_text and self.steps_need_pixels:
            sizes = f"The add-on's input size is {training_size.size_text}; the base keeps {served_size.size_text}"
        if self.layout.takes_only_add_ons:
            return f"{new}{continued}{unused}The input size is {served_size.size_text}."
        return (
            f"{new}{continued}{unused}{sizes}. For a file that {self.layout.framework} loads, set {MODE_KEY} to "
            "distill, with images that show the old classes."
        )

    def _to_train(self, training_size: Preprocessing, served_size: Preprocessing) -> Checkpoint:
        sized = replace(self.start, metadata=replace(self.start.metadata, preprocessing=served_size))
        return with_replaced_labels(with_add_ons(sized, self._parts(training_size)), self.spec.model.class_replaces)

    def student(self, training_size: Preprocessing, served_size: Preprocessing) -> Extended:
        model = extended_to_train(self._to_train(training_size, served_size), self.spec.model)
        for frozen in (model.base, *(add_on for config, add_on in model.parts() if not self._learns(config))):
            frozen.requires_grad_(False)
        return model

    def _useful_images(self) -> np.ndarray:
        """An image that is labelled for none of the classes that are learnt has nothing to teach."""
        is_labelled = (self.images.coverage != Coverage.UNLABELLED) | self._replay_negatives()
        is_labelled |= self.is_replay[:, None] & bool(self.spec.train.retention.teacher_add_on)
        return np.flatnonzero(is_labelled[:, self.learnt_ids].any(1))

    def targets(self, teacher: Teacher) -> TrainingTargets:
        images, useful = self.images.with_classes(self.learnt_ids), self._useful_images()
        labelled = as_labelled(images.select(useful), self._replay_negatives()[useful])
        if (path := self.spec.train.retention.teacher_add_on) is None:
            return TrainingTargets(labelled)
        labels = add_on_labels(path, teacher, labelled.images, {each: self.classes[each] for each in self.learnt_ids})
        return TrainingTargets(with_pseudo_labels(labelled, labels))

    @property
    def steps_need_pixels(self) -> bool:
        return not all(isinstance(head, AccurateConfig) for head in self.learning_heads)

    @property
    def fixed_views(self) -> int:
        has_frozen_input = any(getattr(head, "depth", None) != "backbone" for head in self.learning_heads)
        return value_of(self.spec, "train.retention.cached_views") if has_frozen_input else 0


def _size_of(head: HeadConfig, size: Preprocessing) -> Preprocessing:
    """An add-on with encoders of its own has their size, whatever the spec's."""
    return head.input_size if isinstance(head, AccurateConfig | PretrainedConfig) else size
