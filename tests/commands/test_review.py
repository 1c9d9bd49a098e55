import json
import shlex
import shutil
from pathlib import Path

import pytest

import dino_extend
from dino_extend.cli import main
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.add_ons.accurate.encoders import Encoders
from dino_extend.models.dino.detector import Dino
from dino_extend.reviewing import pool as pools
from dino_extend.spec import load_spec
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.datasets import clip
from tests.decisions import box, decision, on_image, on_pool_image, write_decisions
from tests.encoders import write_encoders
from tests.videos import make_video

BRIEF = ["train.num_epochs=1", "train.repeats=1", "dataset.workers=0"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return write_encoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_scenes(tmp_path / "data", 8, seed=1, labelled=["triangle"])
    write_scenes(tmp_path / "pool", 4, seed=2)


def follow(result, *more):
    """Runs the commands of its "Next:" line."""
    for command in str(result).rpartition("Next: ")[2].splitlines()[-1].split(" && "):
        with pytest.raises(SystemExit) as stop:
            main([*shlex.split(command)[1:], *more * (" init " not in command)])
        assert stop.value.code in (0, 1)  # 1 if a class is not learnt, which random encoders need not


def accept_one(result, name):
    """And mark its image complete."""
    image = on_pool_image(
        Path(result.to_label[0]["image"]), decision(None, box(name, [9, 9, 60, 60], 0.5)), complete=True
    )
    write_decisions(result.decisions, [name], image)


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **keys: calls.append(1) or original(*given, **keys))
    return calls


def measured(result):
    return tuple(json.loads(result.json_file.read_bytes())["measured"][key] for key in ("detector", "images"))


@pytest.mark.slow
def test_add_review_decide_and_add_again(encoders, monkeypatch, capsys):
    labels = Path("data/annotations.json").read_bytes()
    added = dino_extend.add(
        DETECTOR, "data", output="added", merge=["triangle=my shape"], overrides=[*encoders, *BRIEF]
    )
    encoded, ran = calls_of(monkeypatch, Encoders, "forward"), calls_of(monkeypatch, Dino, "forward")
    follow(added)
    assert "Too few of these images are new" in capsys.readouterr().out
    assert not encoded  # `add` has cached them all

    result = dino_extend.review(added.weights, "data", pool=["pool", "data"], count=3)
    stored = json.loads(result.json_file.read_bytes())
    assert (stored["classes"], stored["pool_images"], measured(result)) == (["my shape"], 4, ("probe", 8))
    assert [stored[key] for key in ("mistakes", "suspect_labels")] == [result.mistakes, result.suspect_labels]
    assert len({one["image"] for one in result.to_label}) == 3
    assert not ran
    accept_one(result, "my shape")
    follow(result)
    assert "added 1 image (1 complete)" in capsys.readouterr().err
    assert json.loads(Path("added/add.json").read_bytes())["decisions"] == [str(result.decisions)]
    assert load_spec("added/train.yaml").dataset.decisions == [result.decisions]

    again = dino_extend.review(added.weights, "data", pool="pool")
    assert {one["image"] for one in again.to_label} == set(map(str, Path("pool/images").absolute().iterdir())) - {
        result.to_label[0]["image"]
    }
    assert again.decisions != result.decisions
    assert Path("data/annotations.json").read_bytes() == labels

    write_scenes(Path("fresh").absolute(), 20, seed=5, labelled=["triangle"])
    assert measured(dino_extend.review(added.weights, ["data", "fresh"])) == ("model", 20)


@pytest.mark.slow
def test_a_fast_add_on_stays_fast(encoders):
    added = dino_extend.add(DETECTOR, "data", output="added", fast=True, overrides=[*encoders, *BRIEF])
    result = dino_extend.review(DETECTOR, "data", pool="pool", add_ons=[added.add_on])
    accept_one(result, "triangle")
    follow(result)
    spec = load_spec("added/train.yaml")
    assert (spec.train.retention.add_on, spec.dataset.decisions) == ("fast", [result.decisions])


