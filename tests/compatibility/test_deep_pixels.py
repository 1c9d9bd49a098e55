"""A model that release 9a38dab stored sees images of more than 8 bits as it did in training."""

import numpy as np
import pytest
import torch
from PIL import Image

from dino_extend import load, remap
from dino_extend.data.arrays import as_images
from dino_extend.data.images import open_image
from tests.compatibility.release import FILES

THERMAL = np.random.default_rng(0).integers(20_000, 30_000, (64, 64), dtype=np.uint16)


def as_the_release_read(path):
    with Image.open(path) as image:
        is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        return (image.convert("I").point(lambda value: value / 257) if is_16_bit else image).convert("RGB")


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", np.arange(65536, dtype=np.uint16).reshape(256, 256)),
        ("a.pgm", THERMAL),
        ("a.tif", THERMAL.astype(np.int32) - 25_000),
        ("a.tif", THERMAL.astype(np.float32) / 100),
    ],
)
def test_the_rule_gives_the_releases_pixels(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    expected = as_the_release_read(tmp_path / name).tobytes()
    assert open_image(tmp_path / name, "divided_by_257").tobytes() == expected
    assert as_images(pixels, "divided_by_257")[0].tobytes() == expected


@pytest.mark.parametrize("name", ["distill.pth", "export/distill.onnx"])
def test_predict_serves_it_as_it_was_trained(tmp_path, name):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    Image.fromarray(THERMAL).save(path := tmp_path / "a.png")
    model = load(FILES / name)
    expected, stretched = model.predict([as_the_release_read(path), open_image(path)], 0)
    for given in (path, THERMAL, Image.open(path)):
        assert model.predict(given, 0).scores.tolist() == expected.scores.tolist() != stretched.scores.tolist()


def test_a_copy_keeps_the_rule(tmp_path):
    copy = remap(FILES / "distill.pth", "star", output=tmp_path / "copy.pth").output
    assert load(copy).preprocessing.deep_pixels == "divided_by_257"


def test_a_file_of_unknown_input_size_keeps_the_rule(tmp_path):
    contents = torch.load(FILES / "remap.pth", weights_only=True)
    contents["dino_extend"]["preprocessing"] |= {"short_side": 800, "max_side": 1333}
    torch.save(contents, path := tmp_path / "old.pth")
    for each in (path, remap(path, "star").output, remap(path, input_size=64).output):
        assert load(each).preprocessing.deep_pixels == "divided_by_257"
