# Put your own backbone under PeopleNet's transformer and heads, and train with your own augmentations.
# A new backbone changes the old outputs, so this trains the network itself (mode distill), and no add-on.
# The code is in mine.py, beside this file. The other files are those of peoplenet_baseball_bat.yaml.
#
#   dino-extend preview -e configs/own_backbone.yaml
#   dino-extend train -e configs/own_backbone.yaml

results_dir: results/own_backbone

model:
  classes: peoplenet
  # This one starts from random weights. For a pretrained one, try timm:resnet18.a1_in1k.
  backbone: mine.py:small_backbone

dataset:
  train_data_sources:
    - image_dir: data/train/data
      json_file: data/train/labels.json
      incomplete_classes: [Person, Face]
  val_data_sources:
    - image_dir: data/validation/data
      json_file: data/validation/labels.json
  class_aliases: {Man: Person, Woman: Person, Boy: Person, Girl: Person, Human face: Face}
  num_classes: 5
  batch_size: 2
  augmentation:
    # In this order, and before the built-in flip, crop and resize.
    transforms:
      - _target_: torchvision.transforms.v2.ColorJitter
        brightness: 0.3
        contrast: 0.3
      - _target_: mine.py:sensor_noise
        strength: 0.03
      # With the albumentations extra:
      # - {_target_: albumentations.RandomResizedCrop, size: [544, 960], scale: [0.5, 1.0], p: 0.5}

train:
  pretrained_model_path: model/peoplenet.pth
  # A new backbone has much to learn, so the run is longer, and the backbone has the transformer's learning rate.
  num_epochs: 50
  optim:
    lr: 2e-4
    lr_backbone: 2e-4
    lr_scheduler: Cosine
    warmup_steps: 200
  early_stopping:
    patience: 8
    monitor: val_mAP
  callbacks:
    - _target_: pytorch_lightning.callbacks.LearningRateMonitor
