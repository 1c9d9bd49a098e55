"""Train the demo's detector of circles and squares from scratch, and store it in half precision.

python scripts/make_demo_detector.py [OUTPUT]
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from dino_extend import train
from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import Architecture, FanConfig
from dino_extend.models.backbones.fan import ConvNeXtBlock
from dino_extend.models.dino.detector import Dino
from dino_extend.toy import DETECTOR, INPUT_SIDE, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes

SEED = 100  # the demo's own scenes have other seeds, so the detector has seen none of them
SCENES = 2400
EPOCHS = 6
BACKBONE = FanConfig(
    width=48, blocks=1, heads=2, tapped_block=0, stage_depths=(1, 1), stage_widths=(24, 48), last_width=48
)
ARCHITECTURE = Architecture(
    BACKBONE,
    num_classes=len(OLD_CLASSES),
    num_labels=len(OLD_CLASSES) + 1,
    width=64,
    feedforward_width=128,
    encoder_layers=1,
    decoder_layers=2,
    num_queries=20,
    num_heads=4,
)


def write_random_detector(path: Path) -> Path:
    """A spec can name only the standard backbones, so training starts from a file."""
    torch.manual_seed(SEED)
    detector = Dino(ARCHITECTURE, OLD_CLASSES)
    for block in detector.modules():
        if isinstance(block, ConvNeXtBlock):  # these start switched off, which a short run would not undo
            torch.nn.init.ones_(block.gamma)
    metadata = Metadata(OLD_CLASSES, preprocessing=Preprocessing(short_side=INPUT_SIDE))
    save_checkpoint(checkpoint_of(detector, None, metadata), path)
    return path


def training_spec(folder: Path, scenes: int, epochs: int) -> dict[str, Any]:
    """Triangles are in the images but have no boxes: a real detector has met its future class as background too."""
    return {
        "results_dir": folder,
        "model": {"dn_number": 1},
        "dataset": {
            "train_data_sources": write_scenes(folder / "scenes", scenes, seed=SEED, labelled=OLD_CLASSES),
            "val_data_sources": write_scenes(folder / "val", 60, seed=SEED + 1, labelled=OLD_CLASSES),
            "batch_size": 8,
            "workers": 0,
            "augmentation": {"scales": [INPUT_SIDE], "train_random_resize": [INPUT_SIDE]},
        },
        "train": {
            "pretrained_model_path": write_random_detector(folder / "random.pth"),
            "num_epochs": epochs,
            "seed": SEED,
            "retention": {"mode": "off"},
            "optim": {"lr": 1e-3, "lr_backbone": 1e-3, "lr_steps": [epochs - 1]},
        },
    }


def write_in_half_precision(source: Path, output: Path) -> None:
    trained = open_checkpoint(source)
    tensors = {key: value.half() if value.is_floating_point() else value for key, value in trained.tensors.items()}
    metadata = replace(trained.metadata, source_fingerprint=None)
    save_checkpoint(replace(trained, tensors=tensors, metadata=metadata, extras={}), output)


def make_detector(output: Path, scenes: int = SCENES, epochs: int = EPOCHS) -> None:
    with TemporaryDirectory() as folder:
        result = train(training_spec(Path(folder), scenes, epochs))
        write_in_half_precision(result.checkpoint, output)
    print(f"{result.comparison}\n\nWrote {output} ({output.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, default=DETECTOR, help="default: the shipped file")
    make_detector(parser.parse_args().output)
