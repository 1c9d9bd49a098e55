"""Chooses the one size to which a fixed graph's images are stretched, and judges what it costs."""

from dataclasses import dataclass

from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.detection_check import RESIZING, SLIGHT, DetectionCheck
from dino_extend.deploy.metadata import TAO_SIZE, Size, size_text
from dino_extend.spec.tasks import ExportSpec

FAR = 1.5  # TAO's default short side, 800, is just within this of 544, and 4:3 is within it of 16:9
OTHER_SHAPE = 1.05


@dataclass(frozen=True)
class SizeChoice:
    """The sizes to try for a model, and what to say of the one that is taken."""

    settings: ExportSpec
    trained: Preprocessing
    image: Size | None  # a typical one, of the samples or else of training
    has_samples: bool

    @property
    def keys(self) -> list[str]:
        """Those that the user set."""
        return [f"export.{key}" for key in ("input_width", "input_height") if getattr(self.settings, key)]

    @property
    def seen(self) -> Size:
        """That at which `predict` sees the typical image, or a 16:9 one."""
        return self.trained.input_size(*(self.image or TAO_SIZE))

    def candidates(self) -> list[Size]:
        """The last is taken unless an earlier one proves as good. TAO's is first, as its users' pipelines expect it."""
        seen, trained = self.seen, self.trained
        is_taos = not trained.stretch_to and trained.short_side == Preprocessing.short_side
        suits = is_taos and not self.settings.end_to_end and _ratio(min(seen), min(TAO_SIZE)) <= FAR
        suits &= _distortion(seen, TAO_SIZE) <= (FAR if self.has_samples else OTHER_SHAPE)
        if self.keys:
            width, height = TAO_SIZE if suits else seen
            return [(self.settings.input_width or width, self.settings.input_height or height)]
        if not suits:
            return [seen]
        return [TAO_SIZE, seen] if self.has_samples else [TAO_SIZE]

    def is_as_good(self, size: Size, check: DetectionCheck | None) -> bool:
        """Whether a candidate that is not the last can be taken."""
        if check is None or check.within(SLIGHT):
            return True
        notice(f"At {size_text(size)}, only {check}. So the input is {size_text(self.seen)}.")
        return False

    def judge(self, size: Size, check: DetectionCheck | None) -> None:
        """A size that changes the detections is an error, unless the user chose it."""
        match = "export.input_width={} export.input_height={}".format(*self.seen)
        if check is None:
            return self._mention_unchecked(size, match)
        if check.ok:
            return None
        cost = f"Stretching the images to {size_text(size)} changes the detections: {check} ({RESIZING})."
        if not self.keys:
            raise DinoExtendError(
                f"{cost} No model was written. The images differ in shape: export with --end-to-end, which keeps each "
                f"one's, or give --images of the one shape that you will use. To accept the loss, add {match}."
            )
        warn(f"{cost} Without {' and '.join(self.keys)}, `export` chooses a size that suits them.")

    def _mention_unchecked(self, size: Size, match: str) -> None:
        if self.image is None and not self.trained.stretch_to and not self.keys:
            warn(
                f"The model stores no shape of its images, so the input, {size_text(size)}, is for 16:9 ones. "
                "For another shape, give some with --images. --end-to-end takes every shape."
            )
        elif self.keys and size != self.seen and (self.image or self.trained.stretch_to):
            warn(
                f"The input is {size_text(size)}, but the model sees its images at {size_text(self.seen)}. "
                f"Give --images to measure what that costs, or match it with {match}."
            )


def _distortion(first: Size, second: Size) -> float:
    return _ratio(first[0] / first[1], second[0] / second[1])


def _ratio(first: float, second: float) -> float:
    return max(first / second, second / first)
