"""Shows the user the model-made labels: as a table, and as a COCO file."""

from collections.abc import Sequence
from pathlib import Path

from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.detections import coco_boxes
from dino_extend.files import write_json
from dino_extend.messages import notice, text_table, warn
from dino_extend.retention.model_labels import ModelLabels

FEWEST_OBJECTS = 5  # fewer cannot hold a class in place, and may all be mistakes


def absent_rows(images: ImageSet, labels: ModelLabels) -> list[int]:
    """The old classes of which neither the labels nor the old model find more than a few objects."""
    real = images.box_counts()
    return [row for row in labels.thresholds if real[row] + labels.counts(row)[0] < FEWEST_OBJECTS]


def describe(images: ImageSet, labels: ModelLabels, classes: Sequence[str]) -> None:
    absent = absent_rows(images, labels)
    lines = [
        (classes[row], f"{threshold:.2f}", *labels.counts(row))
        for row, threshold in labels.thresholds.items()
        if (images.coverage[:, row] != Coverage.COMPLETE).any() and any(labels.counts(row))
    ]
    if lines:
        table = text_table(("class", "threshold", "targets", "doubtful"), lines)
        notice(f"The old model labelled what the training labels lack:\n{table}")
    if absent:
        warn(
            f"The training pictures hardly show {', '.join(classes[row] for row in absent)} (fewer than "
            f"{FEWEST_OBJECTS} objects each), so distillation has nothing to keep them with. Add pictures that show "
            "them, labelled or not, as train.retention.replay_sources, or set train.retention.mode to exact."
        )


def write_coco(path: Path, images: ImageSet, labels: ModelLabels, classes: Sequence[str]) -> None:
    """Category ids are rows, and file names are whole paths, since the pictures may come from several folders."""
    annotations = [
        {
            "image_id": index + 1,
            "category_id": row,
            "bbox": [round(value, 2) for value in box],
            "area": round(box[2] * box[3], 2),
            "iscrowd": 0,
            "score": round(score, 4),
            "model_labelled": True,
            "doubtful": doubtful,
        }
        for doubtful, pictures in ((False, labels.confident), (True, labels.doubtful))
        for index, found in enumerate(pictures)
        for box, score, row in zip(coco_boxes(found.boxes), found.scores.tolist(), found.rows.tolist(), strict=True)
    ]
    coco = {
        "info": {"description": "Model-labelled by the starting detector. No person has checked these boxes."},
        "categories": [{"id": row, "name": classes[row]} for row in labels.thresholds],
        "images": [
            {"id": index + 1, "file_name": str(images.path(index)), "width": width, "height": height}
            for index, (width, height) in enumerate(images.sizes.tolist())
        ],
        "annotations": [{"id": number, **annotation} for number, annotation in enumerate(annotations, 1)],
    }
    write_json(path, coco, indent=None)
