"""Tiny open-vocabulary detectors with random weights, saved as transformers saves them."""

from string import ascii_lowercase

import pytest
import torch

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_model(folder, family):
    library = pytest.importorskip("transformers")
    torch.manual_seed(0)
    for part in (_grounding_dino if "Grounding" in family else _owl)(library, family):
        part.save_pretrained(folder)
    return folder


def _owl(library, family):
    tokens = [
        "!",
        *ascii_lowercase,
        *(f"{letter}</w>" for letter in ascii_lowercase),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tokenizer = library.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [], pad_token="!")
    ids = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = getattr(library, f"{family}Config")(
        text_config={**LAYERS, **ids, "vocab_size": len(tokens), "max_position_embeddings": 24},
        vision_config={**LAYERS, "image_size": 32, "patch_size": 8},
        projection_dim=16,
    )
    model = getattr(library, f"{family}ForObjectDetection")(config)
    for weight in [*model.box_head.parameters(), *model.class_head.parameters()]:
        torch.nn.init.normal_(weight, std=0.1)  # or the sigmoids would saturate
    images = getattr(library, f"{family}ImageProcessor")(size={"height": 32, "width": 32})
    return model, getattr(library, f"{family}Processor")(images, tokenizer)


def _grounding_dino(library, family):
    known = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103, ".": 1012}  # the model has BERT's ids
    tokenizer = library.BertTokenizer(known | {"red": 1, "fox": 2, "cat": 3})
    backbone = library.SwinConfig(embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2])
    config = getattr(library, f"{family}Config")(
        backbone_config=backbone,
        text_config={**LAYERS, "model_type": "bert", "vocab_size": 1100},
        **{
            f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in (("layers", 2), ("ffn_dim", 32))
        },
        d_model=32,
        num_feature_levels=2,
        num_queries=8,
        max_text_len=16,
    )
    images = library.GroundingDinoImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    return getattr(library, f"{family}ForObjectDetection")(config), library.GroundingDinoProcessor(images, tokenizer)
