"""A program written against the release still runs. Additions are allowed; losses and renames are not."""

import json
import operator
from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

import dino_extend
from tests.compatibility.program import DISTILL, REPORTS
from tests.compatibility.release import CLASSES, FILES, key_paths, parameters_of, read_json, stored_images

SIGNATURES = read_json(FILES / "expected/signatures.json")
REMOVED_PARAMETERS = {"max_pictures"}  # CHANGELOG.md has the upgrade step
KEYS = read_json(FILES / "expected/keys.json")


def assert_files(result, names):
    for name in names.split():
        assert operator.attrgetter(name)(result).is_file(), name


def test_every_name_is_exported():
    assert {*SIGNATURES, "DinoExtendError"} <= set(dino_extend.__all__)
    assert issubclass(dino_extend.DinoExtendError, Exception)


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_parameter_keeps_its_name_kind_position_and_default(name):
    recorded = [each for each in SIGNATURES[name] if each[0] not in REMOVED_PARAMETERS]
    current = parameters_of(getattr(dino_extend, name))
    positional = [each for each in recorded if each[1] != "KEYWORD_ONLY"]
    assert [each[0] for each in current[: len(positional)]] == [each[0] for each in positional]
    added = {parameter: (kind, default) for parameter, kind, default in current}
    for parameter, kind, default in recorded:
        kind_now, default_now = added.pop(parameter)
        assert kind_now in (kind, "POSITIONAL_OR_KEYWORD"), parameter
        assert default in (None, default_now), parameter
    assert all(default is not None or kind.startswith("VAR_") for kind, default in added.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", KEYS)
def test_a_report_keeps_its_keys(program, name):
    library, read = REPORTS[name]
    if library:
        pytest.importorskip(library)
    assert set(KEYS[name]) - key_paths(read(program)) == set()


def test_inspect():
    result = dino_extend.inspect(checkpoint=FILES / "remap.pth", classes="BG,ring,box,wedge")
    assert (result.family, result.classes, result.untrained_rows) == ("TAO DINO", ("BG", "ring", "box", "wedge"), (3,))
    assert {"backbone", "feature levels", "layers", "width", "queries"} <= set(result.architecture)
    trained = dino_extend.inspect(FILES / "distill.pth")
    assert trained.source_fingerprint == result.source_fingerprint
    assert trained.fingerprint != result.fingerprint


def test_remap(tmp_path):
    result = dino_extend.remap(
        checkpoint=FILES / "distill.pth",
        add_class=["star"],
        output=tmp_path / "out.pth",
        classes=CLASSES,
        init_from="triangle",
        rename_class={"circle": "ring"},
        drop_class=["square"],
    )
    assert (result.output, result.classes) == (tmp_path / "out.pth", ("BG", "ring", "triangle", "star"))


def test_load():
    model = dino_extend.load(path=FILES / "distill.pth", classes=CLASSES, backbone=None)
    assert isinstance(model, torch.nn.Module)
    assert (model.training, model.classes) == (False, CLASSES)
    images, padding_mask = stored_images()
    output = model(images=images, padding_mask=padding_mask)
    assert (output.pred_logits.shape, output.pred_boxes.shape) == ((2, 20, 4), (2, 20, 4))
    assert output.pred_logits.requires_grad
    scores, labels, boxes = model.select(output, 3)
    assert (scores.shape, boxes.shape) == ((2, 3), (2, 3, 4))
    assert sorted(labels[0].tolist()) == [1, 2, 3]
    assert torch.equal(model.select(output=output, count=3)[0], scores)


def test_init(files):
    names = ["BG", "circle", "square", "wedge"]
    result = dino_extend.init(
        checkpoint=files / "remap.pth", data=files / "data", output=files / "a.yaml", classes=names
    )
    assert result.path == files / "a.yaml"
    assert result.sources["train"].json_file == files / "data/train/annotations.json"
    assert result.sources["val"].image_dir == files / "data/val/images"
    assert result.new_classes == ["triangle"]


def test_load_spec_and_spec_text(files):
    spec = dino_extend.load_spec(source=files / "train.yaml", overrides=["train.optim.lr=0.5"], task="train")
    assert (spec.train.optim.lr, spec.dataset.train_data_sources[0].image_dir) == (0.5, files / "data/train/images")
    text = dino_extend.spec_text(source=spec, overrides=["train.seed=7"], schema=False)
    assert dino_extend.load_spec(yaml.safe_load(text)).train.seed == 7
    assert "train" in json.loads(dino_extend.spec_text(schema=True))["properties"]


def test_validate(program):
    report = program.validated.to_json()
    assert program.validated.ok is report["ok"] is True
    assert [(each["row"], each["status"]) for each in report["classes"]] == list(
        enumerate(["background", "old", "old", "new"])
    )
    assert [(each["role"], each["pictures"]) for each in report["sources"]] == [("train", 8), ("val", 4)]


def test_preview(files):
    result = dino_extend.preview(spec=files / "train.yaml", overrides=[DISTILL], output=files / "sheet.png", count=2)
    assert result.path == files / "sheet.png"
    assert result.image.width > 0
    assert [path.parent for path in result.images] == [files / "data/train/images"] * 2
    assert result.boxes["model-labelled"] > 0


def test_a_transform_gets_boxes_labels_and_class_names(files):
    (files / "mine.py").write_text(
        "def make(name):\n"
        "    def apply(image, target):\n"
        "        kept = [target['class_names'][int(label)] == name for label in target['labels']]\n"
        "        return image, {'boxes': target['boxes'][kept], 'labels': target['labels'][kept]}\n"
        "    return apply\n"
    )
    transforms = f"dataset.augmentation.transforms=[{{_target_: '{files / 'mine.py'}:make', name: triangle}}]"
    result = dino_extend.preview(
        files / "train.yaml", [DISTILL, transforms, "dataset.augmentation.built_in=false"], count=2
    )
    assert sum(result.boxes.values()) == 2


@pytest.mark.slow
def test_train(program):
    result = program.trained
    assert_files(result, "checkpoint best_checkpoint report")
    assert result.checkpoint == program.output / "train/dino_model_latest.pth"
    written = {path.name for path in result.checkpoint.parent.iterdir()}
    assert {"dino_model_best.pth", "report.html", "report.json", "status.json", "experiment.yaml", "logs"} <= written
    assert [change.name for change in result.comparison.changes if change.agreement] == ["square"]
    assert str(result.comparison) in str(result)
    assert "<table" in result._repr_html_()


@pytest.mark.slow
def test_tune(program):
    pytest.importorskip("optuna")
    result = program.tuned
    assert result.ok
    assert_files(result, "best_spec table")
    assert result.trials == [result.best]
    assert (result.best.number, result.best.status, result.best.values) == (0, "finished", {"train.optim.lr": 2e-4})
    assert result.best.figures.epochs == 1
    assert 0 <= result.best.figures.new_ap <= 100
    assert result.best.figures.drop <= 100


def test_evaluate(program):
    result = program.evaluated
    assert_files(result, "results_file detections_file")
    assert 0 < result.mAP <= result.mAP50 <= 1
    background, circle, *_ = result.scores.per_class
    assert (background.ap, circle.name, circle.boxes) == (None, "circle", 4)
    assert 0 < circle.ap <= circle.ap50


def test_inference(program):
    result = program.inferred
    assert (result.folder, result.classes, result.skipped) == (program.output / "found", CLASSES, [])
    assert set(result.detections) == set(program.images.iterdir())
    found = result.detections[program.images / "1.png"]
    assert found.boxes.shape == (len(found.scores), 4)
    assert {result.classes[index] for index in found.labels} == set(CLASSES[1:])
    assert (result.folder / "images_annotated/1.png").is_file()
    assert len((result.folder / "labels/1.txt").read_text().splitlines()[0].split()) == 16


def test_inference_with_a_factory_backbone(files):
    options = {"images": files / "data/val/images", "output": files / "found", "threshold": 0}
    result = dino_extend.inference(
        checkpoint=files / "factory.pth", backbone=f"{files}/backbone.py:Backbone", **options
    )
    assert len(result.detections) == 4


def test_compare(program):
    result = program.compared
    assert not result.ok
    assert_files(result, "report_file")
    assert result.comparison.worst_drop > 1
    changes = {change.name: change for change in result.comparison.changes}
    assert (changes["triangle"].class_id, changes["triangle"].status, changes["circle"].status) == (3, "new", "old")
    assert changes["circle"].before.ap > changes["circle"].after.ap


@pytest.mark.slow
def test_export(program):
    pytest.importorskip("onnxruntime")
    result = program.exported
    assert_files(result, "onnx_file files.onnx files.labels files.classmap files.nvinfer files.trtexec")
    assert (list(result.classes), result.input_size, result.checks.images) == (CLASSES, (96, 96), 4)
    assert result.checks.parity is not None
    assert result.checks.half is None


@pytest.mark.slow
def test_verify(program):
    pytest.importorskip("onnxruntime")
    result = program.verified
    assert not result.ok
    assert_files(result, "report_file")
    (cause,) = (cause for cause in result.causes if (cause.kind, cause.factor) == ("preprocessing", "BGR"))
    assert cause.problem
    assert cause.fix
    assert [route["name"] for route in read_json(result.report_file.with_suffix(".json"))["routes"]] == [
        "Deployed",
        "DeepStream",
    ]


def test_gen_trt_engine_takes_its_arguments(files):
    """Building needs TensorRT and a GPU."""
    with pytest.raises(dino_extend.DinoExtendError):
        dino_extend.gen_trt_engine(spec=files / "train.yaml", overrides=["gen_trt_engine.onnx_file=absent.onnx"])


@pytest.mark.slow
def test_demo(tmp_path, monkeypatch):
    for count in ("TRAIN_SCENES", "VAL_SCENES"):  # tests/commands/test_demo.py runs it whole
        monkeypatch.setattr(f"dino_extend.commands.demo.{count}", 4)
    result = dino_extend.demo(output_dir=tmp_path / "demo")
    assert_files(result, "images report checkpoint spec")
    assert [change.name for change in result.comparison.changes if change.status == "new"] == ["triangle"]


@pytest.mark.slow
def test_your_own_trainer(files):
    data = dino_extend.DinoDataModule(spec=files / "train.yaml", overrides=[DISTILL])
    module = dino_extend.DinoModule(data=data)
    assert module.comparison is None
    assert data.spec.dataset.batch_size == 2
    best = ModelCheckpoint(files / "own", monitor="val_score", mode="max")
    trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[best], logger=False, enable_progress_bar=False)
    trainer.fit(module, data)
    module.finish()

    assert {"train_loss", "val_score", "val_mAP", "val_mAP50", "val_AP/triangle"} <= set(trainer.callback_metrics)
    assert module.comparison.worst_drop is not None
    assert list(module.to_checkpoint().metadata.classes) == module.detector.classes == CLASSES
    saved = dino_extend.load(Path(best.best_model_path))
    torch.testing.assert_close(module.eval()(*stored_images()), saved(*stored_images()))
