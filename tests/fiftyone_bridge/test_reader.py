import json
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from dino_extend import validate
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.readers.fiftyone import select_samples
from dino_extend.data.source import load_source
from dino_extend.spec import DataSource, load_spec
from tests.datasets import BAT, CORNERS, OLD, found, make_spec, named_boxes, write_image
from tests.fiftyone_bridge.samples import as_source, boxes, make_dataset, read, states, verified
from tests.tao_cases import tiny_checkpoint


@pytest.fixture(scope="module")
def tagged(fo, tmp_path_factory):
    dataset = make_dataset(
        fo,
        tmp_path_factory.mktemp("tagged"),
        {"tags": ["train"], "truth": boxes(fo, BAT, "Person"), "guess": boxes(fo, "Bag")},
        {"tags": ["train"], "truth": boxes(fo, "person")},
        {"tags": ["val"], "truth": boxes(fo, BAT)},
    )
    dataset.save_view("the rest", dataset.skip(1))
    return dataset


def names(source):
    return [Path(path).stem for path in source.files.paths]


def test_boxes_become_pixels_without_metadata(tagged):
    source, findings = read({"fiftyone": tagged.name, "label_field": "truth"})
    assert [box[1:] for box in named_boxes(source)] == [(name, CORNERS) for name in (BAT, "Person", "Person", BAT)]
    assert [image.id for image in source.annotations.images] == tagged.values("id")
    assert not any(found(findings, level) for level in ("error", "warning", "note"))


@pytest.mark.parametrize(
    ("keys", "images"),
    [
        ({"tags": "train"}, ["0", "1"]),
        ({"tags": ["val", "train"]}, ["0", "1", "2"]),
        ({"saved_view": "the rest"}, ["1", "2"]),
        ({"saved_view": "the rest", "tags": "train"}, ["1"]),
    ],
)
def test_tags_and_saved_views_select(tagged, keys, images):
    assert names(read({"fiftyone": tagged.name, "label_field": "truth", **keys})[0]) == images


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "several fields of boxes: truth, guess. Set label_field"),
        ({"label_field": "trut"}, 'no Detections field "trut". It has guess, truth. Did you mean "truth"'),
        ({"tags": "validation"}, 'no sample tag "validation". It has train, val'),
        ({"saved_view": "rest"}, 'no saved view "rest". It has the rest'),
        ({"fiftyone": "cats"}, 'no dataset "cats". It has .*bats-.*persistent'),
        ({"json_file": "a.json"}, "remove json_file"),
    ],
)
def test_a_wrong_name_lists_the_choices(tagged, keys, message):
    with pytest.raises(DinoExtendError, match=message):
        read({"fiftyone": tagged.name, **keys})


def test_no_database_says_how_to_get_one(fo, monkeypatch):
    def refuse():
        raise ConnectionError("Could not connect to `mongod`")

    monkeypatch.setattr(fo, "list_datasets", refuse)
    with pytest.raises(DinoExtendError, match=r"Could not connect.*FIFTYONE_DATABASE_URI"):
        read({"fiftyone": "bats"})


def test_crowds(fo, tmp_path):
    flags = [
        {"iscrowd": 1},
        {"IsGroupOf": True},
        {"attributes": {"iscrowd": fo.NumericAttribute(value=1)}},
        {"iscrowd": 0, "IsGroupOf": False},
        {"iscrowd": "0"},
        {},
    ]
    detections = fo.Detections(detections=[boxes(fo, BAT, **flag).detections[0] for flag in flags])
    source, _ = read(make_dataset(fo, tmp_path, {"truth": detections}))
    assert source.annotations.boxes.crowd.tolist() == [True] * 3 + [False] * 3


def test_no_value_is_unlabelled_but_no_boxes_is_background(fo, tmp_path):
    dataset = make_dataset(fo, tmp_path, {"truth": boxes(fo, BAT)}, {"truth": boxes(fo)}, {})
    source, findings = read(dataset)
    assert states(source, [BAT, "Person"]) == ["CU", "CU", "UU"]
    assert "1 sample with no value in truth" in found(findings, "note")["unlabelled_samples"]
    assert states(read({"fiftyone": dataset, "labelled_classes": [BAT]})[0], [BAT]) == ["C"] * 3


def test_only_replay_needs_no_labels(fo, tmp_path):
    dataset = make_dataset(fo, tmp_path, {})
    assert states(read(dataset, "replay")[0], [BAT]) == ["U"]
    with pytest.raises(DinoExtendError, match="has no Detections field"):
        read(dataset)
    assert "no_images" in found(read(dataset.limit(0))[1], "error")


