"""`dino-extend verify`."""

from collections.abc import Sequence
from pathlib import Path

from dino_extend.deploy.nvinfer_reading import read_nvinfer
from dino_extend.deploy.runtime import is_deployed, open_model
from dino_extend.deploy.verification.gap import DEFAULT_TOLERANCE
from dino_extend.deploy.verification.run import VerifyResult, find_pictures, report_files, run_verification
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation import task
from dino_extend.results import StatusLog
from dino_extend.spec import SpecSource, load_spec


def verify(
    checkpoint: str | Path,
    model: str | Path,
    spec: SpecSource,
    overrides: Sequence[str] = (),
    *,
    deepstream_config: str | Path | None = None,
    tolerance: float | None = None,
    output: str | Path | None = None,
) -> VerifyResult:
    """Compare a deployed model with its checkpoint, and find the cause of any difference.

    Runs both on the data of `evaluate` (else on the pictures of `inference`), and writes `report.html` and
    `report.json` in `<results_dir>/verify/`.

    Args:
        checkpoint: The trained model.
        model: An ONNX file or a TensorRT engine, ours or TAO's.
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        deepstream_config: An nvinfer config. The model is then also run as that config would run it.
        tolerance: The points by which a class's AP may differ; 1 by default. A class with under 20 boxes gets
            more, in proportion. For each point, 5% of a class's detections may disagree. Both models see the
            pictures at the deployed size; that size itself may cost the checkpoint five times as much.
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
    task.protect_inputs(report_files(folder), spec, checkpoint, model, *([config.path] if config else []))
    with StatusLog(folder) as status:
        deployed = open_model(model, spec.evaluate.gpu_ids)
        source, images = find_pictures(spec, task.open_named(checkpoint, spec))
        result = run_verification(source, deployed, images, spec, folder, config=config, tolerance=tolerance)
        total = result.diagnosis.outcomes[-1].gap.total
        status.write(kpi={"test_mAP": total.found_ap, "agreement": total.agreement, "passed": result.ok})
    return result
