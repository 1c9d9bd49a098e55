"""`dino-extend init` and `dino-extend spec`."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths, open_extended
from dino_extend.checkpoint.detector import architecture_of, build_detector
from dino_extend.checkpoint.store import Checkpoint, ClassesSource
from dino_extend.core.classes import display_names, short_quoted
from dino_extend.core.display import Displayed, Table, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import absolute, write_text
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing, SizeSource
from dino_extend.core.progress import working
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.scaffold.draft import Draft
from dino_extend.scaffold.holdout import with_validation
from dino_extend.scaffold.parts import ROLES, SPLIT, numbered, refuse_existing, save_sources
from dino_extend.scaffold.size import ChosenSize, choose_size
from dino_extend.scaffold.splits import find_splits
from dino_extend.spec import DataSource, SpecSource, load_spec
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.schema import editor_schema
from dino_extend.spec.target import is_code
from dino_extend.spec.text import STARTER, resolved_yaml

T = TypeVar("T")


@dataclass(frozen=True)
class InitResult(Displayed):
    path: Path
    sources: Mapping[str, DataSource]  # train, val unless images are too few, test if found; train_2 and so on
    new_classes: list[str]
    _size: ChosenSize | None = field(default=None, repr=False)
    _fresh_classes: bool = field(default=False, repr=False)

    def _paragraphs(self) -> list[object]:
        rows = [(role, one.json_file or one.label_dir, _images_of(one)) for role, one in self.sources.items()]
        classes = "The data has no class that the checkpoint lacks."
        if self.new_classes:
            count = "" if self._fresh_classes else " and lower dataset.num_classes"
            classes = (
                f"`train` will add {short_quoted(self.new_classes)}. If one is only another name for a class that "
                f"the model has, put it in dataset.class_aliases{count}."
            )
        if self._fresh_classes:
            classes += " The checkpoint's classes that the data lacks will be dropped."
        commands = [f"  {shlex.join(['dino-extend', task, '-e', str(self.path)])}" for task in ("validate", "train")]
        table = Table(("split", "annotations", "images"), rows).shortened("The spec lists them all.")
        return [table, self._size, "\n".join([classes, f"Wrote {self.path}. Next:", *commands])]


def _images_of(source: DataSource) -> str:
    lists = {"in": source.image_list, "except": source.exclude_list}
    parts = (f"{word} {' and '.join(path.name for path in paths)}" for word, paths in lists.items() if paths)
    return ", ".join([str(source.image_dir), *parts])


@working("Looking at the data")
def init(
    checkpoint: str | Path,
    data: str | Path,
    *,
    output: str | Path = "train.yaml",
    classes: ClassesSource | None = None,
    input_size: SizeSource | None = None,
    fresh_classes: bool = False,
    add_ons: AddOnsSource = (),
) -> InitResult:
    """Write a spec that teaches a checkpoint the classes of a dataset.

    If the dataset has no validation set, a fifth of its images are held out, in a list beside the spec. Copies of
    one photo and the frames of one clip stay together. The labels are read in place, so later changes to them count.

    Args:
        checkpoint: The detector to start from.
        data: The dataset's folder or, to choose among several, the training annotations or YOLO's data.yaml.
        output: The spec to write. An existing file is never replaced.
        classes: The checkpoint's class names from class id 0: a file, a list, a comma list or a preset.
        input_size: The size that the model was trained at: a short side such as 256, or "256,448" with a cap on the
            long side. By default the checkpoint's, else the one at which it does best on a few images, else TAO's.
        fresh_classes: Fine-tune to the data's own classes, with retention off, and drop the checkpoint's others.
        add_ons: Add-on files to apply to the checkpoint.

    Returns:
        The spec's `.path`, its `.sources` by split, and the `.new_classes` that `train` will add.
    """
    path = Path(output).expanduser()
    refuse_existing([path])
    given = None if input_size is None else Preprocessing().with_size(input_size)
    opened = open_extended(checkpoint, classes, add_ons)
    _check_trainable(opened)
    old = display_names(opened.metadata.classes) if fresh_classes else _class_names(opened)
    findings = Findings()
    splits = find_splits(absolute(data), findings)
    # Before any file is written, as it may be interrupted.
    size = choose_size(opened, given, [part.source for parts in splits.values() for part in parts])
    splits = with_validation(splits, findings)
    sources = save_sources(splits, absolute(path))

    start = Path(checkpoint) if is_hub_id(checkpoint) else absolute(checkpoint)
    new = Vocabulary({}, ()).lacking([part.source for part in splits["train"]], old)
    code, has_own_rates = _backbone_code(opened), bool(opened.layout.defaults.off)
    draft = Draft(
        start,
        old,
        new,
        classes is not None,
        code,
        sources,
        size,
        has_own_rates,
        fresh_classes,
        [each if is_hub_id(each) else absolute(each) for each in as_paths(add_ons)],
    )
    write_text(path, draft.text(path.parent.resolve()))
    _report_next_steps(draft, findings)
    return InitResult(path, _numbered(sources), new, size, fresh_classes)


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
    for note in findings.at("note"):
        if note.kind == SPLIT:
            notice(str(note))
    if "val" not in draft.sources:
        notice(
            "The spec has no validation set, and there are too few distinct images to hold some out, so `train` "
            "cannot measure what is learnt or forgotten."
        )
    if names := [note for note in findings.at("note") if note.kind == "yolo_names"]:
        notice(str(names[0]))
    for doubt in findings.at("warning"):
        if doubt.kind in ("names_disagree", "unsupported_media", "listed_image_missing", SPLIT):
            warn(str(doubt))
    for problem in findings.at("error"):
        warn(f"To fix before training: {problem}")


def _numbered(by_role: Mapping[str, Sequence[T]]) -> dict[str, T]:
    """Under train, train_2 and so on, and then val and test."""
    return {
        numbered(role, number): item for role in ROLES for number, item in enumerate(by_role.get(role, ()), start=1)
    }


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
