"""Each kind of backbone through training, a new class and an export; and swapping."""

import shutil

import pytest
import timm
import torch

from dino_extend import DinoDataModule, DinoExtendError, DinoModule, export, load, remap, train, validate
from dino_extend.checkpoint.detector import build_detector, checkpoint_of
from dino_extend.checkpoint.layouts.tao import BODY
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.models.architecture import BACKBONES, ResNetConfig
from dino_extend.models.backbones.opening import pretrained_timm
from dino_extend.models.layers import batch_norms
from dino_extend.prepare.student import fresh_parts
from tests.datasets import BAT, BOX
from tests.models.backbones import samples
from tests.training.runs import NO_DETECTOR, NO_VALIDATION, changed, images, weights, write_experiment

pytestmark = pytest.mark.slow

BOXES = [[(BAT, BOX)], [("Person", BOX)]]
RANDOM_TIMM = [f"model.backbone={samples.TINY_TIMM}", "model.backbone_args.pretrained=false"]


@pytest.fixture
def spec(tmp_path):
    """One step."""
    return write_experiment(tmp_path, BOXES)


@pytest.fixture(scope="module", params=["timm", "factory", "keras"])
def trained(request, tmp_path_factory):
    """The spec, the result of a run with no starting detector, and the name that opens it."""
    folder, name, keys = tmp_path_factory.mktemp(request.param), None, RANDOM_TIMM
    if request.param == "factory":
        name = f"{shutil.copy(samples.__file__, folder / 'mine.py')}:Steps"
        keys = [f"model.backbone={name}", "model.backbone_args={form: dict, width: 5}"]
    elif request.param == "keras":
        request.getfixturevalue("keras")
        samples.keras_classifier().save(name := folder / "net.keras")
        keys = [f"model.backbone={name}", "model.backbone_layers=c3,c4,c5", "model.backbone_preprocessing=caffe"]
    spec, keys = write_experiment(folder, BOXES), [*NO_DETECTOR, *keys, NO_VALIDATION]
    start = DinoModule(DinoDataModule(spec, keys)).detector.backbone.state_dict()
    checkpoint = train(spec, keys).checkpoint
    learnt = load(checkpoint, backbone=name).backbone.state_dict()
    return spec, checkpoint, name, {key for key in start if not torch.equal(start[key], learnt[key])}


def naming(name):
    return [f"model.backbone={name}"] if name else []


def test_weights_and_statistics_learn_and_are_reloaded(trained):
    *_, learnt = trained
    assert sum(key.endswith("running_mean") for key in learnt) >= 5
    assert sum(key.endswith(("weight", "weight0")) for key in learnt) >= 10


@pytest.mark.parametrize("mode", ["distill", "exact"])
def test_it_takes_a_new_class(trained, mode, tmp_path):
    _, checkpoint, name, _ = trained
    grown = remap(checkpoint, BAT, rename_class={BAT: "Stick"}, output=tmp_path / "grown.pth").output
    keys = [f"train.pretrained_model_path={grown}", "dataset.num_classes=null", f"train.retention.mode={mode}"]
    result = train(write_experiment(tmp_path, BOXES), [*keys, *naming(name), NO_VALIDATION]).checkpoint
    moved = [key for key in changed(grown, result) if key.startswith("backbone.")]
    assert bool(moved) == (mode == "distill") and not any("running" in key for key in moved)
    assert load(result, backbone=name).classes[-2:] == ["Stick", BAT]


def test_it_exports(trained, tmp_path):
    pytest.importorskip("onnxruntime")
    _, checkpoint, name, _ = trained
    keys = [*naming(name), "export.input_width=96", "export.input_height=64"]
    export(None, keys, checkpoint=checkpoint, output=tmp_path / "model.onnx")  # which checks the graph's outputs
    assert (tmp_path / "model.onnx").stat().st_size


def test_a_swap_keeps_the_transformer_and_the_teacher_as_the_baseline(spec, mine):
    plain, data = DinoDataModule(spec), DinoDataModule(spec, [f"model.backbone={mine}:Steps"])
    module, kept = DinoModule(data), DinoModule(plain).detector.state_dict()
    own = module.detector.state_dict()
    same = {name for name in own if name in kept and torch.equal(own[name], kept[name])}
    assert same >= {name for name in kept if not name.startswith(("backbone.", "pyramid.projections."))}
    assert [found.scores.tolist() for found in data.detect_baseline()] == [
        found.scores.tolist() for found in plain.detect_baseline()
    ]
    assert "pyramid.projections.0.conv.weight" in fresh_parts(module.detector, data.spec, data.experiment).parameters
    assert all(norm.training for norm in batch_norms(module.detector))
    module.detector.configure_training(dropout=0.0)
    assert module.detector.backbone.body.dropout.p == 0.25


