"""A user's own Dataset, whose items are `(image, {"boxes", "labels"})` as in torchvision."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from dino_extend.core.classes import check_names, read_class_names, short_list
from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import coco_boxes
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, write_text
from dino_extend.data.bit_depth import loses_its_detail, to_bytes
from dino_extend.data.checks import MAX_BOXES_PER_IMAGE, too_many_boxes
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.data.images import as_rgb
from dino_extend.data.readers.label_files import MAX_FRACTION

LabelNames = str | Path | Sequence[str] | Mapping[int, str]

ITEMS_READ_TWICE = 32  # enough to show a random transform that applies to one image in ten
RANGE_TOLERANCE = 0.05  # bicubic resizing overshoots 0..1 a little
TO_PIXELS = "Give left, top, right and bottom in pixels: multiply by the image's width and height."


def label_names(classes: LabelNames) -> list[str]:
    """The name of each label from 0, with COCO's filler where a mapping has a gap."""
    if not isinstance(classes, Mapping):
        return read_class_names(classes)
    if not all(isinstance(label, int) and label >= 0 for label in classes):
        raise DinoExtendError(
            f"classes has the keys {short_list([*map(repr, classes)])}. Map labels, from 0, to names."
        )
    names = [str(classes.get(label, "N/A")) for label in range(max(classes, default=-1) + 1)]
    check_names(names, "classes")
    return names


@dataclass(frozen=True)
class Item:
    image: Any  # as the Dataset gave it
    target: Mapping[str, Any]  # likewise; empty if it gave none
    boxes: np.ndarray  # (boxes, 4) float32 left, top, right, bottom in pixels
    labels: np.ndarray  # (boxes,) int64
    crowd: np.ndarray  # (boxes,) bool

    def pixels(self) -> Tensor:
        """A copy as (C, H, W) floats, in 0..1 unless the Dataset normalised them."""
        image = as_rgb(self.image) if isinstance(self.image, Image.Image) else self.image
        image = image.detach().cpu().clone() if isinstance(image, Tensor) else np.array(image, order="C")
        return F.to_dtype(F.to_image(image), torch.float32, scale=True).as_subclass(Tensor)

    def rgb(self) -> Image.Image:
        """In 8-bit RGB. Grey is scaled as in a file, and normalised values are stretched."""
        pixels = self.pixels()
        if len(pixels) == 1:
            return Image.fromarray(to_bytes(pixels[0].numpy())).convert("RGB")
        if _is_normalised(pixels):
            pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min())
        return F.to_pil_image((255 * pixels.clamp(0, 1)).round().to(torch.uint8)).convert("RGB")


@dataclass(frozen=True)
class UserDataset:
    """Reads and checks the items. `name` says in messages which Dataset this is."""

    dataset: Any
    classes: Sequence[str]
    name: str = "the dataset"

    def __post_init__(self) -> None:
        is_indexed = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        if not is_indexed or isinstance(self.dataset, IterableDataset | str):
            raise DinoExtendError(
                f"A {type(self.dataset).__name__} cannot be {self.name}. Give a Dataset with __len__ and __getitem__."
            )
        if not len(self):
            raise DinoExtendError(f"There are no items in {self.name}. Give it at least one image.")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Item:
        entry, place = self.dataset[index], f"Item {index} of {self.name}"
        image, target = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, None)
        if image_size(image) is None:
            raise DinoExtendError(
                f"{place} has {_described(image)} for its image. Return (image, target), with a PIL image, "
                "a (3, H, W) tensor or an (H, W, 3) array."
            )
        target = {} if target is None or (isinstance(target, list) and not target) else target
        if not isinstance(target, Mapping) or (target and not target.keys() & {"boxes", "image_id"}):
            raise DinoExtendError(
                f'{place} has {_described(target)} for its target. Return a dict of "boxes" and "labels", or None. '
                "torchvision.datasets.wrap_dataset_for_transforms_v2 converts torchvision's datasets."
            )
        boxes, labels = read_boxes(target, self.classes, place)
        if look_like_fractions(boxes):
            raise DinoExtendError(
                f"{place} has boxes that look like fractions of the image, such as {boxes[0].tolist()}. {TO_PIXELS}"
            )
        if len(boxes) > MAX_BOXES_PER_IMAGE:
            raise too_many_boxes(place, len(boxes))
        crowd = torch.as_tensor(target.get("iscrowd", False)).bool().numpy()
        # Transforms that drop boxes leave `iscrowd` as it was.
        return Item(image, target, boxes, labels, crowd if crowd.shape == labels.shape else np.zeros(len(labels), bool))

    def __iter__(self) -> Iterator[Item]:
        """For a pass whose results are kept, so the items must not change."""
        for index in range(len(self)):
            item = self[index]
            if index < ITEMS_READ_TWICE and not torch.equal(item.pixels(), self[index].pixels()):
                raise DinoExtendError(
                    f"Item {index} of {self.name} differs each time that it is read. Remove its random transforms: "
                    "PseudoLabelDataset takes them as `transforms`, and a spec as dataset.augmentation.transforms."
                )
            yield item


def image_size(image: object) -> tuple[int, int] | None:
    """The width and height, or None if this is no image."""
    if isinstance(image, Image.Image):
        return image.size
    if isinstance(image, Tensor) and image.ndim == 3 and len(image) in (1, 3, 4):
        return image.shape[2], image.shape[1]
    if isinstance(image, np.ndarray) and (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))):
        return image.shape[1], image.shape[0]
    return None


