import pytest
import torch

from dino_extend import DinoExtendError
from dino_extend.core.devices import pick_device


def test_without_a_gpu_the_ids_are_ignored(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device([3]) == torch.device("cpu")


def test_with_gpus_the_first_id_is_taken(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert (pick_device(), pick_device([1, 0])) == (torch.device("cuda:0"), torch.device("cuda:1"))
    with pytest.raises(DinoExtendError, match="GPU 2"):
        pick_device([2])
