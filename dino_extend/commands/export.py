"""`dino-extend export`."""

import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.checkpoint.detector import build_detector, contradictions
from dino_extend.checkpoint.layouts import TAO
from dino_extend.checkpoint.store import Checkpoint, ClassesSource
from dino_extend.checkpoint.stored_size import stored_size
from dino_extend.checkpoint.surgery import with_names
from dino_extend.core.classes import is_unused_id, short_list, with_gaps_freed
from dino_extend.core.display import Displayed, Table, notice, warn
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.files import StatusLog, write_together
from dino_extend.core.onnx_files import is_onnx
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.deploy import tasks
from dino_extend.deploy.checked_export import Checks, Export, checked_graph
from dino_extend.deploy.end_to_end import program
from dino_extend.deploy.graph import ANTIALIAS_OPSET, OPSETS
from dino_extend.deploy.graph_nms import with_nms_in_outputs
from dino_extend.deploy.input_size import SizeChoice
from dino_extend.deploy.metadata import BACKGROUND, INPUT, ExportMetadata, describe, size_text
from dino_extend.deploy.parser_library import advice_for
from dino_extend.deploy.pillow_resize import RADII
from dino_extend.deploy.samples import Samples, find_samples
from dino_extend.deploy.sidecar_files import ExportFiles, onnx_name, sidecar_texts
from dino_extend.models import Detector
from dino_extend.models.add_ons.config import AccurateConfig
from dino_extend.prepare.input_size import GUESS_ADVICE, spec_sets_size
from dino_extend.spec import Spec, SpecSource, load_spec
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.overrides import path_override, with_paths
from dino_extend.spec.tasks import ExportSpec

_FILE_TITLES = ("Model", "DeepStream's labels", "TAO's classmap", "nvinfer config", "Engine command")
_EXCLUSIVE = (*product(("end_to_end", "int8"), ("plugin", "deepstream")), ("int8", "fp16"))


@dataclass(frozen=True)
class ExportResult(Displayed):
    files: ExportFiles
    classes: tuple[str, ...]  # the columns of `pred_logits`, or what an end-to-end file's labels index
    input_size: tuple[int, int] | None  # the network's width and height; None if it keeps each image's shape
    checks: Checks
    size_reason: str  # why the input has that size
    failures: tuple[str, ...]  # what training's verdict found wrong with the model
    metadata: ExportMetadata = field(repr=False)

    @property
    def onnx_file(self) -> Path:
        return self.files.onnx

    def _paragraphs(self) -> list[object]:
        size = size_text(self.input_size) if self.input_size else "its own shape"
        size = f"an RGB image of any size, which the network sees at {size}" if self.metadata.end_to_end else size
        classes = short_list([name for name in with_gaps_freed(self.classes) if name and not is_unused_id(name)])
        summary = f"Input: {size} ({self.size_reason})\nClasses: {classes}\n{self.checks}"
        table = Table(["File", "Path"], list(zip(_FILE_TITLES, self.files.paths, strict=False)))
        return [summary, table, self._how_to_run(), *(f"Training's verdict: {each}" for each in self.failures)]

    def _how_to_run(self) -> str:
        if self.files.nvinfer:
            return advice_for(len(self.classes))
        if self.metadata.end_to_end:
            return f"To run it with ONNX Runtime alone:\n{program(self.onnx_file)}"
        own = self.metadata.preprocessing
        mean, std = (", ".join(f"{value:g}" for value in values) for values in (own.mean, own.std))
        return (
            f"To run it: dino-extend inference {shlex.quote(str(self.onnx_file))} photo.jpg\n"
            f"In a program of your own, `{INPUT}` is RGB in 0..1, stretched to {own.size_text}, less the mean {mean} "
            f"and divided by {std}. Scores are the sigmoid of `pred_logits`, and `pred_boxes` has centres and sizes in "
            "0..1.\nAdd --end-to-end for a file that does all that itself, or --deepstream for NVIDIA's files."
        )


