"""A tiny detector of circles and squares, and scenes to run it on. The demo and the notebook use them."""

from pathlib import Path

DETECTOR = Path(__file__).with_name("detector.pth")  # made by scripts/make_demo_detector.py
OLD_CLASSES = ("circle", "square")
NEW_CLASS = "triangle"
INPUT_SIDE = 64  # in pixels; the detector sees every scene at this size

TRAIN_YAML = f"""\
# Written by `dino-extend demo`, which replaces this file and results/train on every run.
# To repeat the demo by hand, in this folder:
#
#   dino-extend train -e train.yaml results_dir=mine
#
# Add train.retention.mode=off, with another results_dir, to see plain fine-tuning forget the squares.
results_dir: results
dataset:
  train_data_sources:  # circles and triangles have boxes; squares are in the images, but have none
    - image_dir: scenes/train/images
      json_file: scenes/train/annotations.json
  val_data_sources:  # all three have boxes
    - image_dir: scenes/val/images
      json_file: scenes/val/annotations.json
  batch_size: 8
  workers: 0
  augmentation:  # this detector works on tiny images
    scales: [{INPUT_SIDE}]
    train_random_resize: [{INPUT_SIDE}]
model:
  add_classes: [triangle]
  dn_number: 1
train:
  pretrained_model_path: detector.pth
  num_epochs: 12
  keep_checkpoints: 0
  precision: fp32  # a tiny model gains nothing from half precision
  optim:  # a tiny model takes higher learning rates than a real one
    lr: 0.0005
    lr_backbone: 0.0005
"""
