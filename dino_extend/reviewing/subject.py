"""The model under review: its own detections, the images that it has not seen, and the encoders that suit it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dino_extend.checkpoint.add_on_file import AddOnsSource
from dino_extend.checkpoint.encoders import accurate_config, embed_phrases, load_encoders
from dino_extend.checkpoint.store import Checkpoint, ClassesSource
from dino_extend.checkpoint.surgery import add_ons_of
from dino_extend.core.boxes import NMS_IOU
from dino_extend.core.classes import display_names, find_class, name_key
from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import absolute
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.identity import SAMPLE_SIZE, SHORT_LENGTH
from dino_extend.deploy import tasks
from dino_extend.evaluation.predict import predict_each
from dino_extend.models.add_ons.accurate.encoders import Encoders
from dino_extend.models.add_ons.config import AccurateConfig, AddOnConfig
from dino_extend.models.extended import Extended
from dino_extend.models.protocol import Predictor
from dino_extend.prepare.evidence import training_device
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.disk_cache import Cache
from dino_extend.retention.teacher import Teacher
from dino_extend.reviewing.encoding import Encoding
from dino_extend.scaffold.add_draft import CACHE_SIZE_GB, user_cache
from dino_extend.spec import Spec
from dino_extend.spec.base import is_hub_id
from dino_extend.training.hardware import choose_precision

DEFAULT_THRESHOLD = 0.5
MIN_EVIDENCE = 10  # images that an add-on's sample would hold if it had trained on them


@dataclass(frozen=True)
class Subject:
    path: Path  # absolute, or a hub id
    opened: tasks.Opened
    spec: Spec

    @staticmethod
    def open(
        model: str | Path, spec: Spec, classes: ClassesSource | None = None, add_ons: AddOnsSource = ()
    ) -> "Subject":
        path = Path(model) if is_hub_id(model) else absolute(model)
        opened = tasks.open_any(path, spec, "inference", classes, add_ons)
        if None in opened.metadata.classes:
            raise DinoExtendError(
                f"{path} has no names for its classes, so they cannot be matched with the data's. Give them from "
                "class id 0 with --classes: a file, a comma list, peoplenet or coco."
            )
        return Subject(path, opened, spec)

    @property
    def classes(self) -> list[str]:
        return display_names(self.opened.metadata.classes)

    @property
    def cache_folder(self) -> Path:
        return self.spec.train.retention.cache_dir or user_cache()

    def detects(self, name: str) -> bool:
        return find_class(self.classes, name) not in (None, *self.opened.metadata.untrained_rows)

    def add_on_for(self, name: str) -> AddOnConfig | None:
        """Only one that can train on."""
        class_id, metadata = find_class(self.classes, name), self.opened.metadata
        own = (config for config in metadata.add_ons if class_id in config.columns)
        return next(own) if class_id in metadata.continuable_ids else None

    def thresholds(self, names: Sequence[str]) -> np.ndarray:
        """Infinite for a class that it does not detect."""
        stored = self.opened.metadata.thresholds
        return np.array([stored.get(name, DEFAULT_THRESHOLD) if self.detects(name) else np.inf for name in names])

    def unseen(
        self, names: Sequence[str], digests: Sequence[str], parts: np.ndarray, held_out: np.ndarray
    ) -> np.ndarray:
        """(images,) whether the model did not train these classes on an image.

        An add-on stores the lowest digests of its images, which settle that for any digest up to the last of them.
        Otherwise, an image counts as the others of its part do, or as the data's splits say in `held_out`.
        """
        short, unseen = np.array([digest[:SHORT_LENGTH] for digest in digests]), np.ones(len(digests), bool)
        for config in {self.add_on_for(name) for name in names if self.detects(name)}:
            if config is None or not (config.trained_on or config.is_from_names):
                unseen &= held_out
                continue
            is_seen = np.isin(short, config.trained_on)
            is_known = (len(config.trained_on) < SAMPLE_SIZE) | (short <= max(config.trained_on, default=""))
            has_evidence = np.bincount(parts, is_known) >= MIN_EVIDENCE
            is_clean = (np.bincount(parts, is_seen) == 0)[parts] & (held_out | has_evidence[parts])
            unseen &= np.where(is_known, ~is_seen, is_clean)
        return unseen

    def detect(
        self, paths: Sequence[Path], names: Sequence[str], progress: str, *, exact: bool = True
    ) -> list[Detections | DinoExtendError]:
        """Numbered as in `names`. The base runs only if one of them is its own."""
        model, ids = self._model, {at: own for own, name in enumerate(names) if (at := self._id(name)) is not None}
        options = tasks.predict_options(self.spec, "inference", model)
        with ExitStack() as stack:
            if isinstance(model, Extended):
                stack.enter_context(model.caching(self._memo(exact=exact)))
                options["batch_size"] = 1  # the cache holds single images
                if set(ids) <= set(model.add_on_ids):
                    stack.enter_context(model.without_base())
            results = predict_each(model, paths, self._preprocessing, progress=progress, **options)
            return [one.renumbered(ids) if isinstance(one, Detections) else one for one in results]

    def propose(self, paths: Sequence[Path], names: Sequence[str]) -> list[Detections | DinoExtendError]:
        """As `detect`, without the duplicates that a person would have to reject one by one."""
        results = self.detect(paths, names, "Proposing boxes", exact=False)  # as the pool has just been encoded
        return [one.nms(NMS_IOU) if isinstance(one, Detections) else one for one in results]

    @cached_property
    def head(self) -> AccurateConfig:
        """That of its newest accurate add-on, else the spec's."""
        own = [config.head for config in self.opened.metadata.add_ons if isinstance(config.head, AccurateConfig)]
        wanted = self.spec.train.retention.encoders
        return own[-1] if own else accurate_config(wanted.detector, wanted.backbone)

    def encoding(self, *, exact: bool) -> Encoding:
        """Training caches its validation images in fp32, which is `exact`, and the others in its own precision."""
        size = self._preprocessing if isinstance(self.opened, Checkpoint) else self.head.input_size
        return Encoding(self._encoders, size, self._memo(exact=exact))

    def text(self, names: Sequence[str]) -> Tensor:
        """(names, text width) An add-on's class keeps the phrase that it was given."""
        known = {}
        for config, tensors in add_ons_of(self.opened) if isinstance(self.opened, Checkpoint) else ():
            for class_id in config.columns if config.head == self.head else ():
                known[self.classes[class_id]] = tensors["probe.text"][config.outputs_of(class_id)[0]].float()
        if others := [name for name in names if name not in known]:
            prompts = {name_key(name): text for name, text in self.spec.model.class_prompts.items()}
            phrases = [prompts.get(name_key(name), name) for name in others]
            known |= zip(others, embed_phrases(self.head, phrases), strict=True)
        return torch.stack([known[name] for name in names])

    def _id(self, name: str) -> int | None:
        return find_class(self.classes, name) if self.detects(name) else None

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        return tasks.preprocessing(self.opened, self.spec, "inference")

    @cached_property
    def _model(self) -> Predictor:
        tasks.mention_size(self.opened, self.spec, "inference", self._preprocessing)
        return tasks.ready_model(self.opened, self.spec, "inference")

    @cached_property
    def _encoders(self) -> Encoders:
        heads = list(dict.fromkeys(config.head for config in self.opened.metadata.add_ons))
        if isinstance(self.opened, Checkpoint) and self.head in heads and isinstance(self._model, Extended):
            accurate = [head for head in heads if isinstance(head, AccurateConfig)]
            return cast(Encoders, self._model.encoders[accurate.index(self.head)])
        return load_encoders(self.head).to(training_device(self.spec.train))

    def _memo(self, *, exact: bool) -> FeatureCache:
        precision = choose_precision(self.spec.train.precision, training_device(self.spec.train))
        return FeatureCache(self._cache_key, self._cache, None if exact else precision)

    @cached_property
    def _cache(self) -> Cache:
        retention = self.spec.train.retention
        size = retention.cache_size_gb if "cache_size_gb" in retention.model_fields_set else CACHE_SIZE_GB
        return Cache(self.cache_folder, size)

    @cached_property
    def _cache_key(self) -> str:
        if not isinstance(self.opened, Checkpoint):
            return "no base"
        return Teacher(self.opened, self.spec, self._preprocessing, torch.device("cpu"), self._cache).base_key
