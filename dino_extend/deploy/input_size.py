"""The one size that an exported model takes."""

import math

from dino_extend.deploy.interface import Size, size_text
from dino_extend.messages import notice, warn
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec.export import ExportSpec

TAO_SIZE = (960, 544)
FAR_SCALE = 1.5  # TAO's default short side, 800, is just within this of 544
OTHER_SHAPE = 1.05


def choose_input_size(settings: ExportSpec, trained: Preprocessing, picture: Size | None) -> Size:
    """The spec's size, else TAO's, unless the model is used to a very different one. `picture` is the data's size."""
    seen = trained.input_size(*(picture or TAO_SIZE))
    default = seen if trained.stretch_to or _ratio(min(seen), min(TAO_SIZE)) > FAR_SCALE else TAO_SIZE
    size = (settings.input_width or default[0], settings.input_height or default[1])
    if size == seen != TAO_SIZE and not (settings.input_width and settings.input_height):
        pictures = f"{size_text(picture)} pictures" if picture else "16:9 pictures (give some if yours differ)"
        notice(
            f"The input is {size_text(size)}, not TAO's {size_text(TAO_SIZE)}: the model sees {pictures} at that size."
        )
    elif picture and size != seen:
        _mention_difference(size, seen)
    return size


def _mention_difference(size: Size, seen: Size) -> None:
    is_far = _ratio(math.prod(size), math.prod(seen)) > FAR_SCALE**4
    is_distorted = _ratio(size[0] / size[1], seen[0] / seen[1]) > OTHER_SHAPE
    (warn if is_far else notice)(
        f"The input is {size_text(size)}, but the checkpoint sees these pictures at {size_text(seen)}"
        f"{', unstretched' if is_distorted else ''}. `dino-extend verify` measures what that costs. "
        f"To match, add export.input_width={seen[0]} export.input_height={seen[1]}."
    )


def _ratio(first: float, second: float) -> float:
    return max(first / second, second / first)
