"""What a checkpoint records of its run, so that a rerun can tell whether it is the same experiment."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from dino_extend.core.errors import DinoExtendError
from dino_extend.data.identity import file_digest
from dino_extend.prepare.student import backbone_identity
from dino_extend.spec import Spec
from dino_extend.spec.migration import DEPTH_KEY, MODE_KEY, UNGROUPED, former_values, undecided_values
from dino_extend.spec.target import short_name
from dino_extend.spec.values import IMPLIED, applies, keeps_old_classes, value_of
from dino_extend.training.data_module import DinoDataModule

Run = dict[str, Any]  # from `describe_run`; a checkpoint adds its "score" or its training state
FORMAT_VERSION = 3  # 1 knew its data by file names, and 2 did not group images
TRAINING_DATA, STARTING_WEIGHTS = "training data", "starting weights"
RUN_KEY = "dino_extend_optimizer"  # by this name, `remap` drops it with the rest of the optimizer's state
_ARCHITECTURE = {
    *("backbone", "num_queries", "num_feature_levels", "return_interm_indices", "hidden_dim", "nheads"),
    *("enc_layers", "dec_layers", "dim_feedforward", "enc_n_points", "dec_n_points"),
}
_WITHOUT_EFFECT = {"train.retention.refit"}  # settings that earlier releases recorded
_ADJUSTABLE: dict[str, Any] = {
    "train": {
        "optim": True,
        "ema": True,
        "clip_grad_norm": True,
        "retention": {
            *("thresholds", "old_weight_share", "distill_weight", "confirm_labels", "cached_views"),
            *("branch_depth", "replay_negatives", "replay_holdout"),
        },
    },
    "dataset": {"augmentation"},
    "model": {
        *("cls_loss_coef", "bbox_loss_coef", "giou_loss_coef", "interm_loss_coef", "no_interm_box_loss", "aux_loss"),
        *("focal_alpha", "dn_box_noise_scale", "dn_label_noise_ratio", "dropout_ratio", "drop_path_rate"),
    },
}


def describe_run(data: DinoDataModule, processes: int) -> Run:
    train, val = data.identities
    return {
        "format_version": FORMAT_VERSION,
        "pinned": data.plan.values,
        "experiment": _experiment(data, processes),
        "settings": _settings(data.spec),
        "validation": val and val.digest,
        "images": train.images,
        # What version 1 stored for the same inputs.
        "former": {TRAINING_DATA: train.former, "validation data": val and val.former, "backbone's weights": None},
        "resumed_from": str(data.spec.train.resume_training_checkpoint_path),
    }


def stored_run(contents: Mapping[str, Any]) -> Run:
    """A checkpoint's record of its run, migrated to the current format. Empty if it has none.

    Its "pinned" values apply to keys that the spec leaves unset.
    """
    stored = contents.get(RUN_KEY)
    if not stored:
        return {}
    if stored["format_version"] > FORMAT_VERSION:
        raise DinoExtendError("This run was stored by a later version of dino-extend. Upgrade to resume it.")
    former = former_values(stored["settings"])
    experiment = stored["experiment"]
    model = {MODE_KEY: experiment["retention mode"], DEPTH_KEY: experiment.get("branch depth") or "decoder"}
    pinned = model | stored.get("pinned", {}) | former | ({UNGROUPED: True} if stored["format_version"] < 3 else {})
    settings = {key: value for key, value in stored["settings"].items() if key not in _WITHOUT_EFFECT}
    return stored | {"settings": settings | former, "pinned": pinned}


def differences(stored: Run, run: Run, unreadable: Collection[str] = ()) -> list[str]:
    """The names of what differs. The images that had the digests `unreadable` may have been repaired."""
    former = run["former"] if stored["format_version"] == 1 else {}
    then, now = stored["experiment"], run["experiment"] | former
    then = {STARTING_WEIGHTS: now[STARTING_WEIGHTS]} | then  # which earlier records lack
    differing = [name for name in run["experiment"] if then.get(name) != now[name]]
    if "starting model" in differing and STARTING_WEIGHTS in differing:
        differing.remove(STARTING_WEIGHTS)
    if TRAINING_DATA in differing and "images" in stored:
        before, after = (Counter(each["images"].split()) for each in (stored, run))
        if before.total() == after.total() and (before - after).keys() <= set(unreadable):
            differing.remove(TRAINING_DATA)
    return differing


def has_other_data(stored: Run, run: Run, unreadable: Collection[str] = ()) -> bool:
    """Whether this is the stored experiment again, after images were added or labels were fixed."""
    differing = set(differences(stored, run, unreadable))
    with_a_class = {"classes", STARTING_WEIGHTS} if "classes" in differing else set()
    return TRAINING_DATA in differing and differing <= {TRAINING_DATA, "use of replay", *with_a_class}


def is_same_validation(digest: str | None, run: Mapping[str, Any]) -> bool:
    """Whether a stored digest, of either version, is that of the run's validation data."""
    return digest in (run["validation"], run["former"]["validation data"])


