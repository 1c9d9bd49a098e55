"""Each of transformers' detector families learns a class and keeps the old ones, on a tiny model of its own.

    python -m benchmarks families -o OUT [--families rt_detr d_fine] [--modes distill exact]

A model is first trained on generated circles and squares, from random weights and with transformers alone. It then
gains triangles, from scenes in which squares have no boxes.
The metrics are COCO AP on 60 further scenes. What has finished in OUT is not repeated.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from PIL import Image

from dino_extend import remap, train
from dino_extend.core.display import text_table
from dino_extend.models.transformers.families import FAMILIES
from dino_extend.toy import INPUT_SIDE, NEW_CLASS, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes

WIDTH, CHANNELS = 64, [16, 32, 48, 64]
SIDE = 128  # at the toy detector's size, these backbones can hardly tell a circle from a square
OLD_SCENES, OLD_STEPS = 1600, 1200
NEW_SCENES, NEW_EPOCHS = 320, 6
MODES = ("off", "distill", "exact")
RATE = 5e-4  # a tiny model takes higher learning rates than a real one

LAYERS = {"d_model": WIDTH, "decoder_layers": 2, "decoder_ffn_dim": 2 * WIDTH, "num_queries": 12}
ENCODER = {
    "encoder_layers": 1,
    "encoder_ffn_dim": 2 * WIDTH,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
}
RESNET = {"embedding_size": 16, "hidden_sizes": CHANNELS, "depths": [1, 1, 1, 1], "layer_type": "basic"}
HYBRID = {
    "backbone_config": {"model_type": "rt_detr_resnet", **RESNET, "out_indices": [2, 3, 4]},
    "encoder_in_channels": CHANNELS[1:],
    "encoder_hidden_dim": WIDTH,
    "hidden_size": WIDTH,
    "hidden_expansion": 0.25,
    "decoder_in_channels": [WIDTH] * 3,
    "num_denoising": 4,
    "freeze_backbone_batch_norms": False,
    **ENCODER,
}
SETTINGS = {
    "detr": {"backbone_config": {"model_type": "resnet", **RESNET, "out_indices": [3]}, **ENCODER},
    "conditional_detr": {"backbone_config": {"model_type": "resnet", **RESNET, "out_indices": [3]}, **ENCODER},
    "deformable_detr": {
        "backbone_config": {"model_type": "resnet", **RESNET, "out_indices": [2, 3, 4]},
        "num_feature_levels": 3,
        **ENCODER,
    },
    "rt_detr": HYBRID,
    "rt_detr_v2": HYBRID,
    "d_fine": HYBRID | {"depth_mult": 0.34},
    "rf_detr": {
        "backbone_config": {
            "model_type": "rf_detr_dinov2",
            "hidden_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": INPUT_SIDE,
            "patch_size": 8,
            "num_windows": 2,
            "out_indices": [1, 2],
        },
        "decoder_self_attention_heads": 4,
        "decoder_cross_attention_heads": 4,
        "c2f_num_blocks": 1,
        "group_detr": 2,
    },
}

# What a family needs to learn from random weights. transformers' 0.02 is too small for so narrow a model.
FROM_SCRATCH = {
    "detr": {"init_std": 0.1, "auxiliary_loss": True},
    "conditional_detr": {"init_std": 0.1, "auxiliary_loss": True},
    "deformable_detr": {"init_std": 0.1},
    "rf_detr": {"backbone_config": SETTINGS["rf_detr"]["backbone_config"] | {"image_size": SIDE, "patch_size": 16}},
}


def write_random_model(family: str, folder: Path, side: int = INPUT_SIDE, **changes) -> Path:
    """As transformers saves it, with its image processor."""
    model_class = getattr(transformers, FAMILIES[family].model_class)
    config = model_class.config_class(**LAYERS | SETTINGS[family] | changes, id2label=dict(enumerate(OLD_CLASSES)))
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    if FAMILIES[family].takes_padding:
        processor = transformers.DetrImageProcessor(size={"shortest_edge": side, "longest_edge": 2 * side})
    else:
        kind = transformers.RfDetrImageProcessor if family == "rf_detr" else transformers.RTDetrImageProcessor
        processor = kind(size={"height": side, "width": side})
    processor.save_pretrained(folder)
    return folder


def pretrain(family: str, folder: Path, scenes: dict) -> Path:
    write_random_model(family, folder, SIDE, **FROM_SCRATCH.get(family, {}))
    steps = OLD_STEPS * (3 if FAMILIES[family].fixed_queries else 1)  # dense attention is slow to learn
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder, dropout=0.0).train()
    model.requires_grad_()  # transformers freezes a ResNet, which it expects to be pretrained
    processor, coco = (
        transformers.AutoImageProcessor.from_pretrained(folder),
        json.loads(Path(scenes["json_file"]).read_bytes()),
    )
    boxes = {image["id"]: [] for image in coco["images"]}
    for box in coco["annotations"]:
        boxes[box["image_id"]].append(box | {"category_id": box["category_id"] - 1})
    samples = [
        processor(
            Image.open(Path(scenes["image_dir"], image["file_name"])),
            {"image_id": 0, "annotations": own},
            return_tensors="pt",
        )
        for image in coco["images"]
        if (own := boxes[image["id"]])
    ]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3 * RATE, steps, pct_start=0.1, cycle_momentum=False)
    for chosen in torch.randint(len(samples), (steps, 8)).tolist():
        images = torch.cat([samples[index]["pixel_values"] for index in chosen])
        optimizer.zero_grad()
        model(images, labels=[samples[index]["labels"][0] for index in chosen]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
    model.save_pretrained(folder)
    return folder


def training_spec(
    start: Path, results: Path, scenes: dict, validation: dict, mode: str, epochs: int, side: int = INPUT_SIDE
) -> dict:
    return {
        "results_dir": results,
        "dataset": {
            "train_data_sources": scenes,
            "val_data_sources": validation,
            "batch_size": 8,
            "workers": 0,
            "augmentation": {"scales": [side], "train_random_resize": [side]},
        },
        "train": {
            "pretrained_model_path": start,
            "num_epochs": epochs,
            "validation_interval": epochs,
            "keep_checkpoints": 0,
            "precision": "fp32",
            "retention": {"mode": mode},
            "optim": {"lr": RATE, "lr_backbone": RATE, "lr_steps": [epochs - 1]},
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument(
        "--families", nargs="+", choices=FAMILIES, default=[name for name in FAMILIES if name != "detr"]
    )
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    old = write_scenes(args.output / "old", OLD_SCENES, seed=100, labelled=OLD_CLASSES)
    new = write_scenes(args.output / "new", NEW_SCENES, seed=1, labelled=[OLD_CLASSES[0], NEW_CLASS])
    validation, lines = write_scenes(args.output / "val", 60, seed=2), []
    for family in args.families:
        folder = args.output / family
        if not (start := folder / "start").exists():
            remap(pretrain(family, folder / "old", old), NEW_CLASS, output=start)
        for mode in args.modes:
            if not (report := folder / mode / "train/report.json").exists():
                train(training_spec(start, folder / mode, new, validation, mode, NEW_EPOCHS, SIDE))
            result = json.loads(report.read_bytes())
            after = (f"{100 * entry['after']['AP']:.1f}" for entry in result["per_class"])
            lines.append([FAMILIES[family].title, mode, f"{100 * result['old_mAP_before']:.1f}", *after])
    print(text_table(["family", "mode", "old mean before", *OLD_CLASSES, NEW_CLASS], lines))
