# Add Baseball bat to PeopleNet and leave its old outputs exactly as they are. Only a small add-on learns.
# The add-on is also written alone, to results/exact/train/baseball_bat.safetensors. The result exports to one ONNX
# file, but TAO cannot load it.
# The files are those of peoplenet_baseball_bat.yaml.
#
#   dino-extend train -e configs/exact.yaml

results_dir: results/exact

model:
  classes: peoplenet
  add_classes: [Baseball bat]

dataset:
  train_data_sources:
    - image_dir: data/train/data
      json_file: data/train/labels.json
      incomplete_classes: [Person, Face]
  val_data_sources:
    - image_dir: data/validation/data
      json_file: data/validation/labels.json
  class_aliases: {Man: Person, Woman: Person, Boy: Person, Girl: Person, Human face: Face}
  batch_size: 2

train:
  pretrained_model_path: model/peoplenet.pth
  num_epochs: 12
  retention:
    mode: exact
  # The learning rates of the add-on and of its class head. Nothing else trains.
  optim:
    lr_branch: 1e-3
    lr_class_heads: 2e-3
    lr_steps: [11]
