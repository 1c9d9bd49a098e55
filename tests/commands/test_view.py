import json
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dino_extend import export_coco, remap, train, view
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import drop_rows
from dino_extend.core.errors import DinoExtendError
from dino_extend.fiftyone_bridge.review import launch_app
from dino_extend.toy import DETECTOR, INPUT_SIDE, NEW_CLASS
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import write_add_on
from tests.datasets import BAT, BOX, OLD, load, write_image, write_remap
from tests.fiftyone_bridge.samples import boxes, make_dataset, read, states, verified
from tests.tao_cases import tiny_checkpoint

CLASSES = [*OLD, BAT]


@pytest.fixture(scope="module")
def project(fo, tmp_path_factory):
    """The training images are a FiftyOne dataset, with no boxes of squares. `forgetful` has lost that class."""
    folder = tmp_path_factory.mktemp("project")
    scenes = write_scenes(folder / "train", 6, seed=1, labelled=["circle", NEW_CLASS])
    dataset = fo.Dataset.from_dir(
        dataset_type=fo.types.COCODetectionDataset,
        data_path=scenes["image_dir"],
        labels_path=scenes["json_file"],
        label_types="detections",
    )
    remap(DETECTOR, NEW_CLASS, output=folder / "start.pth")
    save_checkpoint(drop_rows(open_checkpoint(DETECTOR), [1]), folder / "forgetful.pth")
    spec = {
        "results_dir": folder / "results",
        "model": {"dn_number": 1},
        "dataset": {
            "train_data_sources": dataset.shuffle(),
            "val_data_sources": write_scenes(folder / "val", 6, seed=2),
            "workers": 0,
            "augmentation": {"scales": [INPUT_SIDE], "train_random_resize": [INPUT_SIDE]},
        },
        "train": {"pretrained_model_path": folder / "start.pth", "num_epochs": 1, "retention": {"mode": "distill"}},
    }
    return SimpleNamespace(spec=spec, dataset=dataset, forgetful=folder / "forgetful.pth")


def test_forgotten_objects_come_first(fo, project):
    before = project.dataset.to_dict(include_private=True)
    result = view(project.spec, checkpoint=project.forgetful, launch=False)
    counts, first = result.view.values("forgotten_count"), result.view.first()
    squares = result.dataset.count_values("ground_truth.detections.label")["square"]
    assert counts == sorted(counts, reverse=True) and counts[-1] == 0
    assert result.dataset.count_values("forgotten.detections.label") == {"square": squares}
    lost = first.forgotten.detections[0].bounding_box
    assert first.tags == ["val"] and lost in [box.bounding_box for box in first.ground_truth.detections]
    assert any(np.allclose(box.bounding_box, lost, atol=0.05) for box in first.old_model.detections)
    assert result.view.distinct("new_model.detections.label") == ["circle"]
    colors = fo.core.session.session.build_color_scheme(None, result.dataset, fo.app_config).fields
    assert len({entry["fieldColor"] for entry in colors}) == 5
    assert result.session is None and f"{squares} forgotten objects" in str(result)
    project.dataset.reload()
    assert project.dataset.to_dict(include_private=True) == before and not result.dataset.persistent


def test_before_training_it_shows_the_model_labels(project, capsys):
    result = view(project.spec, launch=False)
    assert "no new model" in capsys.readouterr().err and not result.dataset.has_sample_field("new_model")
    assert result.dataset.count_sample_tags() == {"train": 6, "val": 6}
    made = result.view.first().model_labelled.detections
    assert made and all(box.label == "square" and "model-labelled" in box.tags for box in made)


def test_an_add_on_is_for_the_checkpoint_if_one_is_given_and_else_for_the_starting_model(project, tmp_path):
    add_on = write_add_on(DETECTOR, NEW_CLASS, tmp_path / "new.safetensors", bias=30)
    for checkpoint, field in [(DETECTOR, "new_model"), (None, "old_model")]:
        shown = view(project.spec, ["train.retention.mode=exact"], checkpoint=checkpoint, add_ons=add_on, launch=False)
        fields = filter(shown.dataset.has_sample_field, ["old_model", "new_model"])
        assert [each for each in fields if NEW_CLASS in shown.dataset.distinct(f"{each}.detections.label")] == [field]


def test_without_validation_the_models_run_on_the_training_images(project):
    result = view(project.spec, ["dataset.val_data_sources=[]"], checkpoint=project.forgetful, launch=False)
    assert len(result.dataset) == 6 and result.dataset.distinct("forgotten.detections.label") == ["square"]


@pytest.mark.slow
def test_a_view_trains_resumes_and_is_shown(project, tmp_path, capsys):
    train({**project.spec, "results_dir": tmp_path})
    written = tmp_path / "train/experiment.yaml"
    train(written, ["train.num_epochs=2"])
    assert "Resuming from" in capsys.readouterr().err
    assert "circle" in view(written, launch=False).dataset.distinct("new_model.detections.label")


