"""Checks a joined graph against the base's own graph with the add-ons in PyTorch."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.errors import DinoExtendError
from dino_extend.deploy.drop_in.rows import Joiner
from dino_extend.models.opaque.graph import Graph, GraphFacts
from dino_extend.models.opaque.session import GraphSession, sizes_of

ROWS, TOLERANCE = 20, 0.01  # of a score, and of the image's side
MIN_MATCHED = 0.7  # rounding may tip the choice between rows that score almost alike


def samples(facts: GraphFacts) -> Iterator[Tensor]:
    """Patches of colour: one image at the usual size, and then another batch and size where those are free."""
    generator, (width, height) = torch.Generator().manual_seed(0), facts.size
    shapes = [(1, height, width)]
    if facts.has_free_size or not facts.batch:
        step = max(facts.step, 32) * facts.has_free_size
        shapes.append((facts.batch or 2, max(step, height - step), width + step))
    for batch, *sides in shapes:
        patches = F.interpolate(torch.rand(batch, 3, 7, 7, generator=generator), sides)
        yield 0.9 * patches + 0.1 * torch.rand(patches.shape, generator=generator)


def joiner_inputs(joiner: Joiner, base: GraphSession, images: Tensor, half: bool) -> list[Tensor]:
    images = images.half() if half else images
    return [*[images, sizes_of(images)][: len(joiner.layout.inputs)], *base(images)]


@torch.no_grad()
def check_joined(joined: Graph, joiner: Joiner, cases: Sequence[Sequence[Tensor]]) -> None:
    """The best rows of the old classes, and those of the new, must each be among the expected."""
    session, first = GraphSession(joined.parsed(), joined.facts.outputs, "the joined graph"), joiner.facts.num_classes
    for inputs in cases:
        images = inputs[0]
        given, expected = (_table(joined, each, images) for each in (session(images), joiner(*inputs)))
        for own, others in zip(given, expected, strict=True):
            for kind, rows in (("old", own[own[:, 5] < first]), ("new", own[own[:, 5] >= first])):
                best = rows[rows[:, 4].argsort(descending=True)[:ROWS]]
                matched = torch.cdist(best, others, p=torch.inf).amin(1) <= TOLERANCE
                if given.shape != expected.shape or matched.sum() < MIN_MATCHED * len(best):
                    raise DinoExtendError(
                        f"The {kind} classes' outputs differ in the joined graph of {joined.source}, at "
                        f"{images.shape[3]} x {images.shape[2]}, so it was not written. The add-ons still run beside "
                        "the base, with --add-on."
                    )


def _table(graph: Graph, outputs: Sequence[Tensor], images: Tensor) -> Tensor:
    """(B, N, 6): each row's box, best score and class id."""
    rows = graph.layout.rows(outputs, graph.facts.num_classes)
    scores, labels = graph.layout.best_classes(rows)
    boxes = graph.layout.read_boxes(rows["boxes"], sizes_of(images))
    return torch.cat([boxes, scores[..., None], (labels * (scores > 0))[..., None]], dim=2)
