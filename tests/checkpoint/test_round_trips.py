"""MMDetection's DINO and Swin backbones train, export, and go back to their own frameworks."""

from dataclasses import replace

import pytest
import timm
import torch
import yaml

from dino_extend import evaluate, export, load, train
from dino_extend.checkpoint.backbone import load_backbone
from dino_extend.checkpoint.layouts.config_text import read_config
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.models.architecture import BACKBONES, SwinConfig
from dino_extend.models.dino.detector import Dino
from tests.checkpoint.samples import save
from tests.datasets import BAT, BOX
from tests.mmdetection_peer import mmdetection_outputs
from tests.recorded_cases import CLASSES, case_batch, case_contents
from tests.tao_cases import tiny_architecture
from tests.tao_peer import tao_outputs
from tests.training.runs import NO_VALIDATION, changed, write_experiment

pytestmark = pytest.mark.slow

QUICK = [NO_VALIDATION, "train.keep_checkpoints=0"]
TINY_SWIN = SwinConfig(8, (2, 1, 1, 1), (1, 2, 2, 4), window=7)


def experiment(folder, case):
    """One step, from the case's file. Returns the spec's file and that one."""
    path = write_experiment(folder, [[(BAT, BOX)], [("Person", BOX)]])
    spec = yaml.safe_load(path.read_text())
    spec["dataset"]["num_classes"] = len(CLASSES) + 1
    spec.setdefault("model", {})["classes"] = list(CLASSES)
    path.write_text(yaml.safe_dump(spec))
    return path, save(folder / "base.pth", case_contents(case))


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    spec, base = experiment(tmp_path_factory.mktemp("distilled"), "mmdetection_swin")
    return spec, base, train(spec, ["model.max_queries=50"])


def test_distill_keeps_mmdetections_layout_and_meta(distilled):
    spec, base, result = distilled
    contents = torch.load(result.checkpoint, weights_only=True)
    assert list(contents["state_dict"]) == list(open_checkpoint(base).tensors)
    assert contents["meta"]["dataset_meta"]["classes"] == (*CLASSES, BAT)
    config = read_config(contents["meta"]["cfg"])
    assert (config["model.bbox_head.num_classes"], config["model.num_queries"]) == (4, 50)
    assert config["test_dataloader.dataset.pipeline.1.scale"] == (96, 64)
    learnt = changed(base, result.checkpoint)
    assert {"backbone.stages.0.downsample.reduction.weight", "bbox_head.reg_branches.0.4.weight"} <= set(learnt)
    assert load(result.checkpoint).architecture.pe_offset == -0.5
    assert evaluate(spec).mAP == result.comparison.means()["mAP"]


def test_mmdetection_loads_a_distilled_file_and_agrees(distilled):
    trained = distilled[-1].checkpoint
    theirs = mmdetection_outputs(trained, *case_batch())
    with torch.no_grad():
        torch.testing.assert_close(tuple(load(trained)(*case_batch())), theirs, rtol=0, atol=1e-4)


def test_tao_loads_a_distilled_swin_and_agrees(tmp_path):
    trained, images = train(experiment(tmp_path, "tao_swin")[0], QUICK).checkpoint, case_batch()[0]
    shape = {"backbone": "swin_tiny_224_1k", "enc_layers": 1, "dec_layers": 2, "dim_feedforward": 32}
    theirs = tao_outputs(trained, images, layout=7, num_classes=4, **shape)
    with torch.no_grad():
        torch.testing.assert_close(tuple(load(trained)(images)), theirs, rtol=0, atol=1e-4)


def test_plain_fine_tuning_resumes(tmp_path, capsys):
    spec, _ = experiment(tmp_path, "mmdetection_swin")
    train(spec, [*QUICK, "train.retention.mode=off"])
    trained = train(spec, [*QUICK, "train.retention.mode=off", "train.num_epochs=2"]).checkpoint
    assert "Resuming" in capsys.readouterr().err and load(trained).classes == [*CLASSES, BAT]


@pytest.mark.parametrize("depth", ["auto", "decoder", "encoder", "backbone"])
def test_exact_leaves_the_old_outputs_identical(tmp_path, depth):
    spec, base = experiment(tmp_path, "mmdetection_swin")
    trained = train(spec, [*QUICK, "train.retention.mode=exact", f"train.retention.branch_depth={depth}"])
    with torch.no_grad():
        before, after = (load(path)(*case_batch()) for path in (base, trained.checkpoint))
        assert all(map(torch.equal, load(base, add_ons=trained.add_on)(*case_batch()), after))
    assert torch.equal(after.pred_logits[:, :100, :3], before.pred_logits)
    assert torch.equal(after.pred_boxes[:, :100], before.pred_boxes)


def test_export_is_checked_against_pytorch(distilled, tmp_path):
    pytest.importorskip("onnxruntime")
    size = ["export.input_width=133", "export.input_height=75"]
    result = export(distilled[0], size, output=tmp_path / "model.onnx")  # raises if the outputs differ
    assert result.input_size == (133, 75) and result.onnx_file.is_file()


def test_a_swapped_backbone_outdates_the_config(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "swin_tiny_224_1k", TINY_SWIN)
    swap = ["model.backbone=swin_tiny_224_1k", "model.swap_backbone=true"]
    trained = train(experiment(tmp_path, "mmdetection_swin")[0], [*QUICK, *swap]).checkpoint
    found = load(trained).architecture
    assert (found.backbone, found.pe_offset, found.pe_temperature_h) == (TINY_SWIN, -0.5, 10000)
    assert "cfg" not in open_checkpoint(trained).extras["meta"]


@torch.no_grad()
def test_timms_classifier_starts_a_swin(tmp_path):
    sizes = {"embed_dim": 8, "depths": TINY_SWIN.stage_depths, "num_heads": TINY_SWIN.stage_heads}
    classifier = timm.create_model("swin_tiny_patch4_window7_224", **sizes).eval()
    detector = Dino(replace(tiny_architecture(), backbone=TINY_SWIN), CLASSES).eval()
    assert load_backbone(detector, save(tmp_path / "a.pth", classifier.state_dict())) == ["norm1", "norm2", "norm3"]
    images = torch.randn(1, 3, 224, 224)  # the size at which a classifier computes the same
    torch.testing.assert_close(detector.backbone(images)[-1], classifier.forward_features(images), rtol=0, atol=1e-4)
