"""Decides which code may build a checkpoint's backbone: only code that the user names, never the stored name."""

import shlex
from pathlib import Path

from dino_extend.core.errors import DinoExtendError
from dino_extend.models.architecture import ForeignConfig
from dino_extend.models.backbones.foreign import BuildableConfig
from dino_extend.models.backbones.opening import buildable
from dino_extend.spec import ModelSpec
from dino_extend.spec.target import Kind, is_code, kind_of, same_backbone


def reopen(stored: ForeignConfig, model_spec: ModelSpec, path: Path | None) -> BuildableConfig:
    if kind_of(stored.source) is Kind.TIMM:
        return buildable(stored, stored.source, {} if swaps(stored, model_spec) else model_spec.backbone_args)
    named = _named_again(stored.source, model_spec)
    if named is None:
        raise DinoExtendError(_ask_for_it(stored, model_spec, path))
    describes_it = named == model_spec.backbone and not model_spec.swap_backbone
    return buildable(stored, named, model_spec.backbone_args if describes_it else {})


def swaps(stored: ForeignConfig | None, model_spec: ModelSpec) -> bool:
    """Whether training replaces a checkpoint's backbone. `stored` is None for a built-in one.

    A built-in name alone never does: TAO's sample specs name one that need not be the checkpoint's.
    """
    asked = model_spec.backbone
    if model_spec.swap_backbone or asked is None or kind_of(asked) is Kind.BUILT_IN:
        return model_spec.swap_backbone
    if stored is None:
        return True
    if is_code(stored.source):
        return asked != _named_again(stored.source, model_spec)
    return not same_backbone(asked, stored.source)


def _named_again(source: str, model_spec: ModelSpec) -> str | None:
    """The same path, else the same name in another folder, else whatever `old_backbone` says that it is now."""
    given = [name for name in (model_spec.backbone, model_spec.old_backbone) if name and is_code(name)]
    alike = [name for name in given if name == source] or [name for name in given if same_backbone(name, source)]
    old = model_spec.old_backbone
    return next(iter(alike), old if old in given else None)


def _ask_for_it(stored: ForeignConfig, model_spec: ModelSpec, path: Path | None) -> str:
    names_another = model_spec.swap_backbone or kind_of(model_spec.backbone) is not Kind.BUILT_IN
    key, quoted = "old_backbone" if names_another else "backbone", shlex.quote(stored.source)
    arguments = f", with the arguments {stored.arguments}" if stored.arguments else ""
    lines = [
        f"The backbone of {path or 'the checkpoint'} is {stored.source}{arguments}. Opening it can run code, so that "
        "never happens unasked. If you trust it, name it, with its present folder if it has moved:",
        f"  after a command:  model.{key}={quoted}",
        f"  in a spec's model section:  {key}: {stored.source}",
    ]
    if not names_another:
        lines += [f"  for inference:  --backbone {quoted}", f"  in Python:  load(path, backbone={stored.source!r})"]
    return "\n".join(lines)
