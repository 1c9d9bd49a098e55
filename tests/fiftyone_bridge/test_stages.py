import json
import subprocess
import sys
from datetime import datetime

import pytest

from dino_extend.core.errors import DinoExtendError
from dino_extend.data.readers.fiftyone import select_samples
from dino_extend.spec import load_spec
from tests.datasets import BAT
from tests.fiftyone_bridge.samples import as_source, boxes, make_dataset, read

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
