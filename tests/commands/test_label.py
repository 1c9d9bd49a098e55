"""With the toy detector as the labeller. tests/labelling has the open-vocabulary ones."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.retention.pseudo_labels import as_labelled
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.datasets import coco, found, load, named_boxes, prepare
from tests.fiftyone_bridge.samples import read, states

COUNT = 6
NAMES = [f"{number:04}.jpg" for number in range(1, COUNT + 1)]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), COUNT, seed=1, labelled=OLD_CLASSES)


@pytest.fixture
def label(scenes, tmp_path):
    def run(*text, images=scenes["image_dir"], output="labels.json", **options):
        return dino_extend.label(images, text, output=tmp_path / output, **{"model": DETECTOR} | options)

    return run


def contents(result):
    return json.loads(result.json_file.read_text())


def own_labels(folder, categories, *boxes):
    """A COCO file for the first scenes."""
    labels = coco(categories, boxes)
    labels["images"] = [
        {"id": one["id"], "file_name": name} for one, name in zip(labels["images"], NAMES, strict=False)
    ]
    (folder / "mine.json").write_text(json.dumps(labels))
    return folder / "mine.json"


def test_the_labels_are_the_objects_and_say_that_a_model_made_them(label, scenes):
    result = label()
    (source, findings), real = load(result.source), named_boxes(load(scenes)[0])
    made, objects = named_boxes(source), (~source.annotations.boxes.crowd).sum()
    for image, name, corners in real:
        candidates = torch.tensor([box[2] for box in made if box[:2] == (image, name)])
        assert box_iou(torch.tensor([corners]), candidates).max() > 0.7
    assert sum(result.boxes.values()) == objects > 0.8 * len(real) and len(made) == len(real)
    assert list(result.boxes) == list(OLD_CLASSES)
    assert all(box["model_labelled"] and 0 < box["score"] <= 1 for box in contents(result)["annotations"])
    assert contents(result)["info"]["dino_extend"]["thresholds"] == result.thresholds
    assert f"{objects} model-labelled boxes" in found(findings, "note")["model_labelled"]
    assert Image.open(result.sheet).width > 1000 and str(result.sheet) in str(result)


def test_uncertain_boxes_train_as_ignore_regions(label):
    scores = [box["score"] for box in contents(label(output="all.json"))["annotations"] if not box["iscrowd"]]
    result = label(threshold=float(np.median(scores)))
    supervision = as_labelled(prepare(DETECTOR, result.source).train)
    assert supervision.ignored.sum() == sum(result.ignored.values()) > 0
    assert supervision.object_counts().sum() == sum(result.boxes.values()) > 0


def test_a_given_threshold_beats_a_stored_one(label, tmp_path, capsys):
    checkpoint = open_checkpoint(DETECTOR)
    metadata = replace(checkpoint.metadata, thresholds={"circle": 0.61, "square": 0.62})
    save_checkpoint(replace(checkpoint, metadata=metadata), tmp_path / "stored.pth")
    assert label(model=tmp_path / "stored.pth", threshold={"Square": 1}).thresholds == {"circle": 0.61, "square": 1}
    assert "no label (best score in brackets): square (0." in capsys.readouterr().err
    assert label("SQUARE", model=tmp_path / "stored.pth", output="one.json").thresholds == {"square": 0.62}


def test_given_labels_are_kept_and_the_model_fills_in_the_rest(label, tmp_path):
    mine = own_labels(tmp_path, ["star", "Circle"], [("Circle", [1, 2, 3, 4]), ("star", [5, 6, 7, 8])], [])
    result, alone = label(labels=mine), label(output="alone.json")
    source = load(result.source)[0]
    given = [(NAMES[0], "circle", [1, 2, 4, 6]), (NAMES[0], "star", [5, 6, 12, 14])]
    added = [box for box in named_boxes(load(alone.source)[0]) if box[:2] != (NAMES[0], "circle")]
    assert named_boxes(source) == given + added
    assert source.annotations.boxes.model_labelled.tolist() == [False] * 2 + [True] * len(added)
    assert states(source, [*OLD_CLASSES, "star"]) == ["CCC"] + ["CCU"] * (COUNT - 1)


def test_deleted_boxes_do_not_come_back(label, tmp_path):
    first = contents(label())
    emptied = first["annotations"][0]["image_id"]
    first["images"].pop()
    first["annotations"] = [box for box in first["annotations"] if box["image_id"] not in (emptied, COUNT)]
    (tmp_path / "checked.json").write_text(json.dumps(first))
    second = contents(label(labels=tmp_path / "checked.json", output="second.json"))

    def marks(labels):
        return sorted((box["image_id"], box["score"]) for box in labels["annotations"] if box["image_id"] != COUNT)

    assert marks(second) == marks(first) and len(second["images"]) == COUNT
    with pytest.raises(DinoExtendError, match="already covers circle, square in every image"):
        label(labels=tmp_path / "second.json", output="third.json")


def test_unreadable_images_and_earlier_sheets_are_left_out(label, scenes, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a.png").write_bytes((Path(scenes["image_dir"]) / NAMES[0]).read_bytes())
    (tmp_path / "b.png").write_text("cut")
    label(images=tmp_path)
    result = label(images=[tmp_path, tmp_path / "deep"], output="again.json")
    assert [image["file_name"] for image in contents(result)["images"]] == ["deep/a.png"]
    assert (result.image_dir, result.skipped) == (tmp_path, [tmp_path / "b.png"])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ([], {"output": "corrected.json"}, "may have been corrected"),
        ([], {"output": "corrected.json/a.json"}, "not a writable folder"),
        ([], {"output": "labels"}, "End its name in .json"),
        ([], {"images": []}, "no images"),
        ([], {"labels": "absent.json"}, "absent.json"),
        ([], {"model": "absent.pth"}, "absent.pth"),
        ([], {"threshold": 30}, "threshold of circle is 30"),
        ([], {"threshold": {"ring": 0.3}}, "no class 'ring'"),
        (["circel"], {}, "Did you mean 'circle'"),
    ],
)
def test_a_problem_writes_nothing(label, tmp_path, text, options, message):
    (tmp_path / "corrected.json").write_text("mine")
    with pytest.raises(DinoExtendError, match=message):
        label(*text, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_untrained_class_is_not_labelled(label, tmp_path):
    remapped = dino_extend.remap(DETECTOR, ["triangle"], output=tmp_path / "remap.pth").output
    assert list(label(model=remapped).boxes) == list(OLD_CLASSES)
    with pytest.raises(DinoExtendError, match="not been trained for 'triangle'"):
        label("triangle", model=remapped, output="new.json")


@pytest.mark.slow
def test_a_correction_in_fiftyone(fo, label, tmp_path):
    result, kind = label(threshold={"square": 1}), fo.types.COCODetectionDataset
    paths = {"data_path": str(result.image_dir), "labels_path": str(result.json_file)}
    dataset = fo.Dataset.from_dir(dataset_type=kind, label_types="detections", **paths)
    dataset.add_dynamic_sample_fields()
    sample = dataset.match(fo.ViewField("ground_truth.detections.iscrowd").contains(1)).first()
    next(box for box in sample.ground_truth.detections if box.iscrowd).iscrowd = 0
    sample.ground_truth.detections.append(fo.Detection(label="circle", bounding_box=[0.1, 0.1, 0.2, 0.2]))
    sample.save()
    dataset.export(dataset_type=kind, labels_path=str(tmp_path / "corrected.json"))

    assert "Model-labelled" in json.loads((tmp_path / "corrected.json").read_text())["info"]["contributor"]
    scores = sorted(box["score"] for box in contents(result)["annotations"])
    for entry in (result.source | {"json_file": str(tmp_path / "corrected.json")}, {"fiftyone": dataset.name}):
        boxes = read(entry)[0].annotations.boxes
        assert (boxes.crowd.sum(), (~boxes.model_labelled).sum()) == (sum(result.ignored.values()) - 1, 1)
        assert sorted(boxes.scores[boxes.model_labelled]) == scores


@pytest.mark.parametrize("threshold", [["circle=0.25"], "circle=0.25", "0.25", ["0.25"]])
def test_python_takes_the_command_lines_thresholds(label, threshold):
    assert label(threshold=threshold).thresholds["circle"] == 0.25
