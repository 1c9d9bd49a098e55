"""Reaching FiftyOne's database, and the datasets in it."""

from collections.abc import Sequence
from typing import Any

from dino_extend.classes import nearest, short_list
from dino_extend.errors import DinoExtendError
from dino_extend.extras import require

_LISTED = 30
_GET_A_DATABASE = (
    "Install MongoDB (conda-forge has it, as `mongodb`), start it with `mongod --dbpath FOLDER`, "
    "and set FIFTYONE_DATABASE_URI=mongodb://127.0.0.1:27017 before Python starts."
)


def connect() -> Any:
    """The `fiftyone` module, once its database has answered."""
    try:
        fiftyone = require("fiftyone")
        fiftyone.list_datasets()
    except DinoExtendError:
        raise
    except Exception as error:  # FiftyOne's, its service's or PyMongo's, with no common base
        cause = str(error).partition(". ")[0].strip()
        raise DinoExtendError(f"FiftyOne has no database to work with ({cause}). {_GET_A_DATABASE}") from error
    return fiftyone


def open_dataset(name: str) -> Any:
    fiftyone = connect()
    try:
        return fiftyone.load_dataset(name)
    except fiftyone.DatasetNotFoundError:
        raise DinoExtendError(
            f'FiftyOne has no dataset "{name}". {choices(name, fiftyone.list_datasets())} '
            "A dataset outlives the Python that made it only after `dataset.persistent = True`."
        ) from None


def choices(wanted: str, names: Sequence[str]) -> str:
    """What there is instead of `wanted`, as a sentence or two."""
    hint = f' Did you mean "{close}"?' if (close := nearest(wanted, names)) else ""
    return f"It has {short_list(sorted(names), _LISTED) or 'none'}.{hint}"
