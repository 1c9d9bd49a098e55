"""Which files of a folder are images, and what is said of the others."""

from importlib.resources import files

import pytest
from PIL import Image

import dino_extend
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.images import list_images, list_media, open_image
from tests.datasets import SIZE, coco, found, one_box_each, prepare, write_coco, write_image, write_labels

HEIC = b"\0\0\0\x18ftypheic" + bytes(20)
OTHERS = {
    "phone.HEIC": (HEIC, "a HEIC image"),
    "scan": (bytes(128) + b"DICM", "a DICOM image"),
    "render.exr": (b"v/1\x01", "an OpenEXR image"),
    "camera.nef": (b"II*\0", "a camera's RAW image"),
    "figure.eps": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "a PostScript drawing"),
    "cut.gif": (b"GIF8", "an image (image/gif) that is damaged"),
    "clip.mp4": (b"", "a video"),
}
SCRATCH = {"model": {"backbone": "resnet_50"}}


@pytest.mark.parametrize("name", ["a.gif", "a.jp2", "a.jpe", "a.tga", "a.pcx", "a.avif", "a.pnm", "a.dib"])
def test_whatever_pillow_opens_is_listed_and_read(tmp_path, name):
    if name[1:] not in Image.registered_extensions():
        pytest.skip("this Pillow lacks the format")
    path = write_image(tmp_path / name)
    assert list_images([tmp_path]) == [path]
    assert open_image(path).size == SIZE


def test_an_image_needs_no_suffix_and_other_files_are_no_media(tmp_path, capsys):
    paths = [write_image(tmp_path / name, format="PNG") for name in ("frame", "shot.2024")]
    for name in ("README", "labels.cache", "Thumbs.db"):
        (tmp_path / name).write_bytes(b"P1 is no image" * 9)
    assert list_images([tmp_path]) == paths
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", OTHERS)
def test_other_media_is_named_with_what_it_is(tmp_path, name, capsys):
    image, (contents, kind) = write_image(tmp_path / "a.jpg"), OTHERS[name]
    (tmp_path / name).write_bytes(contents)
    assert list_images([tmp_path]) == [image]
    assert f"{name} is {kind}" in capsys.readouterr().err
    assert list_media(tmp_path) == [image, tmp_path / name]
    with pytest.raises(DinoExtendError) as raised:
        open_image(tmp_path / name)
    assert f"{name} is {kind}" in str(raised.value)


def test_the_content_outranks_the_suffix(tmp_path):
    (tmp_path / "phone.jpg").write_bytes(HEIC)
    with pytest.raises(DinoExtendError, match="is a HEIC image"):
        open_image(tmp_path / "phone.jpg")


def test_a_replay_folder_gives_every_image_and_names_the_rest(tmp_path):
    source = write_coco(tmp_path, coco(["Person"], one_box_each("Person")))
    gif = write_image(tmp_path / "replay" / "a.gif")
    gif.with_name("b.heic").write_bytes(HEIC)
    experiment = prepare(None, source, retention={"replay_sources": [{"image_dir": str(gif.parent)}]}, **SCRATCH)
    assert experiment.train.path(1) == gif
    assert "b.heic is a HEIC image" in found(experiment.report, "warning")["unsupported_media"]


def test_a_label_file_finds_an_image_of_any_format(tmp_path):
    labels = dict.fromkeys(["a.txt", "b.txt"], "0 0.5 0.5 0.2 0.2")
    source = write_labels(tmp_path, labels, ["a.gif"], class_names=["Person"])
    (tmp_path / "images" / "b.heic").write_bytes(HEIC)
    experiment = prepare(None, source, **SCRATCH)
    assert experiment.train.path(0).name == "a.gif"
    assert "b.heic is a HEIC image" in found(experiment.report, "error")["unreadable_image"]


def test_inference_runs_on_every_image_and_lists_the_rest_as_skipped(tmp_path, capsys):
    gif = write_image(tmp_path / "in" / "a.gif")
    (heic := gif.with_name("b.heic")).write_bytes(HEIC)
    result = dino_extend.inference(str(files("dino_extend") / "toy/detector.pth"), gif.parent, output=tmp_path / "out")
    assert (list(result.detections), result.skipped) == ([gif], [heic])
    assert "b.heic is a HEIC image" in capsys.readouterr().err