@working("Exporting")
def export(
    spec: SpecSource | None = None,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | Path | None = None,
    add_ons: AddOnsSource = (),
    output: str | Path | None = None,
    images: str | Path | None = None,
    end_to_end: bool | None = None,
    deepstream: bool | None = None,
    plugin: bool | None = None,
    fp16: bool | None = None,
    int8: bool | None = None,
    classes: ClassesSource | None = None,
) -> ExportResult:
    """Write an ONNX file that is checked against PyTorch and, for a TAO model, what DeepStream needs beside it.

    Args:
        spec: A YAML file, a mapping or a loaded spec. Not needed with `checkpoint`.
        overrides: `key=value` changes, as on the command line.
        checkpoint: Replaces `export.checkpoint`.
        add_ons: Add-on files for the checkpoint. Replaces `export.add_ons`.
        output: The ONNX file. Replaces `export.onnx_file`. With no spec, the default is beside the checkpoint.
        images: A folder of images to check on, in place of the spec's.
        end_to_end: Replaces `export.end_to_end`: the file takes an image of any size, and gives its detections.
        deepstream: Replaces `export.deepstream`: whether to write the files for TensorRT and DeepStream.
        plugin: Replaces `export.plugin`: use TensorRT's deformable-attention plugin.
        fp16: Replaces `export.fp16`.
        int8: Replaces `export.int8`: quantise the encoders of an accurate add-on.
        classes: The checkpoint's class names from class id 0: a file, a list, a comma list or a preset.

    Returns:
        `.onnx_file`, all `.files`, the columns' `.classes`, `.input_size` as (width, height), and the `.checks`.

    Raises:
        DinoExtendError: Among other causes, if the outputs of the graph and the checkpoint differ. Then no file is
            written or replaced.
    """
    for module in ("onnx", "onnxruntime"):
        require(module)
    paths = {"checkpoint": checkpoint, "onnx_file": output}
    switches = {"end_to_end": end_to_end, "deepstream": deepstream, "plugin": plugin, "fp16": fp16, "int8": int8}
    given = [path_override(f"export.{key}", path) for key, path in paths.items() if path is not None]
    given += [f"export.{key}={value}" for key, value in switches.items() if value is not None]
    overrides = with_paths(overrides, "export.add_ons", as_paths(add_ons))
    loaded = load_spec({} if spec is None else spec, [*overrides, *given], task="export")
    loaded = loaded.model_copy(update={"export": _usable(loaded.export)})
    path = tasks.checkpoint_path(loaded, "export")
    has_folder = spec is not None or loaded.export.results_dir or "results_dir" in loaded.model_fields_set
    folder = loaded.task_dir("export") if has_folder else Path.cwd() if is_hub_id(path) else path.parent
    onnx_file = _onnx_file(loaded.export, path, folder)
    name_files = [Path(each) for each in (classes, loaded.model.classes) if isinstance(each, str | Path)]
    name_files += filter(None, [loaded.dataset.infer_data_sources.classmap])
    inputs = [path, *loaded.export.add_ons, *(each for each in name_files if each.suffix == ".txt")]
    if is_onnx(path):
        raise _has_no_network(path)
    tasks.protect_inputs(ExportFiles.beside(onnx_file).paths, loaded, *inputs)
    with StatusLog(folder) if has_folder else nullcontext():
        opened = tasks.open_named(path, loaded, loaded.export.add_ons, classes)
        if opened.layout.takes_only_add_ons:
            raise _has_no_network(path)
        files = _files(loaded.export, onnx_file, opened)
        samples, opened = find_samples(loaded, opened, None if images is None else Path(images).expanduser())
        return _export(loaded, opened, samples, files)


def _has_no_network(path: Path) -> DinoExtendError:
    return DinoExtendError(
        f"{path} has no network to export. To write an ONNX base and its add-ons as one file, run "
        "`dino-extend combine BASE.onnx ADD_ON.safetensors -o NAME.onnx`."
    )


