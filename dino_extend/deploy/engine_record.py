"""An engine has no place for the ONNX file's metadata, so that is kept in a file beside it."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from dino_extend.deploy.interface import Precision
from dino_extend.errors import DinoExtendError
from dino_extend.files import write_json
from dino_extend.messages import notice


@dataclass(frozen=True)
class EngineRecord:
    format_version: Literal[1]
    engine_sha256: str  # trtexec and DeepStream replace an engine without knowing of this file
    precision: Precision
    properties: dict[str, str]  # the ONNX file's


def record_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def write_record(engine: Path, plan: bytes, precision: Precision, properties: dict[str, str]) -> None:
    write_json(record_path(engine), asdict(EngineRecord(1, hashlib.sha256(plan).hexdigest(), precision, properties)))


def read_record(engine: Path, plan: bytes) -> EngineRecord | None:
    """None for an engine that we did not build."""
    path = record_path(engine)
    if not path.is_file():
        return None
    try:
        record = TypeAdapter(EngineRecord).validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, ValidationError) as error:
        raise DinoExtendError(
            f"{path} is damaged, or is not from this version of dino-extend. Remove it, or build the engine again."
        ) from error
    if record.engine_sha256 != hashlib.sha256(plan).hexdigest():
        notice(f"{path} describes an earlier engine of that name, and is not used.")
        return None
    return record
