"""Whether the size that a spec trains and serves at suits the starting detector."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dino_extend.checkpoint.detector import teacher_detector
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import published_size, stored_size
from dino_extend.core.classes import display_names
from dino_extend.core.detections import Detections
from dino_extend.core.devices import pick_device
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.evaluation.predict import predict
from dino_extend.prepare.alignment import Aligned
from dino_extend.prepare.evidence import training_device
from dino_extend.prepare.size_probe import SizeProbe, probe_size
from dino_extend.retention.strategy import Retention
from dino_extend.spec import ModelSpec, Spec

if TYPE_CHECKING:
    from dino_extend.prepare.training import Experiment

SIZE_KEYS = ("test_random_resize", "random_resize_max_size")
STORE_ADVICE = "To store the size that it was trained at, run `dino-extend remap` with --input-size."
GUESS_ADVICE = (
    "If it was trained at another, set dataset.augmentation.test_random_resize, or store that size with "
    "`dino-extend remap --input-size`."
)

_SECTION = "dataset.augmentation."
_SCALES = (13 / 15, 14 / 15, 1, 16 / 15)  # close to the size in use, as fine-tuning is short
_MIN_CROP = 5 / 6
_ROLES = ("val", "test", "replay", "train")  # those most likely to show the old classes come first


def spec_sets_size(spec: Spec, task: str | None = None) -> bool:
    is_stretched = bool(task and getattr(spec, task).input_width)
    return is_stretched or "test_random_resize" in spec.dataset.augmentation.model_fields_set


def is_unknown(checkpoint: Checkpoint | None, spec: Spec) -> bool:
    """Whether there is a starting detector, and neither it nor the spec gives a size."""
    return checkpoint is not None and not stored_size(checkpoint) and not spec_sets_size(spec)


def size_values(size: Preprocessing) -> dict[str, int | list[int]]:
    """The spec's values, by dotted key, that serve at this size and train near it."""
    values = dict(zip(SIZE_KEYS, (size.short_side, size.max_side), strict=True)) | training_scales(size)
    return {_SECTION + key: value for key, value in values.items()}


def training_scales(size: Preprocessing) -> dict[str, int | list[int]]:
    """The keys of `dataset.augmentation` that train near this size; none where TAO's defaults do."""
    short = min(size.stretch_to) if size.stretch_to else size.short_side
    # Uncapped, a wide image would be trained on at twice the scale that it is served at.
    cap: dict[str, Any] = {"random_resize_max_size": size.max_side} if size.fit_within or size.pad_to else {}
    if short == Preprocessing.short_side:
        return cap
    return cap | {
        "scales": sorted({round(short * scale) for scale in _SCALES}),
        "train_random_resize": [short],
        "train_random_crop_min": round(short * _MIN_CROP),
        "train_random_crop_max": short,
    }


def probe_checkpoint(
    checkpoint: Checkpoint,
    sources: Sequence[Aligned],
    size: Preprocessing,
    device: torch.device,
    model_spec: ModelSpec | None = None,
) -> SizeProbe | None:
    """`probe_size` with the checkpoint's trained classes. `sources` are aligned to the checkpoint."""
    classes = display_names(checkpoint.metadata.classes)
    ordered = sorted(sources, key=lambda part: _ROLES.index(part.source.role))
    readable = [part.images.select((part.source.files.signatures > 0).nonzero()[0]) for part in ordered]
    try:
        model = teacher_detector(checkpoint, model_spec).to(device)
    except DinoExtendError:  # reported where the model is needed
        return None

    def detect(paths: Sequence[Path], preprocessing: Preprocessing) -> list[Detections]:
        return predict(model, paths, preprocessing)

    return probe_size(detect, readable, classes, range(len(model.classes)), size)


def size_to_train_at(retention: Retention) -> Preprocessing | None:
    """Where the spec gives none: that of an add-on which trains on, or else the checkpoint's."""
    if retention.checkpoint is None:
        return None
    metadata = retention.checkpoint.metadata
    continued = (config for config in metadata.add_ons if set(config.columns) & set(retention.continued_ids))
    sizes = [config.input_size for config in continued if config.reads_base]
    stored = metadata.preprocessing or Preprocessing()
    return stored.sized_as(max(sizes, key=lambda size: size.short_side)) if sizes else metadata.preprocessing


def open_size_values(experiment: "Experiment", spec: Spec, *, is_resumed: bool) -> dict[str, int | list[int]]:
    """By dotted key: a size if none is known, and scales near the size in use. A stored run keeps its own."""
    size, recipe = experiment.training_size, spec.dataset.augmentation
    if is_unknown(experiment.checkpoint, spec):
        return size_values(size if is_resumed else experiment.baseline_preprocessing)
    if is_resumed or not experiment.checkpoint or "scales" in recipe.model_fields_set or not training_scales(size):
        return {}
    values = training_scales(size) | {"random_resize_max_size": size.max_side}
    has_crop = bool(recipe.model_fields_set & {"train_random_crop_min", "train_random_crop_max"})
    return {_SECTION + key: value for key, value in values.items() if not (has_crop and "crop" in key)}


def check_input_size(
    retention: Retention, sources: Sequence[Aligned], size: Preprocessing, findings: Findings
) -> Preprocessing:
    """`size` is the one to train at. Returns the one that suits the checkpoint, as far as is known."""
    checkpoint, spec = retention.checkpoint, retention.spec
    assert checkpoint is not None
    trains, is_frozen = any(part.source.is_trained_on for part in sources), not retention.trains_old_weights
    if published := published_size(checkpoint):
        shapes = {tuple(shape) for part in sources for shape in part.images.sizes.tolist() if all(shape)}
        if not is_frozen and any(published.input_size(*shape) != size.input_size(*shape) for shape in shapes):
            findings.warn(
                "input_size_changed",
                f"The input size ({size.size_text}) is not the one that {checkpoint.path} was trained at "
                f"({published.size_text}). It is used as asked, but may cost the old classes AP. To keep that size, "
                f"set {SIZE_KEYS[0]}: {published.short_side} and {SIZE_KEYS[1]}: {published.max_side} in "
                "dataset.augmentation.",
            )
        return published
    device = training_device(spec.train) if trains else pick_device(spec.evaluate.gpu_ids)
    is_guess = not spec_sets_size(spec)
    probe = probe_checkpoint(checkpoint, sources, size, device, spec.model)
    origin = "TAO's default, a guess" if is_guess else "the spec's"
    used = f"{checkpoint.path} stores no input size, so {size.size_text} is used ({origin})."
    if probe and probe.best != size and is_guess and trains:
        message = f"{checkpoint.path} stores no input size. A new run takes {probe.best.size_text}, from a probe"
        findings.note("input_size_probed", f"{message}: {probe}. {GUESS_ADVICE}")
    elif probe and probe.best != size and is_frozen:
        findings.note(
            "input_size_probed", f"{checkpoint.path} stores no input size, and runs at a probe's best: {probe}."
        )
    elif probe and probe.best != size:
        lines = (f"{key.removeprefix(_SECTION)}: {value}" for key, value in size_values(probe.best).items())
        message = f"{used} That hurts the old classes: {probe}. For that size, put these in dataset.augmentation:"
        findings.warn("input_size_hurts", message, lines)
    elif is_guess:
        result = "finds no clearly better size" if probe else "cannot tell on these images whether that suits it"
        findings.note("input_size_guessed", f"{used} A probe {result}. {GUESS_ADVICE}")
    return probe.best if probe else size
