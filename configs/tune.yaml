# Search for the settings that learn Baseball bat best while no old class loses over 2 points of AP.
# It needs the tune extra. The files are those of peoplenet_baseball_bat.yaml.
#
#   dino-extend tune -e configs/tune.yaml
#
# A rerun resumes, and the same command in a second terminal adds a worker.

results_dir: results/tuned

model:
  classes: peoplenet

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

train:
  pretrained_model_path: model/peoplenet.pth
  num_epochs: 6
  retention:
    mode: distill  # trains the network itself; beside an add-on, no old class could lose AP

tune:
  num_trials: 20
  max_drop: 2
  space:
    train.optim.lr: {low: 2e-5, high: 1e-3, log: true}
    train.optim.weight_decay: {low: 1e-5, high: 1e-2, log: true}
    train.optim.lr_scheduler: [StepLR, Cosine]
    train.optim.lr_step_size: {low: 3, high: 5}  # sampled only in the trials that use StepLR
    train.retention.old_weight_share: {low: 0, high: 0.5}
