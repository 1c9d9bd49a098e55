"""From a batch to its loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dino_extend.data.batch import Batch
from dino_extend.model import Detector
from dino_extend.model.denoising import Denoising
from dino_extend.spec import Spec
from dino_extend.training.loss import DinoLoss, Losses
from dino_extend.training.matcher import TermWeights

BRANCH_DENOISING_GROUPS = 10  # one class has few boxes a picture, which TAO's rule would repeat a hundred times
NEW_CLASS_SHARE = 1 / 6  # of the objects; below it, the new classes count for more
MOST_EMPHASIS = 4.0


@dataclass(frozen=True)
class Objective:
    loss: DinoLoss
    denoising: Denoising

    @staticmethod
    def of(spec: Spec) -> "Objective":
        model = spec.model
        loss = DinoLoss(
            TermWeights(model.cls_loss_coef, model.bbox_loss_coef, model.giou_loss_coef),
            focal_alpha=model.focal_alpha,
            proposal_weight=model.interm_loss_coef,
            proposal_box_loss=not model.no_interm_box_loss,
            every_layer=model.aux_loss,
        )
        number = model.dn_number if model.use_dn else 0
        most_groups = BRANCH_DENOISING_GROUPS if spec.train.retention.mode == "exact" else None
        return Objective(loss, Denoising(number, model.dn_label_noise_ratio, model.dn_box_noise_scale, most_groups))

    def for_distilling(self, box_counts: np.ndarray, new_rows: Sequence[int]) -> "Objective":
        """Old classes learn to rank their boxes by overlap. New ones keep the stronger target of 1, to learn sooner."""
        is_new = np.isin(np.arange(len(box_counts)), new_rows)
        new, old = box_counts[is_new].sum(), box_counts[~is_new].sum()
        boost = np.clip(NEW_CLASS_SHARE / (1 - NEW_CLASS_SHARE) * old / max(new, 1), 1, MOST_EMPHASIS)
        by_overlap, emphasis = (tuple(values.tolist()) for values in (~is_new, np.where(is_new, boost, 1.0)))
        return replace(self, loss=replace(self.loss, score_by_overlap=by_overlap, emphasis=emphasis))

    def __call__(self, detector: Detector, batch: Batch) -> Losses:
        head = detector.newest_head
        objects = batch.targets.objects
        labels = min(head.class_head.out_features, head.label_embedding.num_embeddings)
        noisy = self.denoising.queries(objects.rows, objects.boxes, objects.present, labels)
        losses = self.loss(head(detector.encode(batch.images, batch.padding_mask), noisy), batch.targets)
        if noisy is None:  # DDP waits for a gradient of every weight, even from a rank that has no boxes
            return losses._replace(total=losses.total + 0 * head.label_embedding.weight.sum())
        return losses
