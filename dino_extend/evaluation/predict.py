"""Run a detector over images. Nothing is padded, so an image's result does not depend on its batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2.functional import pil_to_tensor

from dino_extend.core.detections import MIN_SCORE, Detections, DetectorOutput
from dino_extend.core.devices import half_precision, is_out_of_memory
from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.memory import explained_worker_loss
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import with_progress
from dino_extend.data.images import ImageOrPath, open_image
from dino_extend.evaluation.tiles import Tiling
from dino_extend.models.layers import evaluating
from dino_extend.models.protocol import Predictor


def predict(
    model: Predictor, images: Sequence[ImageOrPath], preprocessing: Preprocessing, **options: Any
) -> list[Detections]:
    """As `predict_each`, but all at once, and an unreadable image raises its error."""
    found = []
    for result in predict_each(model, images, preprocessing, **options):
        if isinstance(result, DinoExtendError):
            raise result
        found.append(result)
    return found


def predict_each(
    model: Predictor,
    images: Sequence[ImageOrPath],
    preprocessing: Preprocessing,
    *,
    count: int = 100,
    batch_size: int = 1,
    workers: int = 0,
    progress: str | None = None,
    half: bool = False,
    tiling: Tiling | None = None,
    nms_iou: float | None = None,
) -> Iterator[Detections | DinoExtendError]:
    """The best `count` detections of each image or tile, on the model's own device. `progress` titles a progress bar.

    An unreadable image gives its error in place of its detections. Running out of memory is raised.
    """
    run = partial(_run, model, preprocessing, count, batch_size, half)
    if tiling:
        tiling.check(images)
        results: Iterable = (_tiled(run, image, preprocessing, tiling) for image in with_progress(images, progress))
    else:
        # With a generator of its own, the loader leaves the random state of a training run alone.
        loader = DataLoader(_Inputs(images, preprocessing), None, num_workers=workers, generator=torch.Generator())
        results = run(with_progress(loader, progress))
    with explained_worker_loss():
        for result in results:
            if isinstance(result, OutOfMemoryError):
                raise result
            yield result if nms_iou is None or isinstance(result, DinoExtendError) else result.nms(nms_iou)


def _run(
    model: Predictor,
    preprocessing: Preprocessing,
    count: int,
    batch_size: int,
    half: bool,
    inputs: Iterable["_Input | DinoExtendError"],
) -> Iterator[Detections | DinoExtendError]:
    weight = _first_weight(model)
    # Batches gain nothing on a CPU, and would change the last bits of the results.
    limit = getattr(model, "batch_size", 1) if weight.is_cpu else batch_size
    for batch in _batches(inputs, limit):
        if isinstance(batch, DinoExtendError):
            yield batch
            continue
        with _in_eval_mode(model), _precision(weight, half), _handle_oom(batch):
            images = torch.stack([preprocessing.normalise(item.tensor.to(weight.device)) for item in batch])
            found = detect(model, images.to(weight.dtype), [(item.width, item.height) for item in batch], count)
        yield from found


def _tiled(
    run: Callable[[Iterable["_Input"]], Iterator], source: ImageOrPath, preprocessing: Preprocessing, tiling: Tiling
) -> Detections | DinoExtendError:
    image = _open(source, preprocessing)
    if isinstance(image, DinoExtendError):
        return image
    windows = tiling.windows(*image.size)
    return tiling.merge(windows, list(run(_input(image.crop(window), preprocessing) for window in windows)))


def input_device(model: Predictor) -> torch.device:
    return _first_weight(model).device


def _first_weight(model: Predictor) -> torch.Tensor:
    """A deployed model has none, and takes fp32 from the CPU wherever it runs."""
    return next(model.parameters(), torch.empty(0)) if isinstance(model, torch.nn.Module) else torch.empty(0)


def _in_eval_mode(model: Predictor) -> AbstractContextManager:
    """Setting every module's mode takes milliseconds, which a GPU's forward pass would notice."""
    if isinstance(model, torch.nn.Module) and any(module.training for module in model.modules()):
        return evaluating(model)
    return nullcontext()


def _precision(weight: torch.Tensor, half: bool) -> AbstractContextManager:
    if not half or weight.dtype != torch.float32:
        return nullcontext()
    return half_precision(weight.device)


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
    # Copies, since small tensors that are kept for every image would fragment the heap.
    columns = (part.numpy().copy() for part in (pixels, scores.float(), class_ids))
    found = (Detections(*parts) for parts in zip(*columns, strict=True))
    return [each if each.scores.min(initial=1) >= MIN_SCORE else each.above(MIN_SCORE) for each in found]


class _Input(NamedTuple):
    tensor: torch.Tensor  # (3, H, W) bytes, which are a quarter as much to send to a GPU as floats
    width: int  # of the original
    height: int


class _Inputs(Dataset):
    def __init__(self, images: Sequence[ImageOrPath], preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> _Input | DinoExtendError:
        image = _open(self.images[index], self.preprocessing)
        return image if isinstance(image, DinoExtendError) else _input(image, self.preprocessing)


def _open(source: ImageOrPath, preprocessing: Preprocessing) -> Image.Image | DinoExtendError:
    try:
        return source if isinstance(source, Image.Image) else open_image(source, preprocessing.deep_pixels)
    except DinoExtendError as error:
        return error  # raised in a worker, it would end the loader and gain a traceback


def _input(image: Image.Image, preprocessing: Preprocessing) -> _Input:
    return _Input(pil_to_tensor(preprocessing.resize(image)), *image.size)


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
