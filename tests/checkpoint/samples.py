"""Checkpoints with each family's class tensors and little else. Every tensor is 4 wide, to tempt a search by size."""

import torch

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
    weights = {
        "dn_query_generator.label_embedding.weight": torch.randn(classes, WIDTH),
        "query_embedding.weight": torch.randn(classes, WIDTH),
        **linear("bbox_head.reg_branches.0.4", 4),
    }
    for layer in range(7):
        weights |= linear(f"bbox_head.cls_branches.{layer}", classes)
    return {prefix + key: tensor for key, tensor in weights.items()}


def save(path, contents, **options):
    torch.save(contents, path, **options)
    return path


def tao_file(path, classes=4, **extras):
    return save(path, {"state_dict": dino_weights(classes, "model.model."), **extras})
