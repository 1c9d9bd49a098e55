"""The Lightning module."""

import math
from functools import cached_property
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from dino_extend.checkpoint.detector import checkpoint_of, load_tensors
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint, file_contents
from dino_extend.data.batch import Batch
from dino_extend.data.dataset import ValidationPicture
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.predict import detect
from dino_extend.model import DetectorOutput
from dino_extend.model.layers import batch_norms
from dino_extend.spec.values import PLAIN_SHARE_KEY, keeps_old_classes, value_of
from dino_extend.training.averaging import WeightAverage
from dino_extend.training.data_module import NO_DETECTIONS, DinoDataModule
from dino_extend.training.faults import DivergenceError
from dino_extend.training.finishing import Finish
from dino_extend.training.identity import RUN_KEY, describe_run, stays_without_plain_batches
from dino_extend.training.matcher import NonFinitePredictionsError
from dino_extend.training.memory import needs_recompute
from dino_extend.training.new_backbone import fresh_parts
from dino_extend.training.objective import Objective
from dino_extend.training.optimisation import build_optimiser
from dino_extend.training.schedule import Schedule, rate_factor
from dino_extend.training.student import build_student
from dino_extend.training.unreadable import UnreadablePictures
from dino_extend.training.validation import ValidationRecord


class DinoModule(LightningModule):
    """Trains the detector that a data module's spec describes: `Trainer().fit(DinoModule(data), data)`.

    It logs `train_loss`, `val_mAP`, `val_mAP50`, `val_AP/<class>` and `val_score`, which is new-class AP less
    what the old classes lost. Any checkpoint that the trainer saves is one that `load` and TAO open.

    Attributes:
        detector: The model, as `load` returns it.
        comparison: The starting model against the latest validation, or None before there is one.
    """

    def __init__(self, data: DinoDataModule) -> None:
        super().__init__()
        self.data, self.spec = data, data.spec
        self.detector = build_student(self.spec, data.experiment, data.seed)
        self._fresh = fresh_parts(self.detector, self.spec, data.experiment)
        self.validation = ValidationRecord(data)
        self._objective = Objective.of(self.spec)
        retention, averages = self.spec.train.retention, value_of(self.spec, "train.ema.enabled")
        self._distills = keeps_old_classes(self.spec) and retention.mode == "distill"
        self._average = WeightAverage(
            self.detector,
            start_share=retention.old_weight_share if averages and self._distills else 0.0,
            decay=self.spec.train.ema.decay if averages else 0.0,
            fresh=self._fresh.parameters,
        )
        self._finish = Finish(self.detector, data)
        self._unreadable = UnreadablePictures(len(data.experiment.train))
        self._last_pictures: list[str] = []
        self.train()

    @property
    def comparison(self) -> Comparison | None:
        return self.validation.comparison

    @property
    def is_validated(self) -> bool:
        """Whether `comparison` is of the present weights."""
        return self.validation.step == self.trainer.global_step

    @cached_property
    def run(self) -> dict[str, Any]:
        """What checkpoints record of the experiment."""
        return describe_run(self.data, self.trainer.world_size)

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        return self.detector(images, padding_mask)

    def train(self, mode: bool = True) -> "DinoModule":
        """Frozen parts stay as in use, and so do batch statistics that were learnt on far more pictures."""
        super().train(mode)
        for part in self.detector.children():
            if _is_frozen(part):
                part.eval()
        blank = set(map(self.detector.get_submodule, self._fresh.norms))
        for norm in batch_norms(self.detector):
            if (self.spec.train.pretrained_model_path and norm not in blank) or _is_frozen(norm):
                norm.eval()
        return self

    def on_train_batch_start(self, batch: Any, batch_index: int) -> None:
        self._finish.undo()
        self._average.swap_out()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_index: int) -> None:
        trainer = self.trainer
        last_of_run = trainer.is_last_batch and self.current_epoch + 1 == trainer.max_epochs
        if last_of_run or trainer.global_step == trainer.max_steps:
            self.finish()

    def finish(self) -> None:
        """Give the detector its final weights: averaged and refitted. A further step takes that back."""
        self._average.swap_in()
        if not self._finish.replaced:
            self._finish.apply()

    def on_fit_start(self) -> None:
        if self._distills:  # only now are the old model's boxes known
            counts = self.data.supervision.images.box_counts()
            self._objective = self._objective.for_distilling(counts, self.data.new_rows)
        recompute = self.spec.train.activation_checkpoint
        if recompute is None:
            self.detector.configure_training(recompute=False)  # an earlier fit may have turned it on
            recompute = needs_recompute(self.detector, self.spec, self.device, self.trainer.precision)
        self.detector.configure_training(
            dropout=self.spec.model.dropout_ratio,
            drop_path=value_of(self.spec, "model.drop_path_rate"),
            recompute=recompute,
            compiled=self.spec.train.compile,
        )

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        optimiser = build_optimiser(self.detector, self.spec)
        steps = math.ceil(len(self.data.train_dataloader()) / trainer.accumulate_grad_batches)
        # A user's own Trainer may run for another time than the spec says. Its -1 and None mean no limit.
        limits = [limit for limit in (trainer.max_steps, steps * (trainer.max_epochs or -1)) if limit > 0]
        factor = rate_factor(self.spec, steps, min(limits, default=steps * self.spec.train.num_epochs))
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": Schedule(optimiser, factor), "interval": "step"}}

    def on_after_backward(self) -> None:
        """Lightning would leave a fused optimiser's gradients scaled, for callbacks and for clipping."""
        scaler, (optimiser,) = getattr(self.trainer.precision_plugin, "scaler", None), self.trainer.optimizers
        if scaler and optimiser.defaults.get("fused") and not self.trainer.fit_loop._should_accumulate():
            scaler.unscale_(optimiser)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        limit = self.spec.train.clip_grad_norm if gradient_clip_val is None else gradient_clip_val
        # Not `clip_gradients`, which refuses a fused optimiser, as it takes the gradients to be scaled.
        plugin = self.trainer.precision_plugin
        clip = plugin.clip_grad_by_value if gradient_clip_algorithm == "value" else plugin.clip_grad_by_norm
        if limit > 0:
            clip(optimizer, limit)

    def training_step(self, batch: Batch | DinoExtendError, batch_index: int) -> Tensor:
        if isinstance(batch, DinoExtendError):
            raise batch
        self._unreadable.count(batch.unreadable)
        self._last_pictures = batch.paths
        torch.manual_seed(batch.seed)  # so that a resumed run draws what an unbroken one would
        try:
            losses = self._objective(self.detector, batch)
        except NonFinitePredictionsError:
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
        super().optimizer_step(*args, **kwargs)
        self._average.update()

    def on_train_epoch_end(self) -> None:
        self._unreadable.count_other_ranks()

    def on_validation_epoch_start(self) -> None:
        self.validation.discard_pass()
        self._average.swap_in()
        self._check_weights()

    def validation_step(self, picture: ValidationPicture, batch_index: int) -> None:
        assert self.data.experiment.val is not None
        if isinstance(picture.image, str):
            self._unreadable.count({str(self.data.experiment.val.path(picture.number)): picture.image})
            self.validation.found[picture.number] = NO_DETECTIONS
            return
        size = tuple(self.data.experiment.val.sizes[picture.number].tolist())
        # In fp32 and with these strides, the bits are those of `evaluate` and of the baseline.
        try:
            with torch.autocast(self.device.type, enabled=False):
                found = detect(self.detector, torch.stack([picture.image]), [size], self.spec.model.num_select)[0]
        except DinoExtendError:
            raise self._divergence("outputs", self.global_step) from None
        self.validation.found[picture.number] = found.above(self.spec.train.conf_threshold)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        epochs_done = self.current_epoch + (self.trainer.state.fn == "fit")
        for name, value in self.validation.score_pass(epochs_done, self.trainer.global_step).items():
            self.log(name, value, prog_bar=name == "val_mAP", batch_size=1)

    def on_train_end(self) -> None:
        # Whoever goes on to use `detector` gets the weights that were validated and saved.
        self._average.swap_in()

    def to_checkpoint(self) -> Checkpoint:
        """The weights as they are validated, under the starting checkpoint's keys."""
        experiment = self.data.experiment
        source = experiment.checkpoint.trained_fingerprint if experiment.checkpoint else None
        metadata = Metadata(
            tuple(experiment.classes), preprocessing=experiment.preprocessing, source_fingerprint=source
        )
        self._average.swap_in()
        self._check_weights()
        return checkpoint_of(self.detector, experiment.checkpoint, metadata)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["state_dict"]
        checkpoint |= file_contents(self.to_checkpoint())
        if "optimizer_states" in checkpoint:
            epoch, batches = self.data.position(self.trainer)
            checkpoint[RUN_KEY] = self.run | {
                "epochs_done": epoch + batches / self.trainer.num_training_batches if batches else epoch,
                "average": self._average.state_dict(),
                "before_refit": self._finish.replaced,
                "history": self.validation.history,
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = self.to_checkpoint()
        weights = checkpoint[saved.layout.weights_key].items()
        load_tensors(self.detector, {key.removeprefix(saved.prefix): value for key, value in weights}, "The checkpoint")
        resume = checkpoint.get(RUN_KEY, {})
        if resume and stays_without_plain_batches(resume["settings"], self.run["settings"]):
            self.data.plain_share = 0.0
            self.run["settings"].pop(PLAIN_SHARE_KEY, None)  # so that its later checkpoints resume alike
        self.validation.history = resume.get("history", [])
        self._average.load_state_dict(resume.get("average", {}))
        self._finish.replaced = resume.get("before_refit", {})
        checkpoint["state_dict"] = self.state_dict()

    def _check_weights(self) -> None:
        """The matcher sees a NaN only a step later, which may be after a save."""
        if not torch.stack([tensor.isfinite().all() for tensor in self.detector.state_dict().values()]).all():
            raise self._divergence("weights", self.global_step)

    def _divergence(self, what: str, step: int) -> DivergenceError:
        return DivergenceError(
            f"The model's {what} became NaN or infinite at step {step}, on {', '.join(self._last_pictures)}. "
            "The last checkpoint is unchanged. Lower train.optim.lr, or set train.precision to fp32, and run again."
        )


def _is_frozen(part: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in part.parameters())
