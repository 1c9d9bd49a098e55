"""Tells whether a branch of some depth can learn the new classes, by training one briefly on a few images."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from dino_extend.core.batch import Sample, collate
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import with_progress
from dino_extend.data.dataset import Supervision, plain_sample
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import UnreadableImageError
from dino_extend.evaluation.metrics import score
from dino_extend.evaluation.predict import to_detections
from dino_extend.models import Detector
from dino_extend.models.protocol import LossOptions
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.disk_cache import content_key
from dino_extend.retention.refit import choose_images
from dino_extend.spec import ModelSpec

MAX_IMAGES = 48  # of which a third is held out
MIN_IMAGES = 9
MIN_BOXES = 5  # held out, for a class to be judged by itself
STEPS, BATCH_SIZE = 48, 4
# Fixed, so that one AP means the same under every spec.
LEARNING_RATES = {"branch": 6e-4, "class_heads": 2e-3}
MAX_GRADIENT_NORM = 0.1
DETECTIONS = 100


def probe_ap(
    detector: Detector,
    features: FeatureCache,
    supervision: Supervision,
    preprocessing: Preprocessing,
    options: LossOptions,
) -> float | None:
    """Train `detector`'s new branch, and return its worst class's AP on held-out images. None if they are too few."""
    images, class_ids = supervision.images, detector.query_sets[-1].columns
    samples: dict[int, Sample] = {}
    for index in choose_images(supervision, range(len(class_ids)))[:MAX_IMAGES]:
        if not supervision.labels(index).ignored.all():
            with suppress(UnreadableImageError):  # training reports an unreadable image
                samples[index] = plain_sample(supervision, index, preprocessing)
    if len(samples) < MIN_IMAGES:
        return None
    tensors = (tensor for sample in samples.values() for tensor in (sample.image, *sample.labels))
    contents = (tensor.numpy().tobytes() for tensor in tensors)
    key = content_key(features.model_key, features.depth, features.precision, class_ids, STEPS, *contents)
    with features.cache.locked("probes", key):  # one rank runs the trial, and all choose by it
        if stored := features.cache.get("probes", key):
            return stored["AP"].item()
        ap = _trial(detector, features, samples, images, replace(options, sync_ranks=False))
        features.cache.put("probes", key, {"AP": torch.tensor(ap, dtype=torch.float64)})
    return ap


def _trial(
    detector: Detector, features: FeatureCache, samples: Mapping[int, Sample], images: ImageSet, options: LossOptions
) -> float:
    held_out, class_ids = list(samples)[::3], detector.query_sets[-1].columns
    _train(detector, features, [sample for index, sample in samples.items() if index not in held_out], options)
    own_ids, detections = {class_id: place for place, class_id in enumerate(class_ids)}, []
    for index in held_out:
        pixels = samples[index].image[None].to(_device(detector))
        with torch.no_grad():
            output = detector.forward_from(pixels, features.of_batch(pixels, None))
        (found,) = to_detections(detector, output, [tuple(images.sizes[index].tolist())], DETECTIONS)
        detections.append(found.renumbered(own_ids))
    scores = score(images.select(held_out), detections, [detector.classes[index] for index in class_ids])
    return min((one.ap or 0.0 for one in scores.per_class if one.boxes >= MIN_BOXES), default=scores.mAP or 0.0)


def _train(detector: Detector, features: FeatureCache, samples: Sequence[Sample], options: LossOptions) -> None:
    learning = {name: weight for name, weight in detector.named_parameters() if weight.requires_grad}
    groups = [
        {"params": [weight for name, weight in learning.items() if detector.parameter_group(name) == group], "lr": lr}
        for group, lr in LEARNING_RATES.items()
    ]
    optimizer, device = torch.optim.AdamW(groups, fused=True), _device(detector)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, list(LEARNING_RATES.values()), STEPS, pct_start=0.2, cycle_momentum=False
    )
    order = np.resize(np.random.default_rng(0).permutation(len(samples)), (STEPS, BATCH_SIZE))
    detector.eval()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(0)
        for indices in with_progress(order.tolist(), f"Probing branch_depth {features.depth}"):
            optimizer.zero_grad()
            for index in indices:  # one at a time, so that the probe fits wherever training does
                batch = collate([samples[index]]).to(device)
                detector.loss(batch, ModelSpec(), options, features.of_batch(batch.images, None)).total.backward()
            torch.nn.utils.clip_grad_norm_(learning.values(), MAX_GRADIENT_NORM)
            optimizer.step()
            schedule.step()


def _device(detector: Detector) -> torch.device:
    return next(detector.parameters()).device
