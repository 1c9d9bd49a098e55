"""Reading a file that the user wrote, within a limit on its size."""

from pathlib import Path

from dino_extend.core.errors import DinoExtendError

MAX_LABEL_BYTES = 64 * 2**20


def read_bytes(path: Path, limit: int = MAX_LABEL_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise DinoExtendError(f"{path} is over the limit of {limit // 2**20:,} MiB. Split it into smaller files.")
        return path.read_bytes()
    except OSError as error:
        raise DinoExtendError(f"Cannot read {path}: {error.strerror}. Correct the path in the spec.") from error


def read_text(path: Path, limit: int = MAX_LABEL_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
