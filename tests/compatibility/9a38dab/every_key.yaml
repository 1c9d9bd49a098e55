results_dir: @ROOT@/results
model:
  classes: null
  pretrained_backbone_path: null
  backbone: null
  backbone_args: {}
  backbone_layers: []
  backbone_preprocessing: null  # Unset: timm's own, else the detector's.
  swap_backbone: false
  old_backbone: null
  num_queries: null
  num_feature_levels: null
  return_interm_indices: null
  hidden_dim: null
  nheads: null
  enc_layers: null
  dec_layers: null
  dim_feedforward: null
  enc_n_points: null
  dec_n_points: null
  pe_temperatureH: null
  pe_temperatureW: null
  max_queries: null  # Unset: all.
  num_select: 300
  train_backbone: true
  dropout_ratio: 0.0
  drop_path_rate: 0.0
  cls_loss_coef: 2.0
  bbox_loss_coef: 5.0
  giou_loss_coef: 2.0
  interm_loss_coef: 1.0
  no_interm_box_loss: false
  aux_loss: true
  focal_alpha: 0.25
  use_dn: true
  dn_number: 1
  dn_box_noise_scale: 1.0
  dn_label_noise_ratio: 0.5
dataset:
  train_data_sources:
    - image_dir: @ROOT@/data/train/images
      json_file: @ROOT@/data/train/annotations.json
  val_data_sources:
    - image_dir: @ROOT@/data/val/images
      json_file: @ROOT@/data/val/annotations.json
  test_data_sources: []
  infer_data_sources:
    image_dir: []
    classmap: null
  num_classes: null  # Unset: from the checkpoint or the data.
  class_aliases: {}
  ignore_classes: []
  eval_class_ids: null  # Unset: all.
  batch_size: 2
  workers: 0
  pin_memory: true
  augmentation:
    transforms: []
    built_in: true
    plain_share: 0.5
    scales: [96]
    train_random_resize: [96]
    train_random_crop_min: 80
    train_random_crop_max: 600
    fixed_random_crop: null
    horizontal_flip_prob: 0.5
    test_random_resize: 96
    random_resize_max_size: null  # Unset: the checkpoint's, if it stores one. Else 1333.
    input_mean: null  # Unset: the checkpoint's, if it stores one. Else [0.485, 0.456, 0.406].
    input_std: null  # Unset: the checkpoint's, if it stores one. Else [0.229, 0.224, 0.225].
train:
  pretrained_model_path: @ROOT@/remap.pth
  resume_training_checkpoint_path: null  # Unset: the latest in the output folder.
  results_dir: null  # Unset: @ROOT@/results/train
  num_epochs: 3
  validation_interval: 1
  conf_threshold: 0.0
  checkpoint_interval: 1
  checkpoint_interval_unit: epoch
  keep_checkpoints: 0
  freeze: []
  clip_grad_norm: 0.1
  accumulate_grad_batches: 1
  precision: fp32
  activation_checkpoint: null  # Unset: chosen for the device.
  compile: false
  seed: 1234
  is_dry_run: false
  num_gpus: 0
  gpu_ids: [0]
  num_nodes: 1
  loggers: []
  callbacks: []
  cudnn:
    benchmark: false
    deterministic: true
  optim:
    optimizer: AdamW
    lr: 0.0002
    lr_backbone: 2.0e-05
    lr_class_heads: 0.002
    lr_branch: null  # Applies only when train.retention.mode is exact.
    momentum: null  # Applies only when train.optim.optimizer is SGD.
    weight_decay: 0.0001
    lr_scheduler: MultiStep
    lr_steps: [11]
    lr_step_size: null  # Applies only when train.optim.lr_scheduler is StepLR.
    lr_decay: 0.1
    warmup_steps: 10
  ema:
    enabled: true
    decay: null  # Unset: a window that grows with the run.
  early_stopping:
    patience: 5
    monitor: val_score
    min_delta: 0.0
  retention:
    mode: distill
    replay_sources: []
    thresholds: null  # Unset: derived from its scores.
    old_weight_share: 0.1
    refit: true
    write_labels: false
tune:
  results_dir: null  # Unset: @ROOT@/results/tune
  num_trials: 2
  max_drop: 100.0
  prune: true
  space:
    train.optim.lr: ['0.0002', '0.0001', '0.0004']
evaluate:
  checkpoint: null
  trt_engine: null
  results_dir: null  # Unset: @ROOT@/results/evaluate
  batch_size: -1
  input_width: null
  input_height: null
  gpu_ids: [0]
  conf_threshold: 0.0
inference:
  checkpoint: null
  trt_engine: null
  results_dir: null  # Unset: @ROOT@/results/inference
  batch_size: -1
  input_width: null
  input_height: null
  gpu_ids: [0]
  conf_threshold: 0.5
  color_map: {}
  outline_width: 3
export:
  checkpoint: null  # Unset: the latest of `train`.
  onnx_file: null  # Unset: the checkpoint's name with `.onnx`, in the output folder.
  results_dir: null  # Unset: @ROOT@/results/export
  input_width: null  # Unset: that at which the model sees the data, else 960.
  input_height: null  # Unset: that at which the model sees the data, else 544.
  input_channel: 3
  batch_size: -1
  opset_version: 17
  format: onnx
  on_cpu: true
  plugin: false
  fp16: false
gen_trt_engine:
  onnx_file: null  # Unset: `export.onnx_file`.
  trt_engine: null  # Unset: in the output folder, named after the ONNX file.
  results_dir: null  # Unset: @ROOT@/results/gen_trt_engine
  gpu_id: 0
  timing_cache: null
  batch_size: -1
  verbose: false
  tensorrt:
    data_type: fp32
    workspace_size: 1024
    min_batch_size: 1
    opt_batch_size: 1
    max_batch_size: 1