def _usable(settings: ExportSpec) -> ExportSpec:
    """These are checked here and not in the spec, where they would stop the other tasks too."""
    if settings.format.lower() != "onnx":
        raise DinoExtendError(f"export.format is {settings.format}, but only onnx can be written. Remove the key.")
    if settings.input_channel != 3:
        raise DinoExtendError(f"export.input_channel is {settings.input_channel}, but DINO takes 3. Remove the key.")
    if settings.opset_version > OPSETS[-1]:
        raise DinoExtendError(
            f"export.opset_version is {settings.opset_version}. Choose one from {OPSETS[0]} to {OPSETS[-1]}."
        )
    for key, other in _EXCLUSIVE:
        if getattr(settings, key) and getattr(settings, other):
            flags = (f"--{each.replace('_', '-')} (export.{each})" for each in (key, other))
            raise DinoExtendError("{} is for ONNX Runtime, and cannot be used with {}. Choose one.".format(*flags))
    if settings.end_to_end:
        return _for_end_to_end(settings)
    if settings.opset_version < OPSETS[0]:
        notice(
            f"export.opset_version {settings.opset_version} is raised to {OPSETS[0]}, the first with "
            "LayerNormalization. Without that node, FP16 engines lose accuracy."
        )
    if not settings.on_cpu and not settings.plugin:
        notice("export.on_cpu does not choose the form here. For TensorRT's plugin node, add --plugin.")
    return settings.model_copy(update={"opset_version": max(settings.opset_version, OPSETS[0])})


def _for_end_to_end(settings: ExportSpec) -> ExportSpec:
    if settings.batch_size > 1:
        notice(f"An end-to-end file takes one image at a time, so export.batch_size={settings.batch_size} is not used.")
    return settings.model_copy(update={"opset_version": max(settings.opset_version, ANTIALIAS_OPSET), "batch_size": -1})


def _onnx_file(settings: ExportSpec, checkpoint: Path, folder: Path) -> Path:
    path = settings.onnx_file or folder / onnx_name(checkpoint, settings)
    if path.suffix.lower() != ".onnx":
        raise DinoExtendError(f"The output {path} must be a file whose name ends in .onnx. Nothing is encrypted.")
    return path


def _files(settings: ExportSpec, onnx_file: Path, checkpoint: Checkpoint) -> ExportFiles:
    """An earlier export's files for DeepStream are kept in step with the model that they name."""
    files = ExportFiles.beside(onnx_file)
    has_earlier, is_wanted = bool(files.nvinfer and files.nvinfer.is_file()), settings.deepstream
    if is_wanted is None:
        is_wanted = not (settings.end_to_end or settings.int8) and (
            checkpoint.layout is TAO or settings.plugin or has_earlier
        )
    if has_earlier and not is_wanted:
        warn(f"{files.nvinfer} and the labels beside it describe an earlier export. Remove them.")
    files = files if is_wanted else ExportFiles(onnx_file)
    if taken := next(filter(Path.is_dir, files.paths), None):
        raise DinoExtendError(f"{taken} is a folder. Give the output another name.")
    return files


