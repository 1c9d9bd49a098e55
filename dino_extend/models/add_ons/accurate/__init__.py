"""The accurate add-on: an open-vocabulary detector proposes boxes, a probe rescores them, and a refiner moves them.

Untrained, it is that detector asked for the class names. It reads nothing of the base.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dino_extend.core.batch import Batch
from dino_extend.core.boxes import clipped, iou, matrix_nms, with_sides_moved
from dino_extend.core.detections import DetectorOutput
from dino_extend.models.add_ons.accurate.encoders import Encoders, Features
from dino_extend.models.add_ons.accurate.examples import Example, Examples
from dino_extend.models.add_ons.accurate.probe import Probe
from dino_extend.models.add_ons.accurate.prototypes import Prototypes
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.add_ons.refiner import Refiner, TrainingImage
from dino_extend.models.protocol import Base, Losses, ParameterGroup
from dino_extend.models.supervision import MIN_IOU
from dino_extend.spec import ModelSpec

MAX_QUERIES = 300
NAME_BIAS = 2.0  # OWL-ViT's scores are low: its customary threshold of about 0.12 becomes 0.5
HALF_EVIDENCE_IMAGES = 5  # of a class, from which the refiner's boxes and the prototypes have half their full effect


class AccurateAddOn(AddOn):
    images_per_class: Tensor  # the mean number that it has learnt from

    def __init__(self, num_classes: int, encoders: Encoders) -> None:
        super().__init__()
        self.stage, self.num_queries = None, min(MAX_QUERIES, encoders.num_boxes)
        self.probe = Probe(num_classes, encoders.text_width, encoders.descriptor_width)
        self.prototypes = Prototypes(num_classes, encoders.patch_width // 2)
        self.refiner = Refiner(num_classes, encoders.patch_width)
        self.register_buffer("images_per_class", torch.zeros(()))
        self.examples: Examples | None = None  # while it trains
        self._scores: dict[tuple[int, int], Tensor] = {}  # the probe's, of each example's proposals

    def detect(self, images: Tensor, features: Sequence[Tensor], padding_mask: Tensor | None = None) -> DetectorOutput:
        with torch.autocast(images.device.type, enabled=False):
            return self._detect(Features(*features))

    def _detect(self, features: Features) -> DetectorOutput:
        logits = self.probe(features)
        chosen = logits.amax(-1).topk(self.num_queries).indices[..., None]
        evidence = self.images_per_class / (self.images_per_class + HALF_EVIDENCE_IMAGES)
        logits = logits - evidence * self.prototypes(features.descriptors)
        logits, boxes = (part.take_along_dim(chosen, dim=1) for part in (logits, features.boxes.float()))
        before, shifts = self.refiner(features.pixels, features.patches, boxes)
        refined = with_sides_moved(boxes, shifts)
        after, _ = self.refiner(features.pixels, features.patches, refined)  # a repaired box must score well
        logits = logits + (before + after) / 2
        # With few labels the proposals' vote is the better box, and with many the refiner's is.
        boxes = (1 - evidence) * voted_boxes(logits, boxes) + evidence * clipped(refined)
        return DetectorOutput(logits + NAME_BIAS, boxes)

    def suppress(self, logits: Tensor, boxes: Tensor, slack: float) -> Tensor:
        return matrix_nms(logits, boxes, slack)

    def fit_probe(self, *, has_earlier_images: bool) -> None:
        """Call before the steps, which draw their hard negatives from its scores.

        If `examples` lack the images that it learnt from before, its present weights stand in for them.
        """
        assert self.examples is not None
        self._scores.clear()
        earlier = 0.0 if has_earlier_images else float(self.images_per_class)
        self.images_per_class.fill_(earlier + self.probe.fit(self.examples, earlier))
        self.prototypes.fit(self.examples, earlier and earlier / float(self.images_per_class))

    def loss(self, batch: Batch, features: Sequence[Sequence[Tensor]], settings: ModelSpec, base: Base) -> Losses:
        """The refiner's. It never sees the probe's logit, which is too good on the training images."""
        assert self.examples is not None
        keys = [(image, (batch.seed + image) % self.examples.views) for image in batch.indices]
        return self.refiner.loss([self._training_image(key, self.examples[key]) for key in keys])

    @torch.no_grad()
    def _training_image(self, key: tuple[int, int], example: Example) -> TrainingImage:
        features = example.features
        if key not in self._scores:
            self._scores[key] = self.probe(features)[0].amax(1).float().sigmoid()
        return TrainingImage(features.pixels, features.patches, features.boxes[0], self._scores[key], example.targets)

    def parameter_group(self, name: str) -> ParameterGroup:
        return "add_on"


def voted_boxes(logits: Tensor, boxes: Tensor) -> Tensor:
    """An object has several boxes, and their weighted mean is better than the one that scores best."""
    overlaps = iou(boxes[:, :, None], boxes[:, None])
    # A ramp with a smooth foot. At a step or a kink, rounding would pull a faint box towards a sure one.
    nearness = (overlaps * (20 * (overlaps - MIN_IOU) + 0.5).clamp(0, 1)).square()
    weights = nearness / (1 + (-logits.amax(-1)).exp())[:, None]  # ONNX Runtime's Sigmoid is too coarse near 0
    return (weights @ boxes + 1e-4 * boxes) / (weights.sum(-1, keepdim=True) + 1e-4)
