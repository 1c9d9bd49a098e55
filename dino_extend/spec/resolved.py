"""Every value of a spec, as YAML that loads back to a spec which behaves the same."""

from dataclasses import dataclass, field
from typing import Any

from pydantic.fields import FieldInfo

from dino_extend.spec import keys
from dino_extend.spec.base import UNSET_NOTE, Section
from dino_extend.spec.conditions import conditions_of, unmet_condition
from dino_extend.spec.experiment import Spec
from dino_extend.spec.paths import MISSING
from dino_extend.spec.values import IMPLIED, keeps_old_classes, value_of
from dino_extend.spec.writing import dump_commented


def resolved_yaml(spec: Spec) -> str:
    """A key that does not apply, or that takes more than the spec to decide, is null with the reason beside it."""
    resolver = _Resolver(spec)
    return dump_commented(resolver.section(spec, ""), resolver.comments)


@dataclass
class _Resolver:
    spec: Spec
    comments: dict[str, str] = field(default_factory=dict)

    def section(self, section: Section, prefix: str) -> dict[str, Any]:
        given = section.model_dump(exclude_unset=True)
        values: dict[str, Any] = {}
        for name, info in type(section).model_fields.items():
            key, inner = keys.join(prefix, name), getattr(section, name)
            if isinstance(inner, Section):
                values[name] = self.section(inner, key)
            elif self._has_gap(key):
                is_entry = isinstance(inner, list) and key not in self.spec._origin.unfilled
                values[name] = [*given.get(name, []), MISSING] if is_entry else MISSING
            else:
                values[name] = self._value(key, given.get(name), info)
        return values

    def _value(self, key: str, given: Any, info: FieldInfo) -> Any:
        if self._awaits_a_gap(key):
            return given
        if condition := unmet_condition(self.spec, key):
            self.comments[key] = f"Applies only when {condition}."
            return None
        if given is not None:
            return given
        if key == "results_dir":
            return self.spec.results_dir
        if key.endswith(".results_dir"):  # written out, it would keep a later results_dir=NAME from having any effect
            self.comments[key] = f"{UNSET_NOTE} {self.spec.task_dir(key.partition('.')[0])}"
            return None
        _, is_open, meaning = " ".join(str(info.description).split()).partition(UNSET_NOTE)
        if is_open and not self._is_implied(key):
            default = "" if info.default in (None, [], {}) else f" Else {info.default}."
            self.comments[key] = f"{UNSET_NOTE}{meaning}{default}"
            return None
        return value_of(self.spec, key)

    def _is_implied(self, key: str) -> bool:
        # In plain fine-tuning, setting this one adds a parameter group, and the run could no longer be resumed.
        return key in IMPLIED and (key != "train.optim.lr_class_heads" or keeps_old_classes(self.spec))

    def _has_gap(self, key: str) -> bool:
        return any(keys.is_within(gap, key) for gap in self.spec._origin.unfilled)

    def _awaits_a_gap(self, key: str) -> bool:
        """Whether the value that is filled in for a `???` could still change this key's."""
        if key.endswith(".results_dir"):
            return self._has_gap("results_dir")
        if key in IMPLIED or conditions_of(key):
            return any(self._has_gap(outer) for outer in ("train", *(rule.key for rule in conditions_of(key))))
        return False
