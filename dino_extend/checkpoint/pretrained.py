"""Opens the timm backbone that a fast add-on brings, from the Hugging Face Hub or a folder. No code comes with it."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from dino_extend.checkpoint.hub import download_config
from dino_extend.checkpoint.layouts.transformers import CONFIG, read_settings
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.add_ons.config import PretrainedConfig
from dino_extend.models.add_ons.pretrained import FrozenBackbone
from dino_extend.spec.base import split_hub_id

WEIGHTS = "model.safetensors"


def pretrained_config(backbone: Path, side: int) -> PretrainedConfig:
    """A hub id is pinned to its present commit, as the add-on fits those weights alone."""
    if backbone.is_absolute():
        return PretrainedConfig(str(backbone), side)
    return PretrainedConfig(f"{split_hub_id(backbone)[0]}@{download_config(backbone).parent.name}", side)


def load_backbone(config: PretrainedConfig) -> FrozenBackbone:
    source, timm = Path(config.backbone), require("timm")
    try:
        settings, weights = read_settings(_file(source, CONFIG)), load_file(_file(source, WEIGHTS))
        if not timm.is_model(name := settings["architecture"]) or ":" in name:  # a prefix would name another source
            raise ValueError(f"timm has no model {name!r}")
        with torch.random.fork_rng(devices=[]):
            body = timm.create_model(name, features_only=True, out_indices=(-3, -2, -1))
        if lacking := body.load_state_dict(weights, strict=False).missing_keys:
            raise ValueError(f"it lacks {lacking[0]}")
        statistics = {key: tuple(settings["pretrained_cfg"][key]) for key in ("mean", "std")}
    except Exception as error:  # the network, or a config, can make the libraries raise anything
        cause = str(error).strip().partition("\n")[0][:200]
        raise DinoExtendError(
            f"Cannot load the add-on's backbone {source} ({cause}). Check the network. For a new add-on, "
            "train.retention.fast_backbone may name a folder that holds a convolutional model of timm's."
        ) from error
    return FrozenBackbone(body, Preprocessing(mean=statistics["mean"], std=statistics["std"]), config.side)


def _file(source: Path, name: str) -> Path:
    if source.is_absolute():
        return source / name
    repository, revision = split_hub_id(source)
    return Path(require("huggingface_hub").hf_hub_download(repository, name, revision=revision))
