"""`dino-extend export`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.checkpoint.detector import build_detector, contradictions
from dino_extend.checkpoint.store import Checkpoint, ClassesSource
from dino_extend.checkpoint.stored_size import stored_size
from dino_extend.checkpoint.surgery import with_names
from dino_extend.core.classes import short_list
from dino_extend.core.display import Displayed, Table, notice, warn
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.files import StatusLog, write_together
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.deploy import tasks
from dino_extend.deploy.checked_export import Checks, checked_graph
from dino_extend.deploy.graph import OPSETS
from dino_extend.deploy.metadata import BACKGROUND, TAO_SIZE, Size, choose_input_size, describe
from dino_extend.deploy.parser_library import advice_for
from dino_extend.deploy.samples import Samples, find_samples
from dino_extend.deploy.sidecar_files import ExportFiles, onnx_name, sidecar_texts
from dino_extend.models import Detector
from dino_extend.prepare.input_size import GUESS_ADVICE, spec_sets_size
from dino_extend.spec import Spec, SpecSource, load_spec
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.overrides import path_override, with_paths
from dino_extend.spec.tasks import ExportSpec

_FILE_TITLES = ("Model", "DeepStream's labels", "TAO's classmap", "nvinfer config", "Engine command")


@dataclass(frozen=True)
class ExportResult(Displayed):
    files: ExportFiles
    classes: tuple[str, ...]  # the columns of `pred_logits`
    input_size: tuple[int, int]  # width, height
    checks: Checks
    size_reason: str = ""  # why the input has that size
    failures: tuple[str, ...] = ()  # what training's verdict found wrong with the model

    @property
    def onnx_file(self) -> Path:
        return self.files.onnx

    def _paragraphs(self) -> list[object]:
        width, height = self.input_size
        table = Table(["File", "Path"], list(zip(_FILE_TITLES, astuple(self.files), strict=True)))
        reason = f" ({self.size_reason})" if self.size_reason else ""
        summary = f"Input: {width} x {height}{reason}\nClasses: {short_list(self.classes)}\n{self.checks}"
        return [
            summary,
            table,
            advice_for(len(self.classes)),
            *(f"Training's verdict: {each}" for each in self.failures),
        ]


@working("Exporting")
def export(
    spec: SpecSource | None = None,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | Path | None = None,
    add_ons: AddOnsSource = (),
    output: str | Path | None = None,
    images: str | Path | None = None,
    plugin: bool | None = None,
    fp16: bool | None = None,
    classes: ClassesSource | None = None,
) -> ExportResult:
    """Write an ONNX file that is checked against PyTorch, and what TensorRT and DeepStream need beside it.

    Args:
        spec: A YAML file, a mapping or a loaded spec. Not needed with `checkpoint`.
        overrides: `key=value` changes, as on the command line.
        checkpoint: Replaces `export.checkpoint`.
        add_ons: Add-on files for the checkpoint. Replaces `export.add_ons`.
        output: The ONNX file. Replaces `export.onnx_file`. With no spec, the default is beside the checkpoint.
        images: A folder of images to check on, in place of the spec's.
        plugin: Replaces `export.plugin`: use TensorRT's deformable-attention plugin.
        fp16: Replaces `export.fp16`.
        classes: The checkpoint's class names from class id 0: a file, a list, a comma list or a preset.

    Returns:
        `.onnx_file`, all `.files`, the columns' `.classes`, `.input_size` as (width, height), and the `.checks`.

    Raises:
        DinoExtendError: Among other causes, if the outputs of the graph and the checkpoint differ. Then no file is
            written or replaced.
    """
    for module in ("onnx", "onnxruntime"):
        require(module)
    paths, switches = {"checkpoint": checkpoint, "onnx_file": output}, {"plugin": plugin, "fp16": fp16}
    given = [path_override(f"export.{key}", path) for key, path in paths.items() if path is not None]
    given += [f"export.{key}={value}" for key, value in switches.items() if value is not None]
    overrides = with_paths(overrides, "export.add_ons", as_paths(add_ons))
    loaded = load_spec({} if spec is None else spec, [*overrides, *given], task="export")
    loaded = loaded.model_copy(update={"export": _usable(loaded.export)})
    path = tasks.checkpoint_path(loaded, "export")
    has_folder = spec is not None or loaded.export.results_dir or "results_dir" in loaded.model_fields_set
    folder = loaded.task_dir("export") if has_folder else Path.cwd() if is_hub_id(path) else path.parent
    files = _files(loaded.export, path, folder)
    name_files = [Path(each) for each in (classes, loaded.model.classes) if isinstance(each, str | Path)]
    name_files += filter(None, [loaded.dataset.infer_data_sources.classmap])
    tasks.protect_inputs(astuple(files), loaded, path, *(each for each in name_files if each.suffix == ".txt"))
    with StatusLog(folder) if has_folder else nullcontext():
        opened = tasks.open_named(path, loaded, loaded.export.add_ons, classes)
        samples, opened = find_samples(loaded, opened, None if images is None else Path(images).expanduser())
        return _export(loaded, opened, samples, files)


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
    if settings.opset_version < OPSETS[0]:
        notice(
            f"export.opset_version {settings.opset_version} is raised to {OPSETS[0]}, the first with "
            "LayerNormalization. Without that node, FP16 engines lose accuracy."
        )
    if not settings.on_cpu and not settings.plugin:
        notice("export.on_cpu does not choose the form here. For TensorRT's plugin node, add --plugin.")
    return settings.model_copy(update={"opset_version": max(settings.opset_version, OPSETS[0])})


def _files(settings: ExportSpec, checkpoint: Path, folder: Path) -> ExportFiles:
    path = settings.onnx_file or folder / onnx_name(checkpoint, settings)
    if path.suffix.lower() != ".onnx":
        raise DinoExtendError(f"The output {path} must be a file whose name ends in .onnx. Nothing is encrypted.")
    files = ExportFiles.beside(path)
    if taken := next((each for each in astuple(files) if each.is_dir()), None):
        raise DinoExtendError(f"{taken} is a folder. Give the output another name.")
    return files


def _export(spec: Spec, checkpoint: Checkpoint, samples: Samples, files: ExportFiles) -> ExportResult:
    detector = _detector(checkpoint, spec)
    trained = tasks.preprocessing(checkpoint, spec, "export")
    size, reason = _input_size(spec, checkpoint, trained, samples.usual_size())
    metadata = describe(detector, replace(trained, stretch_to=size), checkpoint.fingerprint, fp16=spec.export.fp16)
    metadata = replace(metadata, thresholds=checkpoint.metadata.thresholds)
    if metadata.added_background:
        notice(
            f"Class 0 is {detector.classes[0]}, and DeepStream discards class 0. The export has a leading {BACKGROUND} "
            "column, so its class ids are one above the checkpoint's."
        )
    model, checks = checked_graph(detector, metadata, size, samples, spec)
    texts = sidecar_texts(files, metadata, size, spec)
    if files.engine.exists():
        warn(f"{files.engine} was built from an earlier export, and DeepStream would use it. Build it again.")
    write_together({files.onnx: model.SerializeToString()} | {path: text.encode() for path, text in texts.items()})
    return ExportResult(files, metadata.classes, size, checks, reason, checkpoint.metadata.failures)


def _input_size(spec: Spec, checkpoint: Checkpoint, trained: Preprocessing, image: Size | None) -> tuple[Size, str]:
    """The size, and the reason for it."""
    settings, stored = spec.export, stored_size(checkpoint)
    size = choose_input_size(settings, trained, image)
    if keys := [f"export.{key}" for key in ("input_width", "input_height") if getattr(settings, key)]:
        return size, f"set by {' and '.join(keys)}"
    if stored is None and not spec_sets_size(spec):
        warn(f"{checkpoint.path} stores no input size, so TAO's default is a guess. {GUESS_ADVICE}")
        return size, "TAO's default, a guess"
    tasks.mention_size(checkpoint, spec, "export", trained)
    origin = "the checkpoint's" if stored and stored.size_text == trained.size_text else "the spec's"
    verb = "from" if size == trained.input_size(*(image or TAO_SIZE)) else "TAO's default for"
    return size, f"{verb} {origin} size: {trained.size_text}"


def _detector(checkpoint: Checkpoint, spec: Spec) -> Detector:
    for contradiction in contradictions(checkpoint, spec.model):
        notice(contradiction)
    first, *others = names = checkpoint.metadata.classes
    if None in names:
        warn(f"{checkpoint.path} lacks class names, so the labels show class ids. Give the names with --classes.")
    if first is None and checkpoint.layout.background_first:
        notice(f"Class 0 has no name, so it is taken to be {BACKGROUND}, as in TAO. DeepStream discards that class.")
        checkpoint = with_names(checkpoint, [BACKGROUND, *others])
    detector = build_detector(checkpoint, spec.model)
    if untrained := [detector.classes[class_id] for class_id in checkpoint.metadata.untrained_rows]:
        warn(f"{checkpoint.path} has not been trained for {short_list(untrained)} yet.")
    return detector
