"""`dino-extend inference`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from PIL import ImageColor

from dino_extend.checkpoint.store import ClassesSource
from dino_extend.core.classes import find_class, is_background, read_class_names, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import Displayed, Figure, Table, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import StatusLog
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy import tasks
from dino_extend.evaluation import inference_files
from dino_extend.evaluation.predict import predict_each
from dino_extend.evaluation.report import first_files
from dino_extend.spec import Spec, SpecSource, load_spec
from dino_extend.spec.overrides import path_override


@dataclass(frozen=True)
class InferenceResult(Displayed):
    folder: Path
    classes: list[str]
    threshold: float
    detections: dict[Path, Detections] = field(repr=False)
    skipped: list[Path]
    _annotated: Sequence[Path] = field(default=(), repr=False)
    preprocessing: Preprocessing | None = None  # as the model saw the images

    def _paragraphs(self) -> list[object]:
        counts = Counter(self.classes[class_id] for found in self.detections.values() for class_id in found.labels)
        table = Table(["Class", "Detections"], counts.most_common())
        skipped = f" ({len(self.skipped)} more could not be read)" if self.skipped else ""
        size = f"Input size: {self.preprocessing.size_text}\n" if self.preprocessing else ""
        return [
            table if counts else f"Nothing scored {self.threshold:g} or more. Try a lower threshold.",
            f"Images: {len(self.detections)}{skipped}\n{size}Output: {self.folder}",
        ]

    def _figures(self) -> list[Figure]:
        return first_files(self._annotated)


def inference(
    spec: SpecSource | None = None,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | Path | None = None,
    images: str | Path | Sequence[str | Path] | None = None,
    output: str | Path | None = None,
    threshold: float | None = None,
    classes: ClassesSource | None = None,
    backbone: str | Path | None = None,
) -> InferenceResult:
    """Detect objects in images, and write annotated copies, KITTI labels and `detections.json`.

    Args:
        spec: A YAML file, a mapping or a loaded spec. Not needed with `checkpoint` and `images`.
        overrides: `key=value` changes, as on the command line.
        checkpoint: A checkpoint, an ONNX file or an engine. Replaces `inference.checkpoint`.
        images: Images and folders of them. Replaces `dataset.infer_data_sources.image_dir`.
        output: The folder to write to. Replaces `<results_dir>/inference`.
        threshold: The lowest score kept, from 0 to 1. Replaces `inference.conf_threshold`.
        classes: The checkpoint's class names from class id 0: a file, a list, a comma list or a preset.
        backbone: For a checkpoint with a backbone of your own, its factory or Keras file.

    Returns:
        `.detections` by image (each with `.boxes`, `.scores` and `.labels`), `.classes`, the unreadable
        images as `.skipped`, and `.folder`.
    """
    # As overrides, the arguments are checked as the keys are, and can fill a `???`.
    paths = {"inference.checkpoint": checkpoint, "inference.results_dir": output}
    given = [path_override(key, path) for key, path in paths.items() if path is not None]
    others = {"inference.conf_threshold": threshold, "model.old_backbone": backbone}
    given += [f"{key}='{value}'" for key, value in others.items() if value is not None]
    if images is not None:
        given.append("dataset.infer_data_sources.image_dir=[]")
    overrides = [overrides] if isinstance(overrides, str) else overrides
    spec = load_spec({} if spec is None else spec, [*overrides, *given], task="inference")
    folder, path = spec.task_dir("inference"), tasks.checkpoint_path(spec, "inference")
    image_paths = inference_files.find_images(_inputs(spec, images), folder)
    inference_files.refuse_foreign_files(folder)
    with StatusLog(folder):
        opened = tasks.open_any(path, spec, "inference", classes)
        opened = _with_classmap(opened, spec) if classes is None else opened
        if None in opened.metadata.classes:
            notice(f"{path} lacks class names, so its classes are shown by id. Give the names with --classes.")
        return _annotate(spec, opened, image_paths)


def _inputs(spec: Spec, images: str | Path | Sequence[str | Path] | None) -> list[Path]:
    if isinstance(images, str | Path):
        images = [images]
    inputs = spec.dataset.infer_data_sources.image_dir if images is None else images
    if not inputs:
        raise DinoExtendError("There are no images to run on. Name some, or set dataset.infer_data_sources.image_dir.")
    return [Path(os.path.abspath(os.path.expanduser(path))) for path in inputs]  # noqa: PTH100, PTH111 (keeps links)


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


def _annotate(spec: Spec, checkpoint: tasks.Opened, images: list[Path]) -> InferenceResult:
    model, settings = tasks.ready_model(checkpoint, spec, "inference"), spec.inference
    folder, classes = spec.task_dir("inference"), model.classes
    writer = inference_files.Writer(folder, classes, _colors(settings.color_map, classes), settings.outline_width)
    preprocessing = tasks.preprocessing(checkpoint, spec, "inference")
    tasks.mention_size(checkpoint, spec, "inference", preprocessing)
    options = tasks.predict_options(spec, "inference", model)
    results = predict_each(model, images, preprocessing, progress="Detecting", **options)
    objects = [class_id for class_id, name in enumerate(classes) if not is_background(name)]
    detections, entries = {}, []
    for image, stem, result in zip(images, inference_files.output_stems(images), results, strict=True):
        if isinstance(result, DinoExtendError):
            warn(f"Skipped. {result}")
            continue
        detections[image] = result.above(settings.conf_threshold).of_classes(objects)
        entry = writer.write(image, stem, detections[image])
        entry["input_width"], entry["input_height"] = preprocessing.input_size(entry["width"], entry["height"])
        entries.append(entry)
    if not detections:
        raise DinoExtendError("None of the images could be read. The warnings above give the reason for each.")
    skipped = [image for image in images if image not in detections]
    writer.write_index(entries, skipped, settings.conf_threshold)
    copies = [folder / entry["annotated"] for entry in entries]
    return InferenceResult(folder, classes, settings.conf_threshold, detections, skipped, copies, preprocessing)
