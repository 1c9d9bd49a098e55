import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import constants
from markdown_it import MarkdownIt

from dino_extend import DinoExtendError, inspect, load, load_spec, share, toy, train
from dino_extend.checkpoint.add_on_file import add_on_bytes, add_on_of, read_add_on
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.cli import app
from dino_extend.models.add_ons.config import AccurateConfig
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import with_add_on
from tests.hub import Repository, loopback_hub

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with loopback_hub(monkeypatch, tmp_path / "cache") as repositories:
        yield repositories


@pytest.fixture(scope="module")
def triangle():
    return add_on_of(with_add_on(open_checkpoint(toy.DETECTOR), "triangle", noise=0.01), "triangle")


@pytest.fixture
def write(triangle):
    def written(base=None, head=None, **changes):
        header = replace(triangle.header, **changes)
        header = replace(header, base=replace(header.base, name=base or header.base.name))
        header = replace(header, parts=(replace(header.parts[0], head=head),)) if head else header
        Path("own.safetensors").write_bytes(add_on_bytes(header, triangle.tensors))
        return "own.safetensors"

    return written


def card_of(result):
    """Its settings, and its text as HTML."""
    _, settings, text = result.card.read_text().split("---\n", 2)
    return yaml.safe_load(settings), MarkdownIt("js-default", {"html": True}).render(text)


def is_same(first, second):
    with torch.no_grad():
        return all(map(torch.equal, *(load(toy.DETECTOR, add_ons=each)(IMAGES) for each in (first, second))))


@pytest.mark.slow
def test_a_trained_add_on_has_its_metrics_and_nothing_of_its_images(tmp_path):
    seen, unseen = (write_scenes(tmp_path / f"secret{seed}", 8, seed=seed, labelled=["triangle"]) for seed in (0, 1))
    spec = {
        "results_dir": "run",
        "dataset": {"train_data_sources": seen, "val_data_sources": unseen, "workers": 0, "batch_size": 8},
        "model": {"add_classes": ["triangle"]},
        "train": {"pretrained_model_path": toy.DETECTOR, "num_epochs": 1, "retention": {"mode": "exact"}},
    }
    trained = train(spec, ["train.retention.branch_depth=decoder"])
    result, (new,) = share(trained.add_on, "out"), trained.comparison.new
    assert f"| {100 * new.after.ap:.1f} | {100 * new.after.ap50:.1f} | {new.after.boxes} |" in result.card.read_text()
    assert "8 validation images" in result.card.read_text()
    private = ["secret", str(tmp_path), str(toy.DETECTOR.parent), "0001.jpg"]
    private += read_add_on(trained.add_on).header.parts[0].trained_on
    assert sorted(result.folder.iterdir()) == [result.card, result.add_on]
    assert not [text for text in private for path in result.folder.iterdir() if text.encode() in path.read_bytes()]
    assert is_same(trained.add_on, result.folder)


def test_a_push_is_private_and_loads_by_its_id(hub, write, monkeypatch):
    Path("out").mkdir(), Path("out/notes.txt").write_text("not for the hub")
    first = share(write(), "out", push="owner/triangle")
    assert hub["owner/triangle"].private and not first.is_public
    assert hub["owner/triangle"].files == {path.name: path.read_bytes() for path in (first.card, first.add_on)}
    assert is_same("own.safetensors", "owner/triangle")
    share(write(classes=("wedge",)), "out", push="owner/triangle")
    assert (inspect("owner/triangle").classes, inspect(first.hub_id).classes) == (("wedge",), ("triangle",))
    with pytest.raises(DinoExtendError, match="owner/triangle is an add-on"):
        load("owner/triangle")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load(toy.DETECTOR, add_ons=[first.hub_id]).classes[-1] == "triangle"


@pytest.mark.parametrize("task", ["train", "evaluate", "inference", "export"])
def test_a_spec_takes_hub_ids_and_files(task, tmp_path):
    spec = load_spec({task: {"add_ons": ["owner/name@v1", "run/own.safetensors"]}})
    assert getattr(spec, task).add_ons == [Path("owner/name@v1"), tmp_path / "run/own.safetensors"]
    assert getattr(load_spec({}, [f"{task}.add_ons=owner/name"]), task).add_ons == [Path("owner/name")]


