"""The last phase of `distill`: the head alone trains on cached features, on new and old images in equal parts.

Training leaves the old outputs a little off, since most of its steps pull towards the new classes. With the features
fixed, a step is cheap, and the head can make up for their drift while it goes on learning.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from math import cos, pi

import numpy as np
import torch
from torch import Tensor

from dino_extend.core.batch import Batch, collate
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import with_progress
from dino_extend.data.dataset import Supervision, plain_sample
from dino_extend.data.images import UnreadableImageError
from dino_extend.models import Detector
from dino_extend.models.layers import evaluating
from dino_extend.models.protocol import SHORT_DENOISING_GROUPS, Distillation, LossOptions
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.projection import Projection
from dino_extend.retention.refit import choose_images
from dino_extend.spec import Spec

MAX_STEPS = 200  # and no more than the run itself had
MAX_IMAGES = 128  # of each kind
BATCH_SIZE = 2  # likewise
LR_SHARE = 0.5  # of train.optim.lr
DISTILLATION_WEIGHT, CLASS_WEIGHT = 2.0, 4.0
MAX_GRADIENT_NORM = 0.1
WARMUP_SHARE = 0.1


def _lr_factor(step: int, steps: int) -> float:
    return min(1, (step + 1) / (WARMUP_SHARE * steps)) * (1 + cos(pi * step / steps)) / 2


@dataclass(frozen=True)
class HeadTuning:
    spec: Spec
    supervision: Supervision
    preprocessing: Preprocessing
    options: LossOptions  # training's
    distillation: Distillation
    teacher_features: FeatureCache
    projection: Projection | None = None

    def run(self, detector: Detector, features: FeatureCache, new_ids: Sequence[int], steps_trained: int) -> None:
        """All ranks must call this together. The first trains, and the others take its weights."""
        weights = [weight for weight in detector.newest_head.parameters() if weight.requires_grad]

        def train(_: object) -> list[Tensor]:
            self._train(detector, weights, features, new_ids, min(MAX_STEPS, steps_trained))
            return [weight.detach().cpu() for weight in weights]

        (tuned,) = map_across_ranks(lambda share: list(map(train, share)), [None])
        with torch.no_grad():
            for weight, value in zip(weights, tuned, strict=True):
                weight.copy_(value)

    def _train(
        self,
        detector: Detector,
        weights: list[torch.nn.Parameter],
        features: FeatureCache,
        new_ids: Sequence[int],
        steps: int,
    ) -> None:
        new, old = self._images(new_ids)
        if not (weights and new and old and steps):
            return
        supervised = replace(
            self.options, distillation=None, max_denoising_groups=SHORT_DENOISING_GROUPS, sync_ranks=False
        )
        strength = DISTILLATION_WEIGHT * self.distillation.weight
        distillation = self.distillation._replace(weight=strength, class_weight=CLASS_WEIGHT)
        optimizer = torch.optim.AdamW(weights, LR_SHARE * self.spec.train.optim.lr, fused=True)
        if self.projection:
            self.projection.attach(optimizer)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _lr_factor(step, steps))
        device, random = weights[0].device, np.random.default_rng(0)
        batches = zip(self._batches(new, random, steps), self._batches(old, random, steps), strict=False)
        forked = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
        # Outputs that are not finite are reported when the weights are next used.
        with forked, evaluating(detector), torch.enable_grad(), suppress(FloatingPointError):
            torch.manual_seed(0)
            for _, pair in zip(with_progress(range(steps), "Tuning the head"), batches, strict=False):
                learnt, held = (batch.to(device) for batch in pair)
                frozen = features.of_batch(learnt.images, learnt.padding_mask)
                loss = detector.loss(learnt, self.spec.model, supervised, frozen).total
                both = (cache.of_batch(held.images, held.padding_mask) for cache in (features, self.teacher_features))
                loss = loss + detector.distillation_loss(held, distillation, *both)
                # Not `backward`, which would call DDP's hooks.
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient.contiguous()
                torch.nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
                optimizer.step()
                schedule.step()
        optimizer.zero_grad()

    def _images(self, new_ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """Those with new objects, and those that are distilled."""
        images, distilled = self.supervision.images, self.distillation.images
        showing = (index for index in choose_images(self.supervision, new_ids) if self._shows(index, new_ids))
        order = np.random.default_rng(0).permutation(len(images)).tolist()
        old = (index for index in order if str(images.path(index)) in distilled)
        return list(islice(showing, MAX_IMAGES)), list(islice(old, MAX_IMAGES))

    def _shows(self, index: int, class_ids: Sequence[int]) -> bool:
        labels = self.supervision.labels(index)
        return bool(np.isin(labels.class_ids[~labels.ignored], class_ids).any())

    def _batches(self, images: Sequence[int], random: np.random.Generator, count: int) -> Iterator[Batch]:
        for _ in range(count):
            chosen = random.choice(images, min(BATCH_SIZE, len(images)), replace=False).tolist()
            with suppress(UnreadableImageError):  # training has already reported an unreadable image
                yield collate([plain_sample(self.supervision, index, self.preprocessing) for index in chosen])
