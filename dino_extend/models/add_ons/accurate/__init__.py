"""The accurate add-on: an open-vocabulary detector proposes boxes, a probe rescores them, and a refiner moves them.

Untrained, it is that detector asked for the class names. It reads nothing of the base.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.batch import Batch
from dino_extend.core.boxes import clipped, generalized_iou, iou, matrix_nms, with_sides_moved
from dino_extend.core.detections import DetectorOutput
from dino_extend.models.add_ons.accurate.encoders import Encoders, Features
from dino_extend.models.add_ons.accurate.examples import MIN_IOU, Example, Examples, score_targets
from dino_extend.models.add_ons.accurate.probe import Probe
from dino_extend.models.add_ons.accurate.prototypes import Prototypes
from dino_extend.models.add_ons.accurate.refiner import JITTER, Refiner
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.protocol import Base, Losses, ParameterGroup
from dino_extend.spec import ModelSpec

MAX_QUERIES = 300
NAME_BIAS = 2.0  # OWL-ViT's scores are low: its customary threshold of about 0.12 becomes 0.5
OBJECT_BOXES, PROPOSAL_BOXES = 24, 8  # the most that the refiner trains on, in one image and step
COPIES = 6  # of each labelled box, each jittered differently
GIOU_WEIGHT = 3.0
MAX_TRUST = 0.75  # a box moves by a share of the refiner's correction, since the two make independent errors
HALF_EVIDENCE_IMAGES = 5  # of a class, from which that share and the prototypes have half their full effect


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
        maps = self.refiner.reduce(features.patches)
        before, shifts = self.refiner([(features.pixels, maps, boxes)])
        # A poor box that has been repaired must score well.
        after, _ = self.refiner([(features.pixels, maps, with_sides_moved(boxes, shifts))])
        logits = logits + (before + after) / 2
        trust = MAX_TRUST * evidence
        return DetectorOutput(logits + NAME_BIAS, voted_boxes(logits, clipped(with_sides_moved(boxes, trust * shifts))))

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
        examples = [self.examples[key] for key in keys]
        drawn = [self._training_boxes(*pair) for pair in zip(keys, examples, strict=True)]
        inputs = [
            (example.features.pixels, self.refiner.reduce(example.features.patches), boxes[None])
            for example, boxes in zip(examples, drawn, strict=True)
        ]
        (logits,), (shifts,) = self.refiner(inputs, mirror=bool(torch.rand(()) < 0.5))
        each = (score_targets(boxes, example.targets) for example, boxes in zip(examples, drawn, strict=True))
        wanted, known, nearest = map(torch.cat, zip(*each, strict=True))
        refined, is_near = with_sides_moved(torch.cat(drawn), shifts), wanted.amax(1) > 0
        classes = F.binary_cross_entropy_with_logits(logits, wanted, known.float(), reduction="sum")
        l1, giou = (refined - nearest).abs().sum(-1), 1 - generalized_iou(refined, nearest)
        terms = torch.stack([classes, (l1 * is_near).sum(), (giou * is_near).sum()]) / len(logits)
        if not terms.isfinite().all():
            raise FloatingPointError
        return Losses(terms[0] + GIOU_WEIGHT * terms[2], terms[None])

    @torch.no_grad()
    def _training_boxes(self, key: tuple[int, int], example: Example) -> Tensor:
        """Labelled boxes and high-scoring proposals, jittered: even one label gives endless examples of geometry."""
        if key not in self._scores:
            self._scores[key] = self.probe(example.features)[0].amax(1).float().sigmoid()
        scores, proposals = self._scores[key], example.features.boxes[0]
        drawn = torch.multinomial(scores + 1e-4, min(PROPOSAL_BOXES, len(scores)))
        objects = example.targets.objects.boxes[0].repeat(COPIES, 1)
        boxes = torch.cat([objects[torch.randperm(len(objects))[:OBJECT_BOXES]], proposals[drawn].float()])
        noise = torch.randn_like(boxes).clamp(-2, 2) * torch.rand_like(boxes[:, :1]) * JITTER
        return with_sides_moved(boxes, noise * boxes[:, 2:].tile(2))

    def parameter_group(self, name: str) -> ParameterGroup:
        return "add_on"


def voted_boxes(logits: Tensor, boxes: Tensor) -> Tensor:
    """An object has several boxes, and their weighted mean is better than the one that scores best."""
    overlaps = iou(boxes[:, :, None], boxes[:, None])
    # A ramp with a smooth foot. At a step or a kink, rounding would pull a faint box towards a sure one.
    nearness = (overlaps * (20 * (overlaps - MIN_IOU) + 0.5).clamp(0, 1)).square()
    weights = nearness / (1 + (-logits.amax(-1)).exp())[:, None]  # ONNX Runtime's Sigmoid is too coarse near 0
    return (weights @ boxes + 1e-4 * boxes) / (weights.sum(-1, keepdim=True) + 1e-4)
