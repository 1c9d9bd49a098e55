"""Hugging Face transformers' detectors: a folder with the weights, `config.json` and the image processor's settings.

Training's own files hold the same three things in one `.pth`.
"""

import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from types import MappingProxyType
from typing import Any

import safetensors.torch

from dino_extend.checkpoint.files import CHECKPOINT_SUFFIXES
from dino_extend.checkpoint.layouts.base import Extras, Layout, Role, Tensors
from dino_extend.checkpoint.layouts.image_processor import read_processor, updated_processor
from dino_extend.checkpoint.metadata import METADATA_KEY, Metadata
from dino_extend.checkpoint.shards import INDEX_SUFFIX, SHARD, read_weights
from dino_extend.core.classes import display_names
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import json_text, write_together
from dino_extend.core.partial_files import target_name
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.defaults import TRANSFORMERS
from dino_extend.models.transformers.families import CLASS_HEADS, FAMILIES, LABEL_TABLE, PROPOSAL_HEADS, Family

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR, "processor_config.json")  # the second has it under "image_processor"
WEIGHT_FILES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX_SUFFIX))
_MASK_HEAD = re.compile(r"(^|\.)(mask_head|segmentation_head)\.")
_HEAD_DIGEST = "head_digest"  # in a folder's copy of our metadata: of the weights that it describes


class Transformers(Layout):
    name = framework = "transformers"
    defaults = TRANSFORMERS
    has_folder_form = True
    trainable = True
    class_tensors = MappingProxyType(
        {
            rf"({PROPOSAL_HEADS})\.(weight|bias)": Role.PROPOSAL_HEAD,
            rf"({CLASS_HEADS})\.(weight|bias)": Role.HEAD,
            rf"{LABEL_TABLE}\.weight": Role.LABEL_TABLE,
        }
    )

    def __init__(self, family: Family, tensors: Tensors, source: Path) -> None:
        """Which of several tied heads a file holds depends on the release that saved it, so one is looked for."""
        heads = [key for key in tensors if key.endswith("weight") and self.role_of(key) is Role.HEAD]
        if not heads:
            raise DinoExtendError(f"{source} has no class head: give a model that {family.model_class} saved.")
        self.family = family
        vars(self).update(title=f"transformers {family.title}", head=heads[0], spare_head_rows=int(family.softmax))
        # Two-stage Deformable DETR, which alone has `pos_trans`, ranks its proposals with the last of its class heads.
        layers = [int(found[1]) for key in heads if (found := re.search(r"\.(\d+)\.weight$", key))]
        is_two_stage = layers and "model.pos_trans.weight" in tensors
        self._objectness_head = f".class_embed.{max(layers)}." if is_two_stage else None

    def role_among(self, key: str, tensors: Tensors) -> Role | None:
        is_objectness = self._objectness_head and self._objectness_head in f".{key}"
        return Role.OBJECTNESS_HEAD if is_objectness else self.role_of(key)

    def stored_names(self, extras: Extras) -> list[str] | None:
        labels = {str(class_id): str(name) for class_id, name in (extras["config"].get("id2label") or {}).items()}
        return [labels.get(str(class_id), f"LABEL_{class_id}") for class_id in range(len(labels))] or None

    def stored_counts(self, extras: Extras) -> dict[str, int]:
        return {}

    def preprocessing(self, extras: Extras, path: Path) -> Preprocessing:
        preprocessing = read_processor(extras.get("processor", {}), self.family, path)
        if not self.states_size(extras):
            warn(
                f"{path} has no {PROCESSOR}, so {self.family.title}'s usual input size is a guess: "
                f"{preprocessing.size_text}. Save the image processor there, or run `remap` with --input-size."
            )
        return preprocessing

    def states_size(self, extras: Extras) -> bool:
        return bool(extras.get("processor"))

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        names = display_names(metadata.classes)
        config = {key: len(names) if key == "num_labels" else value for key, value in extras["config"].items()}
        config["id2label"] = {str(class_id): name for class_id, name in enumerate(names)}
        config["label2id"] = {name: class_id for class_id, name in enumerate(names)}
        processor = updated_processor(extras.get("processor", {}), self.family, metadata.preprocessing)
        return extras | {"config": config, "processor": processor}

    def summary(self, tensors: Tensors, extras: Extras) -> dict[str, str]:
        return {}

    def usage(self, tensors: Tensors, path: Path) -> str:
        return f"In transformers, load it with {self.family.model_class}.from_pretrained({str(path)!r})."

    def write(self, contents: dict[str, Any], path: Path, source: Path | None) -> None:
        """A model with an add-on is never a folder: transformers would open that, and silently lack its classes."""
        if path.suffix.lower() in CHECKPOINT_SUFFIXES or contents[METADATA_KEY].get("add_ons"):
            return super().write(contents, path, source)
        # safetensors refuses tensors that share memory or are not contiguous.
        tensors = {key: tensor.contiguous().clone() for key, tensor in contents[self.weights_key].items()}
        ours = contents[METADATA_KEY] | {_HEAD_DIGEST: self.head_digest(tensors)}
        # The config is the main file: without it, a folder that is half written is not taken for a model.
        settings = {CONFIG: contents["config"] | {METADATA_KEY: ours}, PROCESSOR: contents["processor"]}
        files = {path / name: json_text(value).encode() for name, value in settings.items() if value}
        return write_together(files | {path / WEIGHT_FILES[0]: safetensors.torch.save(tensors, {"format": "pt"})})

    def head_digest(self, tensors: Tensors) -> str:
        heads = {tensor.float().numpy().tobytes() for key, tensor in tensors.items() if self.role_of(key) is Role.HEAD}
        return hashlib.sha256(b"".join(sorted(heads))).hexdigest()[:16]


