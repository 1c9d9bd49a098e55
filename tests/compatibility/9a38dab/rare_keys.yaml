model_name: dino
encryption_key: key
wandb: {enable: false}
clearml: {project: dino}
distill: {teacher: {backbone: fan_small}}
quantize: {backend: torchao}
model:
  clip_max_norm: 0.1
  loss_types: [labels, boxes]
  backbone_names: [backbone.0]
  linear_proj_names: [reference_points]
  distillation_loss_coef: 1.0
  precise_msda: false
  pre_norm: false
  two_stage_type: standard
  decoder_sa_type: sa
  embed_init_tgt: true
  fix_refpoints_hw: -1
  dilation: false
dataset:
  train_data_sources:
    - {image_dir: a, json_file: a.json, format: coco, labelled_classes: [circle], incomplete_classes: [square]}
    - {image_dir: b, label_dir: b, format: yolo, class_names: [circle]}
    - {image_dir: c, label_dir: c, format: voc}
    - {image_dir: d, label_dir: d, format: kitti}
  val_data_sources: {fiftyone: shapes, label_field: boxes, saved_view: checked, tags: [val]}
  test_data_sources: {fiftyone: shapes, stages: "[]"}
  infer_data_sources: {image_dir: [a, b], classmap: classmap.txt}
  class_aliases: {ring: circle}
  train_sampler: default_sampler
  dataset_type: serialized
  contiguous_labels: false
  quant_calibration_data_sources: {image_dir: a}
  augmentation:
    transforms: [{_target_: torchvision.transforms.v2.RandomGrayscale, p: 0.5}]
    fixed_padding: true
    pad_size_divisor: 32
train:
  distributed_strategy: ddp
  checkpointer: {monitor: val_mAP}
  loggers: [{_target_: pytorch_lightning.loggers.CSVLogger, save_dir: logs}]
  callbacks: [{_target_: pytorch_lightning.callbacks.LearningRateMonitor}]
  optim: {optimizer: SGD, lr_scheduler: StepLR, monitor_name: val_loss, lr_linear_proj_mult: 0.1, layer_decay_rate: 0.6}
  retention: {mode: "off", replay_sources: [{image_dir: a}], thresholds: {circle: 0.3}}
tune:
  space:
    train.optim.lr: {low: 0.0001, high: 0.001, log: true}
    dataset.batch_size: {low: 2, high: 8, step: 2, integer: true}
evaluate: {num_gpus: 1, num_nodes: 1}
inference: {num_gpus: 1, num_nodes: 1, is_internal: false, color_map: {circle: green}}
export: {gpu_id: 0, verbose: false, serialize_nvdsinfer: false}
gen_trt_engine:
  input_channel: 3
  input_width: 960
  input_height: 544
  opset_version: 17
  tensorrt:
    layers_precision: []
    calibration: {cal_image_dir: [a], cal_cache_file: cal.bin, cal_batch_size: 1, cal_batches: 1}
