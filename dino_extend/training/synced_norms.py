"""Batch norms that share their statistics across GPUs."""

from pytorch_lightning.plugins import TorchSyncBatchNorm
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import nn


class SyncedNorms(TorchSyncBatchNorm):
    """Lightning's own makes a plain batch norm of every subclass, and so drops whatever else it or its hooks do."""

    def __init__(self) -> None:
        self._originals: dict[str, nn.Module] = {}

    def apply(self, model: nn.Module) -> nn.Module:
        self._originals = {name: part for name, part in model.named_modules() if _is_plain(part)}
        for name, norm in self._originals.items():
            model.set_submodule(name, convert_sync_batchnorm(norm))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        for name, norm in self._originals.items():
            synced = model.get_submodule(name)
            # The two share their weights, but a move to the GPU makes new statistics.
            for key, statistic in synced.named_buffers(recurse=False):
                setattr(norm, key, statistic)
            model.set_submodule(name, norm.train(synced.training))
        return model


def _is_plain(part: nn.Module) -> bool:
    return type(part) in (nn.BatchNorm2d, BatchNormAct2d) and not (part._forward_hooks or part._forward_pre_hooks)
