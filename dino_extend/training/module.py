"""The Lightning module: a training step, a validation pass, and what a checkpoint holds."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import compress
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from dino_extend.checkpoint.detector import checkpoint_of, load_tensors
from dino_extend.checkpoint.metadata import METADATA_KEY, Metadata
from dino_extend.checkpoint.store import Checkpoint, file_contents
from dino_extend.checkpoint.stored_size import with_stored_size
from dino_extend.checkpoint.surgery import add_ons_of, with_add_ons
from dino_extend.core.batch import Batch
from dino_extend.core.detections import Detections, DetectorOutput
from dino_extend.core.errors import DinoExtendError, DivergenceError
from dino_extend.data.dataset import ValidationImage
from dino_extend.data.identity import sample_of
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.predict import detect
from dino_extend.lightning_bases import LightningModule
from dino_extend.models.add_ons.config import AddOnConfig
from dino_extend.models.extended import Extended
from dino_extend.models.layers import batch_norms
from dino_extend.models.protocol import LossOptions, Memo
from dino_extend.prepare.student import build_student, fresh_parts
from dino_extend.retention.averaging import WeightAveraging
from dino_extend.spec import Spec
from dino_extend.spec.values import value_of
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.hardware import check_trainer_precision, needs_recompute
from dino_extend.training.identity import RUN_KEY, Run, describe_run, stored_run
from dino_extend.training.loading import UnreadableImages
from dino_extend.training.optimizer import Schedule, build_optimizer, lr_factor
from dino_extend.training.validation import Validation


class DinoModule(LightningModule):
    """Trains the detector that a data module's spec describes: `Trainer().fit(DinoModule(data), data)`.

    It logs `train_loss`, `val_mAP`, `val_mAP50`, `val_AP/<class>` and `val_score`, which is new-class AP minus
    the AP that the old classes lost. `load` opens any checkpoint that the trainer saves.

    Attributes:
        detector: The model, which runs as the one that `load` returns does, but has no `predict`.
        comparison: The starting model against the latest validation, or None before there is one.
    """

    def __init__(self, data: DinoDataModule) -> None:
        super().__init__()
        self.data = data
        self._last_images: list[str] = []
        self._ends_accumulation = False
        self._build()

    def _build(self) -> None:
        data = self.data
        self.detector = build_student(self.spec, data.experiment, data.seed)
        self.validation, self._memos = Validation(data), dict[str, Memo]()
        self._fresh = fresh_parts(self.detector, self.spec, data.experiment)
        # Class heads and fresh parts have no starting values worth averaging with.
        names = {name for name, _ in self.detector.named_parameters()} - self._fresh.parameters
        anchored = {name for name in names if self.detector.parameter_group(name) != "class_heads"}
        decay = self.spec.train.ema.decay if value_of(self.spec, "train.ema.enabled") else 0.0
        self._averaging = WeightAveraging(self.detector, decay, data.retention.start_weight_share, anchored)
        self._loss_options = LossOptions()
        self._unreadable = UnreadableImages(len(data.experiment.train))
        self.train()

    def _caching(self, stage: str) -> AbstractContextManager:
        return self.detector.caching(self._memos[stage]) if stage in self._memos else nullcontext()

    def setup(self, stage: str) -> None:
        """The device is known by now. Without fixed views, a training image never comes again."""
        retention, teacher = self.data.retention, self.data.teacher
        stages = ["validation"] * (not retention.trains_old_weights) + ["training"] * bool(retention.fixed_views)
        self._memos = {stage: teacher.features(for_training=stage == "training") for stage in stages}

    @property
    def spec(self) -> Spec:
        return self.data.spec

    @property
    def comparison(self) -> Comparison | None:
        return self.validation.comparison

    @property
    def is_validated(self) -> bool:
        """Whether `comparison` was measured with the current weights."""
        return self.validation.step == self.trainer.global_step

    @property
    def run(self) -> Run:
        """What checkpoints record of the experiment."""
        return describe_run(self.data, self.trainer.world_size)

    @property
    def own_callbacks(self) -> list[Callback]:
        return [self._averaging]

    def configure_callbacks(self) -> list[Callback]:
        return [callback for callback in self.own_callbacks if callback not in getattr(self.trainer, "callbacks", ())]

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        return self.detector(images, padding_mask)

    def train(self, mode: bool = True) -> "DinoModule":
        """Frozen parts stay in eval mode, as do pretrained batch norms, whose statistics come from far more images."""
        super().train(mode)
        for part in self.detector.children():
            if _is_frozen(part):
                part.eval()
        blank = set(map(self.detector.get_submodule, self._fresh.norms))
        for norm in batch_norms(self.detector):
            if (self.spec.train.pretrained_model_path and norm not in blank) or _is_frozen(norm):
                norm.eval()
        return self

    def finish(self) -> None:
        """Give the detector its final weights: the averages. A further training step undoes that."""
        self._averaging.swap_in()

    def on_fit_start(self) -> None:
        check_trainer_precision(self.trainer.precision, self.device)
        retention = self.data.retention
        self._loss_options = retention.loss_options(self.data.make_supervision(), self.data.teacher)
        if projection := retention.projection(self.detector, self.data.teacher):
            projection.attach(self.trainer.optimizers[0])
        recompute = self.spec.train.activation_checkpoint
        if recompute is None and retention.steps_need_pixels:
            self.detector.configure_training(recompute=False)  # an earlier fit may have turned it on
            recompute = needs_recompute(self.detector, self.spec, self.device, self.trainer.precision)
        self.detector.configure_training(
            dropout=self.spec.model.dropout_ratio,
            drop_path=value_of(self.spec, "model.drop_path_rate"),
            recompute=bool(recompute),
            compiled=self.spec.train.compile,
        )

    def on_train_start(self) -> None:
        """Any checkpoint has been loaded by now. An accurate add-on's probe is fitted once, before the steps."""
        if not isinstance(self.detector, Extended):
            return
        views = self.data.views()

        def load(image: int, view: int) -> Batch:
            batch = views.view(image, view)
            self._unreadable.count(batch.unreadable)
            return batch

        with self._caching("training"):
            for add_on in self.detector.give_examples(load, len(views.supervision.images), views.fixed_views):
                if self.global_step == 0:
                    add_on.fit_probe(has_earlier_images=self.data.has_earlier_images)

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        optimizer = build_optimizer(self.detector, self.spec)
        steps = math.ceil(len(self.data.train_dataloader()) / trainer.accumulate_grad_batches)
        # A user's own Trainer may run longer or shorter than the spec says. Its -1 and None mean no limit.
        limits = [limit for limit in (trainer.max_steps, steps * (trainer.max_epochs or -1)) if limit > 0]
        factor = lr_factor(self.spec, steps, min(limits, default=steps * self.spec.train.num_epochs))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": Schedule(optimizer, factor), "interval": "step"}}

    def on_after_backward(self) -> None:
        """Lightning would leave a fused optimizer's gradients scaled, for callbacks and for clipping."""
        scaler, (optimizer,) = getattr(self.trainer.precision_plugin, "scaler", None), self.trainer.optimizers
        if scaler and optimizer.defaults.get("fused") and self._ends_accumulation:
            scaler.unscale_(optimizer)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        limit = self.spec.train.clip_grad_norm if gradient_clip_val is None else gradient_clip_val
        # Not `clip_gradients`, which refuses a fused optimizer, as it assumes scaled gradients.
        plugin = self.trainer.precision_plugin
        clip = plugin.clip_grad_by_value if gradient_clip_algorithm == "value" else plugin.clip_grad_by_norm
        if limit > 0:
            clip(optimizer, limit)

    def training_step(self, batch: Batch | DinoExtendError, batch_index: int) -> Tensor:
        if isinstance(batch, DinoExtendError):
            raise batch
        self._unreadable.count(batch.unreadable)
        self._last_images, trainer = batch.paths, self.trainer
        is_last = trainer.is_last_batch or batch_index + 1 == trainer.num_training_batches
        self._ends_accumulation = is_last or (batch_index + 1) % trainer.accumulate_grad_batches == 0
        torch.manual_seed(batch.seed)  # so that a resumed run draws what an unbroken one would
        try:
            with self._caching("training"):
                losses = self.detector.loss(batch, self.spec.model, self._loss_options)
        except FloatingPointError:
            raise self._divergence("outputs", self.global_step + 1) from None
        size = len(batch.paths)
        self.log(
            "train_loss", losses.total, on_step=False, on_epoch=True, prog_bar=True, batch_size=size, sync_dist=True
        )
        self.log_dict(
            dict(zip(("loss/class", "loss/l1", "loss/giou"), losses.matching[-1], strict=True)), batch_size=size
        )
        return losses.total

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """An optimizer's own hook would miss the steps that fp16's loss scaler skips."""
        super().optimizer_step(*args, **kwargs)
        self._averaging.update()

    def on_train_epoch_end(self) -> None:
        self._unreadable.count_other_ranks()

    def on_validation_epoch_start(self) -> None:
        self.validation.discard_pass()
        self._check_finite(self.detector.state_dict())

    def validation_step(self, image: ValidationImage, batch_index: int) -> None:
        assert self.data.experiment.val is not None
        if isinstance(image.image, str):
            self._unreadable.count({str(self.data.experiment.val.path(image.number)): image.image})
            self.validation.add(image.number, Detections.empty())
            return
        size = tuple(self.data.experiment.val.sizes[image.number].tolist())
        # In fp32 and with these strides, the outputs are bit-identical to `evaluate` and the baseline.
        images = torch.stack([image.image])
        try:
            with torch.autocast(self.device.type, enabled=False), self._caching("validation"):
                found = detect(self.detector, images, [size], self.spec.model.num_select)[0]
        except DinoExtendError:
            raise self._divergence("outputs", self.global_step) from None
        self.validation.add(image.number, found.above(self.spec.train.conf_threshold))

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        epochs_done = self.current_epoch + (self.trainer.state.fn == "fit")
        for name, value in self.validation.score_pass(epochs_done, self.trainer.global_step, self.detector).items():
            self.log(name, value, prog_bar=name == "val_mAP", batch_size=1)

    def to_checkpoint(self) -> Checkpoint:
        """The averaged weights, which are those that get validated, under the starting checkpoint's keys."""
        experiment = self.data.experiment
        source = experiment.checkpoint.trained_fingerprint if experiment.checkpoint else None
        metadata = Metadata(
            tuple(experiment.classes),
            preprocessing=experiment.preprocessing,
            source_fingerprint=source,
            thresholds=self.validation.thresholds,
            image_size=experiment.train.select(np.flatnonzero(~experiment.replay)).typical_size(),
        )
        weights = self._averaging.averaged_state()
        self._check_finite(weights)
        checkpoint = checkpoint_of(self.detector, experiment.checkpoint, metadata, weights)
        checkpoint = with_add_ons(
            checkpoint, [(self._with_images(config), own) for config, own in add_ons_of(checkpoint)]
        )
        return with_stored_size(checkpoint, None) if self.data.size_is_guess else checkpoint

    def _with_images(self, config: AddOnConfig) -> AddOnConfig:
        """An add-on that learns remembers its images, so that a later run can tell whether it has them too."""
        if config.columns[0] in self.data.retention.old_ids:
            return config
        train, val = self.data.identities
        own = (
            train.files[str(path)]
            for path in compress(self.data.experiment.train.paths(), ~self.data.experiment.replay)
        )
        validated_on = sample_of(config.validated_on, val.files.values() if val else ())
        return replace(config, trained_on=sample_of(config.trained_on, own), validated_on=validated_on)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["state_dict"]
        checkpoint |= file_contents(self.to_checkpoint())
        if "optimizer_states" in checkpoint:
            epoch, batches = self.data.position(self.trainer)
            checkpoint[RUN_KEY] = self.run | {
                "epochs_done": epoch + batches / self.trainer.num_training_batches if batches else epoch,
                "average": self._averaging.resume_state(),
                "history": self.validation.history,
                "awaits_validation": not self.is_validated,
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        run = stored_run(checkpoint)
        if self.data.follow(run.get("pinned", {})):  # under a user's Trainer, the stored run is not seen any earlier
            callbacks, stale = cast(Any, self.trainer).callbacks, self.own_callbacks
            self._build()
            self.setup("fit")
            callbacks[:] = [*self.own_callbacks, *(callback for callback in callbacks if callback not in stale)]
        saved = self.to_checkpoint()
        weights = checkpoint[saved.layout.weights_key].items()
        metadata = Metadata.from_stored(checkpoint[METADATA_KEY], "The checkpoint")
        load_tensors(
            self.detector, {key.removeprefix(saved.prefix): value for key, value in weights}, "The checkpoint", metadata
        )
        self.validation.resume(run.get("history", []), metadata.thresholds)
        self._averaging.resume(run.get("average", {}), run.get("before_refit"))
        checkpoint["state_dict"] = self.state_dict()

    def _check_finite(self, weights: dict[str, Tensor]) -> None:
        """The matcher sees a NaN only a step later, which may be after a save."""
        frozen = tuple(f"{name}." for name, part in self.detector.named_children() if _is_frozen(part))
        if not torch.stack(
            [one.isfinite().all() for name, one in weights.items() if not name.startswith(frozen)]
        ).all():
            raise self._divergence("weights", self.global_step)

    def _divergence(self, what: str, step: int) -> DivergenceError:
        return DivergenceError(
            f"The model's {what} became NaN or infinite at step {step}, on {', '.join(self._last_images)}. "
            "The last checkpoint is unchanged. Lower train.optim.lr, or set train.precision to fp32, and run again."
        )


def _is_frozen(part: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in part.parameters())
