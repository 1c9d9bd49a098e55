"""Pushes an add-on's files to the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from dino_extend.checkpoint.hub import ADD_ON_FILE, CARD
from dino_extend.core.errors import DinoExtendError


def push_files(repository: str, files: Sequence[Path], *, public: bool) -> tuple[str, bool]:
    """One commit with these files alone. Returns it, and whether the repository is public, which is never changed."""
    from huggingface_hub import CommitOperationAdd, HfApi  # slow to import

    api = HfApi()
    try:
        api.create_repo(repository, private=not public, exist_ok=True)
        found = api.model_info(repository)
        _check_target(repository, {each.rfilename for each in found.siblings or ()}, not found.private, public)
        additions = [CommitOperationAdd(path.name, path) for path in files]
        return api.create_commit(repository, additions, commit_message="Upload the add-on").oid, not found.private
    except DinoExtendError:
        raise
    except Exception as error:  # each of the hub's transports has errors of its own
        cause = " ".join(str(getattr(error, "server_message", None) or error).split())[:300]
        raise DinoExtendError(
            f"The push to {repository} failed ({cause}). The files are in {files[0].parent}. Check the network, and "
            "that `hf auth login` has a token that may write there. Then run the command again."
        ) from error


def _check_target(repository: str, files: set[str], is_public: bool, may_be_public: bool) -> None:
    if is_public and not may_be_public:
        raise DinoExtendError(
            f"{repository} already exists and is public, so nothing was pushed. Add --public, or choose another name."
        )
    if ADD_ON_FILE not in files and files - {".gitattributes", CARD}:
        raise DinoExtendError(
            f"{repository} holds something other than an add-on, whose {CARD} would be replaced. Choose another name."
        )
