"""Opens the accurate add-on's encoders, from the Hugging Face Hub or from folders. No code comes with them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.checkpoint.hub import download_config
from dino_extend.checkpoint.layouts.transformers import CONFIG, read_settings
from dino_extend.core.classes import short_list
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.models.add_ons.accurate.encoders import Encoders
from dino_extend.models.add_ons.config import AccurateConfig
from dino_extend.spec.base import split_hub_id

# transformers' classes, by model type.
DETECTORS = {"owlvit": "OwlViTForObjectDetection", "owlv2": "Owlv2ForObjectDetection"}
BACKBONES = {"dinov2": "Dinov2Model", "dinov2_with_registers": "Dinov2WithRegistersModel"}
PROMPTS = ("a photo of a {}", "{}", "itap of a {}.")  # their mean is steadier than any one


def accurate_config(detector: Path, backbone: Path) -> AccurateConfig:
    """From folders or hub ids. A hub id is pinned to its present commit, as the add-on fits those weights alone."""
    pinned, pinned_backbone = [
        str(path) if path.is_absolute() else f"{split_hub_id(path)[0]}@{download_config(path).parent.name}"
        for path in (detector, backbone)
    ]
    _settings(pinned_backbone, BACKBONES)
    return AccurateConfig(pinned, pinned_backbone, _settings(pinned, DETECTORS)["vision_config"].get("image_size", 768))


def load_encoders(config: AccurateConfig) -> Encoders:
    return Encoders(_model(config.detector, DETECTORS), _model(config.backbone, BACKBONES))


@torch.no_grad()
def embed_phrases(config: AccurateConfig, phrases: Sequence[str]) -> Tensor:
    """(phrases, text width) unit vectors. This is the only use of the text encoder."""
    detector = _model(config.detector, DETECTORS)
    clip, limit = getattr(detector, detector.config.model_type), detector.config.text_config.max_position_embeddings
    with _loading(config.detector) as (name, revision):
        tokenizer = require("transformers").CLIPTokenizer.from_pretrained(name, revision=revision)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # as made from no files at all
            raise ValueError("it lacks its tokenizer")
    prompts = [prompt.format(phrase.replace("_", " ")) for phrase in phrases for prompt in PROMPTS]
    tokens = tokenizer(prompts, padding="max_length", truncation=True, max_length=limit, return_tensors="pt")
    embeddings = F.normalize(clip.text_projection(clip.text_model(**tokens).pooler_output), dim=-1)
    return F.normalize(embeddings.view(len(phrases), len(PROMPTS), -1).mean(1), dim=-1)


def _settings(source: str, kinds: dict[str, str]) -> dict[str, Any]:
    path = Path(source)
    if path.is_absolute() and not (path / CONFIG).is_file():
        raise DinoExtendError(f"The add-on's encoder {path} has no {CONFIG}. Put the model that it names there.")
    settings = read_settings(path / CONFIG if path.is_absolute() else download_config(path))
    if str(settings.get("model_type")) not in kinds or settings.get("quantization_config"):
        raise DinoExtendError(
            f"{source} cannot be this encoder of an add-on: its model type is {settings.get('model_type')!r}. "
            f"Give an unquantized {' or '.join(kinds)} model in train.retention.encoders."
        )
    return settings


def _model(source: str, kinds: dict[str, str]) -> Any:
    kind = getattr(require("transformers"), kinds[_settings(source, kinds)["model_type"]])
    with _loading(source) as (name, revision), torch.random.fork_rng(devices=[]):
        model, loading = kind.from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
        )
        if lacking := sorted(loading["missing_keys"]):
            raise ValueError(f"it lacks {short_list(lacking, 3)}")
    return model.eval()


@contextmanager
def _loading(source: str) -> Iterator[tuple[str, str | None]]:
    """Gives the name and the revision, and hides transformers' progress bars and reports."""
    log = require("transformers.utils.logging")
    level, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    try:
        log.set_verbosity_error()
        log.disable_progress_bar()
        yield (source, None) if Path(source).is_absolute() else split_hub_id(Path(source))
    except Exception as error:  # the network, or a config, can make the libraries raise anything
        cause = str(error).strip().partition("\n")[0][:200]
        raise DinoExtendError(
            f"Cannot load the add-on's encoder {source} ({cause}). Check the network, and run the command again."
        ) from error
    finally:
        log.set_verbosity(level)
        if has_bars:
            log.enable_progress_bar()
