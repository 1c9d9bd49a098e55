"""`dino-extend init` and `dino-extend spec`."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dino_extend.checkpoint.detector import architecture_of, build_detector, is_transformers
from dino_extend.checkpoint.store import Checkpoint, ClassesSource, open_checkpoint
from dino_extend.core.classes import display_names, quoted
from dino_extend.core.display import Displayed, Table, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import write_text
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing, SizeSource
from dino_extend.data.source import Source, load_source
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.scaffold.draft import Draft
from dino_extend.scaffold.holdout import hold_out
from dino_extend.scaffold.size import ChosenSize, choose_size
from dino_extend.scaffold.splits import as_coco, choose_splits, listed_splits, source_of
from dino_extend.scaffold.tree import DatasetTree
from dino_extend.spec import DataSource, SpecSource, load_spec
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.schema import editor_schema
from dino_extend.spec.target import is_code
from dino_extend.spec.text import STARTER, resolved_yaml


@dataclass(frozen=True)
class InitResult(Displayed):
    path: Path
    sources: Mapping[str, DataSource]  # by split: train, val unless there are too few images, and test if found
    new_classes: list[str]
    _size: ChosenSize | None = field(default=None, repr=False)
    _fresh_classes: bool = field(default=False, repr=False)

    def _paragraphs(self) -> list[object]:
        rows = [(role, source.json_file or source.label_dir, source.image_dir) for role, source in self.sources.items()]
        classes = "The data has no class that the checkpoint lacks."
        if self.new_classes:
            count = "" if self._fresh_classes else " and lower dataset.num_classes"
            classes = (
                f"`train` will add {quoted(self.new_classes)}. If one is only another name for a class that the model "
                f"has, put it in dataset.class_aliases{count}."
            )
        if self._fresh_classes:
            classes += " The checkpoint's classes that the data lacks will be dropped."
        commands = [f"  {shlex.join(['dino-extend', task, '-e', str(self.path)])}" for task in ("validate", "train")]
        table = Table(("split", "annotations", "images"), rows)
        return [table, self._size, "\n".join([classes, f"Wrote {self.path}. Next:", *commands])]


def init(
    checkpoint: str | Path,
    data: str | Path,
    *,
    output: str | Path = "train.yaml",
    classes: ClassesSource | None = None,
    input_size: SizeSource | None = None,
    fresh_classes: bool = False,
) -> InitResult:
    """Write a spec that teaches a checkpoint the classes of a dataset.

    If the dataset has no validation set, a fifth of its images are held out, in COCO files beside the spec.

    Args:
        checkpoint: The detector to start from.
        data: The dataset's folder or, to choose among several, the training annotations in it.
        output: The spec to write. An existing file is never replaced.
        classes: The checkpoint's class names from class id 0: a file, a list, a comma list or a preset.
        input_size: The size that the model was trained at: a short side such as 256, or "256,448" with a cap on the
            long side. By default the checkpoint's, else the one at which it does best on a few images, else TAO's.
        fresh_classes: Fine-tune to the data's own classes, with retention off, and drop the checkpoint's others.

    Returns:
        The spec's `.path`, its `.sources` by split, and the `.new_classes` that `train` will add.
    """
    path = Path(output).expanduser()
    _refuse_existing([path])
    given = None if input_size is None else Preprocessing().with_size(input_size)
    opened = open_checkpoint(checkpoint, classes)
    _check_trainable(opened)
    old = display_names(opened.metadata.classes) if fresh_classes else _class_names(opened)
    tree, findings = DatasetTree(_absolute(data)), Findings()
    loaded = {role: load_source(role, source_of(found, tree), findings) for role, found in choose_splits(tree).items()}
    sources, trained = {role: source.spec for role, source in loaded.items()}, loaded["train"]
    size = choose_size(opened, given, loaded.values())  # before any file is written, as it may be interrupted
    if "val" not in sources and (split := _split(trained, tree, _absolute(path))):
        sources |= split
        trained = load_source("train", sources["train"], findings)

    start = Path(checkpoint) if is_hub_id(checkpoint) else _absolute(checkpoint)
    new = Vocabulary({}, ()).lacking([trained], old)
    code, has_own_rates = _backbone_code(opened), is_transformers(opened)
    draft = Draft(start, old, new, classes is not None, code, sources, size, has_own_rates, fresh_classes)
    write_text(path, draft.text(path.parent.resolve()))
    _report_next_steps(draft, findings)
    return InitResult(path, sources, new, size, fresh_classes)


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (links keep the names that the user knows)


def _refuse_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise DinoExtendError(f"{path} already exists, and is left as it is. Choose another name with --output.")


def _check_trainable(checkpoint: Checkpoint) -> None:
    """A backbone that is the user's own code cannot be built until the spec names it."""
    try:
        (architecture_of if _backbone_code(checkpoint) else build_detector)(checkpoint)
    except DinoExtendError as error:
        raise DinoExtendError(f"No spec was written, as the checkpoint cannot train here. {error}") from error