def test_videos_are_refused(fo, tmp_path):
    with pytest.raises(DinoExtendError, match="video samples, not images"):
        read(make_dataset(fo, tmp_path, {"filepath": str(tmp_path / "a.mp4")}))


def test_a_slice_of_a_grouped_dataset(fo, tmp_path):
    group = fo.Group()
    sides = ({"group": group.element(side), "truth": boxes(fo, side)} for side in ("left", "right"))
    source, _ = read(make_dataset(fo, tmp_path, *sides).select_group_slices("right"))
    assert [box[1] for box in named_boxes(source)] == ["right"]


@pytest.mark.parametrize("prefix", ["", "gt_"])
def test_verified_classes(fo, tmp_path, prefix):
    samples = [
        {"detections": boxes(fo, BAT), **verified(fo, [BAT], ["Person"])},
        {"detections": boxes(fo, BAT), **verified(fo, [BAT, "Person"])},
        {"detections": boxes(fo, "Person"), **verified(fo, ["Person"])},
        {"detections": boxes(fo, "Person"), **verified(fo, ["Man"])},
        verified(fo, [], [BAT]),
    ]
    dataset = make_dataset(fo, tmp_path, *({prefix + name: value for name, value in one.items()} for one in samples))
    assert states(read(dataset)[0], [BAT, "Person"]) == ["CC", "CI", "UC", "UI", "CU"]


def test_an_aliased_man_does_not_verify_person(fo, tmp_path):
    dataset = make_dataset(
        fo,
        tmp_path,
        {"detections": boxes(fo, "Man"), **verified(fo, ["Man"])},
        {"detections": boxes(fo, "Man"), **verified(fo, ["Man"], ["Woman"])},
        {"detections": boxes(fo), **verified(fo, [], ["Man"])},
        {"detections": boxes(fo, "Man")},
    )
    assert states(read(dataset)[0], ["Person"], {"Man": "Person", "Woman": "Person"}) == ["I", "C", "U", "C"]


