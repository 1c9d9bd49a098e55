"""The `train` section."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from dino_extend.spec.base import AbsolutePath, CommaList, Fraction, ModelPath, OneOrMore, Section
from dino_extend.spec.dataset import DataSource
from dino_extend.spec.target import Target

CACHE_SIZE_GB = 50.0


class EncodersSpec(Section):
    """The frozen models of a new accurate add-on: each a folder, or a hub id with an optional `@revision`."""

    detector: ModelPath = Path("google/owlvit-base-patch32@cbc355fb364588351c5d51c7f74465e8e7ec6f72")
    """An OWL-ViT or OWLv2 model, which proposes the boxes and reads the class names."""
    backbone: ModelPath = Path("facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056")
    """A DINOv2 model, which describes what is in each box."""


class RetentionSpec(Section):
    """How the old classes are kept while new ones are learned."""

    mode: Literal["auto", "distill", "exact", "off"] = "auto"
    """How to protect the old classes. `auto` is `exact`, unless the spec asks to train the network."""
    add_on: Literal["fast", "accurate"] = "fast"
    """The kind of a new add-on. `fast` reads the base's own features; `accurate` brings frozen encoders."""
    encoders: EncodersSpec = Field(default_factory=EncodersSpec)
    """The frozen models of a new accurate add-on."""
    fast_backbone: ModelPath = Path("timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf")
    """The frozen timm model of a new fast add-on, where the base cannot show its features: a folder or a hub id."""
    teacher_add_on: AbsolutePath | None = None
    """A better add-on for the same classes, which labels the replay images for a fast one."""
    replay_sources: OneOrMore[DataSource] = Field(default=[])
    """More images of the old classes. They need only `image_dir`."""
    replay_negatives: bool = True
    """Replay images that are not labelled for a new class hold none of it. Turn this off if they often do."""
    replay_holdout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """Share of the replay images that are not trained on, but used to check the result."""
    distill_weight: NonNegativeFloat = 1.0
    """Weight of the loss that holds the student to its teacher on replay images. At 0, there are only pseudo-labels."""
    confirm_labels: bool = True
    """A teacher's detection is a pseudo-label only if it is also detected in the mirrored, slightly smaller image."""
    branch_depth: Literal["auto", "decoder", "encoder", "backbone"] = "auto"
    """The first part of a DINO of which a new add-on is a copy. `auto` is a dense head on the backbone's maps."""
    cached_views: NonNegativeInt | None = None
    """Fixed views of each image on which an add-on trains; 0 augments afresh, uncached. Unset: 2, or 0 if you set
    `transforms`, `plain_share` or `fixed_random_crop`. An accurate add-on then takes 1 or 4."""
    cache_dir: AbsolutePath | None = None
    """Where the teacher's detections and the frozen features are cached. Unset: `cache` in `results_dir`."""
    cache_size_gb: PositiveFloat = CACHE_SIZE_GB
    """The most that those may take. Other runs' entries make way, the least recently used first."""
    thresholds: dict[str, Fraction] = Field(default={})
    """By class, the teacher's minimum score for a pseudo-label. Unset: derived from its scores."""
    old_weight_share: Fraction = 0.1
    """In `distill`, the starting weights' fraction of the final average. Lower it to adapt more to new images."""
    refit: bool = True
    """Has no effect: refitting the output layers gained nothing that could be measured."""
    write_labels: bool = False
    """Write the pseudo-labels, as COCO, to `model_labels.json` in the output folder."""

    @field_validator("mode", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        # Other YAML readers turn an unquoted `off` into false.
        return "off" if str(value).lower() == "false" else value


class OptimSpec(Section):
    """The optimizer and its schedule. Each group of weights has one learning rate."""

    optimizer: Literal["AdamW", "SGD"] = "AdamW"
    """The optimizer."""
    lr: NonNegativeFloat = 2e-4
    """Learning rate of the transformer, and of all weights that have no learning rate of their own."""
    lr_backbone: NonNegativeFloat = 2e-5
    """Learning rate of the backbone."""
    lr_class_heads: NonNegativeFloat | None = None
    """Learning rate of the class heads. Unset: 10 times `lr` when old classes are kept, else `lr`."""
    lr_branch: NonNegativeFloat | None = None
    """Learning rate of an add-on, except its class heads. Unset: 3 times a set `lr`, or else the add-on's own."""
    momentum: Fraction = 0.9
    """Momentum of SGD."""
    weight_decay: NonNegativeFloat = 1e-4
    """Weight decay."""
    lr_scheduler: Literal["MultiStep", "StepLR", "Cosine"] = "MultiStep"
    """Whether learning rates drop at `lr_steps`, drop every `lr_step_size` epochs, or decay to zero by the end."""
    lr_steps: CommaList[NonNegativeInt] = Field(default=[11])
    """Epochs after which `MultiStep` drops the learning rates."""
    lr_step_size: PositiveInt = 11
    """Epochs between the drops of `StepLR`."""
    lr_decay: Fraction = 0.1
    """Factor by which each drop multiplies the learning rates."""
    warmup_steps: NonNegativeInt | None = None
    """Optimizer steps of learning rate warm-up. Unset: 10 when old classes are kept, else 0."""


class EmaSpec(Section):
    """An exponential moving average (EMA) of the weights, which is then what is validated and saved."""

    enabled: bool | None = None
    """Whether the weights are averaged. Unset: when old classes are kept."""
    decay: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The EMA's decay per step. Unset: a window that grows with the run."""


class EarlyStoppingSpec(Section):
    """When to stop before `num_epochs`."""

    patience: PositiveInt | None = None
    """Stop after this many validations with no improvement. Unset: never stop."""
    monitor: Literal["val_score", "val_mAP", "val_mAP50"] = "val_score"
    """The metric to monitor. `val_score` is new-class AP minus what the old classes lost."""
    min_delta: NonNegativeFloat = 0.0
    """The metric must rise by more than this to count as an improvement."""


class CudnnSpec(Section):
    """cuDNN's switches."""

    benchmark: bool = False
    """Let cuDNN time its algorithms and keep the fastest."""
    deterministic: bool = True
    """Keep cuDNN to repeatable algorithms."""


class TrainSpec(Section):
    """What `train` does."""

    pretrained_model_path: ModelPath | None = None
    """The detector to start from: a file, a transformers folder or a hub id."""
    add_ons: OneOrMore[ModelPath] = Field(default=[])
    """Add-on files or hub ids to apply to the starting detector. One whose classes have boxes in the data trains on."""
    fresh_classes: bool = False
    """Fine-tune to the data's own classes. The starting detector's others are dropped."""
    resume_training_checkpoint_path: AbsolutePath | None = None
    """A training checkpoint to resume from. Unset: the latest in the output folder."""
    results_dir: AbsolutePath | None = None
    """The output folder. Unset: `<results_dir>/train`."""
    num_epochs: PositiveInt = 10
    """Epochs to train for. Unset: 3 for an accurate add-on."""
    repeats: PositiveInt = 1
    """Passes over the training data in each epoch. If `num_epochs` is unset too, as many as an add-on needs."""
    folds: Annotated[int, Field(ge=2, le=10)] | None = None
    """Without validation data, measure and calibrate an add-on by cross-validation with this many folds."""
    validation_interval: PositiveInt = 1
    """Epochs between validations."""
    conf_threshold: Fraction = 0.0
    """Lowest score that counts in validation."""
    checkpoint_interval: PositiveInt = 1
    """Epochs or steps between checkpoints."""
    checkpoint_interval_unit: Literal["epoch", "step"] = "epoch"
    """What `checkpoint_interval` counts."""
    keep_checkpoints: NonNegativeInt = 3
    """How many numbered checkpoints are kept."""
    freeze: CommaList[str] = Field(default=[])
    """Parts of the model to freeze, such as `backbone`."""
    clip_grad_norm: NonNegativeFloat = 0.1
    """Largest gradient norm; 0 turns clipping off."""
    accumulate_grad_batches: PositiveInt = 1
    """Batches per optimizer step."""
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    """The number format; `auto` chooses for the device."""
    activation_checkpoint: bool | None = None
    """Recompute activations to save memory. Unset: chosen for the device."""
    compile: bool = False
    """Run the training step through `torch.compile`."""
    seed: int = Field(default=1234, ge=-1, lt=2**32)
    """The random seed; -1 for none."""
    is_dry_run: bool = False
    """Only try the set-up, briefly."""
    num_gpus: NonNegativeInt = 1
    """GPUs per node."""
    gpu_ids: CommaList[NonNegativeInt] = Field(default=[0])
    """Which GPUs to use."""
    num_nodes: PositiveInt = 1
    """Number of nodes."""
    loggers: OneOrMore[Target] = Field(default=[])
    """More Lightning loggers, such as `{_target_: pytorch_lightning.loggers.MLFlowLogger}`."""
    callbacks: OneOrMore[Target] = Field(default=[])
    """More Lightning callbacks, such as `{_target_: pytorch_lightning.callbacks.LearningRateMonitor}`."""
    cudnn: CudnnSpec = Field(default_factory=CudnnSpec)
    """cuDNN's switches."""
    optim: OptimSpec = Field(default_factory=OptimSpec)
    """The optimizer and its schedule."""
    ema: EmaSpec = Field(default_factory=EmaSpec)
    """A moving average of the weights."""
    early_stopping: EarlyStoppingSpec = Field(default_factory=EarlyStoppingSpec)
    """When to stop before `num_epochs`."""
    retention: RetentionSpec = Field(default_factory=RetentionSpec)
    """How the old classes are kept."""
