"""`dino-extend add`."""

import hashlib
import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from dino_extend.checkpoint.add_on_file import (
    SUFFIX,
    AddOnsSource,
    as_paths,
    extended,
    open_extended,
    read_add_on,
    save_add_on,
)
from dino_extend.checkpoint.detector import build_extended
from dino_extend.checkpoint.encoders import accurate_config, load_encoders
from dino_extend.checkpoint.from_names import with_named_add_on
from dino_extend.checkpoint.store import Checkpoint, ClassesSource, open_checkpoint, save_checkpoint
from dino_extend.commands.add_result import AddResult
from dino_extend.commands.train import TrainResult, open_run, run_training
from dino_extend.core.classes import display_names, find_class, short_list, short_quoted
from dino_extend.core.display import notice, quiet, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import absolute
from dino_extend.core.findings import Findings
from dino_extend.core.pairs import Entries, read_merges, read_phrases
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.data.decisions import read_all
from dino_extend.data.image_set import ImageSet
from dino_extend.data.user_dataset import LabelNames, label_names
from dino_extend.deploy.drop_in import client_advice, save_model
from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.cost import Cost, measure_cost
from dino_extend.evaluation.report import write_report
from dino_extend.models.add_ons.config import AccurateConfig
from dino_extend.plugin.detect import Detect
from dino_extend.plugin.functions import wrapped
from dino_extend.prepare.evidence import training_device
from dino_extend.scaffold.add_draft import AddDraft, draft_of
from dino_extend.scaffold.add_folder import AddFolder, Request
from dino_extend.spec import Spec, load_spec
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.overrides import apply_override

PathsSource = str | Path | Sequence[str | Path] | None

WEIGHTS, TEACHER = "model.pth", "teacher/teacher.safetensors"
_SHOWN_NOTES = ("input_size_guessed", "input_size_probed", "negatives", "decisions")


@working("Adding the classes")
def add(
    model: str | Path | Detect,
    data: PathsSource = None,
    *,
    output: str | Path,
    text: Mapping[str, str] | Entries | None = None,
    fast: bool = False,
    crops: PathsSource = None,
    replay: PathsSource = None,
    unlabelled: PathsSource = None,
    decisions: PathsSource = None,
    merge: Mapping[str, Entries] | Entries | None = None,
    ignore: Entries = (),
    classes: LabelNames | None = None,
    add_ons: AddOnsSource = (),
    overrides: Sequence[str] = (),
) -> AddResult:
    """Teach a detector new classes, from labelled images, example crops or names alone. Its own classes cannot change.

    Run again with the same `output`, it learns from the earlier data and the new together, and keeps the earlier
    add-on in a subfolder. An interrupted run resumes.

    Args:
        model: A file, a transformers folder or a hub id. An add-on in it trains on if `data` has its class. Or a
            function or a torchvision detector, as `wrap` takes them, with its `classes`.
        data: Datasets, as `init` takes them. Each class that the model lacks is added.
        output: A new or empty folder, or that of an earlier `add` to the same model.
        text: Classes to add by name, each NAME or NAME=PHRASE. For a class in the data, the phrase describes it.
        fast: Train a light head on the model's own features, in place of the accurate add-on.
        crops: Folders of images that each show one object, cut to its box, with a subfolder for each class.
        replay: Images or videos of the model's usual scenes, without the new classes.
        unlabelled: Images or videos that may show the new classes. The accurate add-on labels them for the fast one.
        decisions: Files saved from the page of `review`, which correct labels and add images.
        merge: The data's names that make one class: `{"helmet": ["hardhat", "cap"]}` or "hardhat,cap=helmet".
        ignore: The data's names to leave out.
        classes: The model's class names from class id 0, if it stores none.
        add_ons: Add-on files to apply to the model first.
        overrides: `key=value` changes to the spec.

    Returns:
        The paths `.weights` (the model with its new classes), `.add_on`, `.report` and `.spec`, the `.comparison` on
        held-out images, the add-on's `.cost`, and `.ok`, which is false if a class was not learnt. Of an ONNX model,
        `.weights` is a drop-in ONNX file. No file can hold a function, so its `.weights` and `.spec` are None.
    """
    if callable(model):
        options = {name: value for name, value in locals().items() if name not in ("model", "classes")}
        with wrapped(model, classes) as stand_in:
            return add(stand_in, **options)
    classes = label_names(classes) if isinstance(classes, Mapping) else classes
    folder, source = AddFolder(absolute(output)), Path(model) if is_hub_id(model) else absolute(model)
    applied = [path if is_hub_id(path) else absolute(path) for path in as_paths(add_ons)]
    folder.protect([source, *applied])
    opened = open_checkpoint(source, classes)
    start = extended(opened, applied)
    paths = [tuple(str(absolute(path)) for path in as_list(each)) for each in (data, crops, replay, unlabelled)]
    given = Request(start.fingerprint, *paths, read_phrases(text), given_settings(merge, ignore, overrides))  # type: ignore[call-arg, arg-type]
    given = replace(given, decisions=tuple(map(str, read_all([absolute(path) for path in as_list(decisions)]))))
    if not (given.data or given.crops or given.phrases or folder.add_ons()):
        raise DinoExtendError("There is nothing to add. Give labelled images as DATA, or a class's name with --text.")
    if given.unlabelled and not fast:
        raise DinoExtendError("--unlabelled images teach only the fast add-on. Add --fast, or leave them out.")
    request = given.after(folder.earlier_request(str(model), start.fingerprint))
    if gone := next((path for path in request.paths if path not in given.paths and not Path(path).exists()), None):
        raise DinoExtendError(
            f"The add-on in {folder.path} was trained with {gone}, which is gone. Put it back, or give all the data "
            "with another folder as -o. To keep what it learnt without that, also give the model in "
            f"{folder.path} in place of {model}."
        )
    findings = Findings()
    names = display_names(opened.metadata.classes) if classes is not None else []
    draft = draft_of(request, start, source, applied, names, folder.path / "crops", findings)
    _check_classes(draft, fast)
    folder.claim()
    if not fast and any(read_add_on(path).header.parts[-1].head.kind != "accurate" for path in folder.add_ons()):
        notice("The earlier add-on was fast, and this one is accurate. To keep it fast, add --fast.")
    for finding in findings.at("warning"):
        warn(str(finding))
    work = folder.work / hashlib.sha256(repr((request, fast)).encode()).hexdigest()[:12]
    return _add(draft, folder, work, fast, classes)


