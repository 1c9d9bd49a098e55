"""A FiftyOne view as text that a spec can hold, and back, without running code from that text."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from dino_extend.core.errors import DinoExtendError, require

# FiftyOne imports and calls whatever `_cls` names. Its other stages run models or programs, or replace datasets.
_QUERY_STAGES = re.compile(
    r"fiftyone\.core\.stages\.((Exclude|Filter|Geo|Limit|Map|Match|Select)[A-Za-z]*"
    r"|Concat|Exists|Flatten|GroupBy|Mongo|SetField|Shuffle|Skip|SortBy|Take)"
)
_WRITE_OR_RUN_SCRIPTS = ("$out", "$merge", "$where", "$function", "$accumulator")
# The one script that FiftyOne writes itself, for ViewField.sort.
_SORT_SCRIPT = re.compile(
    r"function\(array\) \{ array\.sort\((\(a, b\) => "
    r"(a[\w.]* - b[\w.]*|\('' \+ a[\w.]*\)\.localeCompare\(b[\w.]*\)))?\)(\.reverse\(\))?; return array; \}"
)


def is_collection(value: object) -> bool:
    """Whether it is a dataset or a view. Does not import FiftyOne."""
    module = sys.modules.get("fiftyone.core.collections")
    return module is not None and isinstance(value, module.SampleCollection)


def source_keys(samples: Any) -> dict[str, str]:
    """The keys of a data source that stand for this dataset or view."""
    view = samples.view()
    if view.name:
        return {"fiftyone": view.dataset_name, "saved_view": view.name}
    # A view of video frames has a generated dataset of its own, to which its later stages apply.
    keys = {"fiftyone": view._dataset.name}
    if stages := [_replayable(stage, view)._serialize(include_uuid=False) for stage in view._stages]:
        # Escaped as JSON, since a spec would take ${ for a reference.
        keys["stages"] = require("bson.json_util").dumps(stages).replace("${", r"$\u007b")
    return keys


def add_stages(view: Any, text: str) -> Any:
    """`view` followed by the stages that `source_keys` wrote."""
    stages, json_util = require("fiftyone.core.stages"), require("bson.json_util")
    try:
        _refuse_code(json.loads(text))  # as plain JSON, where no BSON type can hide a key
        for stage in json_util.loads(text):
            view = view.add_stage(stages.ViewStage._from_dict(stage))
        _refuse_code(view._pipeline())  # a stage can turn its arguments into operators
    except DinoExtendError:
        raise
    except Exception as error:  # each stage raises what it likes
        raise DinoExtendError(
            f'The stages do not fit the FiftyOne dataset "{view.dataset_name}": {error!r}. '
            "Make the view again in Python, or use saved_view or tags."
        ) from error
    return view


def _replayable(stage: Any, view: Any) -> Any:
    """A search by similarity may run a model, so its result stands in for it."""
    fiftyone = require("fiftyone")
    return fiftyone.Mongo(stage.to_mongo(view)) if isinstance(stage, fiftyone.SortBySimilarity) else stage


def _refuse_code(stages: Any) -> None:
    for entry in _mappings_in(stages):
        found = [key for key in _WRITE_OR_RUN_SCRIPTS if key in entry and not _is_sort(key, entry[key])]
        named = str(entry.get("_cls"))
        if "." in named and not _QUERY_STAGES.fullmatch(named):  # labels have a `_cls` too, which names no module
            found.append(named)
        if found:
            raise DinoExtendError(
                f"The view's stages use {found[0]}, which can run code or change the database, so a spec may not. "
                "If the view is yours, store it with `dataset.save_view(NAME, view)` and set saved_view."
            )


def _is_sort(operator: str, value: Any) -> bool:
    return operator == "$function" and isinstance(value, dict) and bool(_SORT_SCRIPT.fullmatch(str(value.get("body"))))


def _mappings_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _mappings_in(item)
