"""Runs MMDetection's own DINO, from the folder $MMDET_PEER, in a process of its own. To fill that folder:

    pip install --no-deps --target "$MMDET_PEER" mmdet==3.3.0 mmcv-lite==2.1.0 terminaltables shapely six

mmcv-lite lacks the compiled operators, but on a CPU its deformable attention is plain PyTorch.
"""

import os
import subprocess
import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch


def mmdetection_outputs(checkpoint_path, images, padding):
    """The (logits, boxes) of the model that the file's own config describes. Fails unless it loads strictly."""
    if "MMDET_PEER" not in os.environ:
        pytest.skip("needs MMDetection at $MMDET_PEER")
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange.pt"
        torch.save((images, padding), exchange)
        run = subprocess.run(
            [sys.executable, "-P", __file__, checkpoint_path, exchange], capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        return torch.load(exchange)


def published_config(name):
    from mmengine import Config

    return Config.fromfile(Path(os.environ["MMDET_PEER"]) / "mmdet/.mim/configs/dino" / f"{name}.py")


def build_model(config):
    sys.path.append(os.environ["MMDET_PEER"])
    sys.modules.setdefault("mmcv._ext", MagicMock(__spec__=ModuleSpec("mmcv._ext", None)))
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    return MODELS.build(config.model).eval()


@torch.no_grad()
def layer_outputs(model, images, padding):
    """Each decoder layer's logits and boxes. MMDetection makes its masks from the sizes, and none without padding."""
    from mmdet.structures import DetDataSample

    sizes = [(int(valid[:, 0].sum()), int(valid[0].sum())) for valid in ~padding]
    samples = [DetDataSample(metainfo={"img_shape": size, "batch_input_shape": images.shape[2:]}) for size in sizes]
    return model(images, samples, mode="tensor")


def _run(checkpoint_path, exchange):
    from mmengine import Config
    from mmengine.runner.checkpoint import load_checkpoint

    model = build_model(Config.fromstring(torch.load(checkpoint_path)["meta"]["cfg"], ".py"))
    load_checkpoint(model, checkpoint_path, strict=True)
    torch.save(tuple(layers[-1] for layers in layer_outputs(model, *torch.load(exchange))), exchange)


if __name__ == "__main__":
    _run(*sys.argv[1:])
