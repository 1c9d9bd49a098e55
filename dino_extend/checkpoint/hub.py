"""Fetches a model or an add-on from the Hugging Face Hub: its settings and its weights, and never any code."""

from contextlib import suppress
from pathlib import Path

import yaml

from dino_extend.checkpoint.layouts.transformers import (
    CONFIG,
    PROCESSOR_FILES,
    WEIGHT_FILES,
    check_is_detector,
    read_settings,
)
from dino_extend.checkpoint.shards import shard_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.spec.base import is_hub_id, split_hub_id

ADD_ON_FILE, CARD = "add_on.safetensors", "README.md"  # in an add-on's folder or repository
# Of the default encoders, whose cards are not in the cache when there is no network.
_LICENSES = {"google/owlvit-base-patch32": "apache-2.0", "facebook/dinov2-small": "apache-2.0"}


class IsAnAddOnError(DinoExtendError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is an add-on, which needs the model that it extends. Give that model, and the add-on with "
            "--add-on, or in Python with add_ons=[...]."
        )


def download(hub_id: Path) -> Path:
    """The model's folder in the hub's cache. A model that is not supported is refused before its weights come."""
    config = download_config(hub_id)
    check_is_detector(read_settings(config), hub_id)
    _first_of(hub_id, PROCESSOR_FILES, config.parent)
    if (weights := _first_of(hub_id, WEIGHT_FILES, config.parent)) is None:
        raise _lacks(hub_id, WEIGHT_FILES[0])
    for name in shard_names(weights):
        if _first_of(hub_id, (name,), config.parent) is None:
            raise _lacks(hub_id, name)
    return config.parent


def download_config(hub_id: Path) -> Path:
    if (config := _fetch(hub_id, CONFIG)) is None:
        raise IsAnAddOnError(hub_id) if has_add_on(hub_id) else _lacks(hub_id, CONFIG)
    return config


def has_add_on(hub_id: Path) -> bool:
    """False too if the hub cannot be asked, since a model of that id may be in the cache."""
    with suppress(DinoExtendError):
        return _fetch(hub_id, ADD_ON_FILE) is not None
    return False


def add_on_path(path: Path) -> Path:
    """The file that a hub id or an add-on's folder stands for, and any other path as it is."""
    if not is_hub_id(path):
        return path / ADD_ON_FILE if (path / ADD_ON_FILE).is_file() else path
    if (file := _fetch(path, ADD_ON_FILE)) is None:
        raise DinoExtendError(
            f"{path} has no {ADD_ON_FILE} on the Hugging Face Hub. Give an add-on that `dino-extend share` pushed."
        )
    return file


def license_of(hub_id: Path) -> str | None:
    """The id that the model's card states. None if it has none, or cannot be fetched."""
    if known := _LICENSES.get(split_hub_id(hub_id)[0]):
        return known
    with suppress(DinoExtendError, yaml.YAMLError, ValueError, LookupError, TypeError):
        if card := _fetch(hub_id, CARD):
            stated = yaml.load(card.read_text(encoding="utf-8").split("---")[1], yaml.BaseLoader)["license"]
            return stated if isinstance(stated, str) else None
    return None


def _first_of(hub_id: Path, names: tuple[str, ...], snapshot: Path) -> Path | None:
    """The cache knows which files a commit has and lacks, so a model that has been opened needs no network."""
    from huggingface_hub import try_to_load_from_cache  # slow to import, and most checkpoints are files

    known = {name: try_to_load_from_cache(split_hub_id(hub_id)[0], name, revision=snapshot.name) for name in names}
    if cached := next((path for path in known.values() if isinstance(path, str)), None):
        return Path(cached)
    return next((path for name in names if known[name] is None and (path := _fetch(hub_id, name))), None)


def _fetch(hub_id: Path, name: str) -> Path | None:
    """None only if the hub says that the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    repository, revision = split_hub_id(hub_id)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise DinoExtendError(
            f"{repository} has no revision {revision!r} on the Hugging Face Hub. Give a branch, a tag or a commit."
        ) from error
    except Exception as error:  # each of the hub's transports has errors of its own
        cause = str(error).strip().partition("\n")[0][:200]
        if name not in (CONFIG, ADD_ON_FILE):
            raise DinoExtendError(
                f"The download of {name} from {hub_id} failed ({cause}). Check the network, and run the command again."
            ) from error
        raise DinoExtendError(
            f"{hub_id} does not exist as a file or a folder, and cannot be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the network, and for a private repository run `hf auth login`."
        ) from error


def _lacks(hub_id: Path, name: str) -> DinoExtendError:
    return DinoExtendError(f"{hub_id} has no {name} on the Hugging Face Hub. Give a model that transformers saved.")