@pytest.mark.slow
def test_a_plain_checkpoint_is_measured_only_where_it_is_known_not_to_have_trained(encoders, capsys):
    write_scenes(Path("shapes/train").absolute(), 6, seed=3, labelled=OLD_CLASSES)
    unsplit = dino_extend.review(DETECTOR, "shapes", overrides=encoders)
    assert (measured(unsplit), "add --unseen" in str(unsplit)) == (("probe", 6), True)
    assert measured(dino_extend.review(DETECTOR, "shapes", unseen=True, overrides=encoders)) == ("model", 6)

    write_scenes(Path("shapes/val").absolute(), 9, seed=4, labelled=OLD_CLASSES)
    result = dino_extend.review(DETECTOR, "shapes", pool="pool", overrides=encoders)
    assert measured(result) == ("model", 9)
    assert float(str(result).split()[1]) > 50
    accept_one(result, "circle")
    follow(result, *BRIEF)
    trained = next(Path("review").rglob("dino_model_final.pth"))
    assert "added 1 image" in "".join(capsys.readouterr())

    later = dino_extend.review(trained, "shapes", pool="pool", output="later", overrides=encoders)
    accept_one(later, "square")
    follow(later)
    assert load_spec(next(Path("later").rglob("experiment.yaml"))).dataset.decisions == [
        result.decisions,
        later.decisions,
    ]


@pytest.mark.slow
def test_an_onnx_file_proposes_boxes_and_the_export_trains_as_it_is(encoders):
    pytest.importorskip("onnxruntime")
    keys = {"checkpoint": str(DETECTOR), "onnx_file": "m.onnx", "input_width": 64, "input_height": 64}
    dino_extend.export({"export": keys})
    write_scenes(Path("val").absolute(), 8, seed=4, labelled=OLD_CLASSES)
    result = dino_extend.review("m.onnx", "val", pool="pool", overrides=encoders)
    assert measured(result) == ("model", 8)
    exported, truth = json.loads(result.export.read_bytes()), json.loads(Path("pool/annotations.json").read_bytes())
    assert len(exported["annotations"]) == pytest.approx(
        sum(one["category_id"] < 3 for one in truth["annotations"]), abs=2
    )
    assert all(one["model_labelled"] for one in exported["annotations"])
    assert dino_extend.validate(dino_extend.init(DETECTOR, result.export.parent).path).ok


@pytest.mark.slow
def test_labels_are_checked_before_any_training_and_a_decided_one_is_not_asked_again(encoders):
    first = dino_extend.review(DETECTOR, "data", output="data/review", pool="pool", overrides=encoders)
    assert "has none of these classes" in str(first)
    asked = first.suspect_labels[0]
    answer = on_image(Path(asked["image"]), decision(asked["label"], asked["proposal"], accepted=False))
    file = write_decisions(first.decisions, ["triangle"], answer)
    second = dino_extend.review(DETECTOR, "data", output="data/review", decisions=file, overrides=encoders)
    assert asked not in second.suspect_labels
    assert second.suspect_labels[0] in first.suspect_labels


@pytest.mark.slow
def test_frames_outlive_the_cache_and_a_corrected_export_is_kept(encoders, capsys):
    video = make_video(Path("clips/a b.mp4").absolute(), clip(0, 20))
    Path("clips/broken.jpg").write_bytes(b"no image")
    result = dino_extend.review(DETECTOR, "data", pool="clips", overrides=encoders)
    assert "broken.jpg" in capsys.readouterr().err
    assert sorted((one["video"], one["frame"]) for one in result.to_label) == [
        (str(video), at) for at in (0, 5, 10, 15)
    ]
    assert dino_extend.review(DETECTOR, "data", pool="clips", overrides=encoders).export == result.export
    result.export.write_text("corrected")
    assert dino_extend.review(DETECTOR, "data", pool="clips", overrides=encoders).export != result.export
    assert result.export.read_text() == "corrected"
    shutil.rmtree("cache")
    assert all(Path(one["image"]).is_file() for one in result.to_label)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"output": "pool"}, "pool holds files that `review` did not write"),
        ({"count": 0}, "--count is 0"),
        ({"pool": "absent"}, "absent does not exist"),
        ({"pool": "pool/annotations.json"}, "no images or videos in"),
        ({"pool": ["pool", "data"]}, "has 12 images and frames, and the limit is 10"),
        ({"decisions": "data/annotations.json"}, "is not a decisions file"),
        ({"ignore": ["triangle"]}, "no boxes to review in"),
    ],
)
def test_bad_input_is_refused_before_any_encoder_is_loaded(monkeypatch, keys, message):
    monkeypatch.setattr(pools, "MAX_IMAGES", 10)
    with pytest.raises(DinoExtendError, match=message):
        dino_extend.review(DETECTOR, "data", overrides=["train.retention.encoders.detector=absent"], **keys)
    assert not Path("review").exists()
