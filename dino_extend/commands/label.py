"""`dino-extend label`: boxes from a model, for images that have none."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource
from dino_extend.checkpoint.store import ClassesSource
from dino_extend.core.classes import require_class, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import Displayed, Figure, Table, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import absolute, atomic_write, printable
from dino_extend.core.pairs import Entries, read_phrases, read_thresholds
from dino_extend.core.progress import working
from dino_extend.data.images import list_images
from dino_extend.evaluation.report import first_files
from dino_extend.labelling.draft import Draft, read_labels
from dino_extend.labelling.labellers import Labeller, trained_labeller
from dino_extend.labelling.open_vocabulary import DEFAULT_MODEL, is_open_vocabulary, text_labeller
from dino_extend.labelling.selection import best_scores, derive_threshold, select_labels, whole_objects
from dino_extend.labelling.sheet import SHEET_SUFFIX, contact_sheet


@dataclass(frozen=True)
class LabelResult(Displayed):
    json_file: Path
    image_dir: Path  # which the file's names are relative to
    sheet: Path
    images: int
    skipped: list[Path]
    thresholds: dict[str, float]  # by class name, as are the next two
    boxes: dict[str, int]  # the labels that the model added
    ignored: dict[str, int]  # its ignore regions

    @property
    def source(self) -> dict[str, str]:
        """The labels as a spec's data source."""
        return {"image_dir": str(self.image_dir), "json_file": str(self.json_file)}

    def _paragraphs(self) -> list[object]:
        rows = [(name, f"{low:.2f}", self.boxes[name], self.ignored[name]) for name, low in self.thresholds.items()]
        skipped = f" ({len(self.skipped)} more were skipped)" if self.skipped else ""
        return [
            Table(("Class", "Threshold", "Model-labelled", "Ignore regions"), rows).shortened(
                "These have the most boxes.", [-self.boxes[name] for name in self.thresholds]
            ),
            f"Images: {self.images} in {self.image_dir}{skipped}\nLabels: {self.json_file}\nSheet:  {self.sheet}",
        ]

    def _figures(self) -> list[Figure]:
        return first_files([self.sheet])


@working("Labelling")
def label(
    images: str | Path | Sequence[str | Path],
    text: Entries | Mapping[str, str] = (),
    *,
    output: str | Path = "labels.json",
    model: str | Path | None = None,
    add_ons: AddOnsSource = (),
    labels: str | Path | None = None,
    threshold: float | Mapping[str, float] | Entries | None = None,
    classes: ClassesSource | None = None,
    backbone: str | Path | None = None,
) -> LabelResult:
    """Label images with a model, and write a COCO file that trains as it is, with a contact sheet beside it.

    Args:
        images: Images, folders, patterns and text files that list images.
        text: The classes to label. "NAME=PHRASE" describes one to an open-vocabulary model in other words.
            For a trained model, the default is all its classes.
        output: The COCO file, which must not exist.
        model: An open-vocabulary detector's hub id or folder (OWLv2 by default), or any model that `inference` runs.
        add_ons: Add-on files for a trained model.
        labels: Existing labels, as a COCO file or a folder of label files. They are kept, and the model adds the rest.
        threshold: The lowest score of a label, for all classes, or by name as a mapping or "NAME=SCORE" entries.
            By default it follows from the scores.
        classes: A trained model's class names from class id 0, if it stores none.
        backbone: For a checkpoint with a backbone of your own, its factory or Keras file.

    Returns:
        The `.json_file`, its `.image_dir`, both as a spec's `.source`, and the `.sheet`; by class, the `.thresholds`
        and the numbers of new `.boxes` and `.ignored` regions; the number of `.images`, and those `.skipped`.
    """
    output, model = absolute(output), Path(model or DEFAULT_MODEL).expanduser()
    scores = read_thresholds(threshold)
    text = [f"{name}={phrase}" for name, phrase in text.items()] if isinstance(text, Mapping) else text
    _check_output(output)
    image_dir, paths = _find_images([images] if isinstance(images, str | Path) else images)
    source = None if labels is None else read_labels(absolute(labels), image_dir)
    labeller = _open_labeller(model, [text] if isinstance(text, str) else text, classes, backbone, add_ons)
    names, fixed = labeller.classes, _fixed_thresholds(labeller, scores)

    draft = Draft.start(names, source)
    listed = {path.resolve() for path in draft.images.paths()}
    unlabelled = [path for path in paths if path.resolve() not in listed]
    if not (pending := draft.unfinished() + unlabelled):
        raise DinoExtendError(
            f"{labels} already covers {short_list(names)} in every image. Add images, or list only the checked ones."
        )
    found = _detect(labeller, pending)
    draft = draft.with_unlabelled([path for path in unlabelled if path in found])
    detections = [found.get(path, Detections.empty()) for path in draft.images.paths()]
    best = best_scores(detections, len(names))
    thresholds = [fixed.get(index, derive_threshold(top, labeller.threshold_share)) for index, top in enumerate(best)]
    if labeller.is_open_vocabulary:
        detections = [whole_objects(each, thresholds) for each in detections]
    made = select_labels(draft.images, detections, thresholds)

    _check_output(output)  # again, as labelling may take hours
    draft.as_coco(made, image_dir, printable(model)).write(output)
    sheet = output.with_suffix(SHEET_SUFFIX)
    with atomic_write(sheet) as file:
        contact_sheet(draft.images, made, draft.classes).save(file, "JPEG", quality=90)
    counts = zip(*map(made.counts, range(len(names))), strict=True)
    by_name = (dict(zip(names, column, strict=True)) for column in (thresholds, *counts))
    skipped = [path for path in pending if path not in found]
    result = LabelResult(output, image_dir, sheet, len(draft.images), skipped, *by_name)
    if missed := [f"{name} ({top:.2f})" for name, top in zip(names, best, strict=True) if not result.boxes[name]]:
        warn(
            f"These classes got no label (best score in brackets): {short_list(missed)}. If the images show them, "
            "try a lower --threshold, other words or another --model."
        )
    return result