def changed_settings(stored: Run, spec: Spec) -> list[str]:
    """The changes in effective values. A key that the stored run predates counts as its default."""
    train = spec.train
    fixed = {"train.pretrained_model_path": train.pretrained_model_path, "train.retention.mode": train.retention.mode}
    then = _settings(Spec()) | stored["settings"] | fixed
    now = _settings(spec) | undecided_values(spec, stored["pinned"]) | fixed
    changed = [key for key in then | now if then.get(key) != now.get(key) and applies(now, key)]
    return [
        f"{key} was {then.get(key)} and is now {now.get(key)}"
        for key in changed
        if key not in IMPLIED or value_of(then, key) != value_of(now, key)
    ]


def _settings(spec: Spec) -> dict[str, Any]:
    return _flatten(spec.model_dump(mode="json", include=_ADJUSTABLE))


def _experiment(data: DinoDataModule, processes: int) -> dict[str, str | None]:
    """What cannot change within a run. Files may move, so no path is part of it."""
    experiment, spec = data.experiment, data.spec
    model, optim, retention = spec.model, spec.train.optim, spec.train.retention
    regrouped = optim.lr_class_heads is not None and not keeps_old_classes(spec)  # saved state follows the groups
    is_deep = applies(spec, DEPTH_KEY) and retention.branch_depth != "decoder"
    has_negatives = experiment.replay.any() and keeps_old_classes(spec) and retention.replay_negatives
    backbone = backbone_identity(spec, experiment)
    return {
        "starting model": experiment.checkpoint.trained_fingerprint if experiment.checkpoint else _blueprint(spec),
        STARTING_WEIGHTS: experiment.checkpoint.fingerprint if experiment.checkpoint else None,  # remaps of one differ
        "backbone": backbone,
        "backbone's weights": data.backbone_digest if backbone or not experiment.checkpoint else None,
        "classes": "\n".join(experiment.classes),
        TRAINING_DATA: data.identities[0].digest,
        "retention mode": spec.train.retention.mode,
        "branch depth": retention.branch_depth
        if is_deep
        else None,  # None, as in runs that predate it and the next five
        "kind of add-on": retention.encoders.model_dump_json() if applies(spec, "train.retention.encoders") else None,
        "class prompts": str(model.class_prompts) if model.class_prompts else None,
        "teacher add-on": file_digest(retention.teacher_add_on) if retention.teacher_add_on else None,
        "repeats": str(spec.train.repeats) if spec.train.repeats > 1 else None,
        "use of replay": "as negatives" if has_negatives else None,
        "optimiser": optim.optimizer + " with lr_class_heads" * regrouped,
        "frozen parts": str((sorted(spec.train.freeze), model.train_backbone)),
        "number of queries": str(model.max_queries),
        "denoising": str(model.use_dn * model.dn_number),
        "batch size": str((spec.dataset.batch_size, spec.train.accumulate_grad_batches)),
        "number of GPUs": str(processes),
        "seed": str(spec.train.seed),
    }


def _blueprint(spec: Spec) -> str:
    backbone = spec.model.pretrained_backbone_path
    keys = spec.model.model_dump(include=_ARCHITECTURE)
    keys["backbone"] = keys["backbone"] and short_name(keys["backbone"])
    return f"{backbone and backbone.name} {keys}"


def _flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """With dotted keys, as in overrides."""
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
