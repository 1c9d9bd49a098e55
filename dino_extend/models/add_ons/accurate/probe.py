"""The linear probe: the detector's logit for each class name, plus a correction that the labels justify."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.progress import with_progress
from dino_extend.models.add_ons.accurate.encoders import Features
from dino_extend.models.add_ons.accurate.examples import Example, Examples
from dino_extend.models.supervision import score_targets

# Against a loss that is summed over boxes, so that many labels outweigh the name and a few do not.
RIDGE, GAIN_RIDGE, BIAS_RIDGE = 1.5, 9.0, 1.0
IMAGES_PER_RIDGE = 5  # each so many earlier images that a fit lacks add the ridge once more
PIVOT = -4.0  # the name's logit that its gain leaves in place: about where boxes start to be that object
GAIN_SCALE = 0.3  # brings that logit to the size of the descriptors, which L-BFGS needs to converge in few steps
# Nearly all boxes are easy background. Each round keeps one with a chance of `keenness` times its current score.
ROUNDS = ((3, 12), (30, 20), (30, 20))  # keenness, and iterations
MIN_CHANCE = 0.02


class Probe(nn.Module):
    text: Tensor  # (C, text width) unit embeddings of the names
    weight: Tensor  # (C, descriptor width + 2): of the descriptors, the gain of the name's logit, and the bias

    def __init__(self, num_classes: int, text_width: int, descriptor_width: int) -> None:
        super().__init__()
        self.register_buffer("text", torch.zeros(num_classes, text_width))
        self.register_buffer("weight", torch.zeros(num_classes, descriptor_width + 2))

    def forward(self, features: Features) -> Tensor:
        """(B, N, C) logits."""
        return _logits(self.weight, self._name_logits(features.embeddings), features.descriptors.float())

    def _name_logits(self, embeddings: Tensor) -> Tensor:
        return embeddings[..., :-1].float() @ self.text.T + embeddings[..., -1:]

    @torch.no_grad()
    def fit(self, examples: Examples, earlier_images: float = 0) -> float:
        """Ridge logistic regression, towards the names or, given `earlier_images` for each class, the present weights.

        Returns the mean number of images that show a class.
        """
        centre = self.weight.clone() * bool(earlier_images)
        ridge = centre.new_tensor([RIDGE] * (centre.shape[1] - 2) + [GAIN_RIDGE, BIAS_RIDGE])
        ridge *= examples.views * (1 + earlier_images / IMAGES_PER_RIDGE)
        generator = torch.Generator().manual_seed(0)
        self.weight.copy_(centre)
        for keenness, iterations in ROUNDS:
            shown, rows = 0, []
            for example in with_progress(examples, "Encoding the images"):
                rows.append(self._sampled(example, keenness, generator))
                shown += len(example.targets.objects.class_ids.unique())
            self._minimise(list(map(torch.cat, zip(*rows, strict=True))), centre, ridge, iterations)
        return shown / len(centre) / examples.views

    def _sampled(self, example: Example, keenness: float, generator: torch.Generator) -> tuple[Tensor, ...]:
        """Of some boxes: the names' logits, the descriptors, the targets, and how many boxes each stands for."""
        features = example.features
        wanted, known, _ = score_targets(features.boxes[0].float(), example.targets)
        chance = (keenness * self(features)[0].amax(1).sigmoid() + wanted.amax(1).ceil()).clamp(MIN_CHANCE, 1)
        kept = torch.rand(len(chance), generator=generator).to(chance) < chance
        names, descriptors = self._name_logits(features.embeddings[0, kept]), features.descriptors[0, kept].float()
        return names, descriptors, wanted[kept], (known / chance[:, None])[kept]

    def _minimise(self, rows: Sequence[Tensor], centre: Tensor, ridge: Tensor, iterations: int) -> None:
        names, descriptors, wanted, counts = rows
        weight = self.weight.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([weight], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(
                _logits(weight, names, descriptors), wanted, counts, reduction="sum"
            )
            loss = loss + (ridge * (weight - centre) ** 2).sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        self.weight.copy_(weight)


def _logits(weight: Tensor, names: Tensor, descriptors: Tensor) -> Tensor:
    return names + descriptors @ weight[:, :-2].T + GAIN_SCALE * weight[:, -2] * (names - PIVOT) + weight[:, -1]
