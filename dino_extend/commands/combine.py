"""`dino-extend combine`."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths, open_extended
from dino_extend.checkpoint.files import CHECKPOINT_SUFFIXES
from dino_extend.checkpoint.store import ClassesSource
from dino_extend.core.classes import display_names, short_list
from dino_extend.core.display import Displayed
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import refuse_to_overwrite
from dino_extend.core.progress import working
from dino_extend.deploy.drop_in import client_advice, save_model


@dataclass(frozen=True)
class CombineResult(Displayed):
    weights: Path
    classes: list[str]  # by class id
    added: list[str]  # those of the add-ons
    _advice: str = field(default="", repr=False)

    def _paragraphs(self) -> list[object]:
        command = shlex.join(["dino-extend", "inference", str(self.weights), "IMAGES"])
        lines = [f"Wrote {self.weights}: the base with {short_list(self.added)}.", self._advice, f"Next: {command}"]
        return ["\n".join(filter(None, lines))]


@working("Combining")
def combine(
    model: str | Path, add_ons: AddOnsSource, *, output: str | Path, classes: ClassesSource | None = None
) -> CombineResult:
    """Write a model and its add-ons as one file: a checkpoint or, of an ONNX base, a drop-in ONNX file.

    Args:
        model: The base, or a model that has add-ons already.
        add_ons: Add-on files. Their classes follow the model's, in this order.
        output: The `.pth` or `.onnx` file to write.
        classes: The model's class names from class id 0, if it stores none.

    Returns:
        The path of the `.weights`, all its `.classes`, and the `.added` ones.
    """
    paths, output = as_paths(add_ons), Path(output).expanduser()
    if not paths:
        raise DinoExtendError("There is nothing to combine. Give at least one add-on file.")
    refuse_to_overwrite(output, [Path(model).expanduser(), *paths])
    combined = open_extended(model, classes, paths)
    if (suffix := combined.layout.suffix) is None:
        raise DinoExtendError("No file can hold a Python function. Use load(function, classes=[...], add_ons=[...]).")
    if output.suffix.lower() not in (*CHECKPOINT_SUFFIXES, suffix):
        kind = "a PyTorch checkpoint" if suffix in CHECKPOINT_SUFFIXES else "an ONNX file"
        raise DinoExtendError(f"The result is {kind}. End {output} with {suffix}.")
    save_model(combined, output, classes)
    names = display_names(combined.metadata.classes)
    added = [names[class_id] for class_id in combined.metadata.add_on_ids]
    return CombineResult(output, names, added, client_advice(combined, output))
