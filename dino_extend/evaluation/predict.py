"""Run a detector over images. Nothing is padded, so an image's result does not depend on its batch."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from torch.utils.data import DataLoader, Dataset

from dino_extend.core.detections import Detections, DetectorOutput
from dino_extend.core.devices import is_out_of_memory
from dino_extend.core.display import is_main_process
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.images import open_image
from dino_extend.models.layers import evaluating
from dino_extend.models.protocol import Predictor


def predict(
    model: Predictor,
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    *,
    count: int = 100,
    batch_size: int = 1,
    workers: int = 0,
    progress: str | None = None,
) -> list[Detections]:
    """The best `count` detections of each image, on the model's own device. `progress` titles a progress bar."""
    results = predict_each(
        model, paths, preprocessing, count=count, batch_size=batch_size, workers=workers, progress=progress
    )
    found = []
    for result in results:
        if isinstance(result, DinoExtendError):
            raise result
        found.append(result)
    return found


def predict_each(
    model: Predictor,
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    *,
    count: int = 100,
    batch_size: int = 1,
    workers: int = 0,
    progress: str | None = None,
) -> Iterator[Detections | DinoExtendError]:
    """As `predict`, but lazily, and an unreadable image gives its error in place of its detections."""
    device = input_device(model)
    # Batches gain nothing on a CPU, and would change the last bits of the results.
    limit = getattr(model, "batch_size", 1) if device.type == "cpu" else batch_size
    # With a generator of its own, the loader leaves the random state of a training run alone.
    loader = DataLoader(_Inputs(paths, preprocessing), None, num_workers=workers, generator=torch.Generator())
    for batch in _batches(with_progress(loader, progress), limit):
        if isinstance(batch, DinoExtendError):
            yield batch
            continue
        with evaluating(model) if isinstance(model, torch.nn.Module) else nullcontext(), _handle_oom(batch):
            images = torch.stack([item.tensor for item in batch]).to(device)
            found = detect(model, images, [(item.width, item.height) for item in batch], count)
        yield from found


def input_device(model: Predictor) -> torch.device:
    """A deployed model takes its input from the CPU, wherever it runs."""
    return next(model.parameters()).device if isinstance(model, torch.nn.Module) else torch.device("cpu")


@torch.no_grad()
def detect(model: Predictor, images: torch.Tensor, sizes: Sequence[tuple[int, int]], count: int) -> list[Detections]:
    """Detect in normalised (B, 3, H, W) images whose originals have these (width, height)."""
    return to_detections(model, model(images), sizes, count)


def to_detections(
    model: Predictor, output: DetectorOutput, sizes: Sequence[tuple[int, int]], count: int
) -> list[Detections]:
    scores, class_ids, boxes = (part.cpu() for part in model.select(output, count))
    if not (scores.isfinite().all() and boxes.isfinite().all()):
        raise DinoExtendError(
            "The model's outputs are not finite numbers. Its weights are damaged or its training diverged: "
            "use an earlier checkpoint, or train with a lower train.optim.lr."
        )
    pixels = boxes.float().clamp(0, 1) * torch.tensor(sizes).repeat(1, 2)[:, None]  # (B, K, 4)
    return [Detections(*parts) for parts in zip(pixels.numpy(), scores.float().numpy(), class_ids.numpy(), strict=True)]


class _Input(NamedTuple):
    tensor: torch.Tensor  # (3, H, W)
    width: int  # of the original
    height: int


class _Inputs(Dataset):
    def __init__(self, paths: Sequence[Path], preprocessing: Preprocessing) -> None:
        self.paths = paths
        self.preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> _Input | DinoExtendError:
        try:
            image = open_image(self.paths[index])
        except DinoExtendError as error:
            return error  # raised in a worker, it would end the loader and gain a traceback
        return _Input(self.preprocessing(image), *image.size)


def _batches(items: Iterable[_Input | DinoExtendError], limit: int) -> Iterator[list[_Input] | DinoExtendError]:
    """Batches of consecutive images that have the same input size."""
    batch: list[_Input] = []
    for item in items:
        if batch and (
            isinstance(item, DinoExtendError) or len(batch) >= limit or item.tensor.shape != batch[0].tensor.shape
        ):
            yield batch
            batch = []
        if isinstance(item, DinoExtendError):
            yield item
        else:
            batch.append(item)
    if batch:
        yield batch


def with_progress(items: Sequence | DataLoader, title: str | None) -> Iterable:
    console = Console(stderr=True)
    if title is None or not console.is_terminal or not is_main_process():
        return items
    return track(items, escape(title), console=console, transient=True)


@contextmanager
def _handle_oom(batch: list[_Input]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        height, width = batch[0].tensor.shape[1:]
        raise DinoExtendError(
            f"The model ran out of memory on a batch of {len(batch)} at {width} x {height}. Lower dataset.batch_size "
            "(or the task's own batch_size) or dataset.augmentation.test_random_resize. "
            "To use the CPU instead of a GPU, set CUDA_VISIBLE_DEVICES to nothing."
        ) from error
