"""`dino-extend inference`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from PIL import ImageColor

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.checkpoint.store import ClassesSource
from dino_extend.core.classes import find_class, is_background, quoted, read_class_names, short_list
from dino_extend.core.display import Displayed, Figure, Table, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import StatusLog
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.data.images import is_video, list_media
from dino_extend.data.video import Video
from dino_extend.deploy import tasks
from dino_extend.deploy.runtime import is_deployed
from dino_extend.evaluation import inference_files
from dino_extend.evaluation.inference_files import VideoFiles, Writer, output_stems
from dino_extend.evaluation.prediction import Prediction
from dino_extend.evaluation.report import first_files
from dino_extend.evaluation.runner import Runner, class_thresholds
from dino_extend.spec import Spec, SpecSource, load_spec
from dino_extend.spec.base import MODEL_FILE_SUFFIXES, is_hub_id
from dino_extend.spec.overrides import path_override, with_paths
from dino_extend.spec.tasks import SUGGESTED


@dataclass(frozen=True)
class InferenceResult(Displayed):
    folder: Path
    classes: list[str]
    threshold: float
    detections: dict[Path, Prediction] = field(repr=False)
    skipped: list[Path]
    _annotated: Sequence[Path] = field(default=(), repr=False)
    preprocessing: Preprocessing | None = None  # as the model saw the images
    videos: dict[Path, VideoFiles] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)  # of the classes that did not take `threshold`

    def _paragraphs(self) -> list[object]:
        counts = Counter(name for found in self.detections.values() for name in found.names)
        counts = sum((files.counts for files in self.videos.values()), counts)
        lowest = "its suggested threshold" if self.thresholds else f"{self.threshold:g}"
        lines = [f"Images: {len(self.detections)}"] if self.detections else []
        lines += [f"Video: {files.annotated} ({files.frames} frames)" for files in self.videos.values()]
        lines[-1] += f" ({len(self.skipped)} more could not be read)" if self.skipped else ""
        lines += [f"Input size: {self.preprocessing.size_text}"] if self.preprocessing else []
        table = Table(["Class", "Detections"], counts.most_common()).shortened("detections.json has every class.")
        return [
            table if counts else f"Nothing scored {lowest} or more. Try a lower threshold.",
            "\n".join([*lines, f"Output: {self.folder}"]),
        ]

    def _figures(self) -> list[Figure]:
        return first_files(self._annotated)


@working("Detecting")
def inference(
    spec: SpecSource | None = None,
    overrides: str | Path | Sequence[str | Path] = (),
    *,
    checkpoint: str | Path | None = None,
    images: str | Path | Sequence[str | Path] | None = None,
    add_ons: AddOnsSource = (),
    only_classes: str | Sequence[str] = (),
    output: str | Path | None = None,
    threshold: float | Literal["suggested"] | None = None,
    classes: ClassesSource | None = None,
    backbone: str | Path | None = None,
    stride: int | None = None,
    nms_iou: float | None = None,
    tile_size: int | str | tuple[int, int] | None = None,
    tile_overlap: float | None = None,
    half: bool | None = None,
) -> InferenceResult:
    """Detect objects in images and videos, and write annotated copies, labels and `detections.json`.

    As on the command line, `inference("model.pth", "a.jpg")` needs no spec.

    Args:
        spec: A YAML file, a mapping or a loaded spec; or the `checkpoint`.
        overrides: `key=value` changes, as on the command line; or after a checkpoint, the `images`.
        checkpoint: A checkpoint, an ONNX file or an engine. Replaces `inference.checkpoint`.
        add_ons: Add-on files for the checkpoint. Replaces `inference.add_ons`.
        only_classes: Keep only the detections of these classes. Replaces `inference.only_classes`.
        images: Images, videos, folders, patterns and lists. Replaces `dataset.infer_data_sources.image_dir`.
        output: The folder to write to. Replaces `<results_dir>/inference`.
        threshold: The lowest score kept, from 0 to 1, or "suggested" for those that training stored for each class.
        classes: The checkpoint's class names from class id 0: a file, a list, a comma list or a preset.
        backbone: For a checkpoint with a backbone of your own, its factory or Keras file.
        stride: Run on one frame in so many of a video. This and the next four replace the keys of `inference`.
        nms_iou: Drop a box that overlaps a better one of its class by more than this IoU.
        tile_size: For small objects, also run on tiles of this side, or (width, height), in the image's pixels.
        tile_overlap: The least share of a side that neighbouring tiles have in common.
        half: Compute in half precision.

    Returns:
        `.detections` by image, as `predict` returns them; `.videos`, each with its `.annotated` copy and its
        `.detections_file`; `.classes`; the unreadable files as `.skipped`; and `.folder`.
    """
    arguments = [str(each) for each in ([overrides] if isinstance(overrides, str | Path) else overrides)]
    if checkpoint is None and isinstance(spec, str | Path) and _is_model(Path(spec)):
        spec, checkpoint = None, spec
        if images is None:
            images, arguments = arguments, []
    # As overrides, the arguments are checked as the keys are, and can fill a `???`.
    paths = {"inference.checkpoint": checkpoint, "inference.results_dir": output}
    given = [path_override(key, path) for key, path in paths.items() if path is not None]
    settings: dict[str, Any] = {"stride": stride, "nms_iou": nms_iou, "tile_overlap": tile_overlap, "half": half}
    settings["tile_size"] = ",".join(map(str, tile_size)) if isinstance(tile_size, tuple | list) else tile_size
    if threshold is not None:
        settings["suggested_thresholds"] = threshold == SUGGESTED
        settings["conf_threshold"] = None if threshold == SUGGESTED else threshold
    others = {f"inference.{key}": value for key, value in settings.items()} | {"model.old_backbone": backbone}
    given += [f"{key}='{value}'" for key, value in others.items() if value is not None]
    given = with_paths(given, "inference.add_ons", as_paths(add_ons))
    if only_classes:
        given.append(
            f"inference.only_classes=[{quoted([only_classes] if isinstance(only_classes, str) else only_classes)}]"
        )
    if images is not None:
        given.append("dataset.infer_data_sources.image_dir=[]")
    spec = load_spec({} if spec is None else spec, [*arguments, *given], task="inference")
    folder, path = spec.task_dir("inference"), tasks.checkpoint_path(spec, "inference")
    inputs = inference_files.find_inputs(_inputs(spec, images), folder)
    inference_files.refuse_foreign_files(folder)
    with StatusLog(folder):
        opened = tasks.open_any(path, spec, "inference", classes)
        opened = _with_classmap(opened, spec) if classes is None else opened
        if None in opened.metadata.classes:
            notice(f"{path} lacks class names, so its classes are shown by id. Give the names with --classes.")
        return _annotate(spec, opened, inputs)


def _is_model(path: Path) -> bool:
    """As against a spec."""
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return False
    return (
        path.suffix.lower() in MODEL_FILE_SUFFIXES or is_deployed(path) or path.expanduser().is_dir() or is_hub_id(path)
    )


def _inputs(spec: Spec, images: str | Path | Sequence[str | Path] | None) -> list[Path]:
    if isinstance(images, str | Path):
        images = [images]
    inputs = spec.dataset.infer_data_sources.image_dir if images is None else images
    if not inputs:
        raise DinoExtendError("There are no images to run on. Name some, or set dataset.infer_data_sources.image_dir.")
    paths = [Path(os.path.abspath(os.path.expanduser(path))) for path in inputs]  # noqa: PTH100, PTH111 (keeps links)
    return [file for path in paths for file in ([path] if path.is_dir() else list_media(path))]


def _with_classmap(checkpoint: tasks.Opened, spec: Spec) -> tasks.Opened:
    """TAO's classmap starts at class id 1. It names only the classes that have no name yet."""
    classmap, known = spec.dataset.infer_data_sources.classmap, checkpoint.metadata.classes
    if classmap is None:
        return checkpoint
    listed = read_class_names(classmap)
    names = listed if is_background(listed[0]) else ["BG", *listed]
    if any(own and find_class(names, own) != class_id for class_id, own in enumerate(known[: len(names)]) if class_id):
        notice(f"{classmap} disagrees with the class names of {checkpoint.path}, and the checkpoint's are used.")
        return checkpoint
    if len(names) > len(known) and None in known:
        raise DinoExtendError(
            f"{classmap} names ids 1 to {len(names) - 1}, but the last id of {checkpoint.path} is {len(known) - 1}. "
            "A classmap starts at class id 1. For names that start at 0, use --classes or model.classes."
        )
    return tasks.renamed(checkpoint, [own or name for own, name in zip_longest(known, names[: len(known)])])


