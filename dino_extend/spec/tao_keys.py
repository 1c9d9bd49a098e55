"""TAO's keys that are accepted here but are not fields of the spec."""


def _under(section: str, names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names.split())


# Named in one notice when a task that would read them runs.
NO_EFFECT = (
    "model_name",
    "encryption_key",
    "wandb",
    "clearml",
    *_under("model", "clip_max_norm loss_types backbone_names linear_proj_names distillation_loss_coef precise_msda"),
    *_under("dataset", "train_sampler dataset_type contiguous_labels quant_calibration_data_sources"),
    *_under("dataset.augmentation", "fixed_padding pad_size_divisor"),
    *_under("train", "distributed_strategy checkpointer"),
    *_under("train.optim", "monitor_name lr_linear_proj_mult layer_decay_rate"),
    *_under("evaluate", "num_gpus num_nodes"),
    *_under("inference", "num_gpus num_nodes is_internal"),
    *_under("export", "gpu_id verbose serialize_nvdsinfer"),
    *_under("gen_trt_engine", "input_channel input_width input_height opset_version tensorrt.layers_precision"),
    *_under("gen_trt_engine.tensorrt.calibration", "cal_image_dir cal_cache_file cal_batch_size cal_batches"),
)

# Keys of NO_EFFECT whose value false asks for what happens anyway, which is not worth a notice.
QUIET_WHEN_FALSE = ("dataset.augmentation.fixed_padding", "export.verbose", "export.serialize_nvdsinfer")

# Keys that choose a variant of DINO, and the one variant that exists here.
ONLY_VARIANT: dict[str, bool | int | str] = {
    "model.pre_norm": False,
    "model.two_stage_type": "standard",
    "model.decoder_sa_type": "sa",
    "model.embed_init_tgt": True,
    "model.fix_refpoints_hw": -1,
    "model.dilation": False,
}

# The sections of TAO's tasks that have no command here.
OTHER_TASKS = ("distill", "quantize")