def _check_output(output: Path) -> None:
    if output.suffix.lower() != ".json":
        raise DinoExtendError(f"The labels are a COCO file, but the output is {output}. End its name in .json.")
    if os.path.lexists(output):
        raise DinoExtendError(
            f"{output} exists and may have been corrected, so it is left as it is. Remove it or choose another "
            "output. To build on it, give it as --labels."
        )
    folder = next(parent for parent in output.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise DinoExtendError(f"Cannot write {output}, as {folder} is not a writable folder. Choose another output.")


def _find_images(given: Sequence[str | Path]) -> tuple[Path, list[Path]]:
    """The folder that holds them all, and each image once, without the sheets of earlier runs."""
    inputs = [absolute(path) for path in given]
    found = {path.resolve(): path for path in list_images(inputs) if not path.name.endswith(SHEET_SUFFIX)}
    if not found:
        raise DinoExtendError(f"There are no images in {short_list(list(map(str, inputs)))}. Check the path.")
    if odd := next((path for path in found.values() if printable(path) != str(path)), None):
        raise DinoExtendError(f"The name of {printable(odd)} is not UTF-8, so COCO cannot hold it. Rename it.")
    folders = {*filter(Path.is_dir, inputs), *(path.parent for path in found.values())}
    return Path(os.path.commonpath(list(folders))), list(found.values())


def _open_labeller(
    model: Path, text: Sequence[str], classes: ClassesSource | None, backbone: str | Path | None, add_ons: AddOnsSource
) -> Labeller:
    if model != Path(DEFAULT_MODEL) and not is_open_vocabulary(model):
        return trained_labeller(model, text, classes, backbone, add_ons)
    if add_ons:
        raise DinoExtendError(f"{model} takes no add-on. Give the add-on's base with --model.")
    if not text:
        raise DinoExtendError(f"{model} finds what you name. Add --text NAME for each class.")
    return text_labeller(model, read_phrases(text))


def _fixed_thresholds(labeller: Labeller, threshold: float | Mapping[str, float] | None) -> dict[int, float]:
    """By class id: the user's, or else those that the model stores."""
    if threshold is None or isinstance(threshold, Mapping):
        given = dict(threshold or {})
    else:
        given = dict.fromkeys(labeller.classes, threshold)
    for name, score in given.items():
        if not 0 < score <= 1:
            raise DinoExtendError(f"The threshold of {name} is {score}. Give a score above 0 and at most 1.")
    pairs = [*labeller.thresholds.items(), *given.items()]
    return {require_class(labeller.classes, name): float(score) for name, score in pairs}


def _detect(labeller: Labeller, paths: Sequence[Path]) -> dict[Path, Detections]:
    found = {}
    for path, result in zip(paths, labeller.detect(paths), strict=True):
        if isinstance(result, DinoExtendError):
            warn(f"Skipped. {result}")
        else:
            found[path] = result
    if not found:
        raise DinoExtendError("None of the images could be read. The warnings above give the reason for each.")
    return found
