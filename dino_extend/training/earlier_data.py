"""Checks an add-on that trained on from new images alone against the validation images that it had before."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dino_extend.core.classes import short_list
from dino_extend.core.detections import Detections
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.identity import is_mostly_among, short_digests
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.metrics import points, score
from dino_extend.evaluation.predict import predict
from dino_extend.evaluation.verdict import MEAN_TOLERANCE
from dino_extend.prepare.alignment import align, join_images, load_sources
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.spec import load_spec
from dino_extend.training.module import DinoModule

_ADVICE = "Train with the earlier images as well: their features come from the cache, if you keep its folder."


def check_earlier_data(module: DinoModule) -> None:
    """All ranks must call this together."""
    experiment = module.data.experiment
    if not (start := experiment.checkpoint) or not experiment.retention.continued_ids:
        return
    present = set(module.data.identities[0].files.values())
    for config in start.metadata.add_ons:
        class_ids = [class_id for class_id in config.columns if class_id in experiment.retention.continued_ids]
        if class_ids and not config.is_from_names and not is_mostly_among(config.trained_on, present):
            _compare(module, class_ids, _earlier_validation(module, config.validated_on))


def _earlier_validation(module: DinoModule, digests: Sequence[str]) -> ImageSet | None:
    """From this run's validation data, or else from the spec that the earlier run left beside its files."""
    experiment, train = module.data.experiment, module.spec.train
    files = filter(None, [train.pretrained_model_path, *train.add_ons])
    specs = (file.with_name(name) for file in files for name in ("experiment.yaml", "train.yaml"))
    recorded = (_validation_of(path, experiment.classes) for path in specs)
    candidates: Iterable[ImageSet | None] = [experiment.val, *recorded] if digests else recorded
    best = None
    for images in filter(None, candidates):
        known = [index for index, own in enumerate(short_digests(images.paths())) if own in digests or not digests]
        best = images.select(known) if len(known) > len(best or ()) else best
    return best


def _validation_of(path: Path, classes: Sequence[str]) -> ImageSet | None:
    with suppress(DinoExtendError):
        spec, findings = load_spec(path), Findings()
        sources = load_sources({"val": spec.dataset.val_data_sources}, findings, skip_broken=True)
        return join_images([align(source, classes, Vocabulary.of(spec), findings) for source in sources], len(classes))
    return None


def _compare(module: DinoModule, class_ids: Sequence[int], images: ImageSet | None) -> None:
    data, classes, count = module.data, module.data.experiment.classes, module.spec.model.num_select
    measured = [class_id for class_id in class_ids if images and images.box_counts()[class_id]]
    if unchecked := [classes[class_id] for class_id in class_ids if class_id not in measured]:
        warn(
            f"{short_list(unchecked)} trained on without the earlier images, and cannot be checked on the earlier "
            f"validation data, which was not found. Add it to dataset.val_data_sources. {_ADVICE}"
        )
    if not (images and measured):
        return
    teacher, title = data.teacher, "Checking the earlier validation images"

    def detect(paths: Sequence[Path]) -> list[Detections]:
        return predict(module.detector.to(teacher.device), paths, teacher.preprocessing, count=count, progress=title)

    found = teacher.detect(images.paths(), count, 0.0, title), map_across_ranks(detect, images.paths())
    before, after = (score(images, each, classes).per_class for each in found)
    for class_id in measured:
        then, now = before[class_id].ap or 0, after[class_id].ap or 0
        text = f"{classes[class_id]} went from {points(then)} to {points(now)} AP on the earlier validation data"
        text += f" ({counted(len(images), 'image')})."
        warn(f"{text} {_ADVICE}") if 100 * (then - now) > MEAN_TOLERANCE else notice(text)
