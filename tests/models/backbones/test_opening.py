"""Factories and timm models: their maps, sizes, pixel values and weights."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from dino_extend import DinoExtendError
from dino_extend.checkpoint.backbone import load_backbone
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.backbones.opening import pretrained_timm
from dino_extend.spec import load_spec
from tests.models.backbones.samples import TINY_TIMM, Steps

PIXELS = torch.rand(2, 3, 70, 90, generator=torch.Generator().manual_seed(0))
TINY_SWIN = {"embed_dim": 6, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 1, 1]}


def normalised(mean=Preprocessing.mean, std=Preprocessing.std):
    return (PIXELS - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def found(detector):
    return [(one.name, one.channels, one.stride) for one in detector.architecture.backbone.maps]


@pytest.mark.parametrize(
    ("form", "keys", "maps"),
    [
        ("list", {}, [("2", 6, 8), ("3", 7, 16), ("4", 8, 32)]),
        ("tuple", {}, [("2", 6, 8), ("1", 7, 16), ("0", 8, 32)]),
        ("single", {}, [("0", 7, 16)]),
        ("dict", {"backbone_layers": "p5,p2"}, [("p2", 5, 4), ("p5", 8, 32)]),
        ("list", {"return_interm_indices": [0, 2, 4]}, [("1", 5, 4), ("3", 7, 16)]),
    ],
)
def test_maps_are_discovered(detector_with, mine, form, keys, maps):
    detector = detector_with(f"{mine}:Steps", backbone_args={"form": form}, **keys)
    assert found(detector) == maps and detector.architecture.num_levels == 4
    shapes = [one.shape for one in detector.backbone(torch.zeros(1, 3, 64, 96))]
    assert shapes == [(1, 64 // stride, 96 // stride, channels) for _, channels, stride in maps]
    assert detector(PIXELS).pred_boxes.isfinite().all()


def test_images_are_stretched_for_a_module_that_cannot_take_every_size(detector_with, mine):
    assert detector_with(f"{mine}:Merging").backbone(PIXELS)[0].shape == (2, 6, 6, 7)
    assert detector_with(f"{mine}:lazy").backbone(PIXELS[:, :, :3])[0].shape == (2, 1, 11, 6)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("OneSize", {}, r"failed on a 192 x 128 image.*mine.py, line.*single size"),
        ("Steps", {"backbone_args": {"form": "pooled"}}, r"no feature map.*\[1, 8, 1, 1\]"),
        ("Steps", {"backbone_args": {"wide": 3}}, r"wide.*model.backbone_args"),
        ("Steps", {"backbone_layers": "c3"}, r"c3, which is no map.*2 \(6 channels, stride 8\)"),
        ("Steps", {"backbone_layers": "0,1,2", "num_feature_levels": 2}, "at most 2"),
        ("Steps", {"backbone_args": {"form": "single"}, "return_interm_indices": [1]}, r"strides \[8\]"),
        ("nothing", {}, "returned a NoneType"),
        ("shared", {}, "same module twice"),
        ("STEP", {}, "not a factory"),
    ],
)
def test_a_factory_that_cannot_serve_says_why(detector_with, mine, name, keys, message):
    with pytest.raises(DinoExtendError, match=message):
        detector_with(f"{mine}:{name}", **keys)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("timm:resnet18.a1_in1", {}, "Did you mean timm:resnet18.a1_in1k"),
        ("timm:local-dir:folder", {}, "not among the models of timm"),
        (TINY_TIMM, {"backbone_args": {"checkpoint_path": "a.pth"}}, "only numbers"),
        ("resnet18", {}, "timm:NAME"),
        ("resnet18.a1_in1k", {}, "write timm:resnet18.a1_in1k"),
        ("timm/resnet18.a1_in1k", {}, "write timm:resnet18.a1_in1k"),
        ("resnet_34", {"backbone_layers": "c3"}, "backbone_layers is for timm"),
    ],
)
def test_other_names_are_refused(detector_with, name, keys, message):
    with pytest.raises(DinoExtendError, match=message):
        detector_with(name, **keys)


def test_the_spec_reads_paths_from_its_folder_and_arguments_as_values(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text("model:\n  backbone: mine.py:make\n  old_backbone: nets\\a.h5\n  backbone_args: {a: 1, b: '2'}\n")
    model = load_spec(path, ["model.backbone_args.c=false"]).model
    assert (model.backbone, model.old_backbone) == (f"{tmp_path}/mine.py:make", f"{tmp_path}/nets/a.h5")
    assert model.backbone_args == {"a": 1, "b": "2", "c": False}
    with pytest.raises(DinoExtendError, match=r"go in model\.backbone_args"):
        load_spec({"model": {"backbone": {"_target_": "mine.py:make"}}})
    with pytest.raises(DinoExtendError, match="cannot hold a _target_"):
        load_spec({"model": {"backbone_args": {"norm": [{"_target_": "torch.nn.GroupNorm"}]}}})


def test_swin_is_channels_last_and_takes_any_size(detector_with):
    detector = detector_with("timm:swin_tiny_patch4_window7_224", backbone_args=TINY_SWIN)
    assert found(detector) == [("1", 12, 8), ("2", 24, 16), ("3", 48, 32)]
    images = PIXELS[..., :68, :88]
    torch.testing.assert_close(detector.backbone(images), detector.backbone.body(images)[1:])
    assert detector.backbone(PIXELS)[0].shape == (2, 9, 12, 12)


def test_a_vit_takes_any_size_and_gets_its_own_mean_and_std(detector_with):
    backbone = detector_with("timm:test_vit").backbone
    assert backbone.config.source == "timm:test_vit.r160_in1k" and backbone.body.pretrained_cfg["std"][0] == 0.5
    expected = [one.permute(0, 2, 3, 1) for one in backbone.body(normalised([0.5] * 3, [0.5] * 3))]
    torch.testing.assert_close(backbone(normalised()), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")  # the tracer's doubts about sizes
def test_a_traced_vit_resizes_its_positional_encoding_with_operators_that_onnx_has(detector_with):
    backbone, images = detector_with("timm:test_vit", backbone_args={"depth": 3}).backbone, torch.randn(1, 3, 64, 200)
    traced = torch.jit.trace(backbone, images, check_trace=False, strict=False)
    assert "aten::_upsample" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(images), backbone(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("caffe", PIXELS.flip(1) * 255 - torch.tensor([103.939, 116.779, 123.68])[:, None, None]),
        ("tf", PIXELS * 2 - 1),
        ("raw", PIXELS * 255),
        ("unit", PIXELS),
        ("torch", normalised()),
    ],
)
def test_a_backbone_gets_the_pixel_values_that_it_expects(detector_with, mine, style, expected):
    backbone, seen = detector_with(f"{mine}:Steps", backbone_preprocessing=style).backbone, []
    backbone.body.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    backbone(normalised())
    torch.testing.assert_close(seen[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_a_timm_classifiers_file_fills_its_feature_extractor(detector_with, tmp_path, capsys, name):
    classifier, detector = timm.create_model(name).eval(), detector_with(f"timm:{name}")
    save_file(classifier.state_dict(), tmp_path / "model.safetensors")
    load_backbone(detector, tmp_path / "model.safetensors")
    images = torch.randn(1, 3, 160, 160)
    expected = classifier.forward_intermediates(images, indices=1, intermediates_only=True)[0]
    torch.testing.assert_close(detector.backbone.body(images)[-1], expected)
    assert not capsys.readouterr().err


def test_a_wrapped_file_fills_a_factorys_module_or_is_refused(detector_with, mine, tmp_path, capsys):
    detector, path = detector_with(f"{mine}:Steps"), tmp_path / "weights.pth"
    state = Steps().state_dict() | {"steps.5.0.weight": torch.ones(1)}
    torch.save({"state_dict": {f"module.encoder.{key}": value for key, value in state.items()}}, path)
    load_backbone(detector, path)
    assert all(torch.equal(value, state[key]) for key, value in detector.backbone.body.state_dict().items())
    assert "deeper model's" in capsys.readouterr().err
    torch.save(Steps(width=5).state_dict(), path)
    with pytest.raises(DinoExtendError, match=r"does not hold the weights.*steps\.0\.0\.weight"):
        load_backbone(detector, path)


def test_a_timm_model_without_published_weights_says_what_to_do(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "_resolve_pretrained_source", lambda _: ("", ""))
    with pytest.raises(DinoExtendError, match=r"backbone_args\.pretrained=false"):
        pretrained_timm(TINY_TIMM, {})
