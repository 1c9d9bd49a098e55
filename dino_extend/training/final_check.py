"""The evidence on the old classes that is gathered once, when training has ended."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dino_extend.checkpoint.identical import identical_classes
from dino_extend.core.detections import Detections
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.progress import working
from dino_extend.evaluation.agreement import SURVIVING
from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.held_out import HeldOut, check_held_out
from dino_extend.evaluation.predict import predict_each
from dino_extend.training.earlier_data import check_earlier_data
from dino_extend.training.module import DinoModule


@working("Checking the old classes")
def final_comparison(module: DinoModule) -> Comparison:
    """The last validation, or one of no images, with the rest of the evidence. All ranks must call this together."""
    data, experiment = module.data, module.data.experiment
    comparison = module.comparison or compare_detections(
        experiment.train.select([]), experiment.classes, [], [], data.retention.old_ids
    )
    start = experiment.checkpoint
    check_earlier_data(module)
    return replace(
        comparison,
        input_sizes=(experiment.baseline_preprocessing, experiment.preprocessing),
        same_weights=identical_classes(start, module.to_checkpoint(), data.spec.model) if start else set(),
        leaked=experiment.leaked,
        measures_seen=experiment.measures_seen,
        held_out=_check_held_out(module, comparison) if comparison.old and experiment.held_out else None,
    )


def _check_held_out(module: DinoModule, comparison: Comparison) -> HeldOut | None:
    data, images, title = module.data, module.data.experiment.held_out, "Checking the held-out replay images"
    teacher, count = (
        replace(data.teacher, preprocessing=data.experiment.baseline_preprocessing),
        data.spec.model.num_select,
    )
    before = teacher.detect(images.paths(), count, SURVIVING, title)

    def detect(paths: Sequence[Path]) -> list[Detections | str]:
        model = module.detector.to(teacher.device)  # Lightning leaves it on the CPU
        results = predict_each(model, paths, data.experiment.preprocessing, count=count, progress=title)
        return [str(result) if isinstance(result, DinoExtendError) else result for result in results]

    after: dict[int, Detections] = {}
    for index, result in enumerate(map_across_ranks(detect, images.paths())):
        if isinstance(result, str):  # a bad file must not cost a finished run its report
            warn(f"The check leaves out a held-out replay image. {result}")
        else:
            after[index] = result
    if not after:
        return None
    old_ids = [change.class_id for change in comparison.old]
    thresholds = {change.class_id: change.threshold for change in comparison.new}
    readable, before = images.select(list(after)), [before[index] for index in after]
    return check_held_out(readable, comparison.classes, before, list(after.values()), old_ids, thresholds)