def family_of(config: object, source: object) -> Family:
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise DinoExtendError(
            f"{source} holds a transformers model of type {model_type!r}, which is not supported. Give one of "
            f"{', '.join(family.title for family in FAMILIES.values())}, or a TAO, IDEA or MMDetection DINO checkpoint."
        )
    return FAMILIES[model_type]


def check_is_detector(config: dict[str, Any], source: object, keys: Collection[str] = ()) -> None:
    """A family's segmentation model has the same `model_type`."""
    family = family_of(config, source)
    if "Segmentation" in str(config.get("architectures")) or any(map(_MASK_HEAD.search, keys)):
        raise DinoExtendError(
            f"{source} is a segmentation model, and its masks would be lost here. "
            f"Give a detector that {family.model_class} saved."
        )


def wrapper_prefix(keys: Collection[str]) -> str | None:
    """What comes before the keys of a transformers detector, such as a Lightning module's "model.". None if none is."""
    found = (re.match(r"(.*\.|)model\.decoder\.layers\.0\.", key) for key in keys)
    prefixes = {each[1] for each in found if each}
    whole = [prefix for prefix in prefixes if any(key.startswith(f"{prefix}model.backbone.") for key in keys)]
    return min(whole, key=lambda prefix: ("ema" in prefix or "teacher" in prefix, len(prefix), prefix), default=None)


def folder_of(path: Path) -> Path | None:
    """The model folder that `path` is, or is one of the files of."""
    if path.is_dir():
        return path
    is_member = path.name in (CONFIG, *WEIGHT_FILES) or SHARD.fullmatch(path.name)
    return path.parent if is_member and (path.parent / CONFIG).is_file() else None


def is_unwritten(folder: Path) -> bool:
    """Whether it is an empty folder, or one that a killed `write` left without a config."""
    if not folder.is_dir() or (folder / CONFIG).exists():
        return False
    names, ours = {path.name for path in folder.iterdir()}, {CONFIG, PROCESSOR, WEIGHT_FILES[0]}
    return names <= ours or not ours.isdisjoint(map(target_name, names))


def read_folder(folder: Path) -> dict[str, Any]:
    """The folder's contents, arranged as in a checkpoint file."""
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if weights is None or not (folder / CONFIG).is_file():
        raise DinoExtendError(
            f"{folder} is a folder without both {CONFIG} and {WEIGHT_FILES[0]}: "
            "give the checkpoint file itself, or a folder that transformers saved."
        )
    settings = settings_in(folder)
    config = settings["config"]
    family, tensors = family_of(config, folder), read_weights(weights)
    ours = {METADATA_KEY: config.pop(METADATA_KEY)} if METADATA_KEY in config else {}
    entry = ours.get(METADATA_KEY)
    digest = entry.get(_HEAD_DIGEST) if isinstance(entry, dict) else None
    if digest and digest != Transformers(family, tensors, folder).head_digest(tensors):
        ours = {}  # transformers keeps our entry in the config of a model that it has trained further
    return {Transformers.weights_key: tensors, **settings, **ours}


def settings_in(folder: Path) -> dict[str, Any]:
    """The config and the image processor's settings, arranged as in a checkpoint file."""
    processor = next((read_settings(folder / name) for name in PROCESSOR_FILES if (folder / name).is_file()), {})
    nested = processor.get("image_processor")
    return {"config": read_settings(folder / CONFIG), "processor": nested if isinstance(nested, dict) else processor}


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DinoExtendError(f"Cannot read {path} ({error}): download or copy it again.") from error
