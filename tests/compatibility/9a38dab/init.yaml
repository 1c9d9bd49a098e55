# Written by `dino-extend init`. Relative paths start from this file's folder.
# `dino-extend spec -e` on this file shows every key.
results_dir: results

dataset:
  train_data_sources:
    - image_dir: data/train/images
      json_file: data/train/annotations.json
  val_data_sources:
    - image_dir: data/val/images
      json_file: data/val/annotations.json
  test_data_sources: ${dataset.val_data_sources}
  batch_size: 4
  augmentation:
    scales: [83, 90, 96, 102]
    train_random_resize: [96]
    train_random_crop_min: 80
    train_random_crop_max: 96

train:
  pretrained_model_path: remap.pth
  num_epochs: 12
  optim:
    lr: 0.0002
    lr_backbone: 2.0e-05
    lr_steps: [11]  # the rates drop to a tenth after this epoch
  retention:
    mode: distill  # keeps the old classes; exact leaves their outputs unchanged; off is plain fine-tuning

evaluate:
  checkpoint: ${results_dir}/train/dino_model_latest.pth

inference:
  checkpoint: ${evaluate.checkpoint}
