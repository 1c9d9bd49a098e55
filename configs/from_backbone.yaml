# Train a new detector from a backbone alone. Its classes are those of the training data.
# Fill in each ??? here, or on the command line:
#
#   dino-extend train -e from_backbone.yaml model.pretrained_backbone_path=fan_small.pth \
#       dataset.train_data_sources.0.image_dir=train dataset.train_data_sources.0.json_file=train.json \
#       dataset.val_data_sources.0.image_dir=val dataset.val_data_sources.0.json_file=val.json

model:
  # With no starting detector, the spec sets the architecture.
  backbone: fan_small
  num_queries: 300
  enc_layers: 6
  dec_layers: 6
  # Remove this line to start from random weights.
  pretrained_backbone_path: ???

dataset:
  train_data_sources:
    - image_dir: ???
      json_file: ???
  val_data_sources:
    - image_dir: ???
      json_file: ???
  test_data_sources: ${dataset.val_data_sources}
  batch_size: 2
  workers: 4

train:
  num_epochs: 36
  optim:
    lr: 2e-4
    lr_backbone: 2e-5
    lr_steps: [30]

evaluate:
  checkpoint: ${results_dir}/train/dino_model_final.pth
