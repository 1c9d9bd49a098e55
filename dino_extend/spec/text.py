"""Specs as YAML text: the starter template, and a resolved spec that loads back to the same behaviour."""

from dataclasses import dataclass, field
from typing import Any

from pydantic.fields import FieldInfo

from dino_extend.spec import keys
from dino_extend.spec.base import UNSET_NOTE, Section
from dino_extend.spec.experiment import Spec
from dino_extend.spec.overrides import MISSING
from dino_extend.spec.values import IMPLIED, conditions_of, keeps_old_classes, unmet_condition, value_of
from dino_extend.spec.yaml_io import dump_commented

STARTER = """\
# Add a class to a trained detector. Fill in each ???, then:
#
#   dino-extend validate -e train.yaml
#   dino-extend train -e train.yaml
#
# Relative paths start from this file's folder. `dino-extend spec -e train.yaml` shows every key.
results_dir: results

# model:
#   classes: peoplenet  # if the checkpoint holds no names: a file, a list, peoplenet or coco

dataset:
  train_data_sources:
    - image_dir: ???
      json_file: ???  # COCO; for Pascal VOC, YOLO or KITTI, write label_dir instead
  val_data_sources:
    - image_dir: ???
      json_file: ???
  test_data_sources: ${dataset.val_data_sources}
  # num_classes: 5  # the checkpoint's classes plus the new classes, which `train` then adds without `remap`
  # class_aliases: {Man: Person, Woman: Person}  # the data's name: the model's name
  batch_size: 2

train:
  pretrained_model_path: ???
  num_epochs: 12
  optim:
    lr: 2e-4
    lr_backbone: 2e-5
    lr_steps: [11]  # the learning rates drop to a tenth after this epoch
  retention:
    mode: auto  # distill if the images show every old class, else exact; off is plain fine-tuning

evaluate:
  checkpoint: ${results_dir}/train/dino_model_final.pth

inference:
  checkpoint: ${evaluate.checkpoint}

export:
  checkpoint: ${evaluate.checkpoint}
"""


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
