# Add a class to a trained detector. Fill in each ???, then:
#
#   dino-extend validate -e train.yaml
#   dino-extend train -e train.yaml
#
# Relative paths start from this file's folder. `dino-extend spec -e train.yaml` shows every key.
results_dir: results

# model:
#   classes: peoplenet  # if the checkpoint holds no names: a file, a list, peoplenet or coco

dataset:
  train_data_sources:
    - image_dir: ???
      json_file: ???  # COCO; for Pascal VOC, YOLO or KITTI, write label_dir instead
  val_data_sources:
    - image_dir: ???
      json_file: ???
  test_data_sources: ${dataset.val_data_sources}
  # num_classes: 5  # the checkpoint's rows plus the new classes, which `train` then adds without `remap`
  # class_aliases: {Man: Person, Woman: Person}  # the data's name: the model's name
  batch_size: 2

train:
  pretrained_model_path: ???
  num_epochs: 12
  optim:
    lr: 2e-4
    lr_backbone: 2e-5
    lr_steps: [11]  # the rates drop to a tenth after this epoch
  retention:
    mode: distill  # keeps the old classes; exact leaves their outputs unchanged; off is plain fine-tuning

evaluate:
  checkpoint: ${results_dir}/train/dino_model_latest.pth

inference:
  checkpoint: ${evaluate.checkpoint}

export:
  checkpoint: ${evaluate.checkpoint}