def as_list(given: Any) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, str | Path) else list(given)


def given_settings(
    merge: Mapping[str, Entries] | Entries | None, ignore: Entries, overrides: Sequence[str]
) -> dict[str, Any]:
    aliases = {part: name for name, parts in read_merges(merge).items() for part in parts if part != name}
    dataset = {key: value for key, value in (("class_aliases", aliases), ("ignore_classes", as_list(ignore))) if value}
    settings: dict[str, Any] = {"dataset": dataset} if dataset else {}
    for override in as_list(overrides):
        apply_override(settings, override)
    return settings


def _check_classes(draft: AddDraft, fast: bool) -> None:
    metadata = draft.start.metadata
    if None in metadata.classes:
        raise DinoExtendError(
            f"{draft.model} has no names for its classes, so the new ones cannot be told from them. Give them from "
            "class id 0 with --classes: a file, a comma list, peoplenet or coco."
        )
    trained = [name for at, name in enumerate(draft.known_classes) if at not in metadata.untrained_rows]
    if known := [name for name in draft.named_only if find_class(trained, name) is not None]:
        raise DinoExtendError(f"{draft.model} has {short_quoted(known)} already. Give --text another name.")
    if draft.data_classes and not draft.learnt_classes:
        name = draft.data_classes[0]
        raise DinoExtendError(
            f"{draft.model} has every class of the data: {short_list(draft.data_classes)}. To learn one afresh, "
            f"beside the model's own, give it a new name: --merge {shlex.quote(f'{name}=my {name}')}."
        )
    if not (draft.data_classes or draft.named_only):
        raise DinoExtendError("The data has no boxes to learn from. Export it with its labels.")
    if fast and draft.named_only:
        raise DinoExtendError(
            f"The fast add-on learns from boxes, and there are none of {short_quoted(draft.named_only)}. Leave out "
            "--fast, drop the class with --ignore NAME, or make labels with `dino-extend label`."
        )
    accurate = {at for config in metadata.add_ons if isinstance(config.head, AccurateConfig) for at in config.columns}
    if fast and (names := [name for name in draft.continued_classes if find_class(metadata.classes, name) in accurate]):
        raise DinoExtendError(
            f"{draft.model} has an accurate add-on for {short_list(names)}, which cannot become a fast one. Leave out "
            "--fast, or give the model without that add-on, and all the labelled images."
        )
    if names := [name for name in draft.continued_classes if draft.phrases.get(name, name) != name]:
        warn(f"The add-on for {short_list(names)} trains on with the phrase that it began with, and not with --text.")


