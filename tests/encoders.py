"""Tiny encoders with random weights, for accurate add-ons."""

import torch
import transformers

from tests.labelling.samples import LAYERS, write_model


def write_encoders(folder, family="OwlViT"):
    """Returns the overrides that name them."""
    detector, backbone = write_model(folder / "detector", family), folder / "backbone"
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**LAYERS | {"num_hidden_layers": 2}, image_size=16, patch_size=2)
    transformers.Dinov2Model(config).save_pretrained(backbone)
    return [f"train.retention.encoders.detector={detector}", f"train.retention.encoders.backbone={backbone}"]
