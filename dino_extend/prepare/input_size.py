"""Whether the size that a spec trains and serves at suits the starting detector."""

from collections.abc import Sequence
from pathlib import Path

import torch

from dino_extend.checkpoint.detector import teacher_detector
from dino_extend.checkpoint.store import Checkpoint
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
from dino_extend.prepare.stored_size import stored_size
from dino_extend.spec import ModelSpec, Spec

SIZE_KEYS = ("test_random_resize", "random_resize_max_size")
STORE_ADVICE = "To store the size that it was trained at, run `dino-extend remap` with --input-size."
GUESS_ADVICE = (
    "If it was trained at another, set dataset.augmentation.test_random_resize, or store that size with "
    "`dino-extend remap --input-size`."
)

_SECTION = "dataset.augmentation."
_SCALES = (13 / 15, 14 / 15, 1, 16 / 15)  # close to the size in use, as fine-tuning is short
_MIN_CROP = 5 / 6
_FAR = 1.25  # between the size in use and the nearest training scale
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
    if short == Preprocessing.short_side:
        return {}
    return {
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


def check_input_size(
    checkpoint: Checkpoint, sources: Sequence[Aligned], spec: Spec, size: Preprocessing, findings: Findings
) -> Preprocessing:
    """`size` is the spec's. Returns the one that suits the checkpoint, as far as is known."""
    trains = any(part.source.is_trained_on for part in sources)
    if stored := stored_size(checkpoint):
        shapes = {tuple(shape) for part in sources for shape in part.images.sizes.tolist() if all(shape)}
        if any(stored.input_size(*shape) != size.input_size(*shape) for shape in shapes):
            findings.warn(
                "input_size_changed",
                f"The spec's input size ({size.size_text}) is not that of {checkpoint.path} ({stored.size_text}). "
                "It is used as asked, but may cost the old classes AP in any mode. To keep the checkpoint's, remove "
                f"{' and '.join(SIZE_KEYS)} from dataset.augmentation.",
            )
        elif trains:
            _check_scales(spec, size, findings)
        return stored
    device = training_device(spec.train) if trains else pick_device(spec.evaluate.gpu_ids)
    is_guess = not spec_sets_size(spec)
    probe = probe_checkpoint(checkpoint, sources, size, device, spec.model)
    origin = "TAO's default, a guess" if is_guess else "the spec's"
    used = f"{checkpoint.path} stores no input size, so {size.size_text} is used ({origin})."
    if probe and probe.best != size and is_guess and trains:
        message = f"{checkpoint.path} stores no input size. A new run takes {probe.best.size_text}, from a probe"
        findings.note("input_size_probed", f"{message}: {probe}. {GUESS_ADVICE}")
    elif probe and probe.best != size:
        lines = (f"{key.removeprefix(_SECTION)}: {value}" for key, value in size_values(probe.best).items())
        message = f"{used} That hurts the old classes: {probe}. For that size, put these in dataset.augmentation:"
        findings.warn("input_size_hurts", message, lines)
    elif is_guess:
        result = "finds no clearly better size" if probe else "cannot tell on these images whether that suits it"
        findings.note("input_size_guessed", f"{used} A probe {result}. {GUESS_ADVICE}")
    return probe.best if probe else size


def _check_scales(spec: Spec, size: Preprocessing, findings: Findings) -> None:
    """TAO's default scales do not follow the checkpoint's size."""
    recipe, short = spec.dataset.augmentation, min(size.stretch_to or [size.short_side])
    low, high = min(recipe.scales), max(recipe.scales)
    if recipe.built_in and "scales" not in recipe.model_fields_set and not low / _FAR <= short <= high * _FAR:
        findings.warn(
            "training_scales",
            f"The model is served at {size.size_text}, but TAO's default scales train it at short sides from {low} to "
            f"{high}. To train near its size, put these in dataset.augmentation:",
            (f"{key}: {value}" for key, value in training_scales(size).items()),
        )
