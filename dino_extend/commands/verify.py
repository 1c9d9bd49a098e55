"""`dino-extend verify` and `dino-extend gen_trt_engine`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from dino_extend.checkpoint.add_on_file import AddOnsSource
from dino_extend.core.display import Displayed, notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import StatusLog
from dino_extend.core.onnx_files import read_onnx
from dino_extend.core.progress import working
from dino_extend.deploy import tasks
from dino_extend.deploy.end_to_end import is_end_to_end
from dino_extend.deploy.engine import EngineRuntime, build_engine, record_path, require_tensorrt
from dino_extend.deploy.nvinfer import read_nvinfer
from dino_extend.deploy.onnx_runtime import OnnxRuntime
from dino_extend.deploy.runtime import DeployedModel, is_deployed, model_on, open_model
from dino_extend.deploy.sidecar_files import onnx_name
from dino_extend.deploy.verification.gap import DEFAULT_TOLERANCE
from dino_extend.deploy.verification.report import (
    VerifyResult,
    find_images,
    has_images,
    report_files,
    run_verification,
)
from dino_extend.spec import Spec, SpecSource, load_spec
from dino_extend.spec.base import is_hub_id
from dino_extend.spec.overrides import path_override
from dino_extend.toy.scenes import write_scenes

GENERATED_IMAGES = 8


@working("Verifying")
def verify(
    checkpoint: str | Path,
    model: str | Path,
    spec: SpecSource,
    overrides: Sequence[str] = (),
    *,
    add_ons: AddOnsSource = (),
    deepstream_config: str | Path | None = None,
    tolerance: float | None = None,
    output: str | Path | None = None,
) -> VerifyResult:
    """Compare a deployed model with its checkpoint, and find the cause of any difference.

    Runs both on the data of `evaluate` (else on the images of `inference`), and writes `report.html` and
    `report.json` in `<results_dir>/verify/`.

    Args:
        checkpoint: The trained model.
        model: An ONNX file or a TensorRT engine, ours or TAO's.
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        add_ons: Add-on files that the checkpoint was exported with. By default, `export.add_ons`.
        deepstream_config: An nvinfer config. The model is then also run as that config would run it.
        tolerance: The points by which a class's AP may differ; 1 by default. A class with under 20 boxes gets
            more, in proportion. For each point, 5% of a class's detections may disagree. Both models see the
            images at the deployed size; that size itself may cost the checkpoint five times as much.
        output: The folder to write to. Replaces `<results_dir>/verify`.

    Returns:
        `.ok`, `.report_file`, and `.causes`, each with `.kind`, `.factor`, `.problem` and `.fix`.
    """
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    if not 0 <= tolerance <= 100:
        raise DinoExtendError(f"tolerance is {tolerance}. Give the points by which AP may differ, from 0 to 100.")
    checkpoint, model = Path(checkpoint).expanduser(), Path(model).expanduser()
    if is_deployed(checkpoint):
        raise DinoExtendError(f"{checkpoint} is not a checkpoint. Give the checkpoint first, then the deployed model.")
    spec = load_spec(spec, overrides, task="verify")
    folder = spec.task_dir("verify") if output is None else Path(output).expanduser().absolute()
    config = None if deepstream_config is None else read_nvinfer(Path(deepstream_config).expanduser())
    tasks.protect_inputs(report_files(folder), spec, checkpoint, model, *([config.path] if config else []))
    with StatusLog(folder) as status:
        deployed = open_model(model, spec.evaluate.gpu_ids)
        if config and deployed.built_in_preprocessing:
            raise _not_for_tensorrt(model)
        source, images = find_images(spec, tasks.open_named(checkpoint, spec, add_ons or spec.export.add_ons))
        result = run_verification(source, deployed, images, spec, folder, config=config, tolerance=tolerance)
        total = result.diagnosis.outcomes[-1].gap.total
        status.write(kpi={"test_mAP": total.found_ap, "agreement": total.agreement, "passed": result.ok})
    return result


@dataclass(frozen=True)
class EngineResult(Displayed):
    engine_file: Path
    precision: str
    verification: VerifyResult

    @property
    def ok(self) -> bool:
        return self.verification.ok

    def _paragraphs(self) -> list[object]:
        warning = "" if self.ok else " It is kept for you to examine; do not deploy it as it is."
        return [self.verification, f"Engine: {self.engine_file} ({self.precision}).{warning}"]

    def __str__(self) -> str:
        return "\n".join(map(str, self._paragraphs()))


@working("Building the engine")
def gen_trt_engine(spec: SpecSource, overrides: Sequence[str] = ()) -> EngineResult:
    """Build a TensorRT engine from an ONNX file, and verify it. Needs the tensorrt package and a GPU.

    The engine is compared with the checkpoint that the file came from or, if none is known, with the file itself.
    The report goes to `<results_dir>/gen_trt_engine/`.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.

    Returns:
        `.ok`, `.engine_file`, and `.verification`, as `verify` returns it.
    """
    spec = load_spec(spec, overrides, task="gen_trt_engine")
    settings, folder = spec.gen_trt_engine, spec.task_dir("gen_trt_engine")
    if settings.tensorrt.data_type == "int8":
        raise DinoExtendError(
            "gen_trt_engine.tensorrt.data_type is int8, and dino-extend does not calibrate. Use fp16 or fp32, or "
            "build the engine with TAO or trtexec and check it with `dino-extend verify`."
        )
    require_tensorrt([settings.gpu_id])
    onnx_file = _onnx_file(spec)
    engine_file = settings.trt_engine or folder / f"{onnx_file.stem}.engine"
    _protect_inputs(spec, onnx_file, engine_file)
    with StatusLog(folder) as status:
        if is_end_to_end(graph := read_onnx(onnx_file), onnx_file):
            raise _not_for_tensorrt(onnx_file)
        if any(node.op_type == "DynamicQuantizeLinear" for node in graph.graph.node):
            raise DinoExtendError(f"{onnx_file} is quantised for ONNX Runtime. For TensorRT, export it without --int8.")
        runtime = OnnxRuntime(graph, onnx_file)
        onnx = model_on(runtime, onnx_file)
        with _with_images(spec, onnx) as spec:
            source, images = find_images(spec, _source(spec, onnx))  # bad data must not wait for the build
            notice(f"Building {engine_file}. That can take many minutes.")
            precision = build_engine(runtime, engine_file, settings)
            engine = model_on(EngineRuntime(engine_file, [settings.gpu_id]), engine_file)
            result = EngineResult(engine_file, precision, run_verification(source, engine, images, spec, folder))
        status.write(kpi={"passed": result.ok})
    return result


def _not_for_tensorrt(path: Path) -> DinoExtendError:
    return DinoExtendError(
        f"{path} is an end-to-end export, which is for ONNX Runtime. For TensorRT and DeepStream, export the model "
        "with --deepstream in place of --end-to-end."
    )


def _onnx_file(spec: Spec) -> Path:
    if path := spec.gen_trt_engine.onnx_file or spec.export.onnx_file:
        return path
    path = spec.task_dir("export") / onnx_name(spec.export.checkpoint or tasks.trained_checkpoint(spec), spec.export)
    if not path.is_file():
        raise DinoExtendError(f"gen_trt_engine.onnx_file is not set, and export has left no {path}. Set it.")
    notice(f"gen_trt_engine.onnx_file is not set, so {path} is used.")
    return path


def _checkpoints(spec: Spec) -> list[Path]:
    """Those that the ONNX file may have come from."""
    paths = (spec.export.checkpoint, spec.evaluate.checkpoint, tasks.trained_checkpoint(spec))
    return [path for path in paths if path and (path.exists() or is_hub_id(path)) and not is_deployed(path)]


def _protect_inputs(spec: Spec, onnx_file: Path, engine_file: Path) -> None:
    outputs = [engine_file, record_path(engine_file), *report_files(spec.task_dir("gen_trt_engine"))]
    tasks.protect_inputs(outputs, spec, onnx_file, *_checkpoints(spec))
    if engine_file.is_dir() or engine_file.suffix.lower() in (".onnx", ".pth"):
        raise DinoExtendError(f"gen_trt_engine.trt_engine is {engine_file}. Give a file name that ends in .engine.")
    if spec.gen_trt_engine.timing_cache in outputs:
        raise DinoExtendError("gen_trt_engine.timing_cache names a file that the build writes. Choose another.")


def _source(spec: Spec, onnx: DeployedModel) -> tasks.Opened:
    """The checkpoint with the weights that the file names. For TAO's file, which names none, `export.checkpoint`."""
    for path in _checkpoints(spec):
        if onnx.exported or path == spec.export.checkpoint:
            checkpoint = tasks.open_named(path, spec, spec.export.add_ons if path == spec.export.checkpoint else ())
            if onnx.exported is None or checkpoint.fingerprint == onnx.exported.fingerprint:
                return checkpoint
    notice(f"The checkpoint of {onnx.path} is not known, so the engine is compared with that file alone.")
    return tasks.with_known_names(onnx, spec)


@contextmanager
def _with_images(spec: Spec, model: DeployedModel) -> Iterator[Spec]:
    if has_images(spec):
        yield spec
        return
    notice("The spec has no images, so generated ones are used. For a real check, set dataset.test_data_sources.")
    with TemporaryDirectory() as name:
        images = write_scenes(Path(name), GENERATED_IMAGES, seed=0)["image_dir"]
        overrides = [path_override("dataset.infer_data_sources.image_dir", images)]
        if size := model.input_size:  # what stretching costs on such images means nothing
            overrides += [f"evaluate.input_width={size[0]}", f"evaluate.input_height={size[1]}"]
        yield load_spec(spec, overrides, task="gen_trt_engine")
