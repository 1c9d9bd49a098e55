"""Checkpoints with each family's class tensors and little else. Every tensor is 4 wide, to tempt a search by size."""

import re

import torch

from tests.recorded_cases import recorded_keys

WIDTH = 4


def linear(name, rows, dtype=torch.float32):
    return {f"{name}.weight": torch.randn(rows, WIDTH).to(dtype), f"{name}.bias": torch.randn(rows).to(dtype)}


def dino_weights(classes=4, prefix="", dtype=torch.float32, labels=None, seed=0):
    torch.manual_seed(seed)
    weights = {
        "transformer.level_embed": torch.randn(4, WIDTH).to(dtype),
        "transformer.tgt_embed.weight": torch.randn(classes, WIDTH).to(dtype),  # as many queries as classes
        "label_enc.weight": torch.randn(labels or classes + 1, WIDTH).to(dtype),
        "backbone.0.body.norm.num_batches_tracked": torch.tensor(7),
        **linear("bbox_embed.0.layers.2", 4, dtype),
        **linear("transformer.enc_out_class_embed", classes, dtype),
    }
    for part, tensor in linear("", classes, dtype).items():
        for owner in ("class_embed.0", "class_embed.1", "transformer.decoder.class_embed.0"):
            weights[owner + part] = tensor.detach()  # a tensor of its own over shared memory, as in a state_dict()
    return {prefix + key: tensor for key, tensor in weights.items()}


def mmdetection_weights(classes=3, prefix=""):
    """Of the keys that MMDetection gave its standard model, those of the heads, the tables and the decoder's layers."""
    weights = {}
    for key, shape, _ in recorded_keys("mmdetection_r50"):
        if re.search(r"_branches|embedding|decoder.*norms\.0", key):
            rows = classes if re.search("cls_branches|embedding", key) else WIDTH
            weights[prefix + key] = torch.randn((rows, WIDTH)[: len(shape)])
    return weights


def save(path, contents, **options):
    torch.save(contents, path, **options)
    return path


def tao_file(path, classes=4, **extras):
    return save(path, {"state_dict": dino_weights(classes, "model.model."), **extras})
