"""Cross-validation: each training image is scored by an add-on that did not train on it, or on a copy of it."""

from collections.abc import Sequence

import numpy as np
from pytorch_lightning import Trainer

from dino_extend.core.detections import Detections
from dino_extend.core.progress import with_progress
from dino_extend.data.groups import group_images
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.predict import predict
from dino_extend.models.extended import Extended
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.hardware import device_arguments, precision_plugins
from dino_extend.training.module import DinoModule

PASTED_FILE = "pasted.json"  # the labels beside images that were made of example crops


def out_of_fold_detections(data: DinoDataModule, folds: int) -> dict[int, Detections]:
    """Of the add-ons' classes, by index into `data.experiment.train`.

    Replay images and pasted crops are always trained on. An image is left out if the others have no box to learn
    from, or if an add-on that trains on had learnt from it before.
    """
    experiment, learnt_ids = data.experiment, [*data.retention.new_ids, *data.retention.continued_ids]
    images, digests = experiment.train.with_classes(learnt_ids), data.identities[0].files
    is_seen = np.array([digests[str(path)] in experiment.learnt_digests for path in images.paths()])
    # Where only some objects have a box, the right detections of the others would count as false.
    is_partial = (images.coverage[:, learnt_ids] != Coverage.COMPLETE).all(1)
    is_pasted = np.array([path.with_name(PASTED_FILE).is_file() for path in images.paths()])
    is_fit = ~experiment.replay & ~is_seen & ~is_pasted
    is_fit &= ~is_partial if (is_fit & ~is_partial).any() else True
    candidates, found = np.flatnonzero(is_fit), dict[int, Detections]()
    fold_of = assign_folds(images.select(candidates), folds)
    for fold in with_progress(np.unique(fold_of).tolist(), "Cross-validating"):
        held_out = candidates[fold_of == fold]
        kept = np.setdiff1d(np.arange(len(images)), held_out)
        if images.select(kept).box_counts().any():
            found |= zip(
                held_out.tolist(), _detect(_fitted(data.with_only(kept)), images.select(held_out)), strict=True
            )
    return dict(sorted(found.items()))


def assign_folds(images: ImageSet, folds: int) -> np.ndarray:
    """(images,) Whole groups are dealt out in turn, in the order of their rarest classes, so each fold has them all."""
    groups, counts = group_images(images.paths()), images.box_counts()
    rarest = np.full(groups.max(initial=-1) + 1, np.inf)
    np.minimum.at(rarest, groups[images.owners()], counts[images.class_ids] + images.class_ids / len(counts))
    return (rarest.argsort(kind="stable").argsort() % folds)[groups]


def _fitted(data: DinoDataModule) -> DinoModule:
    module, train, teacher = DinoModule(data), data.spec.train, data.teacher
    Trainer(
        **device_arguments(train),
        plugins=precision_plugins(teacher.precision, teacher.device),
        max_epochs=train.num_epochs,
        accumulate_grad_batches=train.accumulate_grad_batches,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, data)
    return module


def _detect(module: DinoModule, images: ImageSet) -> Sequence[Detections]:
    model, teacher = module.detector, module.data.teacher
    assert isinstance(model, Extended)
    with model.caching(teacher.features(for_training=True)), model.without_base():
        found = predict(
            model.to(teacher.device), images.paths(), teacher.preprocessing, count=module.spec.model.num_select
        )
    return [each.of_classes(model.add_on_ids) for each in found]