def _class_names(checkpoint: Checkpoint) -> list[str]:
    known = checkpoint.metadata.classes
    if None in known:
        raise DinoExtendError(
            f"{checkpoint.path} has no names for {known.count(None)} of its {len(known)} classes, so the new ones "
            "cannot be identified. Give them from class id 0 with --classes: a file, a comma list, peoplenet or coco."
        )
    return display_names(known)


def _backbone_code(checkpoint: Checkpoint) -> str | None:
    backbone = checkpoint.metadata.backbone
    return backbone.source if backbone and is_code(backbone.source) else None


def _report_next_steps(draft: Draft, findings: Findings) -> None:
    if draft.backbone_code:
        notice(f"The checkpoint's backbone was made by {draft.backbone_code}. Set model.backbone to your copy of it.")
    if "val" not in draft.sources:
        notice(
            "The spec has no validation set, and there are too few images to hold some out, so `train` cannot "
            "measure what is learnt or forgotten."
        )
    for problem in findings.at("error"):
        warn(f"To fix before training: {problem}")


def _split(source: Source, tree: DatasetTree, spec: Path) -> dict[str, DataSource]:
    """Write the training and the validation part of `source` beside the spec: as the dataset lists them, or ours."""
    listed, origin = listed_splits(tree, source), source.annotations.origin
    parts = listed or hold_out(source)
    if not parts:
        return {}
    paths = {role: spec.with_name(f"{spec.stem}.{role}.json") for role in parts}
    _refuse_existing(paths.values())
    for role, images in parts.items():
        write_text(paths[role], json.dumps(as_coco(source, images)))  # a NaN stays, for `validate` to report
    held = f"{len(parts['val']):,} of the {len(source.annotations.images):,} images of {origin} are held out"
    reason = f"The splits of {origin} are lists of images" if listed else f"There is no validation set, so {held}"
    notice(f"{reason}. Each part was copied to a COCO file beside the spec, which later changes to the labels miss.")
    return {role: DataSource(image_dir=source.spec.image_dir, json_file=path) for role, path in paths.items()}


def spec_text(source: SpecSource | None = None, overrides: Sequence[str] = (), *, schema: bool = False) -> str:
    """A commented starting spec or, given a spec or overrides, every key with the value that it takes.

    Args:
        source: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line. With no `source`, they change the defaults.
        schema: Return a JSON Schema for editors instead.

    Returns:
        YAML that is itself a spec, or JSON for `schema`.
    """
    if source is None and not overrides:
        return json.dumps(editor_schema(), indent=2) + "\n" if schema else STARTER
    if schema:
        raise DinoExtendError("The schema is the same for every spec. Ask for it without a spec or overrides.")
    return resolved_yaml(load_spec({} if source is None else source, overrides))