def test_the_commands_and_the_advice_that_they_print(hub, write, tmp_path, capsys):
    app(["share", write(), "-o", "out", "--push", "owner/t", "--public", "--license", "mit"], standalone_mode=False)
    assert not hub["owner/t"].private
    advice = shlex.split(capsys.readouterr().out.partition("To use it: ")[2])
    images = write_scenes(tmp_path / "scenes", 1, seed=0)["image_dir"]
    app(["inference", str(toy.DETECTOR), str(images), *advice, "--only-class", "triangle"], standalone_mode=False)


@pytest.mark.parametrize(
    ("name", "there", "message"),
    [
        ("owner/t", Repository(), "is public, so nothing was pushed"),
        ("owner/t", Repository({"config.json": b"{}"}, private=True), "something other than an add-on"),
        ("other/t", Repository(), "You may not write there.*hf auth login"),
        ("t", Repository(), "Give OWNER/NAME"),
    ],
)
def test_a_push_that_would_do_harm_or_cannot_be_made(hub, write, name, there, message):
    hub["owner/t"], before = there, dict(there.files)
    with pytest.raises(DinoExtendError, match=message):
        share(write(), "out", push=name)
    assert there.files == before and list(hub) == ["owner/t"]


def test_the_licences_of_the_base_and_the_encoders(hub, write, capsys):
    hub["owner/base"] = Repository({"README.md": b"---\nlicense: cc-by-nc-4.0\n---\nText"})
    hub["owner/owl"] = Repository({"README.md": b"---\nlicense: mit\n---\n"})
    settings, page = card_of(share(write("owner/base"), "out"))
    assert (settings["license"], settings["base_model"]) == ("cc-by-nc-4.0", ["owner/base"])
    assert "keeps its base's licence" in page and "inference owner/base photo.jpg" in page
    assert card_of(share(write("owner/base"), "out", license="mit"))[0]["license"] == "mit"
    assert "owner/base is under cc-by-nc-4.0" in capsys.readouterr().err
    settings, page = card_of(share(write(head=AccurateConfig("owner/owl@main", "facebook/dinov2-small@a", 32)), "out"))
    assert (settings["license"], settings["base_model"]) == ("unknown", ["owner/owl", "facebook/dinov2-small"])
    assert "owner/owl@main</a>: mit" in page and "dinov2-small@a</a>: apache-2.0" in page
    with pytest.raises(DinoExtendError, match="nobody else has"):
        share(write(head=AccurateConfig("/home/me/owl", "facebook/dinov2-small", 32)), "out")


def test_users_text_stays_text(write):
    text = "*a* | <b>_b_</b> [c](d) `e` &amp; hard_hat"
    page = card_of(share(write(classes=(text,)), "out", data_credit=f"{text}\n---\n# Heading"))[1]
    shown = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert f"<td>{shown}</td>" in page and f"<p>Credit: {shown} --- # Heading</p>" in page


def test_another_runs_report_gives_no_metrics_and_a_failure_is_repeated(write):
    other = {"name": "star", "status": "new", "boxes": 9, "after": {"AP": 0.9, "AP50": 1}}
    Path("report.json").write_text(json.dumps({"format_version": 1, "images": 3, "per_class": [other]}))
    page = card_of(share(write(failures=("New classes: not learnt.",)), "out"))[1]
    assert "accuracy is not reported" in page and "New classes: not learnt." in page


def test_nothing_of_the_users_is_overwritten(write):
    Path("README.md").write_text("mine")
    with pytest.raises(DinoExtendError, match="not an add-on's card"):
        share(write(), ".")
    with pytest.raises(DinoExtendError, match="never overwritten"):
        share(share(write(), "out").add_on, "out")
    assert Path("README.md").read_text() == "mine"


def test_an_id_that_is_not_there(hub):
    with pytest.raises(DinoExtendError, match="owner/typo does not exist as a file or a folder, and cannot be fetched"):
        load(toy.DETECTOR, add_ons="owner/typo")
