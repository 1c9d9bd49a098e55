"""The files beside an ONNX file: its labels, DeepStream's config and the command that builds an engine."""

import re
import shlex
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import fmean

from dino_extend.core.classes import short_list
from dino_extend.core.display import notice
from dino_extend.deploy import parser_library
from dino_extend.deploy.engine import workspace_size
from dino_extend.deploy.metadata import INPUT, ExportMetadata
from dino_extend.spec import Spec
from dino_extend.spec.tasks import ExportSpec, InferenceSpec

NO_WORKSPACE_LIMIT = 2**20  # in MiB, since to nvinfer 0 means its default


@dataclass(frozen=True)
class ExportFiles:
    """Named after the model, so that exports can share a folder, and the checkpoint's labels.txt is safe."""

    onnx: Path
    labels: Path | None = None  # this and the rest are for DeepStream, and are all None or all set
    classmap: Path | None = None
    nvinfer: Path | None = None
    trtexec: Path | None = None

    @staticmethod
    def beside(onnx: Path) -> "ExportFiles":
        endings = ("labels.txt", "classmap.txt", "nvinfer.txt", "trtexec.sh")
        return ExportFiles(onnx, *(onnx.with_name(f"{onnx.stem}.{ending}") for ending in endings))

    @property
    def paths(self) -> list[Path]:
        return list(filter(None, astuple(self)))

    @property
    def engine(self) -> Path:
        """Where the `trtexec` command writes, and the config looks."""
        return self.onnx.with_suffix(".engine")


def onnx_name(checkpoint: Path, settings: ExportSpec) -> str:
    """The default. It differs for each form, so that one does not replace another."""
    forms = [f"_{form}" for form in ("end_to_end", "plugin", "fp16") if getattr(settings, form)]
    return f"{checkpoint.stem}{''.join(forms)}.onnx"


def sidecar_texts(files: ExportFiles, metadata: ExportMetadata, size: tuple[int, int], spec: Spec) -> dict[Path, str]:
    """The contents of all files but the ONNX one. `size` is the input's width and height."""
    if files.labels is None:
        return {}
    texts = (
        _deepstream_labels(metadata.classes),
        metadata.classes[1:],
        _nvinfer(files, files.labels, metadata, size, spec),
        _trtexec(files, metadata, size, spec),
    )
    return {path: "".join(f"{line}\n" for line in text) for path, text in zip(files.paths[1:], texts, strict=True)}


def _deepstream_labels(classes: tuple[str, ...]) -> list[str]:
    if split := [name for name in classes if ";" in name]:
        notice(f"DeepStream cuts a label at a semicolon, so its labels file has commas in {short_list(split)}.")
    return [name.replace(";", ",") for name in classes]


def _nvinfer(
    files: ExportFiles, labels: Path, metadata: ExportMetadata, size: tuple[int, int], spec: Spec
) -> list[str]:
    _, batch, largest_batch = _batch_sizes(spec)
    workspace = workspace_size(spec.gen_trt_engine.tensorrt, (largest_batch, size[1], size[0]))
    return [
        "# For DeepStream's nvinfer. Paths start from this file's folder. Build the engine with the trtexec script.",
        "[property]",
        "gie-unique-id=1",
        f"onnx-file={_key_file_text(files.onnx.name)}",
        f"model-engine-file={_key_file_text(files.engine.name)}",
        f"labelfile-path={_key_file_text(labels.name)}",
        f"batch-size={batch}",
        "# For an engine that nvinfer builds, if it finds none for that batch. The workspace must grow with the batch.",
        f"workspace-size={workspace or NO_WORKSPACE_LIMIT}",
        *_precision(metadata.fp16),
        "network-type=0",
        f"infer-dims=3;{size[1]};{size[0]}",
        "model-color-format=0",
        f"offsets={';'.join(f'{255 * mean:.6g}' for mean in metadata.preprocessing.mean)}",
        f"net-scale-factor={1 / (255 * _single_std(metadata.preprocessing.std)):.10g}",
        "# Stretch, bilinearly. The model has no mask, so it would take padding for part of the image.",
        "maintain-aspect-ratio=0",
        "scaling-filter=1",
        f"num-detected-classes={len(metadata.classes)}",
        "output-blob-names=pred_boxes;pred_logits",
        f"parse-bbox-func-name={parser_library.FUNCTION}",
        *(f"# {line}" for line in parser_library.advice_for(len(metadata.classes)).splitlines()),
        f"custom-lib-path={parser_library.TAO_LIBRARY_PATH}",
        "# No clustering: the graph has already applied NMS to the classes that need it.",
        "cluster-mode=4",
        "",
        "[class-attrs-all]",
        f"pre-cluster-threshold={spec.inference.conf_threshold:g}",
        f"topk={parser_library.MAX_DETECTIONS}",
        *_class_thresholds(metadata, spec.inference),
    ]


def _class_thresholds(metadata: ExportMetadata, settings: InferenceSpec) -> list[str]:
    """A class's group takes its other keys from class-attrs-all."""
    if "suggested_thresholds" in settings.model_fields_set and not settings.suggested_thresholds:
        return []
    stored = ((column, name) for column, name in enumerate(metadata.classes) if name in metadata.thresholds)
    groups = (
        ("", f"# {name!r}", f"[class-attrs-{column}]", f"pre-cluster-threshold={metadata.thresholds[name]:g}")
        for column, name in stored
    )
    return [line for group in groups for line in group]


def _precision(fp16: bool) -> list[str]:
    if not fp16:
        return ["# 0 is FP32, and 2 is FP16 in any layer that TensorRT chooses.", "network-mode=0"]
    return [
        "# The graph says which layers are FP16. With network-mode=2, any layer could be.",
        "# DeepStream before 9.1 may not know strongly-typed: there, build the engine with the trtexec script.",
        "strongly-typed=1",
        "network-mode=0",
    ]


def _single_std(stds: tuple[float, ...]) -> float:
    mean = fmean(stds)
    if len(set(stds)) > 1:
        error = max(abs(std / mean - 1) for std in stds)
        notice(
            f"nvinfer has one scale for all colours, so its config divides by {mean:.3g} where training used "
            f"{', '.join(f'{each:g}' for each in stds)}: up to {error:.1%} off. "
            "`dino-extend verify --deepstream-config` measures what that costs."
        )
    return mean


def _key_file_text(name: str) -> str:
    """As a value in a GLib key file, where only backslashes and a leading space are special."""
    return re.sub("^ ", r"\\s", name.replace("\\", "\\\\"))


def _trtexec(files: ExportFiles, metadata: ExportMetadata, size: tuple[int, int], spec: Spec) -> list[str]:
    words = ["trtexec", f"--onnx={files.onnx.name}", f"--saveEngine={files.engine.name}"]
    if spec.export.batch_size < 1:
        limits = zip(("min", "opt", "max"), _batch_sizes(spec), strict=True)
        words += [f"--{limit}Shapes={INPUT}:{batch}x3x{size[1]}x{size[0]}" for limit, batch in limits]
    if metadata.fp16:
        words.append("--stronglyTyped")  # the graph says which layers are half; --fp16 would let any layer be
    return [
        "#!/bin/sh",
        "# Builds the TensorRT engine. Run it on the GPU, and with the TensorRT version, that will use the engine.",
        'cd -- "$(dirname -- "$0")" || exit',
        f'{shlex.join(words)} "$@"',
    ]


def _batch_sizes(spec: Spec) -> tuple[int, int, int]:
    """Smallest, best and largest."""
    fixed = spec.export.batch_size
    return (fixed, fixed, fixed) if fixed > 0 else spec.gen_trt_engine.batch_sizes
