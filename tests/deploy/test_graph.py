import pytest
import torch
from torch import nn

from dino_extend import DinoExtendError
from dino_extend.deploy.parity import check_parity
from dino_extend.models.architecture import FeatureMap, PixelChange, ResNetConfig
from dino_extend.models.backbones.foreign import BuildableConfig
from dino_extend.ops.onnx_plugin import PLUGIN, runnable
from tests.deploy.graphs import batch, nodes, onnx, random_detector, traced


def with_backbone(make, *maps, **options):
    shape = BuildableConfig("test", {}, maps, make=make, **options)
    return random_detector(backbone=shape, backbone_levels=tuple(range(len(maps))))


def with_ending(function, **changes):
    """A detector whose backbone is one convolution and then `function`."""

    class Body(nn.Conv2d):
        def forward(self, images):
            return function(super().forward(images))

    shape = BuildableConfig("test", {}, (FeatureMap("0", 8, 8, False),), make=lambda: Body(3, 8, 8, 8))
    return random_detector(backbone=shape, backbone_levels=(0,), **changes)


@pytest.fixture(scope="module")
def resnet():
    detector = random_detector(backbone=ResNetConfig(False, (1, 1, 1, 1)), backbone_levels=(0, 1))
    return detector, traced(detector, opset=20)


def test_the_plugin_node_is_as_in_tao(resnet):
    model = resnet[1]
    onnx.checker.check_model(model)
    constants = {node.output[0]: node.attribute[0].t for node in nodes(model, "Constant")}
    assert len(nodes(model, PLUGIN)) == 2
    for node in nodes(model, PLUGIN):
        assert node.domain == "nvidia"
        assert {each.name: each.s.decode() for each in node.attribute} == {
            "name": PLUGIN,
            "version": "1",
            "namespace": "",
        }
        shapes, starts = (onnx.numpy_helper.to_array(constants[name]) for name in node.input[1:3])
        assert (shapes.tolist(), starts.tolist()) == ([[16, 24], [8, 12], [4, 6]], [0, 384, 480])
        assert shapes.dtype == starts.dtype == "int32"


def test_resnet_at_the_highest_opset(resnet):
    portable = runnable(resnet[1])
    onnx.checker.check_model(portable, full_check=True)
    assert [(entry.domain, entry.version) for entry in portable.opset_import] == [("", 20)]
    assert check_parity(resnet[0], portable, [batch()]).ok(1e-5)


def test_fewer_tokens_than_queries_and_so_unusable_proposals():
    size = (416, 8)  # the outermost tokens are too near the edge, and have infinite box logits
    detector = with_ending(torch.relu, num_queries=90)
    assert check_parity(detector, traced(detector, size), [batch(size=size)]).ok(1e-4)


def test_a_timm_backbone_with_its_own_pixels_and_sizes():
    timm = pytest.importorskip("timm")
    detector = with_backbone(
        lambda: timm.create_model("test_convnext", features_only=True, out_indices=(1, 2)),
        FeatureMap("0", 32, 8, False),
        FeatureMap("1", 48, 16, False),
        size_multiple=40,
        pixels=PixelChange((1, 2, 3), (0, 1, 0), blue_first=True),
    )
    assert check_parity(detector, traced(detector), [batch()]).ok(1e-4)


@pytest.mark.slow
def test_a_keras_backbone(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    from dino_extend.models.backbones.keras import KerasBody

    layers = keras.layers
    stack = [layers.Conv2D(8, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D(4)]
    model = keras.Sequential([keras.Input((None, None, 3)), *stack])
    detector = with_backbone(lambda: KerasBody(model), FeatureMap("0", 8, 8, True))
    assert check_parity(detector, traced(detector), [batch()]).ok(1e-4)


def test_a_backbone_that_freezes_the_batch_size_fails_the_check():
    detector = with_ending(lambda x: x * len(x))
    model = traced(detector)
    assert check_parity(detector, model, [batch(1)]).ok()
    assert not check_parity(detector, model, [batch(2)]).ok()


def test_an_operator_that_onnx_lacks_is_named(capfd):
    with pytest.raises(DinoExtendError, match=r"cannot export this model at 96 x 64.*digamma"):
        traced(with_ending(torch.digamma))
    assert not capfd.readouterr().out
