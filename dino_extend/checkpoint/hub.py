"""Fetches a model from the Hugging Face Hub: its settings and its weights, and never any code."""

from pathlib import Path

from dino_extend.checkpoint.layouts.transformers import (
    CONFIG,
    PROCESSOR_FILES,
    WEIGHT_FILES,
    check_is_detector,
    read_settings,
)
from dino_extend.checkpoint.shards import shard_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.spec.base import split_hub_id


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
        raise _lacks(hub_id, CONFIG)
    return config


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
        if name != CONFIG:
            raise DinoExtendError(
                f"The download of {name} from {hub_id} failed ({cause}). Check the network, and run the command again."
            ) from error
        raise DinoExtendError(
            f"{hub_id} does not exist as a file or a folder, and cannot be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the network, or give a folder that transformers saved."
        ) from error


def _lacks(hub_id: Path, name: str) -> DinoExtendError:
    return DinoExtendError(f"{hub_id} has no {name} on the Hugging Face Hub. Give a model that transformers saved.")