def test_the_app_listens_on_loopback_until_interrupted(fo, project, monkeypatch, capsys):
    def interrupt(seconds):
        raise KeyboardInterrupt

    calls, session = [], SimpleNamespace(url="the address", wait=interrupt)
    monkeypatch.setattr(fo, "launch_app", lambda shown, **options: calls.append(options) or session)
    monkeypatch.setattr(fo, "close_app", lambda: calls.append("closed"))
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(DinoExtendError, match=f"cannot use port {port}"):
            view(project.spec, port=port)
    assert view(project.spec, port=port, wait=True).session is session
    assert calls[-2:] == [{"address": "127.0.0.1", "port": port}, "closed"]
    assert "App: the address" in capsys.readouterr().err


def test_an_app_that_does_not_start(fo, monkeypatch):
    def time_out(shown, address, port):
        raise fo.core.service.ServiceListenTimeout("server", port)

    monkeypatch.setattr(fo, "launch_app", time_out)
    with pytest.raises(DinoExtendError, match="did not start on port 5151"):
        launch_app(None, 5151)


@pytest.fixture(scope="module")
def dataset(fo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    samples = {
        "x/a.jpg": {"truth": boxes(fo, BAT), **verified(fo, [BAT, "Face"], ["Bag", "Tree"])},
        "y/A.jpg": {"truth": boxes(fo, "person", IsGroupOf=True), **verified(fo, ["Person"])},
        "y/A-2.jpg": {},
    }
    named = ({"filepath": str(write_image(folder / name)), **fields} for name, fields in samples.items())
    return make_dataset(fo, folder, *named)


def test_category_ids_are_class_ids_and_nothing_known_is_lost(dataset, tmp_path):
    checkpoint = write_remap(tiny_checkpoint(tmp_path / "a.pth", OLD), BAT)
    result = export_coco(dataset, tmp_path / "out", checkpoint=checkpoint)
    coco = json.loads(result.json_file.read_bytes())
    assert coco["categories"] == [{"id": class_id, "name": name} for class_id, name in enumerate(CLASSES)]
    entries = [(box["category_id"], box["bbox"], box["iscrowd"]) for box in coco["annotations"]]
    assert entries == [(4, BOX, 0), (1, BOX, 1)]
    assert (coco["images"][0]["neg_category_ids"], coco["images"][0]["not_exhaustive_category_ids"]) == ([3], [2])
    expected = ["CUICC", "CCUUU", "CUUUU"]
    assert states(load(result.source)[0], CLASSES) == states(read(dataset)[0], CLASSES) == expected
    assert (result.images, result.boxes[BAT]) == (3, 1) and str(result.json_file) in str(result)


def test_images_of_one_name_stay_apart(fo, dataset, tmp_path):
    result = export_coco(dataset.name, tmp_path, classes=CLASSES)
    back = fo.Dataset.from_dir(tmp_path, fo.types.COCODetectionDataset)
    copies, originals = back.values("filepath"), dataset.values("filepath")
    assert sorted(path.name for path in result.image_dir.iterdir()) == ["A-2-2.jpg", "A-2.jpg", "a.jpg"]
    assert [Path(path).read_bytes() for path in copies] == [Path(path).read_bytes() for path in originals]


def test_a_view_and_a_list_with_no_background(dataset, tmp_path, capsys):
    assert export_coco(dataset.limit(1), tmp_path, classes=[BAT]).boxes == {BAT: 1}
    assert f'"{BAT}" gets id 0' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give `checkpoint`, or"),
        ({"classes": "peoplenet"}, f'has boxes of "{BAT}", but the classes are BG, Person'),
        ({"classes": CLASSES, "label_field": "boxes"}, 'no Detections field "boxes"'),
    ],
)
def test_refusals_write_nothing(dataset, tmp_path, options, message):
    with pytest.raises(DinoExtendError, match=message):
        export_coco(dataset, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_unnamed_classes_need_names(dataset, tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "a.pth", 5)
    with pytest.raises(DinoExtendError, match="has no class names"):
        export_coco(dataset, tmp_path / "out", checkpoint=checkpoint)
    assert list(export_coco(dataset, tmp_path / "out", checkpoint=checkpoint, classes=CLASSES).boxes) == CLASSES


def test_a_folder_in_use_is_left_alone(dataset, tmp_path):
    (tmp_path / "labels.json").write_text("mine")
    with pytest.raises(DinoExtendError, match="is not empty"):
        export_coco(dataset, tmp_path, classes=CLASSES)
    assert (tmp_path / "labels.json").read_text() == "mine"


def test_a_full_disk_leaves_no_half_folder(dataset, tmp_path, monkeypatch):
    def fill_up(source, target):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_up)
    with pytest.raises(DinoExtendError, match="No space left"):
        export_coco(dataset, tmp_path / "out", classes=CLASSES)
    assert list(tmp_path.iterdir()) == []
