"""An extended model: a base and its add-ons, whose outputs are joined."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import cast

import torch
from torch import Tensor, nn

from dino_extend.core.batch import Batch, unpadded
from dino_extend.core.boxes import iou
from dino_extend.core.detections import FILLER_LOGIT, DetectorOutput, QuerySet, widen
from dino_extend.core.free_sizes import input_size, size_of, sizes_are_free
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.resizing import resized
from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.add_ons.accurate.encoders import Encoders, Features
from dino_extend.models.add_ons.accurate.examples import Example, Examples
from dino_extend.models.add_ons.config import AddOnConfig, HeadConfig, PretrainedConfig
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.dino.detector import configure_layers
from dino_extend.models.protocol import Base, Losses, LossOptions, Memo, ParameterGroup, Student
from dino_extend.spec import ModelSpec

SAME_OBJECT_IOU = 0.5

_Features = dict[tuple[str, object], list[Tensor]]  # by what made them, and the size of the images


class Extended(Student):
    """`pred_logits` has the base's queries and then each add-on's, with FILLER_LOGIT for the classes of the others.

    Args:
        base: Its classes are those of `classes` that no add-on has.
        add_ons: Each with its config.
        classes: The names of all, by class id.
        preprocessing: The model's own. An add-on of that size sees the input as it is, whatever size it comes in.
        replaces: By an add-on's class id, the classes whose label it removes from its objects.
        encoders: The frozen models of the add-ons that bring their own, which they share.
    """

    def __init__(
        self,
        base: Base,
        add_ons: Sequence[tuple[AddOnConfig, AddOn]],
        classes: Sequence[str],
        preprocessing: Preprocessing,
        replaces: Mapping[int, Sequence[int]],
        encoders: Mapping[HeadConfig, nn.Module] = MappingProxyType({}),
    ) -> None:
        super().__init__()
        self.base, self.add_ons = base, nn.ModuleList(add_on for _, add_on in add_ons)
        self.configs, self.classes, self.replaces = [config for config, _ in add_ons], list(classes), dict(replaces)
        own_sets = [QuerySet(add_on.num_queries, config.columns) for config, add_on in add_ons]
        base_ids = sorted(set(range(len(classes))).difference(*(each.columns for each in own_sets)))
        self.query_sets = (base.query_sets[0].renumbered(base_ids), *own_sets)
        self.encoders, self._encoder_configs = nn.ModuleList(encoders.values()), list(encoders)
        self.input_size = preprocessing
        self._memo: Memo | None = None
        self._skips_base = False

    @property
    def add_on_ids(self) -> list[int]:
        return [class_id for config in self.configs for class_id in config.columns]

    def parts(self) -> Iterator[tuple[AddOnConfig, AddOn]]:
        return zip(self.configs, self.add_ons, strict=True)  # type: ignore[arg-type]

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        return self._joined(self._separate_outputs(images, padding_mask))

    def outputs_within(self, images: Tensor, margin: float) -> list[DetectorOutput]:
        outputs = self._separate_outputs(images, None)
        return [self._joined(outputs, slack) for slack in (0, margin, -margin)]

    def shift_logits(self, by_class: Mapping[int, float]) -> None:
        self.configs = [config.shifted(by_class) for config in self.configs]

    @contextmanager
    def caching(self, memo: Memo) -> Iterator[None]:
        """For one image at a time, and for the loss."""
        self._memo = memo
        try:
            yield
        finally:
            self._memo = None

    @contextmanager
    def without_base(self) -> Iterator[None]:
        """The base detects nothing, which saves its time."""
        self._skips_base = True
        try:
            yield
        finally:
            self._skips_base = False

    def _separate_outputs(self, images: Tensor, padding_mask: Tensor | None) -> list[DetectorOutput]:
        known: _Features = {}
        if self._skips_base:
            shape, width = (images.shape[0], self.query_sets[0].size), len(self.query_sets[0].columns)
            output = DetectorOutput(images.new_full((*shape, width), FILLER_LOGIT), images.new_zeros(*shape, 4))
        elif self._memo and len(images) == 1:
            name = f"output{self.base.cache_salt}"
            output = DetectorOutput(*self._memo(name, images[0], lambda image: self.base(image[None])))
        else:
            output, maps = self.base.forward_with_maps(images, padding_mask)
            known = {(stage, self._size_key(self.base.fitted(images))): levels for stage, levels in maps.items()}
        return [output, *(self._detect(*part, images, padding_mask, known) for part in self.parts())]

    def _detect(
        self, config: AddOnConfig, add_on: AddOn, images: Tensor, padding_mask: Tensor | None, known: _Features
    ) -> DetectorOutput:
        has_own_size = config.input_size.size_text != self.input_size.size_text
        if padding_mask is not None and (has_own_size or not add_on.takes_padding):
            each = [self._detect(config, add_on, image[None], None, {}) for image in unpadded(images, padding_mask)]
            return DetectorOutput(*map(torch.cat, zip(*each, strict=True)))
        if config.reads_base:
            size = input_size(config.input_size, *size_of(images))
            images = self.base.fitted(resized(images, size) if has_own_size else images)
        key = (str(add_on.stage if config.reads_base else config.head), self._size_key(images, config))
        known[key] = known.get(key) or self._features(config, add_on, images)
        return add_on.detect(images, known[key], padding_mask)

    def _size_key(self, images: Tensor, config: AddOnConfig | None = None) -> object:
        """A traced shape holds tensors, which would never match, and a graph would compute the features again."""
        size = config.input_size if config and config.reads_base else self.input_size
        return size.size_text if sizes_are_free() else size_of(images)

    def _features(self, config: AddOnConfig, add_on: AddOn, images: Tensor) -> list[Tensor]:
        compute: Callable[[Tensor], list[Tensor]]
        if config.head in self._encoder_configs:
            compute = encoders = cast(Encoders, self.encoders[self._encoder_configs.index(config.head)])
            name, images = encoders.key, self.input_size.to_rgb(images)
        elif not config.reads_base:
            return [self.input_size.to_rgb(images)]
        elif add_on.stage:
            name, compute = add_on.stage, partial(self.base.feature_maps, stage=add_on.stage)
        else:
            return []
        if self._memo and len(images) == 1:
            return self._memo(name, images[0], lambda image: compute(image[None]))
        return compute(images)

    def _joined(self, outputs: Sequence[DetectorOutput], slack: float = 0.0) -> DetectorOutput:
        by_set = [outputs[0].pred_logits]
        for (config, add_on), output in zip(self.parts(), outputs[1:], strict=True):
            by_set.append(_calibrated(add_on, config, output, slack))
        pairs = zip(by_set, self.query_sets, strict=True)
        logits = torch.cat([widen(own, queries.columns, len(self.classes)) for own, queries in pairs], dim=1)
        boxes = torch.cat([output.pred_boxes for output in outputs], dim=1)
        return DetectorOutput(self._without_replaced(logits, boxes, slack) if self.replaces else logits, boxes)

    def _without_replaced(self, logits: Tensor, boxes: Tensor, slack: float) -> Tensor:
        """A class replaces a label where it scores over 0.5 on the same object."""
        same_object = iou(boxes[:, :, None], boxes[:, None]) > SAME_OBJECT_IOU + slack  # (B, Q, Q)
        result = logits
        for class_id, replaced in self.replaces.items():
            is_taken = (same_object & (logits[:, None, :, class_id] > slack)).any(2, keepdim=True)
            is_replaced = torch.tensor([other in replaced for other in range(len(self.classes))], device=logits.device)
            result = result.masked_fill(is_taken & is_replaced, FILLER_LOGIT)
        return result

    def _learners(self) -> list[tuple[AddOnConfig, AddOn]]:
        return [part for part in self.parts() if any(weight.requires_grad for weight in part[1].parameters())]

    def give_examples(self, load: Callable[[int, int], Batch], images: int, views: int) -> list[AccurateAddOn]:
        """To the accurate add-ons that learn, which are returned. `load` gives an image's view at the model's size."""

        def example(config: AddOnConfig, add_on: AddOn, image: int, view: int) -> Example:
            batch = load(image, view).to(device)
            with torch.no_grad():
                features = Features(*self._features(config, add_on, batch.images))
            return Example(features, batch.targets.of_classes(config.class_ids))

        device, given = next(self.add_ons.parameters()).device, []
        for config, add_on in self._learners():
            if isinstance(add_on, AccurateAddOn):
                add_on.examples = Examples(partial(example, config, add_on), images, views, device)
                given.append(add_on)
        return given

    def loss(self, batch: Batch, settings: ModelSpec, options: LossOptions) -> Losses:
        """Of the add-ons that are not frozen. The images are at the size of those that read the base."""
        each = []
        for config, add_on in self._learners():
            needs_pixels = config.reads_base or isinstance(config.head, PretrainedConfig)
            images = (self.base.fitted(x[None]) for x in unpadded(batch.images, batch.padding_mask) if needs_pixels)
            with torch.no_grad():
                features = [[one[0] for one in self._features(config, add_on, image)] for image in images]
            own = replace(batch, targets=batch.targets.of_classes(config.class_ids))
            each.append(add_on.loss(own, features, settings, self.base))
        return each[-1]._replace(total=torch.stack([losses.total for losses in each]).sum())

    def parameter_group(self, name: str) -> ParameterGroup:
        part, index, inner = name.split(".", 2)
        return list(self.parts())[int(index)][1].parameter_group(inner) if part == "add_ons" else "detector"

    def configure_training(
        self, *, dropout: float = 0.0, drop_path: float = 0.0, recompute: bool = False, compiled: bool = False
    ) -> None:
        for add_on in (add_on for config, add_on in self.parts() if config.reads_base):
            configure_layers(add_on, dropout, drop_path, recompute, compiled)


def _calibrated(add_on: AddOn, config: AddOnConfig, output: DetectorOutput, slack: float) -> Tensor:
    """After NMS, with a column for each of `config.columns`. Merged classes take their highest logit.

    The offsets come last, as they were measured on what NMS gives, and so cannot change the ranking.
    """
    (logits, boxes), offsets = output, config.offsets or (0.0,) * len(config.class_ids)
    groups = [config.outputs_of(class_id) for class_id in config.columns]
    if config.class_ids != config.columns:
        relative = (
            logits[..., own] + logits.new_tensor([offsets[at] - offsets[own[0]] for at in own]) for own in groups
        )
        logits = torch.stack([each.amax(-1) for each in relative], dim=-1)
    logits = add_on.suppress(logits, boxes, slack)
    return logits + logits.new_tensor([offsets[own[0]] for own in groups]) if config.offsets else logits
