"""What `load` returns: a detector or an exported file, with `predict`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import ValidationError
from torch import Tensor, nn

from dino_extend.core.detections import DetectorOutput
from dino_extend.core.devices import mention_unusable_gpu
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import refuse_to_overwrite
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.arrays import ImageSource, as_images, is_one_image
from dino_extend.data.video import Video
from dino_extend.deploy import tasks
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.evaluation.inference_files import with_video_files
from dino_extend.evaluation.prediction import Prediction
from dino_extend.evaluation.runner import Runner, class_thresholds
from dino_extend.models import Detector
from dino_extend.spec import Spec
from dino_extend.spec.tasks import SUGGESTED, InferenceSpec

Threshold = float | Literal["suggested"] | Mapping[str, float]

DEFAULTS = Spec()


class Model(nn.Module, ABC):
    """Adds `predict` to a detector. It keeps no reference to the weights, so copies and moved models work."""

    classes: list[str]  # the columns of `pred_logits`
    preprocessing: Preprocessing
    thresholds: dict[str, float]  # by class name: what training's report suggested
    _size_is_guess: bool

    @abstractmethod
    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]: ...

    def predict(
        self,
        source: ImageSource | Sequence[ImageSource],
        threshold: Threshold = DEFAULTS.inference.conf_threshold,
        *,
        classes: str | Sequence[str] | None = None,
        nms_iou: float | None = None,
        tile_size: int | tuple[int, int] | None = None,
        tile_overlap: float = DEFAULTS.inference.tile_overlap,
        half: bool = False,
        batch_size: int = DEFAULTS.dataset.batch_size,
    ) -> Any:
        """Detect objects, on the model's device and with its stored preprocessing. No file is written.

        Args:
            source: A path, a PIL image, an RGB array or a tensor; or a folder, a batch or a list of them. Pixels are
                integers from 0 to 255 or floats from 0 to 1.
            threshold: The lowest score kept: a number, one for each class name, or "suggested" for `.thresholds`.
            classes: Keep only the detections of these classes, by name.
            nms_iou: Drop a box that overlaps a better one of its class by more than this IoU.
            tile_size: For small objects, also run on tiles of this side, or (width, height), in the image's pixels.
            tile_overlap: The least share of a side that neighbouring tiles have in common.
            half: Compute in half precision: fp16 on a GPU, bf16 on a CPU.
            batch_size: Images or tiles at a time, on a GPU.

        Returns:
            For one image its detections, and for a folder, a batch or a list, a list of those. They have `.boxes`
            (corners in pixels), `.scores`, `.labels`, `.names`, `plot()`, `to_supervision()` and `to_fiftyone()`.
        """
        settings = _checked(
            classes=classes,
            nms_iou=nms_iou,
            tile_size=tile_size,
            tile_overlap=tile_overlap,
            half=half,
            batch_size=batch_size,
        )
        predictions = []
        for result in self._runner(threshold, settings).on_images(as_images(source, self.preprocessing.deep_pixels)):
            if isinstance(result, DinoExtendError):
                raise result
            predictions.append(result)
        return predictions[0] if is_one_image(source) else predictions

    def predict_video(
        self,
        path: str | Path,
        threshold: Threshold = DEFAULTS.inference.conf_threshold,
        *,
        stride: int = 1,
        output: str | Path | None = None,
        **options: Any,
    ) -> Iterator[Prediction]:
        """As `predict`, but it yields a video's detections frame by frame, each with its `.frame` and `.time`.

        Nothing runs, and nothing is written, until you loop over the result.

        Args:
            path: A video file.
            threshold: As for `predict`.
            stride: Run on one frame in so many.
            output: An annotated `NAME.mp4` to write, with `NAME.jsonl` beside it. Both appear when the loop ends.
            options: The keywords of `predict`.
        """
        video, settings = Video(Path(path).expanduser()), _checked(stride=stride, **options)
        predictions = self._runner(threshold, settings).on_video(video, settings.stride)
        if output is None:
            return predictions
        output = Path(output).expanduser()
        if output.suffix.lower() != ".mp4" or output.is_dir():
            raise DinoExtendError(f"The output {output} must be a file whose name ends in .mp4.")
        refuse_to_overwrite(output, [video.path])
        return with_video_files(predictions, output, video.rate / settings.stride)

    def _runner(self, threshold: Threshold, settings: InferenceSpec) -> Runner:
        if isinstance(self, Detector):
            mention_unusable_gpu()
        by_name: Mapping[str, float] = {}
        if isinstance(threshold, Mapping):
            by_name = {name: _score(value) for name, value in threshold.items()}
        elif threshold == SUGGESTED:
            by_name = tasks.suggested_thresholds(self.thresholds, self.classes, "The model")
        else:
            settings = settings.model_copy(update={"conf_threshold": _score(threshold)})
        if self._size_is_guess:
            notice(
                f"The model stores no input size, so TAO's default is a guess: {self.preprocessing.size_text}. "
                "Give the size that it was trained at with load(..., input_size=SIZE)."
            )
            self._size_is_guess = False
        options = tasks.predict_options(DEFAULTS.model_copy(update={"inference": settings}), "inference", self)
        thresholds = class_thresholds(self.classes, by_name, settings.conf_threshold, settings.only_classes)
        return Runner(self, self.preprocessing, thresholds, options | {"workers": 0})


@cache
def _with_predict(kind: type[Detector]) -> type:
    """A subclass and not a wrapper, so that the modules and the state dict keep their names."""

    def pickled(self: nn.Module) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()

    return type(f"Loaded{kind.__name__}", (kind, Model), {"__reduce__": pickled})


def _blank(kind: type[Detector]) -> object:
    return object.__new__(_with_predict(kind))


class LoadedExport(Model):
    """An ONNX file or an engine. It has no parameters, so `to` and `half` change nothing."""

    def __init__(self, deployed: DeployedModel) -> None:
        super().__init__()
        self.deployed, self.classes, self.batch_size = deployed, deployed.classes, deployed.batch_size
        self.eval()

    def forward(self, images: Tensor) -> DetectorOutput:
        return self.deployed(images)

    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.deployed.select(output, count)


def as_model(
    built: Detector | DeployedModel, preprocessing: Preprocessing | None, thresholds: Mapping[str, float]
) -> Model:
    """A detector is changed in place. With no `preprocessing`, TAO's is taken."""
    if isinstance(built, DeployedModel):
        model: Model = LoadedExport(built)
    else:
        built.__class__ = _with_predict(type(built))
        model = cast(Model, built)
    model.preprocessing, model._size_is_guess = preprocessing or Preprocessing(), preprocessing is None
    model.thresholds = {name: value for name, value in thresholds.items() if name in model.classes}
    return model


def _checked(classes: str | Sequence[str] | None = None, **options: Any) -> InferenceSpec:
    """The keywords are the spec's keys, and have their limits."""
    if unknown := options.keys() - {"nms_iou", "tile_size", "tile_overlap", "half", "batch_size", "stride"}:
        raise DinoExtendError(f"There is no option {min(unknown)}. See help(model.predict) for those that there are.")
    if classes is not None and not len(classes):
        raise DinoExtendError("classes is empty. Name at least one, or leave it out for all.")
    try:
        return InferenceSpec(
            **options, only_classes=[classes] if isinstance(classes, str) else list(map(str, classes or ()))
        )
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise DinoExtendError(f"{name} cannot be {options[name]!r}. {problem['msg']}.") from None


def _score(threshold: Any) -> float:
    try:
        return InferenceSpec(conf_threshold=threshold).conf_threshold
    except ValidationError:
        raise DinoExtendError(
            f"The threshold cannot be {threshold!r}. Give a score from 0 to 1, a mapping from class names to scores, "
            f'or "{SUGGESTED}".'
        ) from None
