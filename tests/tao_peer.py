"""Runs NVIDIA TAO's own DINO on a checkpoint. TAO patches PyTorch, so it gets a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

PEER = Path(os.environ.get("DINO_EXTEND_SHARED", Path(__file__).parents[2] / "shared")) / "tao" / "peer.py"


def tao_outputs(checkpoint_path, images, **build_model_options):
    """TAO's (logits, boxes) for normalised (B, 3, H, W) images. Fails unless TAO loads the file strictly."""
    if "TAO_PEER" not in os.environ or not PEER.is_file():
        pytest.skip("needs TAO's wheel at $TAO_PEER, and the shared folder")
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange.pt"
        torch.save(images, exchange)
        command = [sys.executable, "-P", __file__, checkpoint_path, exchange, json.dumps(build_model_options)]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return torch.load(exchange)


def _import_file(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_tao(checkpoint_path, exchange, options):
    model = _import_file("peer", PEER).build_model(**json.loads(options)).eval()

    # As train.pretrained_model_path. The peer stands in for TAO's loader, so it is imported by its path.
    package = Path(os.environ["TAO_PEER"]) / "nvidia_tao_pytorch"
    loader = _import_file("nvidia_tao_pytorch.core.utils.ptm_utils", package / "core/utils/ptm_utils.py")
    dino = _import_file("dino_utils", package / "cv/dino/model/utils.py")
    weights = loader.load_pretrained_weights(checkpoint_path, parser=dino.dino_parser, ptm_adapter=dino.ptm_adapter)
    model.load_state_dict(weights, strict=True)

    # As evaluate.checkpoint: through Lightning, into a module that holds the model as `.model`.
    from pytorch_lightning import LightningModule

    class Wrapper(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

    Wrapper.load_from_checkpoint(checkpoint_path, map_location="cpu", strict=True)

    images = torch.load(exchange)
    with torch.no_grad():
        output = model(torch.cat([images, torch.zeros_like(images[:, :1])], dim=1))
    torch.save((output["pred_logits"], output["pred_boxes"]), exchange)


if __name__ == "__main__":
    _run_tao(*sys.argv[1:])
