"""Checks that need the model's size or more than one source."""

import filecmp
from collections.abc import Iterator, Sequence

import numpy as np

from dino_extend.backbones.consent import swaps
from dino_extend.backbones.starting import swapped_architecture
from dino_extend.checkpoint.architecture import read_architecture
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.data.findings import Findings, counted
from dino_extend.data.source import Source
from dino_extend.experiment.alignment import Aligned
from dino_extend.experiment.vocabulary import in_id_order
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import Spec


def check_ids(aligned: Aligned, num_classes: int, findings: Findings) -> None:
    """Explain what TAO, which takes a category's id as its row, would make of a COCO file."""
    annotations = aligned.source.annotations
    row_of = dict(zip(annotations.categories, aligned.rows, strict=True))
    used = [category for category, boxes in in_id_order(aligned.source) if boxes and row_of[category] is not None]
    moved = [category for category in used if category.position != row_of[category]]
    if annotations.format != "coco" or not moved:
        return
    last = moved[-1]
    if last.position is not None and 0 <= last.position < num_classes:
        harm = f'learn "{last.name}" as row {last.id} instead of row {row_of[last]}'
    else:
        harm = (
            f'crash on id {last.id} ("{last.name}"), as a {num_classes}-row head has only rows 0 to {num_classes - 1} '
            "(on a GPU, with a device-side assert)"
        )
    findings.note(
        "ids_remapped",
        f"{annotations.origin}: the category ids are not the model's rows, and are remapped here by name. "
        f"TAO takes the id as the row, so it would {harm}. `validate --write-fixed DIR` writes a copy for TAO.",
    )


def check_swap(checkpoint: Checkpoint, spec: Spec, preprocessing: Preprocessing) -> None:
    """Raise if training could not put the spec's backbone in place of the checkpoint's."""
    if spec.dataset.train_data_sources and swaps(checkpoint.metadata.backbone, spec.model):
        swapped_architecture(read_architecture(checkpoint, spec.model), spec, preprocessing)


def check_box_counts(aligned: Aligned, num_queries: int, findings: Findings) -> None:
    annotations = aligned.source.annotations
    counts = np.bincount(aligned.boxes.pictures[~aligned.boxes.crowd])
    if len(crowded := np.flatnonzero(counts > num_queries)):
        findings.warn(
            "more_boxes_than_queries",
            f"{annotations.origin}: {counted(len(crowded), 'picture')} with more boxes than the model's {num_queries} "
            "queries, so it cannot find them all. Cut such pictures into tiles.",
            (f"{annotations.pictures[index].file_name}: {counts[index]} boxes" for index in crowded),
        )


def check_leaks(sources: Sequence[Source], findings: Findings) -> None:
    """Warn of pictures that are both trained on and validated on, under any name."""
    trained = {
        signature: path
        for source in sources
        if source.is_trained_on
        for signature, path in zip(source.files.signatures.tolist(), source.files.paths, strict=True)
        if signature
    }
    for source in sources:
        if source.role == "val" and (leaks := list(_copies(source, trained))):
            message = (
                f"{source.annotations.origin}: {counted(len(leaks), 'picture')} in both training and validation, "
                "which flatters the validation figures. Keep each in one of the two."
            )
            findings.warn("train_val_overlap", message, leaks)


def _copies(source: Source, trained: dict[int, str]) -> Iterator[str]:
    for signature, path in zip(source.files.signatures.tolist(), source.files.paths, strict=True):
        other = trained.get(signature)
        if other == path:
            yield path
        elif other and filecmp.cmp(path, other, shallow=False):
            yield f"{path} is a copy of {other}"