def test_a_swap_resumes_only_with_its_own_backbone_and_can_be_swapped_again(spec, mine, tmp_path):
    keys = [f"model.backbone={mine}:Steps", NO_VALIDATION]
    train(spec, keys)
    first = train(spec, [*keys, "train.num_epochs=2"]).checkpoint
    assert torch.load(first)["global_step"] == 2 and not any(BODY in key for key in weights(first))
    with pytest.raises(DinoExtendError, match="differs from this spec in its backbone"):
        train(spec, [*keys, "train.num_epochs=3", "model.backbone_args.width=5"])

    again = [f"train.pretrained_model_path={first}", f"results_dir={tmp_path / 'again'}", *RANDOM_TIMM, NO_VALIDATION]
    with pytest.raises(DinoExtendError, match=f"model.old_backbone={mine}:Steps"):
        train(spec, again)
    second = train(spec, [*again, f"model.old_backbone={mine}:Steps"]).checkpoint
    assert load(second).architecture.backbone_name.startswith(samples.TINY_TIMM)


def test_a_built_in_backbone_is_swapped_in_only_when_asked(spec, monkeypatch):
    monkeypatch.setitem(BACKBONES, "resnet_34", ResNetConfig(bottleneck=False, stage_depths=(1, 1, 1, 1)))
    assert "set model.swap_backbone" in str(validate(spec, ["model.backbone=resnet_34"]))
    result = train(spec, ["model.backbone=resnet_34", "model.swap_backbone=true", NO_VALIDATION]).checkpoint
    swapped = open_checkpoint(result)
    detector = build_detector(swapped)
    assert detector.architecture.backbone_name == "resnet_34" and detector(images()).pred_boxes.isfinite().all()
    assert swapped.tensors.keys() == checkpoint_of(detector, None, Metadata(swapped.metadata.classes)).tensors.keys()
    assert swapped.metadata.to_stored()["format_version"] == 1


def test_exact_mode_cannot_swap(spec):
    assert "cannot swap" in str(validate(spec, [*RANDOM_TIMM, "train.retention.mode=exact"]))


def test_timms_pretrained_weights_start_a_swap_and_are_not_fetched_again(spec, monkeypatch):
    name = "timm:resnet18.a1_in1k"
    try:
        published = pretrained_timm(name, {}).state_dict()
    except DinoExtendError:
        pytest.skip("the model hub cannot be reached")
    result = train(spec, [f"model.backbone={name}", NO_VALIDATION, "train.keep_checkpoints=0"]).checkpoint
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: pytest.fail("fetched again"))
    learnt = load(result).backbone.body.state_dict()
    assert 0 < (learnt["layer2.0.conv1.weight"] - published["layer2.0.conv1.weight"]).abs().max() < 1e-4
    assert torch.equal(learnt["bn1.running_mean"], published["bn1.running_mean"])


def test_an_add_on_gets_a_backbone_of_its_own_and_the_cache_notices_changed_code(spec):
    file = spec.with_name("mine.py")
    shutil.copy(samples.__file__, file)
    backbone = f"model.backbone={file}:Hooked"
    trained = train(spec, [*NO_DETECTOR, backbone, NO_VALIDATION]).checkpoint
    start = remap(trained, ["Hat"], output=spec.with_name("hat.pth")).output
    keys = [f"train.pretrained_model_path={start}", backbone, "dataset.num_classes=null"]
    keys += [NO_VALIDATION, "dataset.class_aliases={Baseball bat: Hat}"]
    data = DinoDataModule(spec, [*keys, "train.retention={mode: exact, branch_depth: backbone}"])
    detector = DinoModule(data).detector.eval()
    assert all(map(torch.equal, detector.add_ons[0].backbone(images()), detector.base.backbone(images())))

    other = spec.parent / "other" / "mine.py"
    other.parent.mkdir()
    other.write_text(file.read_text().replace("output.tanh()", "output.sigmoid()"))
    assert DinoDataModule(spec, keys).teacher.base_key == data.teacher.base_key
    assert DinoDataModule(spec, [*keys, f"model.backbone={other}:Hooked"]).teacher.base_key != data.teacher.base_key