def _add(draft: AddDraft, folder: AddFolder, work: Path, fast: bool, classes: ClassesSource | None) -> AddResult:
    draft.write_crops()
    named = [_from_names(draft, work)] if draft.named_only else []
    teacher = _teacher(draft, work / "teacher") if fast else None
    if draft.learnt_classes:
        trained = _train(draft.write(work, fast=fast, teacher=teacher, more_add_ons=named))
        if not (trained.weights and trained.report):
            raise DinoExtendError("The dry run passed, and saved nothing. Leave out train.is_dry_run.")
        weights, report, add_ons = trained.weights, trained.report, [*named, *trained.add_ons]
    else:
        trained, weights, add_ons = TrainResult(None), work / WEIGHTS, named
        result = open_extended(draft.model, classes, [*draft.add_ons, *named])
        save_checkpoint(result, weights)
        report = write_report(_unmeasured(result, len(draft.named_only)), work, "Added by name, with no images.")
    result, suffix = replace(open_checkpoint(weights), layout=draft.start.layout), draft.start.layout.suffix
    cost = _cost(result, draft.spec, add_ons)
    models = {WEIGHTS: weights} if suffix else {}
    if suffix and suffix != weights.suffix:
        try:
            models = {path.name: path for path in save_model(result, (work / WEIGHTS).with_suffix(suffix))}
        except DinoExtendError as error:  # which must not cost the user a finished run
            warn(f"There is no {suffix} file, so the result is {WEIGHTS}. {error}")
    final = next((folder.path / name for name in models), None)

    earlier = folder.archive_earlier()
    files = {path.name: path for path in (*add_ons, report, report.with_suffix(".json"))} | models
    folder.take(files | ({TEACHER: teacher} if teacher else {}))
    spec = final and draft.write(
        folder.path,
        fast=fast,
        teacher=teacher and folder.path / TEACHER,
        more_add_ons=[folder.path / path.name for path in named],
    )
    folder.finish(draft.request)
    if earlier:
        notice(f"The earlier add-on and its report are now in {earlier}.")
    return AddResult(
        final,
        tuple(folder.path / path.name for path in add_ons),
        folder.path / report.name,
        spec,
        trained.comparison,
        cost,
        trained.failures,
        draft.summary(),
        tuple(draft.request.data),
        client_advice(result, final) if final else "",
    )


def _head(draft: AddDraft) -> AccurateConfig:
    encoders = draft.spec.train.retention.encoders
    return accurate_config(encoders.detector, encoders.backbone)


def _from_names(draft: AddDraft, work: Path) -> Path:
    named = with_named_add_on(draft.start, draft.named_only, _head(draft))
    name = named.metadata.add_ons[-1].name
    if not (path := work / f"{name}{SUFFIX}").exists():  # a resumed run must start from the same weights
        save_add_on(named, name, path)
    return path


def _teacher(draft: AddDraft, work: Path) -> Path | None:
    """An accurate add-on for the same classes, if its encoders can be had."""
    if draft.continued_classes and not draft.request.unlabelled:
        return None
    try:
        load_encoders(_head(draft))
    except DinoExtendError as error:
        if draft.request.unlabelled:
            raise
        notice(f"The fast add-on learns without a teacher. {error}")
        return None
    if draft.continued_classes:
        raise DinoExtendError(
            f"--unlabelled teaches only a new add-on, and the model has one for {short_list(draft.continued_classes)}. "
            "Give the model without it, and all the labelled images."
        )
    return _train(draft.write(work, fast=False), shows_findings=False).add_on


def _train(spec: Path, *, shows_findings: bool = True) -> TrainResult:
    with quiet(logging.WARNING):
        data, starts_again = open_run(load_spec(spec, task="train"))
    findings = data.experiment.report.findings if shows_findings else Findings()
    _show(findings.at("warning"), (note for note in findings.at("note") if note.kind in _SHOWN_NOTES))
    with quiet(logging.WARNING):
        return run_training(data, starts_again)


def _show(warnings: Iterable[object], notes: Iterable[object]) -> None:
    for warning in warnings:
        warn(str(warning))
    for note in notes:
        notice(str(note))


def _unmeasured(result: Checkpoint, added: int) -> Comparison:
    names = display_names(result.metadata.classes)
    old_ids, size = range(len(names) - added), result.metadata.preprocessing or Preprocessing()
    comparison = compare_detections(ImageSet.empty(len(names)), names, [], [], old_ids)
    return replace(comparison, same_weights=set(old_ids), input_sizes=(size, size))


@working("Timing the model")
def _cost(result: Checkpoint, spec: Spec, files: Sequence[Path]) -> Cost:
    device, size = training_device(spec.train), result.metadata.preprocessing or Preprocessing()
    image = size(Image.new("RGB", result.metadata.image_size or (640, 480), "gray"))
    return measure_cost(build_extended(result, spec.model).to(device), image.to(device), files)
