import socket
from types import SimpleNamespace

import numpy as np
import pytest

from dino_extend import remap, train, view
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import drop_rows
from dino_extend.core.errors import DinoExtendError
from dino_extend.fiftyone_bridge.review import launch_app
from dino_extend.toy import DETECTOR, INPUT_SIDE, NEW_CLASS
from dino_extend.toy.scenes import write_scenes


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
        "train": {"pretrained_model_path": folder / "start.pth", "num_epochs": 1},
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
