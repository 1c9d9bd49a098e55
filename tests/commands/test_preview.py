import io
import json

import pytest
import torch
from PIL import Image

from dino_extend import DinoDataModule, preview
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.images import open_image
from dino_extend.evaluation.drawing import Kind, Mark, ShownSample, draw_sheet, unpack
from dino_extend.retention.strategy import distill
from dino_extend.retention.teacher import Teacher
from tests.add_ons import write_add_on
from tests.datasets import BAT
from tests.training.runs import write_experiment

CROP = "dataset.augmentation.transforms=[{_target_: torchvision.transforms.v2.RandomIoUCrop}]"
FIXED = "train.retention.thresholds={Person: 0.5, Face: 0.5, Bag: 0.5}"


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    path = write_experiment(tmp_path_factory.mktemp("preview"))
    annotations = path.parent / "train" / "train.json"
    contents = json.loads(annotations.read_text())
    contents["annotations"][0]["iscrowd"] = 1
    annotations.write_text(json.dumps(contents))
    return path


@pytest.fixture
def asked(monkeypatch):
    """The images that a preview gives to the teacher."""
    seen, original = [], Teacher.detect

    def recording(teacher, paths, *options):
        seen.extend(path for path in paths if path not in seen)
        return original(teacher, paths, *options)

    monkeypatch.setattr(Teacher, "detect", recording)
    return seen


@pytest.mark.parametrize(("overrides", "images_asked"), [([CROP], 6), ([CROP, FIXED], 2)])
def test_the_samples_are_those_of_training(spec, asked, overrides, images_asked):
    overrides = [*overrides, "train.retention.confirm_labels=false"]  # a random model's detections do not recur
    (shown,) = DinoDataModule(spec, overrides).first_batches(2)
    assert len(asked) == images_asked
    trained = next(iter(DinoDataModule(spec, overrides).train_dataloader()))
    assert torch.equal(shown.images, trained.images) and shown.targets.objects.is_pseudo.any()
    for kind in ("objects", "ignored"):
        assert all(map(torch.equal, getattr(shown.targets, kind), getattr(trained.targets, kind)))


def test_an_add_on_is_part_of_the_starting_model(spec, tmp_path, capsys):
    add_on = write_add_on(spec.with_name("base.pth"), BAT, tmp_path / "bat.safetensors")
    preview(spec, ["train.retention.mode=auto"], count=1, add_ons=add_on)
    assert f"The add-on for {BAT} trains on" in capsys.readouterr().err


def test_estimated_thresholds_are_mentioned(spec, asked, monkeypatch, capsys):
    monkeypatch.setattr(distill, "PREVIEW_THRESHOLD_IMAGES", 3)
    result = preview(spec, count=1)
    assert len(asked) == 3 and result.images[0] in asked
    assert "runs on 3 of 6 images" in capsys.readouterr().err


def test_the_sheet_is_written_and_shown(spec):
    result = preview(spec, ["dataset.augmentation.built_in=false"], count=12)
    assert result.path == spec.parent / "results" / "preview" / "preview.png" and str(result.path) in str(result)
    assert result._repr_png_() == result.path.read_bytes()
    assert Image.open(io.BytesIO(result._repr_png_())).size == result.image.size
    assert len(result.images) == 12 and len(set(result.images)) == 6  # two epochs
    assert (result.boxes[Kind.REAL], result.boxes[Kind.CROWD]) == (16, 2) and result.boxes[Kind.MODEL_LABELLED]


def test_unpacking_gives_the_image_and_its_boxes_back(spec):
    overrides = ["built_in=false", "test_random_resize=80", "random_resize_max_size=100"]
    data = DinoDataModule(spec, [f"dataset.augmentation.{key}" for key in overrides])
    samples = [sample for batch in data.first_batches(6) for sample in unpack(batch, data.experiment.preprocessing)]
    assert all(sample.image.tobytes() == open_image(sample.path).tobytes() for sample in samples)
    (crowd,) = [mark for sample in samples for mark in sample.marks if mark.kind is Kind.CROWD]
    assert crowd.box == pytest.approx([0, 10 / 80, 30 / 100, 50 / 80], abs=1e-6)


def test_exact_mode_shows_only_the_add_ons_classes(spec, asked):
    data = DinoDataModule(spec, ["train.retention.mode=exact"])
    marks = [
        mark
        for batch in data.first_batches(6)
        for sample in unpack(batch, data.experiment.preprocessing)
        for mark in sample.marks
    ]
    assert {data.experiment.classes[mark.class_id] for mark in marks} == {BAT} and not asked


def test_each_kind_of_box_looks_different(spec):
    def sheet(*marks):
        return draw_sheet([ShownSample(Image.new("RGB", (60, 40)), list(marks), spec)], ["BG", "cat"]).tobytes()

    assert len({sheet(), *(sheet(Mark(kind, [0.2, 0.2, 0.8, 0.8], 1, 0.5)) for kind in Kind)}) == 5


@pytest.mark.parametrize(("options", "message"), [({"count": 0}, "from 1 to"), ({"output": "a.pdf"}, "ends in .png")])
def test_bad_options_are_refused(spec, options, message):
    with pytest.raises(DinoExtendError, match=message):
        preview(spec, **options)


def test_a_training_image_is_never_overwritten(spec, tmp_path):
    (tmp_path / "sheet.png").symlink_to(spec.parent / "train" / "images" / "p1.jpg")
    with pytest.raises(DinoExtendError, match="never overwritten"):
        preview(spec, output=tmp_path / "sheet.png")
