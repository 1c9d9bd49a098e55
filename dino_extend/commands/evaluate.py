"""`dino-extend evaluate`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.core.detections import Detections, coco_boxes
from dino_extend.core.display import Displayed, warn
from dino_extend.core.files import StatusLog, atomic_write, write_json
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import with_progress, working
from dino_extend.deploy import tasks
from dino_extend.evaluation.conditions import leak_note, leaks_json
from dino_extend.evaluation.metrics import Scores, score
from dino_extend.evaluation.predict import predict
from dino_extend.prepare.evaluation import LabelledImages, without_leaks
from dino_extend.spec import SpecSource, load_spec
from dino_extend.spec.overrides import with_paths

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EvaluateResult(Displayed):
    scores: Scores
    results_file: Path
    detections_file: Path
    preprocessing: Preprocessing | None = None  # as the model saw the images
    leak_note: str = ""  # on images that training saw too

    @property
    def mAP(self) -> float | None:
        return self.scores.mAP

    @property
    def mAP50(self) -> float | None:
        return self.scores.mAP50

    def _paragraphs(self) -> list[object]:
        size = f"Input size: {self.preprocessing.size_text}\n" if self.preprocessing else ""
        return [self.scores, self.leak_note, f"{size}Metrics: {self.results_file}\nDetections: {self.detections_file}"]


@working("Evaluating")
def evaluate(spec: SpecSource, overrides: Sequence[str] = (), *, add_ons: AddOnsSource = ()) -> EvaluateResult:
    """Measure the COCO AP of a checkpoint, an ONNX file or an engine, class by class.

    Runs `evaluate.checkpoint` (else `evaluate.trt_engine`, else the result of `train`) on `dataset.test_data_sources`
    (else the validation sources), and writes `results.json` and `detections.json` in `<results_dir>/evaluate/`.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        add_ons: Add-on files for the checkpoint. Replaces `evaluate.add_ons`.

    Returns:
        `.mAP` and `.mAP50` from 0 to 1, `.scores.per_class` by class id, and the two files' paths.
        A metric is None where there are no boxes to measure it with.
    """
    spec = load_spec(spec, with_paths(overrides, "evaluate.add_ons", as_paths(add_ons)), task="evaluate")
    folder, path = spec.task_dir("evaluate"), tasks.checkpoint_path(spec, "evaluate")
    results_file, detections_file = folder / "results.json", folder / "detections.json"
    tasks.protect_inputs([results_file, detections_file], spec, path)
    with StatusLog(folder) as status:
        opened, data = tasks.named_with_data(spec, tasks.open_any(path, spec, "evaluate"))
        data = without_leaks(data, spec)
        model, preprocessing = (
            tasks.ready_model(opened, spec, "evaluate"),
            tasks.preprocessing(opened, spec, "evaluate"),
        )
        tasks.mention_size(opened, spec, "evaluate", preprocessing)
        options = tasks.predict_options(spec, "evaluate", model)
        found = predict(model, data.images.paths(), preprocessing, progress="Evaluating", **options)
        for index, detections in enumerate(found):  # in place, as a second list would double the memory
            found[index] = detections.above(spec.evaluate.conf_threshold)
        scores = score(data.images, found, data.classes)
        _write_coco_results(detections_file, data, found, list(scores.listed()))
        heading = {"format_version": FORMAT_VERSION, "images": len(found), "input_size": preprocessing.size_json()}
        heading |= spec.evaluate.model_dump(include={"half", "nms_iou", "tile_size", "tile_overlap"})
        write_json(results_file, heading | leaks_json(data.leaked, data.measures_seen) | scores.to_json())
        status.write(kpi={"test_mAP": scores.mAP, "test_mAP50": scores.mAP50})
    return EvaluateResult(
        scores, results_file, detections_file, preprocessing, leak_note(data.leaked, data.measures_seen)
    )


def _write_coco_results(path: Path, data: LabelledImages, found: list[Detections], class_ids: list[int]) -> None:
    """In the data set's own ids, so a class that it does not list is left out. Only one image's are held as text."""
    if len(set(data.image_ids)) < len(data.image_ids):
        warn(
            "The sources share image ids, so detections.json cannot tell their images apart. The metrics are "
            "not affected. To pass that file to another tool, evaluate one source at a time."
        )
    category_ids = {class_id: data.category_ids[class_id] for class_id in class_ids if class_id in data.category_ids}
    with atomic_write(path) as file:
        file.write(b"[")
        separator = ""
        for image_id, each in zip(with_progress(data.image_ids, f"Writing {path.name}"), found, strict=True):
            columns = coco_boxes(each.boxes), each.scores.tolist(), each.labels.tolist()
            if results := [
                {"image_id": image_id, "category_id": category_ids[class_id], "bbox": box, "score": confidence}
                for box, confidence, class_id in zip(*columns, strict=True)
                if class_id in category_ids
            ]:
                file.write((separator + json.dumps(results, ensure_ascii=False, allow_nan=False)[1:-1]).encode())
                separator = ", "
        file.write(b"]\n")