def test_boxes_are_fractions_of_the_upright_image(fo, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = write_image(tmp_path / "turned.jpg", size=(80, 100), exif=exif)
    stale = fo.ImageMetadata(width=80, height=100)
    dataset = make_dataset(fo, tmp_path, {"filepath": str(path), "metadata": stale, "truth": boxes(fo, BAT)})
    source, findings = read(dataset)
    assert named_boxes(source)[0][2] == CORNERS
    assert "EXIF" in found(findings, "warning")["size_mismatch"]
    dataset.compute_metadata(overwrite=True, num_workers=1)
    assert not found(read(dataset)[1], "warning")


def test_faulty_boxes_are_listed(fo, tmp_path):
    faults = [(BAT, [10, 20, 30, 40]), (BAT, None), (None, [0, 0, 1, 1]), (BAT, [0.1, 0.5, -0.5, 0.1])]
    dataset = make_dataset(fo, tmp_path, *({"truth": boxes(fo, name, bounding_box=box)} for name, box in faults))
    errors = found(read(dataset)[1], "error")
    assert set(errors) == {"bad_label", "bad_box"}
    assert all(text in errors["bad_label"] for text in ("looks like pixels", "not four numbers", "has no label"))


def test_a_sample_whose_only_box_is_bad_is_skipped_and_a_negative_is_not(fo, tmp_path):
    labels = (boxes(fo, BAT, bounding_box=[10, 20, 30, 40]), boxes(fo), boxes(fo, BAT))
    dataset = make_dataset(fo, tmp_path, *({"truth": each} for each in labels))
    source = load_source("train", DataSource(fiftyone=dataset.name), Findings(), skip_broken=True)
    assert source.files.paths == dataset.values("filepath")[1:]


def test_moved_images_are_found_in_image_dir(fo, tmp_path):
    dataset = make_dataset(fo, tmp_path / "before", {"truth": boxes(fo, BAT)})
    shutil.move(tmp_path / "before", tmp_path / "after")
    errors = found(read(dataset)[1], "error")
    assert list(errors) == ["missing_image"] and "set image_dir" in errors["missing_image"]
    assert read({"fiftyone": dataset, "image_dir": tmp_path})[0].files.paths == [str(tmp_path / "after/0.jpg")]


def test_validate_checks_and_rewrites_views(tagged, tmp_path):
    checkpoint, truth = tiny_checkpoint(tmp_path / "a.pth", [*OLD, BAT]), tagged.select_fields("truth")
    spec = make_spec(checkpoint, truth.match_tags("train"), val_data_sources=truth.skip(1))
    report = validate(spec, write_fixed=tmp_path / "fixed")
    assert report.ok and "1 image in both" in found(report, "warning")["train_val_overlap"]
    train, val = (json.loads(path.read_bytes()) for path in report.written)
    assert [box["category_id"] for box in train["annotations"]] == [4, 1, 1]
    assert [image["file_name"] for image in val["images"]] == tagged.values("filepath")[1:]


VIEWS = {
    "whole": lambda data, F: data,
    "saved": lambda data, F: data.load_saved_view("last"),
    "random": lambda data, F: data.shuffle().take(3),
    "ids": lambda data, F: data.select(data.values("id")[3:0:-1], ordered=True),
    "dates": lambda data, F: data.match(F("taken") > datetime(2024, 1, 3)),
    "labels": lambda data, F: data.filter_labels("truth", F("label") != BAT).map_labels("truth", {"Man": "${x}"}),
    "joined": lambda data, F: data.limit(1).concat(data.skip(4)),
    "pipeline": lambda data, F: data.mongo([{"$skip": 2}]).sort_by("taken", reverse=True),
    "script": lambda data, F: data.set_field("truth.detections", F("detections").sort(key="label", reverse=True)),
    "similar": lambda data, F: data.sort_by_similarity(data.first().id, k=2),
}


@pytest.fixture(scope="module")
def dataset(fo, tmp_path_factory):
    import fiftyone.brain
    import numpy as np

    samples = ({"truth": boxes(fo, BAT, "Man"), "taken": datetime(2024, 1, day)} for day in range(1, 7))
    dataset = make_dataset(fo, tmp_path_factory.mktemp("days"), *samples)
    dataset.save_view("last", dataset.skip(5))
    fiftyone.brain.compute_similarity(dataset, embeddings=np.tri(6), brain_key="alike", backend="sklearn")
    return dataset


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_survives_overrides_and_yaml(fo, dataset, tmp_path, kind):
    view = VIEWS[kind](dataset, fo.ViewField)
    spec = load_spec({"dataset": {"val_data_sources": [view]}}, ["dataset.val_data_sources.0.label_field=truth"])
    (tmp_path / "experiment.yaml").write_text(load_spec(spec).to_yaml())
    again = load_spec(tmp_path / "experiment.yaml")
    columns = ["id", "truth.detections.label"]
    assert again == spec and len(view)
    assert select_samples(again.dataset.val_data_sources[0]).values(columns) == view.values(columns)


def test_a_view_takes_further_keys(dataset):
    source = as_source({"fiftyone": dataset.limit(2), "incomplete_classes": "Man"})
    assert (source.fiftyone, source.incomplete_classes, len(select_samples(source))) == (dataset.name, ["Man"], 2)


def test_patches_are_not_images_with_boxes(dataset):
    with pytest.raises(DinoExtendError, match="no Detections field"):
        read(dataset.to_patches("truth"))


def stage(name, **arguments):
    return {"_cls": f"fiftyone.core.stages.{name}", "kwargs": list(arguments.items())}


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"_cls": "mine.Stage", "kwargs": []}, "mine.Stage"),
        (stage("Concat", samples={"dataset": "a", "stages": [{"_cls": "mine.Stage"}]}), "mine.Stage"),
        (stage("ToFrames"), "ToFrames"),
        (stage("Mongo", pipeline=[{"$out": "copy"}]), r"\$out"),
        (stage("Match", filter={"$expr": {"$function": {"body": "function() {}", "args": []}}}), r"\$function"),
    ],
)
def test_stages_in_a_spec_are_only_queries(dataset, entry, named):
    with pytest.raises(DinoExtendError, match=f"{named}, which can run code"):
        read({"fiftyone": dataset.name, "stages": json.dumps([entry])})


@pytest.mark.parametrize("text", ["[{", "3", json.dumps([stage("SelectFields", field_names="gone")])])
def test_damaged_stages(dataset, text):
    with pytest.raises(DinoExtendError, match="The stages do not fit"):
        read({"fiftyone": dataset.name, "stages": text})


def test_loading_a_spec_does_not_import_fiftyone():
    code = (
        "import sys; from dino_extend.spec import load_spec;"
        "load_spec({'dataset': {'train_data_sources': {'fiftyone': 'bats', 'stages': '[]'}}}).to_yaml();"
        "print(sorted({'fiftyone', 'bson'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_its_keys_need_a_dataset():
    with pytest.raises(DinoExtendError, match="tags applies only to a FiftyOne dataset"):
        as_source({"image_dir": "a", "tags": "train"})
