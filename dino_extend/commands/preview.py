"""`dino-extend preview`: look at what training will see."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.core.display import notice, text_table, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, refuse_to_overwrite
from dino_extend.core.findings import counted
from dino_extend.core.progress import working
from dino_extend.evaluation.drawing import Kind, draw_sheet, unpack
from dino_extend.spec import SpecSource, load_spec
from dino_extend.spec.overrides import with_paths
from dino_extend.training.run_folder import data_to_look_at

MAX_SAMPLES = 200


@dataclass(frozen=True)
class PreviewResult:
    path: Path
    image: Image.Image = field(repr=False)
    images: list[Path]  # the source of each sample, in the sheet's order
    boxes: dict[str, int]  # how many of each kind in the legend

    def __str__(self) -> str:
        table = text_table(("boxes", "count"), self.boxes.items())
        return f"{table}\n\nDrew {counted(len(self.images), 'training sample')} in {self.path}"

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.image.save(png, "PNG")
        return png.getvalue()


@working("Preparing the preview")
def preview(
    spec: SpecSource,
    overrides: Sequence[str] = (),
    *,
    output: str | Path | None = None,
    count: int = 12,
    add_ons: AddOnsSource = (),
) -> PreviewResult:
    """Draw the first samples that `train` would see, with their boxes. Pseudo-labels are dashed.

    Args:
        spec: A spec file, or its contents.
        overrides: `key=value` changes to the spec. Another `train.seed` gives other samples.
        output: A PNG file. By default `<results_dir>/preview/preview.png`.
        count: How many samples to draw.
        add_ons: Add-on files for the starting model. Replaces `train.add_ons`.

    Returns:
        The sheet's `.path` and `.image`, the `.images` in it, and how many `.boxes` of each kind it has.
        Jupyter shows it as the image.
    """
    if not 1 <= count <= MAX_SAMPLES:
        raise DinoExtendError(f"count is {count}, but a sheet holds from 1 to {MAX_SAMPLES} samples.")
    loaded = load_spec(spec, with_paths(overrides, "train.add_ons", as_paths(add_ons)), task="preview")
    path = Path(output).expanduser().absolute() if output else loaded.task_dir("preview") / "preview.png"
    if path.suffix.lower() != ".png":
        raise DinoExtendError(f"The sheet is a PNG image, but the output is {path}. Give a name that ends in .png.")
    data = data_to_look_at(loaded)
    experiment = data.experiment
    refuse_to_overwrite(path, [*experiment.train.paths(), *(experiment.val.paths() if experiment.val else ())])
    if loaded.train.seed < 0:
        notice("train.seed is -1, so training will draw other samples than these.")

    batches, classes = data.first_batches(count), experiment.classes
    for reason in {reason: None for batch in batches for reason in batch.unreadable.values()}:
        warn(f"Another image stands in for an unreadable one. {reason}")
    samples = [sample for batch in batches for sample in unpack(batch, experiment.preprocessing)][:count]
    kinds = Counter(mark.kind for sample in samples for mark in sample.marks)
    boxes = {kind.value: kinds[kind] for kind in reversed(Kind)}
    result = PreviewResult(path, draw_sheet(samples, classes), [sample.path for sample in samples], boxes)
    with atomic_write(path) as file:
        file.write(result._repr_png_())
    return result
