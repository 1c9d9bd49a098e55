"""The whole spec."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PrivateAttr

from dino_extend.spec.base import AbsolutePath, Section
from dino_extend.spec.dataset import DatasetSpec
from dino_extend.spec.model import ModelSpec
from dino_extend.spec.tasks import EngineSpec, EvaluateSpec, ExportSpec, InferenceSpec, PredictionSpec, TuneSpec
from dino_extend.spec.train import TrainSpec
from dino_extend.spec.yaml_io import dump_yaml

if TYPE_CHECKING:
    from dino_extend.core.preprocessing import Preprocessing


@dataclass(frozen=True)
class Origin:
    """What is known of a spec besides its values. It plays no part in comparing two specs."""

    path: Path | None = field(default=None, compare=False)
    unfilled: dict[str, str] = field(default_factory=dict, compare=False)  # key -> why it has no value
    unused: tuple[str, ...] = field(default=(), compare=False)  # keys with no effect, not yet mentioned
    idle: tuple[str, ...] = field(default=(), compare=False)  # keys that do not apply, already mentioned


class Spec(Section):
    """An experiment. `load_spec` makes one from a file, a mapping or another spec."""

    results_dir: AbsolutePath = Field(default_factory=lambda: Path.cwd() / "results")
    """Each task writes to a folder of its own name in here. Unset: `./results`."""
    model: ModelSpec = Field(default_factory=ModelSpec)
    """The detector and its losses."""
    dataset: DatasetSpec = Field(default_factory=DatasetSpec)
    """The data, and how it is loaded."""
    train: TrainSpec = Field(default_factory=TrainSpec)
    """What `train` does."""
    tune: TuneSpec = Field(default_factory=TuneSpec)
    """What `tune` does."""
    evaluate: EvaluateSpec = Field(default_factory=EvaluateSpec)
    """What `evaluate` does."""
    inference: InferenceSpec = Field(default_factory=InferenceSpec)
    """What `inference` does."""
    export: ExportSpec = Field(default_factory=ExportSpec)
    """What `export` does."""
    gen_trt_engine: EngineSpec = Field(default_factory=EngineSpec)
    """What `gen_trt_engine` does."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def path(self) -> Path | None:
        """The file that this spec was read from."""
        return self._origin.path

    def to_yaml(self) -> str:
        """The keys that were set, with absolute paths."""
        return dump_yaml(self.model_dump(exclude_unset=True))

    def task_dir(self, task: str) -> Path:
        """The folder that `task` writes to."""
        return getattr(getattr(self, task, None), "results_dir", None) or self.results_dir / task

    def preprocessing(self, stored: "Preprocessing | None", task: str | None = None) -> "Preprocessing":
        """Keys set in this spec win, then what a checkpoint stored, then TAO's defaults."""
        from dino_extend.core.preprocessing import Preprocessing  # imports PyTorch

        augmentation = self.dataset.augmentation
        by_key: dict[str, dict[str, Any]] = {
            "input_mean": {"mean": tuple(augmentation.input_mean)},
            "input_std": {"std": tuple(augmentation.input_std)},
            "test_random_resize": {"short_side": augmentation.test_random_resize, "stretch_to": None},
            "random_resize_max_size": {"max_side": augmentation.random_resize_max_size},
        }
        result = stored or Preprocessing()
        for key in by_key.keys() & augmentation.model_fields_set:
            result = replace(result, **by_key[key])
        section = getattr(self, task, None) if task else None
        if isinstance(section, PredictionSpec) and section.input_width and section.input_height:
            result = replace(result, stretch_to=(section.input_width, section.input_height))
        return result.with_room() if stored and stored.size_text != result.size_text else result
