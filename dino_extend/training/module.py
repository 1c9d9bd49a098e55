"""The Lightning module."""

import math
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from dino_extend.checkpoint.detector import checkpoint_of, load_tensors
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint, file_contents
from dino_extend.data.batch import Batch
from dino_extend.data.dataset import ValidationPicture
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.predict import detect
from dino_extend.model import DetectorOutput
from dino_extend.model.layers import batch_norms
from dino_extend.training import optimisation
from dino_extend.training.averaging import WeightAverage
from dino_extend.training.data_module import NO_DETECTIONS, DinoDataModule
from dino_extend.training.matcher import NonFinitePredictionsError
from dino_extend.training.memory import needs_recompute
from dino_extend.training.objective import Objective
from dino_extend.training.ranks import gather
from dino_extend.training.run_folder import RESUME_KEY, identify
from dino_extend.training.student import build_student, drop_path_rate
from dino_extend.training.unreadable import UnreadablePictures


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
        self.comparison: Comparison | None = None
        self._retains = data.experiment.checkpoint is not None and self.spec.train.retention.mode != "off"
        self._objective = Objective.of(self.spec, self._retains)
        self._average = WeightAverage(self.detector)
        self._unreadable = UnreadablePictures(len(data.experiment.train))
        self._history: list[dict[str, Any]] = []
        self._validated_at: int | None = None
        self._found: dict[int, Detections] = {}
        self.train()

    @property
    def is_validated(self) -> bool:
        """Whether `comparison` is of the present weights."""
        return self._validated_at == self.trainer.global_step

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        return self.detector(images, padding_mask)

    def train(self, mode: bool = True) -> "DinoModule":
        """Frozen parts stay as in use, and so do batch statistics that were learnt on far more pictures."""
        super().train(mode)
        for part in self.detector.children():
            if not any(parameter.requires_grad for parameter in part.parameters()):
                part.eval()
        if self.spec.train.pretrained_model_path:
            for norm in batch_norms(self.detector):
                norm.eval()
        return self

    def on_train_batch_start(self, batch: Any, batch_index: int) -> None:
        self._average.swap_out()

    def on_fit_start(self) -> None:
        recompute = self.spec.train.activation_checkpoint
        if recompute is None:
            recompute = needs_recompute(self.detector, self.spec, self.device, self.trainer.precision)
        dropout, drop_path = self.spec.model.dropout_ratio, drop_path_rate(self.spec)
        self.detector.configure_training(dropout=dropout, drop_path=drop_path, recompute=recompute)

    def configure_optimizers(self) -> Any:
        optim, trainer = self.spec.train.optim, self.trainer
        # Lightning cannot clip gradients that a fused optimiser unscales itself.
        fused = getattr(trainer.precision_plugin, "scaler", None) is None
        optimiser = optimisation.build_optimiser(self.detector, optim, boost=self._retains, fused=fused)
        steps = math.ceil(len(self.data.train_dataloader()) / trainer.accumulate_grad_batches)
        factor = optimisation.rate_factor(optim, steps, optimisation.WARMUP_STEPS if self._retains else 0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, factor)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        limit = self.spec.train.clip_grad_norm if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, limit, gradient_clip_algorithm)

    def training_step(self, batch: Batch | DinoExtendError, batch_index: int) -> Tensor:
        if isinstance(batch, DinoExtendError):
            raise batch
        self._unreadable.count(batch.unreadable)
        torch.manual_seed(batch.seed)  # so that a resumed run draws what an unbroken one would
        try:
            losses = self._objective(self.detector, batch)
        except NonFinitePredictionsError:
            raise DinoExtendError(
                f"The model's outputs became NaN or infinite at step {self.global_step + 1}, on "
                f"{', '.join(batch.paths)}. The last checkpoint is unchanged. Lower train.optim.lr, or set train.precision to fp32."
            ) from None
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
        if self._retains:
            self._average.update()

    def on_validation_epoch_start(self) -> None:
        self._found = {}
        self._average.swap_in()

    def validation_step(self, picture: ValidationPicture, batch_index: int) -> None:
        assert self.data.experiment.val is not None
        if isinstance(picture.image, str):
            self._unreadable.count({str(self.data.experiment.val.path(picture.number)): picture.image})
            self._found[picture.number] = NO_DETECTIONS
            return
        size = tuple(self.data.experiment.val.sizes[picture.number].tolist())
        with torch.autocast(self.device.type, enabled=False):  # as `evaluate` runs, and as the baseline did
            found = detect(self.detector, picture.image[None], [size], self.spec.model.num_select)[0]
        self._found[picture.number] = found.above(self.spec.train.conf_threshold)

    def on_validation_epoch_end(self) -> None:
        found, images = gather(self._found), self.data.experiment.val
        if self.trainer.sanity_checking or images is None:
            return
        if len(found) < len(images):  # the trainer limits validation, so score the pictures that it got to
            images = images.select(range(len(found)))
        classes, before = self.detector.classes, self.data.baseline[: len(found)]
        comparison = compare_detections(images, classes, before, found, self.data.old_rows)
        per_class = {change.name: change.after.ap for change in comparison.changes}
        epoch = self.current_epoch + (self.trainer.state.fn == "fit")  # epochs done
        self._history = [entry for entry in self._history if entry["epoch"] < epoch]
        self._history.append({"epoch": epoch, "ap": per_class})
        self._validated_at = self.trainer.global_step
        self.comparison = replace(comparison, history=list(self._history))
        ap50 = [change.after.ap50 for change in comparison.changes if change.after.ap50 is not None]
        figures = {"val_score": comparison.selection_score} | {f"val_AP/{name}": ap for name, ap in per_class.items()}
        figures |= {"val_mAP": comparison.means()["mAP"], "val_mAP50": sum(ap50) / len(ap50) if ap50 else None}
        for name, value in figures.items():
            if value is not None:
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
        return checkpoint_of(self.detector, experiment.checkpoint, metadata)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["state_dict"]
        checkpoint |= file_contents(self.to_checkpoint())
        if "optimizer_states" in checkpoint:
            checkpoint[RESUME_KEY] = {
                "format_version": 1,
                "experiment": identify(self.data),
                "average": self._average.state_dict(),
                "history": self._history,
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = self.to_checkpoint()
        weights = checkpoint[saved.layout.weights_key].items()
        load_tensors(self.detector, {key.removeprefix(saved.prefix): value for key, value in weights}, "The checkpoint")
        resume = checkpoint.get(RESUME_KEY, {})
        self._history = resume.get("history", [])
        self._average = WeightAverage(self.detector, **resume.get("average", {}))
        checkpoint["state_dict"] = self.state_dict()