def look_like_fractions(boxes: np.ndarray | Tensor) -> bool:
    """Of (N, 4). What a crop leaves of a box in the top left pixel does not count, as it starts at 0."""
    return bool((boxes <= MAX_FRACTION).all() and (boxes[:, :2] > 0).any())


def read_boxes(entry: Mapping[str, Any], classes: Sequence[str], place: str) -> tuple[np.ndarray, np.ndarray]:
    """The corners (boxes, 4) and the labels (boxes,) of a target or of an image's detections."""
    given = entry.get("boxes", [])
    if isinstance(given, BoundingBoxes) and given.shape[-1] == 4:
        given = F.convert_bounding_box_format(given.float().as_subclass(Tensor), given.format, BoundingBoxFormat.XYXY)
    try:
        boxes, labels = (torch.as_tensor(part).detach().cpu() for part in (given, entry.get("labels", [])))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DinoExtendError(f"{place} has boxes or labels that are not numbers ({error}). Give tensors.") from error
    boxes, labels = boxes.float() if boxes.numel() else torch.zeros(0, 4), labels.flatten()
    if boxes.shape != (len(labels), 4):
        raise DinoExtendError(
            f'{place} has "boxes" of shape {tuple(boxes.shape)} and {len(labels)} "labels". Give (N, 4) and N.'
        )
    if len(bad := boxes[~boxes.isfinite().all(1) | (boxes[:, 2:] < boxes[:, :2]).any(1)]):
        fractions = ", which looks like fractions of the image" * look_like_fractions(boxes)
        raise DinoExtendError(
            f"{place} has the box {bad[0].tolist()}{fractions}. Give left, top, right and bottom in pixels, or "
            "tv_tensors.BoundingBoxes of another format."
        )
    if len(bad := labels[(labels < 0) | (labels >= len(classes)) | (labels != labels.long())]):
        raise DinoExtendError(
            f"{place} has the label {bad[0].item()}, but classes names only 0 to {len(classes) - 1}: "
            f"{short_list(classes)}. Name every label, including the background if it has one."
        )
    return boxes.numpy().copy(), labels.long().numpy().copy()


@dataclass(frozen=True)
class DatasetImages(ImageSet):
    """Its paths only name the items."""

    items: UserDataset

    def open(self, index: int) -> Image.Image:
        return self.items[index].rgb()

    @staticmethod
    def read(items: UserDataset) -> "DatasetImages":
        """As in a spec's source, the images count as labelled for the classes that have boxes in any of them."""
        sizes, *columns = zip(
            *((image_size(one.image), one.boxes, one.labels, one.crowd) for one in items), strict=True
        )
        boxes, labels, crowd = map(np.concatenate, columns)
        coverage = np.full((len(items), len(items.classes)), Coverage.UNLABELLED, np.uint8)
        coverage[:, labels] = Coverage.COMPLETE
        names = np.array([f"item {index}" for index in range(len(items))], dtype=bytes)
        starts = np.cumsum([0, *map(len, columns[0])])
        return DatasetImages(names, np.array(sizes), coverage, starts, boxes, labels, crowd, items)


def write_source(items: UserDataset, folder: Path) -> Path:
    """Store the items in `folder` as PNG images, and return their COCO file there.

    Files are named by their contents, so a rerun writes nothing, and changed data never passes for the old.
    """
    coco = CocoWriter({label: name for label, name in enumerate(items.classes) if name != "N/A"})
    all_flat = True
    for index, item in enumerate(items):
        pixels = item.pixels()
        all_flat = all_flat and len(pixels) > 1 and loses_its_detail(pixels[:3].numpy())
        if len(pixels) > 1 and _is_normalised(pixels):
            raise DinoExtendError(
                f"Item {index} of {items.name} has pixels from {pixels.min():.3g} to {pixels.max():.3g}. Give uint8, "
                "or floats in 0..1: the detector's own normalisation is applied later."
            )
        image = item.rgb()
        name = f"{index:06}_{_digest(repr(image.size).encode() + image.tobytes())}.png"
        if not (folder / name).is_file():
            with atomic_write(folder / name) as file:
                image.save(file, "PNG", compress_level=1)
        coco.add_image(index, file_name=name, width=image.width, height=image.height)
        for box, label, crowd in zip(coco_boxes(item.boxes), item.labels.tolist(), item.crowd, strict=True):
            coco.add_box(index, label, box, iscrowd=crowd)
    if all_flat:
        raise DinoExtendError(
            f"The images of {items.name} use so little of their range that they are nearly flat in 8 bits. "
            "Scale them to fill 0..1, or give them as one grey channel."
        )
    text = json.dumps(coco.to_json())
    if not (path := folder / f"{_digest(text.encode())}.json").is_file():
        write_text(path, text)
    return path


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:20]


def _is_normalised(pixels: Tensor) -> bool:
    return bool(pixels.min() < -RANGE_TOLERANCE or pixels.max() > 1 + RANGE_TOLERANCE)


def _described(value: Any) -> str:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    keys = f" with the keys {short_list([*map(str, value)])}" if isinstance(value, Mapping) else ""
    return f"a {type(value).__name__}{shape}{keys}"
