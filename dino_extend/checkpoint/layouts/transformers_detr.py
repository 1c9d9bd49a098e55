"""Hugging Face transformers' DETR: a folder with the weights and `config.json`."""

import json
from pathlib import Path
from types import MappingProxyType
from typing import Any

import safetensors.torch

from dino_extend.checkpoint.files import read_file
from dino_extend.checkpoint.layouts.base import Extras, Layout, Role, Tensors
from dino_extend.checkpoint.metadata import METADATA_KEY, Metadata
from dino_extend.core.classes import display_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, write_json

CONFIG = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class TransformersDetr(Layout):
    name = "transformers"
    title = "transformers DETR"
    marker = head = "class_labels_classifier.weight"
    queries = "model.query_position_embeddings.weight"
    spare_head_rows = 1  # "no object"
    class_tensors = MappingProxyType({r"class_labels_classifier\.(weight|bias)": Role.HEAD})

    def stored_names(self, extras: Extras) -> list[str] | None:
        labels = {str(class_id): str(name) for class_id, name in (_config(extras).get("id2label") or {}).items()}
        return [labels.get(str(class_id), f"LABEL_{class_id}") for class_id in range(len(labels))] or None

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        names = display_names(metadata.classes)
        config = {key: len(names) if key == "num_labels" else value for key, value in _config(extras).items()}
        config["id2label"] = {str(class_id): name for class_id, name in enumerate(names)}
        config["label2id"] = {name: class_id for class_id, name in enumerate(names)}
        return extras | {"config": config}

    def summary(self, tensors: Tensors, extras: Extras) -> dict[str, str]:
        backbone = _config(extras).get("backbone")
        return ({"backbone": str(backbone)} if backbone else {}) | super().summary(tensors, extras)

    def usage(self, tensors: Tensors, path: Path) -> str:
        return f"In transformers, load it with DetrForObjectDetection.from_pretrained({str(path)!r})."

    def write(self, contents: dict[str, Any], path: Path, source: Path | None) -> None:
        # safetensors refuses tensors that share memory or are not contiguous.
        tensors = {key: tensor.contiguous().clone() for key, tensor in contents[self.weights_key].items()}
        with atomic_write(path / WEIGHT_FILES[0]) as file:
            file.write(safetensors.torch.save(tensors, metadata={"format": "pt"}))
        for processor in source.glob("*processor_config.json") if source else ():
            with atomic_write(path / processor.name) as file:
                file.write(processor.read_bytes())
        # Last, so that a new folder is not taken for a model before it is whole.
        write_json(path / CONFIG, contents["config"] | {METADATA_KEY: contents[METADATA_KEY]})


def folder_of(path: Path) -> Path | None:
    """The model folder that `path` is, or is one of the files of."""
    if path.is_dir():
        return path
    return path.parent if path.name in (CONFIG, *WEIGHT_FILES) and (path.parent / CONFIG).is_file() else None


def read_folder(folder: Path) -> dict[str, Any]:
    """The folder's contents, arranged as in a checkpoint file."""
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if weights is None or not (folder / CONFIG).is_file():
        raise DinoExtendError(
            f"{folder} is a folder without both {CONFIG} and {WEIGHT_FILES[0]}: "
            "give the checkpoint file itself, or a folder that transformers saved."
        )
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise DinoExtendError(f"Cannot read {folder / CONFIG} ({error}): download or copy it again.") from error
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if model_type != "detr":
        raise DinoExtendError(
            f"{folder} holds a transformers model of type {model_type!r}, which is not supported: "
            "give a DETR folder, or a TAO, IDEA or MMDetection DINO checkpoint."
        )
    ours = {METADATA_KEY: config.pop(METADATA_KEY)} if METADATA_KEY in config else {}
    return {TransformersDetr.weights_key: read_file(weights), "config": config, **ours}


def _config(extras: Extras) -> Extras:
    return extras.get("config") or {}
