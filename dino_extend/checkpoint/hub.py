"""Fetches a model from the Hugging Face Hub: its settings and its weights, and never any code."""

from pathlib import Path

from dino_extend.checkpoint.layouts.transformers import CONFIG, PROCESSOR, WEIGHT_FILES, family_of, read_settings
from dino_extend.core.errors import DinoExtendError


def download(model_id: str) -> Path:
    """The model's folder in the hub's cache. A family that is not supported is refused before its weights come."""
    from huggingface_hub import hf_hub_download  # slow to import, and most checkpoints are files
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    def fetch(*names: str) -> Path | None:
        for name in names:
            try:
                return Path(hf_hub_download(model_id, name))
            except EntryNotFoundError:
                continue
        return None

    try:
        config = Path(hf_hub_download(model_id, CONFIG))
        family_of(read_settings(config), model_id)
        fetch(PROCESSOR)
        fetch(*WEIGHT_FILES)
    except (OSError, ValueError, HfHubHTTPError, EntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise DinoExtendError(
            f"{model_id} does not exist as a file or a folder, and cannot be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the network, or give a folder that transformers saved."
        ) from error
    return config.parent
