"""Patterns, lists and URLs, wherever a command takes images."""

import re
from pathlib import Path

import pytest

from dino_extend import DinoExtendError, inference, label, load
from dino_extend.data.images import list_images
from dino_extend.toy import DETECTOR
from tests.datasets import write_image

PNGS = ["images/a.png", "images/b [1].png"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (folder := tmp_path / "set [2]").mkdir()
    monkeypatch.chdir(folder)
    for name in (*PNGS, "images/c.jpg", "images/.hidden.png", "images/night/d.jpg"):
        write_image(Path(name))
    Path("images/a.txt").write_text("0 .5 .5 .2 .2")
    Path("list.txt").write_text('# chosen\r\nimages\\a.png\r\n\r\n"./images/b [1].png" \r\n', encoding="utf-8-sig")


def relative(paths):
    return [path.relative_to(Path.cwd()).as_posix() for path in paths]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("images/*.png", PNGS),
        ("images/b [1].png", PNGS[1:]),
        ("**/*.jpg", ["images/c.jpg", "images/night/d.jpg"]),
        ("images/*", [*PNGS, "images/c.jpg", "images/night/d.jpg"]),
        ("images/**", [*PNGS, "images/c.jpg", "images/night/d.jpg"]),
        ("list.txt", PNGS),
    ],
)
def test_what_each_stands_for(given, expected):
    assert relative(list_images([Path(given).absolute()])) == expected


@pytest.mark.parametrize("given", ["images/*.png", "list.txt"])
def test_every_command_takes_them(given):
    assert relative(found.source for found in load(DETECTOR).predict(given)) == PNGS
    assert relative(inference(DETECTOR, given).detections) == PNGS
    labelled = label(given, model=DETECTOR)
    assert (labelled.images, labelled.image_dir) == (2, Path("images").absolute())


def test_a_pattern_gives_a_list_even_of_one():
    assert relative(found.source for found in load(DETECTOR).predict("images/*.jpg")) == ["images/c.jpg"]


@pytest.mark.parametrize(
    ("given", "message"), [("images/*.bmp", "matches no image"), ("images/a.txt", "line 1: 0 .5 .5 .2 .2 does not")]
)
def test_one_without_images_says_so(given, message):
    with pytest.raises(DinoExtendError, match=message):
        list_images([given])


@pytest.mark.parametrize("url", ["http://127.0.0.1:8000/a.png?size=2", "s3://bucket/a.png"])
def test_a_url_is_not_taken_for_a_path(url):
    Path("urls.txt").write_text(url)
    for run in (load(DETECTOR).predict, lambda given: inference(DETECTOR, given)):
        for given in (url, "urls.txt"):
            with pytest.raises(DinoExtendError, match=f"^{re.escape(url)} is a URL, and URLs are not opened"):
                run(given)
