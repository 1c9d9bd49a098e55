results_dir: @ROOT@/stopped_dense
model:
  dn_number: 1
dataset:
  train_data_sources:
    - image_dir: @ROOT@/data/train/images
      json_file: @ROOT@/data/train/annotations.json
  val_data_sources:
    - image_dir: @ROOT@/data/val/images
      json_file: @ROOT@/data/val/annotations.json
  batch_size: 2
  workers: 0
  augmentation:
    scales: [96]
    train_random_resize: [96]
    train_random_crop_min: 80
    test_random_resize: 96
train:
  pretrained_model_path: @ROOT@/detr_remap
  num_epochs: 3
  keep_checkpoints: 0
  precision: fp32
  num_gpus: 0
  optim:
    lr_branch: 0.001
  early_stopping:
    patience: 5
  retention:
    mode: exact
    branch_depth: decoder
tune:
  num_trials: 2
  max_drop: 100.0
  space:
    train.optim.lr: ['0.0002', '0.0001', '0.0004']
