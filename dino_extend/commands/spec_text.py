"""`dino-extend spec`."""

import json
from collections.abc import Sequence

from dino_extend.errors import DinoExtendError
from dino_extend.spec import SpecSource, load_spec
from dino_extend.spec.resolved import resolved_yaml
from dino_extend.spec.schema import editor_schema
from dino_extend.spec.starter import STARTER


def spec_text(source: SpecSource | None = None, overrides: Sequence[str] = (), *, schema: bool = False) -> str:
    """A commented starting spec or, given a spec or overrides, every key with the value that it takes.

    Args:
        source: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line. With no `source`, they change the defaults.
        schema: Return a JSON Schema for editors instead.

    Returns:
        YAML that is itself a spec, or JSON for `schema`.
    """
    if source is None and not overrides:
        return json.dumps(editor_schema(), indent=2) + "\n" if schema else STARTER
    if schema:
        raise DinoExtendError("The schema is the same for every spec. Ask for it without a spec or overrides.")
    return resolved_yaml(load_spec({} if source is None else source, overrides))
