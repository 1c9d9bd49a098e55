"""Keras files as backbones.

Keras 2.2.4 on TensorFlow 1.15 wrote `cases/keras2.hdf5`: a small channels-first classifier with random weights, a
frozen layer and a frozen batch norm, as TAO's TF1 backbones can have. `keras2.npz` holds two maps that it computed.
"""

import copy
import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dino_extend import DinoExtendError
from dino_extend.models.backbones.keras import import_keras, open_keras
from dino_extend.models.layers import batch_norms
from tests.models.backbones.samples import keras_classifier
from tests.tao_cases import CASES

LAYERS = ["c3", "c4", "c5"]
IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def saved(keras, tmp_path_factory):
    path = tmp_path_factory.mktemp("keras") / "net.keras"
    model = keras_classifier()
    model.trainable = False  # as transfer learning leaves it
    model.save(path)
    return path


def statistics(module):
    return [norm.running_mean.clone() for norm in batch_norms(module)]


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".hdf5"])
def test_each_format_gives_kerass_own_maps_at_any_size(keras, tmp_path, suffix):
    model = keras_classifier()
    model.save(tmp_path / f"net{suffix}")
    body = open_keras(tmp_path / f"net{suffix}", ["c4", "c2"]).eval()
    expected = keras.Model(model.input, model.get_layer("c4").output)(IMAGES.permute(0, 2, 3, 1))
    torch.testing.assert_close(body(IMAGES)["c4"], expected.cpu())
    assert body(torch.zeros(1, 3, 100, 36))["c2"].shape == (1, 25, 9, 5)


def test_a_keras_2_file_gives_what_keras_2_computed_and_learns(keras):
    expected = {name: torch.tensor(value) for name, value in np.load(CASES / "keras2.npz").items()}
    images = expected.pop("images")
    body = open_keras(CASES / "keras2.hdf5", list(expected)).eval()
    torch.testing.assert_close(body(images), expected, atol=1e-4, rtol=1e-5)
    before = statistics(body)
    body.train()(IMAGES)["block_2_relu"].sum().backward()
    assert all(parameter.grad is not None for parameter in body.parameters())
    assert not any(map(torch.equal, before, statistics(body)))


def test_a_sequential_model_as_tf_keras_wrote_it(keras, tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "old.h5"
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.DepthwiseConv2D(2, 2, name="map")]).save(path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        layers = config["config"]["layers"]
        layer = layers[-1]["config"]
        layer["batch_input_shape"] = layers.pop(0)["config"]["batch_shape"]
        layer["groups"], layer["bias_initializer"]["config"]["dtype"] = 1, "float32"
        file.attrs["model_config"] = json.dumps(config)
    written = path.read_bytes()
    assert open_keras(path, ["map"])(IMAGES)["map"].shape == (2, 32, 32, 3) and path.read_bytes() == written


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_layers_of_a_nested_model_come_after_the_layers_before_it(keras, tmp_path, suffix):
    inner, scaling = keras_classifier(), keras.layers.Normalization()
    scaling.adapt(3 * np.random.default_rng(0).random((2, 4, 4, 3)))
    keras.Sequential([keras.Input((64, 64, 3)), scaling, inner]).save(tmp_path / f"net{suffix}")
    body = open_keras(tmp_path / f"net{suffix}", ["c3"]).eval()
    expected = keras.Model(inner.input, inner.get_layer("c3").output)(scaling(IMAGES.permute(0, 2, 3, 1)))
    torch.testing.assert_close(body(IMAGES)["c3"], expected.cpu())
    assert body(torch.zeros(1, 3, 80, 40))["c3"].shape == (1, 10, 5, 6)


def test_keys_depend_on_neither_kerass_numbering_nor_the_specs_order(keras, saved, tmp_path):
    keras_classifier().save(tmp_path / "again.keras")
    first, second = open_keras(saved, LAYERS).eval(), open_keras(tmp_path / "again.keras", LAYERS[::-1]).eval()
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(first(IMAGES), second(IMAGES))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda body: pickle.loads(pickle.dumps(body))])
def test_batch_norms_follow_their_own_modes_and_a_copy_is_independent(saved, clone):
    original = open_keras(saved, LAYERS)
    body = clone(original).train()
    batch_norms(body)[1].eval()
    body(IMAGES)["c5"].square().sum().backward()
    assert [bool(mean.any()) for mean in statistics(body)] == [True, False, True, True, True]
    assert all(parameter.grad.any() for name, parameter in body.named_parameters() if name.endswith("weight0"))
    assert not any(mean.any() for mean in statistics(original))
    assert all(parameter.grad is None for parameter in original.parameters())