def _colors(color_map: dict[str, str], classes: list[str]) -> dict[int, str]:
    for name, color in color_map.items():
        try:
            ImageColor.getrgb(color)
        except ValueError as error:
            raise DinoExtendError(
                f"inference.color_map gives {name} the colour {color!r}. Use a name such as red, or '#ff0000'."
            ) from error
    if unknown := [name for name in color_map if find_class(classes, name) is None]:
        notice(f"inference.color_map has classes that the model lacks: {short_list(unknown)}.")
    return {class_id: color for name, color in color_map.items() if (class_id := find_class(classes, name)) is not None}


def _annotate(spec: Spec, checkpoint: tasks.Opened, inputs: list[Path]) -> InferenceResult:
    model, settings = tasks.ready_model(checkpoint, spec, "inference"), spec.inference
    folder, classes, threshold = spec.task_dir("inference"), model.classes, settings.conf_threshold
    suggested = {}
    if settings.suggested_thresholds:
        suggested = tasks.suggested_thresholds(checkpoint.metadata.thresholds, classes, checkpoint.path)
    preprocessing = tasks.preprocessing(checkpoint, spec, "inference")
    tasks.mention_size(checkpoint, spec, "inference", preprocessing)
    options = tasks.predict_options(spec, "inference", model)
    runner = Runner(
        model, preprocessing, class_thresholds(classes, suggested, threshold, settings.only_classes), options
    )
    style = {"colors": _colors(settings.color_map, classes), "outline_width": settings.outline_width}
    writer = Writer(folder, classes, style)
    detections, entries = _annotate_images(runner, writer, [path for path in inputs if not is_video(path)])
    videos = _annotate_videos(runner, writer, list(filter(is_video, inputs)), settings.stride)
    if not detections and not videos:
        kind = "videos" if all(map(is_video, inputs)) else "images"
        raise DinoExtendError(f"None of the {kind} could be read. The warnings above give the reason for each.")
    skipped = [path for path in inputs if path not in detections and path not in videos]
    writer.write_index({"threshold": threshold, "thresholds": suggested}, entries, videos, skipped)
    copies = [folder / entry["annotated"] for entry in entries]
    return InferenceResult(folder, classes, threshold, detections, skipped, copies, preprocessing, videos, suggested)


def _annotate_images(
    runner: Runner, writer: Writer, images: list[Path]
) -> tuple[dict[Path, Prediction], list[dict[str, Any]]]:
    detections, entries = {}, []
    for image, stem, found in zip(images, output_stems(images), runner.on_images(images, "Detecting"), strict=True):
        if isinstance(found, DinoExtendError):
            warn(f"Skipped. {found}")
            continue
        detections[image], entry = found, writer.write(image, stem, found)
        entry["input_width"], entry["input_height"] = runner.preprocessing.input_size(*found.size)
        entries.append(entry)
    return detections, entries


def _annotate_videos(runner: Runner, writer: Writer, paths: list[Path], stride: int) -> dict[Path, VideoFiles]:
    videos = {}
    for path, stem in zip(paths, output_stems(paths), strict=True):
        try:
            video = Video(path)
        except DinoExtendError as error:
            warn(f"Skipped. {error}")
        else:
            videos[path] = writer.write_video(stem, runner.on_video(video, stride), video.rate / stride)
    return videos
