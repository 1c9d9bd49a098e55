"""Every mode and family on fake CUDA tensors, in fp16 as on an RTX 2080. A tensor on the wrong device raises."""

from copy import deepcopy
from dataclasses import replace

import gpu_features
import pytest
import torch

import dino_extend
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import with_replaced_labels
from dino_extend.core.batch import Labels, Sample, collate
from dino_extend.models.architecture import ResNetConfig, SwinConfig
from dino_extend.models.dino.detector import Dino
from dino_extend.models.protocol import Distillation, LossOptions
from dino_extend.models.transformers.families import FAMILIES
from dino_extend.retention.cache import FeatureCache
from dino_extend.retention.disk_cache import Cache
from dino_extend.spec import ModelSpec
from dino_extend.toy import DETECTOR, NEW_CLASS
from tests.add_ons import DEPTHS, with_add_on
from tests.fake_gpu import fake_gpu
from tests.tao_cases import tiny_architecture


def mixed_batch(num_classes):
    """A padded batch, with a real box, a pseudo-label and an ignore region, and an image with no box."""
    boxes = torch.tensor([[0.3, 0.4, 0.2, 0.5], [0.6, 0.7, 0.1, 0.2], [0.8, 0.3, 0.3, 0.4]])
    kind, class_ids = torch.arange(3), torch.tensor([num_classes - 1, 0, 0])
    labels, exhaustive = Labels(boxes, class_ids, torch.ones(3), kind == 1, kind == 2), torch.arange(num_classes) > 0
    first = Sample(torch.randn(3, 64, 64), labels, exhaustive, "new")
    return collate([first, Sample(torch.randn(3, 64, 48), labels.where(kind < 0), exhaustive, "replay")])


def check_step(teacher, student, distils=False):
    """The loss, the forward pass and the selection."""
    torch.manual_seed(0)
    count, options = len(student.classes), LossOptions()
    if distils:
        distillation = Distillation(teacher, 1, {"replay": torch.ones(len(teacher.classes), dtype=torch.bool)})
        options = LossOptions((2.0,) * count, (True,) * count, distillation)
    batch = mixed_batch(count)
    with fake_gpu() as gpu:
        teacher.to(gpu), student.to(gpu)
        batch = batch.to(gpu)
        with torch.autocast("cuda", torch.float16):
            with student.caching(FeatureCache("", Cache(None), "fp16")):
                loss = student.train().loss(batch, ModelSpec(dn_number=1), options).total
            with torch.inference_mode():
                scores, labels, boxes = student.select(student.eval()(batch.images[:1]), 5)
        assert all(result.is_cuda and result.isfinite().all() for result in (loss, scores, labels, boxes))
        assert loss.requires_grad and loss > 0 and boxes.shape == (1, 5 * len(student.query_sets), 4)


def extended(base, depth):
    """With an add-on that has its own size, and replaces a label."""
    checkpoint = with_add_on(open_checkpoint(base), NEW_CLASS, depth=depth, size=48)
    return build_detector(with_replaced_labels(checkpoint, {NEW_CLASS: ["circle"]}))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return dino_extend.remap(DETECTOR, NEW_CLASS, output=tmp_path_factory.mktemp("start") / "start.pth").output


@pytest.mark.parametrize("mode", ["off", "distill"])
def test_training_the_network(start, mode):
    check_step(dino_extend.load(DETECTOR), dino_extend.load(start), distils=mode == "distill")


@pytest.mark.parametrize("depth", DEPTHS)
def test_every_kind_of_add_on(depth):
    check_step(dino_extend.load(DETECTOR), extended(DETECTOR, depth))


@pytest.mark.parametrize("backbone", [ResNetConfig(False, (1, 1, 1, 1)), SwinConfig(8, (2, 1, 1, 1), (1, 1, 1, 1), 4)])
def test_the_other_backbones(backbone):
    model = Dino(replace(tiny_architecture(), backbone=backbone, head_per_layer=True), ["a", "b", "c"])
    check_step(deepcopy(model), model)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    pytest.importorskip("transformers")
    from benchmarks.families import write_random_model

    old = write_random_model(family, tmp_path / "old")
    start = dino_extend.remap(old, NEW_CLASS, output=tmp_path / "start.pth").output
    check_step(dino_extend.load(old), dino_extend.load(start), distils=True)
    check_step(dino_extend.load(old), extended(old, "auto"))


@pytest.mark.slow
def test_a_whole_run_with_its_teacher_and_validation(tmp_path, capsys):
    with fake_gpu():
        gpu_features.check_run(tmp_path, "cuda", "distill", gpu_features.REHEARSAL)
    assert "Training on cuda:0 in fp16" in capsys.readouterr().err


def test_predict_gives_the_cpus_detections(tmp_path):
    with fake_gpu():
        assert "agree" in gpu_features.check_predict(tmp_path, "cuda", half=True)


@pytest.mark.parametrize(
    "mistake", [lambda x: x + torch.ones(2), lambda x: torch.ones(2)[x.long()], lambda x: x.numpy()]
)
def test_the_fake_fails_as_a_gpu_does(mistake):
    with fake_gpu() as gpu, pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        mistake(torch.ones(2, device=gpu))