def test_it_follows_its_tensors_to_another_device(saved):
    maps = open_keras(saved, LAYERS).eval().to("meta")(IMAGES.to("meta"))
    assert maps["c5"].is_meta and maps["c5"].shape == (2, 2, 2, 8)


def test_recomputing_gives_the_same_gradients_and_statistics_under_autocast(detector_with, saved):
    plain = detector_with(saved, backbone_layers=LAYERS).backbone.train()
    recomputing = copy.deepcopy(plain)
    recomputing.recompute = True
    for backbone in (plain, recomputing):
        with torch.autocast("cpu", torch.bfloat16):
            loss = backbone(IMAGES)[-1].float().square().sum()
        loss.backward()
    torch.testing.assert_close(statistics(plain), statistics(recomputing))
    torch.testing.assert_close(*([one.grad for one in both.parameters()] for both in (plain, recomputing)))


def test_dropout_follows_pytorchs_seed(keras, tmp_path):
    keras_classifier(dropout=0.5).save(tmp_path / "net.keras")
    body, maps = open_keras(tmp_path / "net.keras", ["c3"]).train(), []
    with torch.random.fork_rng(devices=[]):
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            maps.append(body(IMAGES)["c3"])
    assert torch.equal(maps[0], maps[2]) and not torch.equal(maps[0], maps[1])
    assert body.eval()(IMAGES)["c3"].all()


def test_a_factory_can_return_a_keras_model(keras, detector_with, mine):
    first, second = (detector_with(f"{mine}:keras_maps") for _ in range(2))
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(first(IMAGES[..., :50]), second(IMAGES[..., :50]))


@pytest.mark.parametrize("layers", [[], ["c3", "C4"]])
def test_a_wrong_layer_lists_the_candidates(saved, layers):
    with pytest.raises(DinoExtendError, match=r"(?s)model.backbone_layers.*4 x 4 x 7: .*c4"):
        open_keras(saved, layers)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_safe_mode_stays_on(keras, tmp_path, suffix):
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda x: x * 2)]).save(tmp_path / f"net{suffix}")
    with pytest.raises(DinoExtendError, match="holds Python code"):
        open_keras(tmp_path / f"net{suffix}", LAYERS)


def test_files_that_are_no_whole_model(keras, saved, tmp_path):
    keras_classifier().save_weights(tmp_path / "net.weights.h5")
    keras.Sequential([keras.Input((8, 8, 1)), keras.layers.ReLU()]).save(tmp_path / "grey.keras")
    (tmp_path / "cut.keras").write_bytes(saved.read_bytes()[:999])
    (tmp_path / "cut.h5").write_bytes((CASES / "keras2.hdf5").read_bytes()[:999])
    messages = {"net.weights.h5": "no architecture", "grey.keras": "colour image", "gone.h5": "does not exist"}
    for name, message in (messages | {"cut.keras": "damaged", "cut.h5": "damaged"}).items():
        with pytest.raises(DinoExtendError, match=message):
            open_keras(tmp_path / name, LAYERS)


def test_keras_on_another_back_end_is_explained(monkeypatch):
    loaded = SimpleNamespace(__version__="3.12", backend=SimpleNamespace(backend=lambda: "jax"), __spec__=None)
    monkeypatch.setitem(sys.modules, "keras", loaded)
    with pytest.raises(DinoExtendError, match=r"jax back end.*KERAS_BACKEND=torch"):
        import_keras()
