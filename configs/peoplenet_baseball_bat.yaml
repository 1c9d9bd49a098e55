# Teach PeopleNet (BG, Person, Face, Bag) a fifth class, from Open Images. With the checkpoint at
# configs/model/peoplenet.pth:
#
#   python scripts/fetch_open_images.py "Baseball bat" --keep Person "Human face" -o configs/data
#   dino-extend train -e configs/peoplenet_baseball_bat.yaml
#   dino-extend evaluate -e configs/peoplenet_baseball_bat.yaml
#   dino-extend export -e configs/peoplenet_baseball_bat.yaml
#
# Relative paths start from this file's folder. Every key is described in docs/spec-reference.md.

results_dir: results/baseball_bat

model:
  # TAO's checkpoints hold no names. The architecture needs no keys: it is read from the tensors.
  classes: peoplenet
  add_classes: [Baseball bat]
  num_select: 100

dataset:
  train_data_sources:
    - image_dir: data/train/data
      json_file: data/train/labels.json
      # Open Images labels only some of the people and faces. In distill, pseudo-labels fill the gaps.
      incomplete_classes: [Person, Face]
  val_data_sources:
    - image_dir: data/validation/data
      json_file: data/validation/labels.json
  test_data_sources: ${dataset.val_data_sources}
  infer_data_sources:
    image_dir: [data/validation/data]
  # Categories are matched by name, whatever their ids. Open Images has several names for people.
  class_aliases: {Man: Person, Woman: Person, Boy: Person, Girl: Person, Human face: Face}
  batch_size: 2
  workers: 4

train:
  pretrained_model_path: model/peoplenet.pth
  num_epochs: 12
  optim:
    lr_steps: [11]
  # Trains an add-on, so Person, Face and Bag cannot change. For a file that TAO loads, set distill: docs/training.md.
  retention:
    mode: auto

evaluate:
  checkpoint: ${results_dir}/train/dino_model_final.pth

inference:
  checkpoint: ${evaluate.checkpoint}
  conf_threshold: 0.5
  color_map: {Person: green, Face: blue, Bag: orange, Baseball bat: red}

export:
  checkpoint: ${evaluate.checkpoint}
  onnx_file: ${results_dir}/export/peoplenet_baseball_bat.onnx
  # PeopleNet's size in DeepStream.
  input_width: 960
  input_height: 544
