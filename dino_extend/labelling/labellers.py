"""What proposes boxes, and one of our own models in that role."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource
from dino_extend.checkpoint.store import ClassesSource
from dino_extend.core.classes import find_class, is_background, require_class
from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.deploy import tasks
from dino_extend.evaluation.predict import predict_each
from dino_extend.spec import load_spec

MAX_DETECTIONS = 300  # per image


@dataclass(frozen=True)
class Labeller:
    classes: list[str]
    # For each image, its detections of `classes`, or why it cannot be read.
    detect: Callable[[Sequence[Path]], Iterable[Detections | DinoExtendError]]
    threshold_share: float = 0.5  # of a class's best score
    thresholds: dict[str, float] = field(default_factory=dict)  # by name, those that the model stores
    is_open_vocabulary: bool = False


def trained_labeller(
    path: Path,
    names: Sequence[str],
    classes: ClassesSource | None,
    backbone: str | Path | None,
    add_ons: AddOnsSource = (),
) -> Labeller:
    """A checkpoint, an ONNX file or an engine. With no `names`, it labels all its trained classes."""
    spec = load_spec({"model": {"old_backbone": backbone and str(backbone)}}, task="inference")
    opened = tasks.open_any(path, spec, "inference", classes, add_ons)
    known, untrained = opened.metadata.classes, opened.metadata.untrained_rows
    if None in known:
        raise DinoExtendError(f"{path} lacks class names, which the labels need. Give them with --classes.")
    class_ids = list(dict.fromkeys(require_class(known, name) for name in names)) or [
        class_id for class_id, name in enumerate(known) if not is_background(name) and class_id not in untrained
    ]
    if new := [known[class_id] for class_id in class_ids if class_id in untrained]:
        raise DinoExtendError(
            f"{path} has not been trained for {new[0]!r}. Train it first, or leave out --model to label by name alone."
        )
    model, preprocessing = tasks.ready_model(opened, spec, "inference"), tasks.preprocessing(opened, spec, "inference")
    tasks.mention_size(opened, spec, "inference", preprocessing)
    options = tasks.predict_options(spec, "inference", model)
    options["count"] = MAX_DETECTIONS
    places = {class_id: place for place, class_id in enumerate(class_ids)}

    def detect(paths: Sequence[Path]) -> Iterable[Detections | DinoExtendError]:
        for found in predict_each(model, paths, preprocessing, progress="Labelling", **options):
            yield found if isinstance(found, DinoExtendError) else found.renumbered(places)

    chosen = [model.classes[class_id] for class_id in class_ids]
    stored = {name: score for name, score in opened.metadata.thresholds.items() if find_class(chosen, name) is not None}
    return Labeller(chosen, detect, thresholds=stored)
