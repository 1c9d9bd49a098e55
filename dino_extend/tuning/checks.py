"""What a spec needs, beyond what `train` asks of it, before its trials can be run and scored."""

from dino_extend.classes import is_background
from dino_extend.errors import DinoExtendError
from dino_extend.spec import Spec
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.hardware import device_arguments
from dino_extend.tuning.settings import quiet


def check_spec(spec: Spec) -> None:
    if not spec.dataset.val_data_sources:
        raise DinoExtendError("tune scores its trials on validation data. Add dataset.val_data_sources to the spec.")
    for name in ("is_dry_run", "resume_training_checkpoint_path"):
        if getattr(spec.train, name):
            raise DinoExtendError(f"train.{name} is set, but each trial is a whole run. Add train.{name}=null.")
    with quiet():
        hardware = device_arguments(spec.train)
    devices = hardware["devices"]
    if (count := hardware["num_nodes"] * (devices if isinstance(devices, int) else len(devices))) > 1:
        raise DinoExtendError(
            f"A trial trains on one device, not {count}. Start a `dino-extend tune` for each GPU, with no launcher "
            "and with train.num_gpus=1 train.gpu_ids=[N]. They share the study."
        )


def check_data(data: DinoDataModule) -> None:
    classes, validation = data.experiment.classes, data.experiment.val
    rows = [row for row in data.new_rows if not is_background(classes[row])]
    if not rows:
        raise DinoExtendError(
            f"tune scores the AP of new classes, but {data.spec.train.pretrained_model_path} has none to learn. "
            "Add one with `dino-extend remap CKPT --add-class NAME`, and start from the result."
        )
    if not validation or not validation.box_counts()[rows].any():
        raise DinoExtendError(
            f"tune scores the AP of {', '.join(classes[row] for row in rows)}, of which dataset.val_data_sources "
            "has no boxes. Add validation pictures that are labelled with some."
        )
