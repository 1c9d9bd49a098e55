"""Callbacks for the user's own LightningModule: weight averaging, and the before-and-after report."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import Dataset

from dino_extend.core.detections import Detections
from dino_extend.core.display import logger, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.user_dataset import DatasetImages, LabelNames, UserDataset, label_names
from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.report import write_report
from dino_extend.evaluation.verdict import Advice, Verdict
from dino_extend.lightning_bases import Callback
from dino_extend.models.layers import evaluating
from dino_extend.plugin.detect import Detect, Predictor, old_class_ids
from dino_extend.retention.averaging import WeightAveraging

ADVICE = Advice(
    to_verify="To verify them, add labelled images of {names} to the dataset of RetentionReport.",
    to_narrow="To settle this, add more labelled images of {names} to the dataset of RetentionReport.",
    to_keep=(
        "To keep them, train on a PseudoLabelDataset with images that show them, labelled or not. If you did, add "
        "more such images, or lower the learning rate."
    ),
)


class _WholeModelAverage(WeightAveraging):
    """Frozen weights are included, as the user may thaw them later, and so are batch norms' statistics."""

    def tensors(self) -> dict[str, Tensor]:
        buffers = self.model.named_buffers()
        statistics = (entry for entry in buffers if entry[0].endswith(("running_mean", "running_var")))
        named = chain(self.model.named_parameters(), statistics)
        return {name: tensor for name, tensor in named if tensor.is_floating_point()}


class RetentionAveraging(Callback):
    """Validates, saves and ends with a running average of the weights, mixed with the starting weights.

    Args:
        old_weight_share: The starting weights' share, which preserves what the new images do not show.
        exclude: Modules whose starting weights are not mixed in: the class head, and whatever else is new.
        decay: Caps the window, as in an exponential moving average. Unset, it is about the run's last third.
    """

    def __init__(
        self,
        *,
        old_weight_share: float = 0.1,
        exclude: nn.Module | Iterable[nn.Module] = (),
        decay: float | None = None,
    ) -> None:
        for name, value in (("old_weight_share", old_weight_share), ("decay", decay or 0)):
            if not 0 <= value < 1:
                raise DinoExtendError(f"{name} is {value}. Give a number from 0 to less than 1.")
        self.old_weight_share, self.decay = old_weight_share, decay
        self.exclude = [exclude] if isinstance(exclude, nn.Module) else list(exclude)
        self._average: WeightAveraging | None = None
        self._restored: dict[str, Any] = {}
        self._step = 0

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._restored = {}

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """No earlier, as DDP has only now given every rank the same weights."""
        if strangers := [part for part in self.exclude if part not in set(module.modules())]:
            raise DinoExtendError(
                f"exclude has a {type(strangers[0]).__name__} that is no part of the model in training. "
                "Give modules of that model."
            )
        excluded = {tensor for part in self.exclude for tensor in chain(part.parameters(), part.buffers())}
        named = chain(module.named_parameters(), module.named_buffers())
        anchored = {name for name, tensor in named if tensor not in excluded}
        earlier, self._average = self._average, _WholeModelAverage(module, self.decay, self.old_weight_share, anchored)
        if earlier and earlier.model is module:  # a second `fit` goes on from trained weights
            self._average.starts = earlier.starts
        if self._restored:
            self._average.starts = self._restored["starts"] or self._average.starts
            self._average.resume(self._restored)
        self._restored = {}

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        assert self._average is not None
        self._step = trainer.global_step
        self._average.swap_out()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        assert self._average is not None
        if trainer.global_step != self._step:  # otherwise the batch only accumulated gradients
            self._average.update()
        if any(getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks):
            self.swap_in()  # such a save calls no callback's `on_save_checkpoint`

    def on_validation_start(self, *_: Any) -> None:
        self.swap_in()

    def on_train_end(self, *_: Any) -> None:
        self.swap_in()

    def on_exception(self, *_: Any) -> None:
        self.swap_in()

    def swap_in(self) -> None:
        """Load the averages into the model, until the next training batch."""
        if self._average:
            self._average.swap_in()

    def state_dict(self) -> dict[str, Any]:
        return self._average.resume_state() | {"starts": self._average.starts} if self._average else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average:
            saved, averaged = checkpoint["state_dict"], self._average.averaged_state()
            saved.update({name: averaged[name] for name in saved.keys() & averaged.keys()})


