import copy

import torch
from timm.layers import BatchNormAct2d
from torch import nn

from dino_extend import DinoDataModule, DinoModule
from dino_extend.training import trainer
from dino_extend.training.hardware import SyncedNorms
from tests.training.runs import write_experiment


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_each_kind_of_norm_computes_as_before_and_comes_back_with_what_it_learnt():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(3).eval(), nn.Sequential(BatchNormAct2d(3)), Doubling(3))
    untouched, sync, images = copy.deepcopy(model).double(), SyncedNorms(), torch.randn(2, 3, 4, 4).double()
    sync.apply(model).double()  # like a move to a GPU, this replaces the statistics
    assert [isinstance(norm, nn.SyncBatchNorm) for norm in (model[0], model[1][0], model[2])] == [True, True, False]
    torch.testing.assert_close(model(images), untouched(images))
    sync.revert(model)
    assert [(type(part), part.training) for part in model.modules()] == [
        (type(part), part.training) for part in untouched.modules()
    ]
    torch.testing.assert_close(model.state_dict(), untouched.state_dict())


def test_a_hooked_norm_keeps_its_hook():
    model, seen = nn.Sequential(nn.BatchNorm2d(3)), []
    model[0].register_forward_hook(lambda *_: seen.append(True))
    SyncedNorms().apply(model)(torch.randn(2, 3, 4, 4))
    assert seen


def test_several_gpus_use_it(tmp_path, monkeypatch):
    several = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "sync_batchnorm": True}
    monkeypatch.setattr(trainer, "device_arguments", lambda _: several)
    built = trainer.build_trainer(DinoModule(DinoDataModule(write_experiment(tmp_path))), tmp_path, [])
    assert isinstance(built._accelerator_connector._layer_sync, SyncedNorms)
