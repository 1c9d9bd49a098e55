"""A program written against the release. Each step runs once, when its result is first asked for."""

import csv
import json
from functools import cached_property

import torch

import dino_extend
from tests.compatibility.release import CLASSES, read_json

DISTILL = "train.retention.mode=distill"


class Program:
    def __init__(self, folder):
        """`folder` is a copy of the release's files."""
        self.folder, self.output = folder, folder / "output"
        self.spec, self.images = folder / "train.yaml", folder / "data/val/images"
        self.old, self.new, self.onnx = folder / "remap.pth", folder / "distill.pth", folder / "export/distill.onnx"
        self.overrides = [f"results_dir={self.output}", DISTILL]

    @cached_property
    def validated(self):
        return dino_extend.validate(spec=self.spec, overrides=self.overrides, write_fixed=self.output / "fixed")

    @cached_property
    def trained(self):
        """Squares are not validated, so that the report measures their agreement."""
        changes = ["train.num_epochs=1", "train.retention.write_labels=true", "dataset.ignore_classes=[square]"]
        return dino_extend.train(spec=self.spec, overrides=[*self.overrides, *changes])

    @cached_property
    def tuned(self):
        changes = ["train.num_epochs=1", "tune.num_trials=1"]
        return dino_extend.tune(spec=self.spec, overrides=[*self.overrides, *changes])

    @cached_property
    def evaluated(self):
        return dino_extend.evaluate(spec=self.spec, overrides=[*self.overrides, f"evaluate.checkpoint={self.new}"])

    @cached_property
    def inferred(self):
        return dino_extend.inference(
            spec=None,
            overrides=(),
            checkpoint=self.new,
            images=[self.images],
            output=self.output / "found",
            threshold=0.2,
            classes=CLASSES,
            backbone=None,
        )

    @cached_property
    def compared(self):
        """The new model has its old classes mixed up, so that objects are lost as well as gained."""
        swap = {"circle": "square", "square": "circle"}
        swapped = dino_extend.remap(self.new, rename_class=swap, output=self.folder / "swapped.pth").output
        return dino_extend.compare(old=self.old, new=swapped, spec=self.spec, overrides=self.overrides, max_drop=1)

    @cached_property
    def exported(self):
        return dino_extend.export(
            spec=self.spec,
            overrides=self.overrides,
            checkpoint=self.new,
            output=self.output / "model.onnx",
            images=self.images,
            plugin=False,
            fp16=False,
            classes=CLASSES,
        )

    @cached_property
    def verified(self):
        """The config has blue and red swapped and another input size is the checkpoint's, so there are causes."""
        config = self.onnx.with_suffix(".nvinfer.txt")
        wrong = config.with_name("wrong.txt")
        wrong.write_text(config.read_text().replace("model-color-format=0", "model-color-format=1"))
        return dino_extend.verify(
            checkpoint=self.new,
            model=self.onnx,
            spec=self.spec,
            overrides=[*self.overrides, "dataset.augmentation.test_random_resize=104"],
            deepstream_config=wrong,
            tolerance=1,
            output=self.output / "verified",
        )


def _status_lines(folder):
    return [json.loads(line) for line in (folder / "status.json").read_text().splitlines()]


def _onnx_metadata(program):
    import onnx

    model = onnx.load(program.exported.onnx_file)
    entries = {entry.key: json.loads(entry.value) for entry in model.metadata_props if entry.key == "dino_extend"}
    return entries | {value.name: None for value in (*model.graph.input, *model.graph.output)}


def _trials(program):
    return list(csv.DictReader(program.tuned.table.read_text().splitlines()))


def _failed_validation(program):
    return dino_extend.validate(program.spec, ["dataset.train_data_sources.0.json_file=absent.json"]).to_json()


# What other programs read: for each, the library that it needs, and how to get its contents.
REPORTS = {
    "validate": (None, lambda program: program.validated.to_json()),
    "validate, failed": (None, _failed_validation),
    "validate, fixed annotations": (None, lambda program: read_json(program.validated.to_json()["written"][0])),
    "train/report.json": (None, lambda program: read_json(program.trained.report.with_suffix(".json"))),
    "train/status.json": (None, lambda program: _status_lines(program.trained.report.parent)),
    "train/model_labels.json": (None, lambda program: read_json(program.trained.report.with_name("model_labels.json"))),
    "train, checkpoint entry": (None, lambda program: torch.load(program.trained.checkpoint)["dino_extend"]),
    "evaluate/results.json": (None, lambda program: read_json(program.evaluated.results_file)),
    "evaluate/detections.json": (None, lambda program: read_json(program.evaluated.detections_file)),
    "evaluate/status.json": (None, lambda program: _status_lines(program.evaluated.results_file.parent)),
    "inference/detections.json": (None, lambda program: read_json(program.inferred.folder / "detections.json")),
    "inference/status.json": (None, lambda program: _status_lines(program.inferred.folder)),
    "compare, to_json": (None, lambda program: program.compared.comparison.to_json()),
    "compare/report.json": (None, lambda program: read_json(program.compared.report_file.with_suffix(".json"))),
    "compare/status.json": (None, lambda program: _status_lines(program.compared.report_file.parent)),
    "export, metadata and tensors": ("onnxruntime", _onnx_metadata),
    "verify/report.json": ("onnxruntime", lambda program: read_json(program.verified.report_file.with_suffix(".json"))),
    "verify/status.json": ("onnxruntime", lambda program: _status_lines(program.verified.report_file.parent)),
    "tune/trials.csv": ("optuna", _trials),
    "tune/report.json": ("optuna", lambda program: read_json(program.tuned.table.parent / "trial_000/report.json")),
}