class RetentionReport(Callback):
    """Compares the model in training with the teacher, and ends with the verdict on the old classes.

    The teacher runs here, once. Each comparison logs `old_mAP`, `new_mAP` and `retention_score`, which is new-class
    AP minus the AP that the old classes lost.

    Args:
        dataset: Validation images, as `(image, {"boxes", "labels"})`.
        detect: The model in training, from a list of (3, H, W) images to a dict of "boxes", "scores" and "labels"
            for each.
        classes: The name of each label, old and new: a list from label 0, or a mapping.
        new_classes: Those that the teacher does not know.
        teacher: The starting model, if that is not `detect` as it is now.
        output_dir: For report.html and report.json. Unset: the Trainer's `log_dir`.
        every_n_epochs: How often to compare. At 0, only when training ends.
        batch_size: How many images `detect` gets at once.

    Attributes:
        comparison: The latest, or None before there is one.
        report: The page's path, once training has ended.
    """

    def __init__(
        self,
        dataset: Dataset,
        detect: Detect,
        classes: LabelNames,
        new_classes: str | Sequence[str | int],
        *,
        teacher: Detect | None = None,
        output_dir: str | Path | None = None,
        every_n_epochs: int = 1,
        batch_size: int = 8,
    ) -> None:
        self.classes, self.output_dir, self.every_n_epochs = label_names(classes), output_dir, every_n_epochs
        self._old_ids = old_class_ids(self.classes, new_classes)
        self._student = Predictor(detect, batch_size, is_teacher=False)
        self._images = DatasetImages.read(UserDataset(dataset, self.classes, "the report's dataset"))
        start = Predictor(detect if teacher is None else teacher, batch_size, is_teacher=True)
        self._before = start.run(self._images.items, "Measuring the starting model")
        self.comparison: Comparison | None = None
        self.report: Path | None = None
        self._history: Sequence[dict[str, Any]] = []
        self._step: int | None = None  # at which `comparison` was measured

    @property
    def verdict(self) -> Verdict | None:
        return self.comparison.verdict if self.comparison else None

    def on_fit_start(self, *_: Any) -> None:
        self._step = None

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epochs_done = trainer.current_epoch + 1
        if self.every_n_epochs and epochs_done % self.every_n_epochs == 0:
            comparison = self._compare(trainer, epochs_done)
            means, score = comparison.means(), comparison.selection_score
            metrics = {"old_mAP": means["old_mAP_after"], "new_mAP": means["new_mAP"], "retention_score": score}
            module.log_dict({name: value for name, value in metrics.items() if value is not None}, sync_dist=True)

    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._compare(trainer, trainer.current_epoch)  # while the model is still on its device

    def on_fit_end(self, trainer: Trainer, _: LightningModule) -> None:
        """Unlike `on_train_end`, this is also called for a resumed run that had already finished."""
        comparison = self._compare(trainer, trainer.current_epoch)
        folder = Path(self.output_dir or trainer.log_dir or trainer.default_root_dir)  # all ranks must ask for log_dir
        self.report = folder / "report.html"
        if trainer.is_global_zero:
            write_report(comparison, folder, f"The starting model against the model after {trainer.global_step} steps.")
            logger.info("%s\n\nReport: %s", comparison, self.report)
            if trainer.global_step and all(map(_same, comparison.before, comparison.after)):
                warn("No detection has changed. Check that RetentionReport's `detect` runs the model in training.")
        trainer.strategy.barrier()  # so that every rank returns to files that are there

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self._history)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = state_dict["history"]

    def _compare(self, trainer: Trainer, epochs_done: int) -> Comparison:
        if self.comparison is None or self._step != trainer.global_step:
            for callback in getattr(trainer, "callbacks", ()):
                if isinstance(callback, RetentionAveraging):  # wherever it is in the list
                    callback.swap_in()
            with evaluating(trainer.lightning_module):  # also undoes an `eval()` in the user's function
                after = self._student.run(self._images.items, "Measuring the model")
            found = compare_detections(
                self._images, self.classes, self._before, after, self._old_ids, self._history, earlier=self.comparison
            )
            self.comparison = replace(found.recorded_at(epochs_done), advice=ADVICE)
            self._history, self._step = self.comparison.history, trainer.global_step
        return self.comparison


def _same(first: Detections, second: Detections) -> bool:
    return np.array_equal(first.scores, second.scores)
