"""Datasets as tools lay them out. In each, `train` and `val` say where the annotations and the images are."""

import json
from pathlib import PurePosixPath

from tests.datasets import BAT, SIZE, coco, one_box_each, write_image
from tests.tool_exports import RECTANGLE, cvat, cvat_image, labelme, region, shape, task

NAMES = ["Person", BAT]
YOLO = "1 0.5 0.5 0.25 0.25\n"
KITTI = f"{BAT} 0.00 0 0.00 10 20 40 60 0 0 0 0 0 0 0\n"
VOC = (
    f"<annotation><object><name>{BAT}</name>"
    "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>60</ymax></bndbox></object></annotation>"
)
CSV = f"filename,width,height,class,xmin,ymin,xmax,ymax\np 1.jpg,100,80,{BAT},10,20,40,60"
LABELME = labelme(shape())
YAML_NAMES, LINE_NAMES = f"names: {json.dumps(NAMES)}", "\n".join(NAMES)


def coco_split(file, folder, prefix="p"):
    """Splits number their images alike unless told otherwise, so that only the folder tells them apart."""
    stem = PurePosixPath(prefix).name
    contents = json.dumps(coco(NAMES, one_box_each(BAT, "Person"), prefix))
    return {file: contents, f"{folder}/{stem}1.jpg": None, f"{folder}/{stem}2.jpg": None}


def label_split(labels, folder, text, stem="p"):
    suffix = {VOC: "xml", LABELME: "json"}.get(text, "txt")
    return {f"{labels}/{stem}.{suffix}": text, f"{folder}/{stem}.jpg": None}


def file_split(file, folder, text):
    return {file: text, f"{folder}/p 1.jpg": None}


def both(split, train, val, *arguments, also=None):
    return split(*train, *arguments) | split(*val, *arguments) | (also or {}), train, val


LAYOUTS = {
    "fiftyone": both(coco_split, ("train/labels.json", "train/data"), ("validation/labels.json", "validation/data")),
    "roboflow": both(coco_split, ("train/_annotations.coco.json", "train"), ("valid/_annotations.coco.json", "valid")),
    "coco": both(
        coco_split,
        ("annotations/instances_train2017.json", "train2017"),
        ("annotations/instances_val2017.json", "val2017"),
        also=coco_split("annotations/captions_train2017.json", "train2017")
        | coco_split("annotations/instances_val2014.json", "val2014"),
    ),
    "pictures": both(
        coco_split,
        ("train/labels.json", "train/pictures"),
        ("val/labels.json", "val/pictures"),
        also={"train/masks/p1.png": None, "train/masks/p2.png": None},
    ),
    "cvat": both(
        coco_split,
        ("annotations/instances_Train.json", "images/Train"),
        ("annotations/instances_Validation.json", "images/Validation"),
    ),
    "cvat yolo": both(
        label_split,
        ("obj_Train_data", "obj_Train_data"),
        ("obj_Validation_data", "obj_Validation_data"),
        YOLO,
        also={"obj.names": LINE_NAMES, "Train.txt": "data/obj_Train_data/p.jpg"},
    ),
    "ultralytics": both(
        label_split,
        ("labels/train", "images/train"),
        ("labels/val", "images/val"),
        YOLO,
        also={"bats.yaml": YAML_NAMES},
    ),
    "roboflow yolo": both(
        label_split,
        ("train/labels", "train/images"),
        ("valid/labels", "valid/images"),
        YOLO,
        also={"data.yaml": YAML_NAMES, "README.roboflow.txt": "Exported on 1 2 3 4"},
    ),
    "roboflow voc": both(label_split, ("train", "train"), ("valid", "valid"), VOC),
    "roboflow csv": both(file_split, ("train/_annotations.csv", "train"), ("valid/_annotations.csv", "valid"), CSV),
    "voc and its csv": both(
        label_split,
        ("images/train", "images/train"),
        ("images/val", "images/val"),
        VOC,
        also=dict.fromkeys(["train_labels.csv", "val_labels.csv"], CSV),
    ),
    "labelme": both(label_split, ("train", "train"), ("val", "val"), LABELME),
    "cvat xml": both(
        file_split,
        ("train/annotations.xml", "train/images"),
        ("val/annotations.xml", "val/images"),
        cvat(cvat_image("p 1.jpg")),
    ),
    "label studio": both(
        file_split,
        ("train.json", "images/train"),
        ("val.json", "images/val"),
        json.dumps([task("/data/upload/1/0a1b2c3d-p%201.jpg", region(RECTANGLE))]),
    ),
    "kitti": both(
        label_split,
        ("training/label_2", "training/image_2"),
        ("val/label_2", "val/image_2"),
        KITTI,
        also={"training/image_3/p.png": None, "testing/image_2/p.png": None, "training/calib/p.txt": "P0: 1 0 0 0 1"},
    ),
}

PASCAL_VOC = {
    **label_split("VOC2012/Annotations", "VOC2012/JPEGImages", VOC, "a.1"),
    **label_split("VOC2012/Annotations", "VOC2012/JPEGImages", VOC, "b"),
    **label_split("VOC2012/Annotations", "VOC2012/JPEGImages", VOC, "c"),
    "VOC2012/SegmentationClass/b.png": None,
    "VOC2012/ImageSets/Main/train.txt": "a.1\nc\n",
    "VOC2012/ImageSets/Main/val.txt": "b\n",
    "VOC2012/ImageSets/Segmentation/train.txt": "b\n",
}


def write_tree(folder, files):
    """A file whose text is None is an image."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            write_image(path, SIZE)
        else:
            path.write_text(text, encoding="utf-8")
    return folder
