"""`dino-extend review`: what to fix and label next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.checkpoint.store import Checkpoint, ClassesSource
from dino_extend.commands.add import PathsSource, as_list, given_settings
from dino_extend.core.display import Displayed, Table, quiet, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import absolute, printable, shortest
from dino_extend.core.findings import counted
from dino_extend.core.pairs import Entries, read_merges
from dino_extend.core.progress import working
from dino_extend.data.decisions import read_all
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.mistakes import TITLES
from dino_extend.reviewing.contents import Contents
from dino_extend.reviewing.examine import examine
from dino_extend.reviewing.folder import JSON, PAGE, ReviewFolder
from dino_extend.reviewing.labelled import read_labelled
from dino_extend.reviewing.origin import Given, Origin, next_command, options
from dino_extend.reviewing.page import render_page, review_id
from dino_extend.reviewing.pool import list_pool, pool_images
from dino_extend.reviewing.subject import Subject
from dino_extend.spec import load_spec
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.overrides import merge as merged

MAX_COUNT = 200  # images to label, which the page holds whole


@dataclass(frozen=True)
class ReviewResult(Displayed):
    page: Path
    json_file: Path
    export: Path | None  # the COCO file of the images to label; None without any
    decisions: Path  # where the page asks to have its decisions saved
    mistakes: list[dict[str, Any]] = field(repr=False)  # these three are as in the JSON, worst first
    suspect_labels: list[dict[str, Any]] = field(repr=False)
    to_label: list[dict[str, Any]] = field(repr=False)
    _contents: Contents = field(repr=False)
    _command: str | None = field(repr=False)

    def _paragraphs(self) -> list[object]:
        contents, mistakes = self._contents, self._contents.mistakes
        rows = [(TITLES[kind], len(each), points(mistakes.costs[kind])) for kind, each in mistakes.by_kind.items()]
        scores = f"AP {points(mistakes.scores.mAP)} (AP50 {points(mistakes.scores.mAP50)}) {contents.measured_on}."
        lines = [f"Suspect labels: {contents.likely_suspects:,} in {counted(len(contents.images), 'image')}."]
        if self.export:
            pool = counted(contents.pool_size, "image")
            lines.append(f"To label: {len(self.to_label)} of {pool}, pre-labelled in {shortest(self.export.parent)}.")
        save = f"Next: open {shortest(self.page)}, save your decisions as {shortest(self.decisions)}, and"
        step = (
            f"run\n  {self._command}" if self._command else "train again with `add --decisions` or dataset.decisions."
        )
        return [
            scores if contents.is_own else f"{scores}\n{contents.why_probe}",
            Table(("Mistakes", "Count", "AP50 cost"), [row for row in rows if row[1]]) if self.mistakes else None,
            "\n".join([*lines, f"{save} {step}"]),
        ]


@working("Reviewing")
def review(
    model: str | Path,
    data: PathsSource,
    *,
    pool: PathsSource = None,
    output: str | Path = "review",
    count: int = 20,
    unseen: bool = False,
    decisions: PathsSource = None,
    merge: Mapping[str, Entries] | Entries | None = None,
    ignore: Entries = (),
    classes: ClassesSource | None = None,
    add_ons: AddOnsSource = (),
    overrides: Sequence[str] = (),
) -> ReviewResult:
    """Find a model's mistakes, the labels that may be wrong, and the unlabelled images to label next.

    Writes a page on which a person accepts or rejects the proposed boxes, and the same as JSON. No input changes.

    Args:
        model: Any model that `inference` runs. One in a folder of `add` or `train` brings that run's merges and
            decisions.
        data: Datasets, as `init` takes them.
        pool: Unlabelled images and videos, or folders, patterns and lists of them.
        output: A new or empty folder, or that of an earlier review.
        count: How many of the pool's images to choose.
        unseen: The model trained on none of the data. Otherwise its mistakes are shown only on the images that it is
            known not to have trained on, and without enough of those, a cross-validated probe's are.
        decisions: Files saved from earlier reviews, which are applied first.
        merge: The data's names that make one class, as for `add`.
        ignore: The data's names to leave out.
        classes: The model's class names from class id 0, if it stores none.
        add_ons: Add-on files to apply to the model.
        overrides: `key=value` settings, such as `train.retention.encoders.detector=...`.

    Returns:
        The lists `.mistakes`, `.suspect_labels` and `.to_label`, and the paths `.page`, `.json_file`, `.export` (a
        COCO file of the images to label) and `.decisions` (where the page asks to have its decisions saved).
    """
    folder, source = ReviewFolder(absolute(output)), Path(model) if is_hub_id(model) else absolute(model)
    datasets, pools, decided = ([absolute(path) for path in as_list(each)] for each in (data, pool, decisions))
    applied = [path if is_hub_id(path) else absolute(path) for path in as_paths(add_ons)]
    if not datasets:
        raise DinoExtendError("There is nothing to review. Give labelled images as DATA.")
    if not 1 <= count <= MAX_COUNT:
        raise DinoExtendError(f"--count is {count}. Give a number of images from 1 to {MAX_COUNT}.")
    folder.check([*datasets, *pools, *decided])
    unlabelled, origin = list_pool(pools, folder.path), Origin.of(source, applied)
    with quiet():
        spec = load_spec(merged(origin.settings(), given_settings(merge, ignore, overrides)))
    decided = [path for path in dict.fromkeys([*spec.dataset.decisions, *decided]) if path not in origin.decisions]
    if gone := next((path for path in origin.decisions if not path.is_file()), None):
        raise DinoExtendError(
            f"{model} was trained with the decisions in {gone}, which is gone. Put it back, or copy the model to "
            "another folder."
        )
    earlier = read_all([*origin.decisions, *decided])
    for path in sorted(set(folder.path.glob("decisions_*.json")).difference(origin.decisions, decided)):
        warn(f"The decisions in {shortest(path)} are not applied. To keep them, add --decisions with that file.")
    spec.dataset.decisions = list(earlier)
    subject = Subject.open(source, spec, classes, applied)
    labelled = read_labelled(datasets, subject, origin.images())
    candidates = pool_images(unlabelled, set(labelled.digests), subject.cache_folder)
    contents = examine(subject, labelled, candidates, earlier.values(), count=count, is_unseen=unseen)
    if pools and not contents.to_label:
        warn("The pool has no readable image that is not labelled already. Give --pool other images.")

    export, copies = folder.export(contents)
    decisions_file = folder.decisions_file(review_id(contents))
    names = [] if classes is None else [",".join(subject.classes) if isinstance(classes, list | tuple) else classes]
    merges = (f"{','.join(parts)}={name}" for name, parts in read_merges(merge).items())
    given = Given(
        source,
        datasets,
        folder.path,
        list(dict.fromkeys([*decided, decisions_file])),
        [*options("--classes", names), *options("--add-on", map(shortest, applied))],
        [*options("--merge", merges), *options("--ignore", as_list(ignore))],
        as_list(overrides),
    )
    can_add = any(subject.add_on_for(name) or not subject.detects(name) for name in labelled.classes)
    command = next_command(origin, given, is_checkpoint=isinstance(subject.opened, Checkpoint), can_add=can_add)
    exported = [copy.relative_to(folder.path).as_posix() for copy in copies]
    stored = contents.to_json([printable(copy) for copy in copies])
    page = render_page(contents, exported, printable(decisions_file), command and printable(command))
    folder.write(page, stored)
    lists = {key: stored[key] for key in ("mistakes", "suspect_labels", "to_label")}
    paths = folder.path / PAGE, folder.path / JSON, export, decisions_file
    return ReviewResult(*paths, **lists, _contents=contents, _command=command)