def _export(spec: Spec, checkpoint: Checkpoint, samples: Samples, files: ExportFiles) -> ExportResult:
    settings, detector = spec.export, with_nms_in_outputs(_detector(checkpoint, spec, files))
    trained = tasks.preprocessing(checkpoint, spec, "export")
    if settings.end_to_end and trained.resample not in RADII:
        raise DinoExtendError(
            f"{checkpoint.path} resizes with Pillow's filter {trained.resample}, and an export has only the bilinear "
            "and bicubic ones. Export it without --end-to-end, and resize the images in your program."
        )
    quantised = _quantised_classes(checkpoint, samples) if settings.int8 else []
    if not samples.paths:
        notice("There are no images, so the export is checked on generated ones. Give real ones with --images.")
    choice = SizeChoice(settings, trained, samples.usual_size() or checkpoint.metadata.image_size, bool(samples.paths))
    is_fixed = not settings.end_to_end or bool(choice.keys or trained.stretch_to)
    origin, sizes = _size_origin(spec, checkpoint, trained, choice), choice.candidates()
    for size in sizes:
        own = replace(trained, stretch_to=size) if is_fixed else trained
        metadata = describe(detector, own, checkpoint.fingerprint, fp16=settings.fp16, end_to_end=settings.end_to_end)
        metadata = replace(metadata, thresholds=checkpoint.metadata.thresholds)
        model, checks = checked_graph(Export(detector, metadata, trained, size, samples, spec, quantised))
        if size == sizes[-1] or choice.is_as_good(size, checks.against_predict):
            break
    if is_fixed:
        choice.judge(size, checks.against_predict)
    if metadata.added_background:
        why = "DeepStream discards class 0" if files.nvinfer else "this form keeps class 0 for the background"
        notice(
            f"Class 0 is {detector.classes[0]}, and {why}. The export has a leading {BACKGROUND} column, so its class "
            "ids are one above the checkpoint's."
        )
    texts = sidecar_texts(files, metadata, size, spec)
    if files.engine.exists():
        warn(f"{files.engine} was built from an earlier export, and DeepStream would use it. Build it again.")
    write_together({files.onnx: model.SerializeToString()} | {path: text.encode() for path, text in texts.items()})
    reason = origin if choice.keys or size == choice.seen else f"TAO's default, {origin}"
    return ExportResult(files, metadata.classes, own.stretch_to, checks, reason, checkpoint.metadata.failures, metadata)


def _quantised_classes(checkpoint: Checkpoint, samples: Samples) -> list[int]:
    accurate = (config for config in checkpoint.metadata.add_ons if isinstance(config.head, AccurateConfig))
    if not (class_ids := [class_id for config in accurate for class_id in config.columns]):
        raise DinoExtendError(
            f"--int8 quantises the encoders of an accurate add-on, and {checkpoint.path} has none. Leave it out."
        )
    if not samples.paths:
        raise DinoExtendError("INT8 is checked on real images. Give some that show the new classes with --images.")
    return class_ids


def _size_origin(spec: Spec, checkpoint: Checkpoint, trained: Preprocessing, choice: SizeChoice) -> str:
    stored = stored_size(checkpoint)
    if choice.keys:
        return f"set by {' and '.join(choice.keys)}"
    if stored is None and not spec_sets_size(spec):
        warn(f"{checkpoint.path} stores no input size, so TAO's default is a guess. {GUESS_ADVICE}")
        return f"from a guess: {trained.size_text}"
    tasks.mention_size(checkpoint, spec, "export", trained)
    origin = "the checkpoint's" if stored and stored.size_text == trained.size_text else "the spec's"
    return f"from {origin} size: {trained.size_text}"


def _detector(checkpoint: Checkpoint, spec: Spec, files: ExportFiles) -> Detector:
    for contradiction in contradictions(checkpoint, spec.model):
        notice(contradiction)
    first, *others = names = checkpoint.metadata.classes
    if None in names:
        warn(f"{checkpoint.path} lacks class names, so the labels show class ids. Give the names with --classes.")
    if first is None and checkpoint.layout.background_first and not spec.export.end_to_end:
        discarded = " DeepStream discards that class." if files.nvinfer else ""
        notice(f"Class 0 has no name, so it is taken to be {BACKGROUND}, as in TAO.{discarded}")
        checkpoint = with_names(checkpoint, [BACKGROUND, *others])
    detector = build_detector(checkpoint, spec.model)
    if untrained := [detector.classes[class_id] for class_id in checkpoint.metadata.untrained_rows]:
        warn(f"{checkpoint.path} has not been trained for {short_list(untrained)} yet.")
    return detector
