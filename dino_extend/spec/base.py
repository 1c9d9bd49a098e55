"""What every section of the spec is made of."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from dino_extend.core.files import absolute

CLASS_FILE_SUFFIXES = (".txt", ".names", ".labels", ".csv", ".json", ".yaml", ".yml")
HUB_ID = re.compile(r"(\w[\w.-]*)[/\\]\w[\w.-]*(@\w[\w./\\-]*)?")
UNSET_NOTE = "Unset:"
MODEL_FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx", ".engine", ".plan", ".tlt", ".etlt")


class Section(BaseModel):
    """A group of keys. The docstring under a field is its description.

    Where leaving a key out means more than its default can say, the description ends with "Unset:" and that meaning.
    """

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _choice_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        literals = [part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal]
        choices = (choice for literal in literals for choice in get_args(literal))
        return next((choice for choice in choices if str(choice).lower() == str(value).lower()), value)


def is_class_file(text: str, folder: Path) -> bool:
    """Whether `text` names a file of class names, and not a preset or the names themselves."""
    return text.lower().endswith(CLASS_FILE_SUFFIXES) or os.path.isfile(folder / text)  # noqa: PTH113 (never raises)


def is_hub_id(path: str | Path, folder: Path = Path()) -> bool:
    """Whether `path` reads as OWNER/NAME[@REVISION] on the Hugging Face Hub. Anything in `folder` called OWNER wins."""
    parts = HUB_ID.fullmatch(str(path))
    return bool(
        parts and not str(path).lower().endswith(MODEL_FILE_SUFFIXES) and not os.path.lexists(folder / parts[1])
    )


def split_hub_id(hub_id: Path) -> tuple[str, str | None]:
    """The repository, and the branch, tag or commit if one is pinned."""
    repository, _, revision = hub_id.as_posix().partition("@")
    return repository, revision or None


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split_at_commas(value: Any) -> Any:
    return (
        [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else _one_or_more(value)
    )


def _file_or_names(value: Any) -> Any:
    if isinstance(value, Path) or (isinstance(value, str) and Path(value).is_absolute()):
        return absolute(Path(value))
    if isinstance(value, list | tuple):
        return [str(name) if isinstance(name, int | float) else name for name in value]
    return value


Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], BeforeValidator(_one_or_more)]
CommaList = Annotated[list[Item], BeforeValidator(_split_at_commas)]
AbsolutePath = Annotated[Path, AfterValidator(absolute)]
ModelPath = Annotated[Path, AfterValidator(lambda path: path if is_hub_id(path) else absolute(path))]
ClassNames = Annotated[str | list[str] | Path, BeforeValidator(_file_or_names)]
Fraction = Annotated[float, Field(ge=0, le=1)]
