"""The release's FiftyOne functions."""

import csv
import json
import shutil

import pytest

import dino_extend
from tests.compatibility.program import DISTILL
from tests.compatibility.release import CLASSES, read_json

pytestmark = pytest.mark.slow


def test_view_and_export_coco(fo, files):
    options = {"checkpoint": files / "distill.pth", "port": 5152, "wait": False, "launch": False}
    result = dino_extend.view(spec=files / "train.yaml", overrides=[DISTILL], **options)
    assert result.session is None
    assert isinstance(result.view, fo.DatasetView)
    fields = {"ground_truth", "old_model", "new_model", "forgotten", "model_labelled"}
    assert fields | {"forgotten_count", "model_labelled_count"} <= set(result.dataset.get_field_schema())
    assert result.dataset.count_sample_tags() == {"train": 8, "val": 4}
    assert "model-labelled" in result.dataset.count_label_tags()

    exported = dino_extend.export_coco(
        samples=result.dataset.match_tags("val"),
        output_dir=files / "coco",
        classes=CLASSES,
        checkpoint=files / "distill.pth",
        label_field="ground_truth",
    )
    assert (exported.image_dir, exported.json_file) == (files / "coco/data", files / "coco/labels.json")
    assert exported.source == {"image_dir": str(exported.image_dir), "json_file": str(exported.json_file)}
    assert (exported.images, exported.boxes["triangle"]) == (4, 4)
    assert {each["id"]: each["name"] for each in read_json(exported.json_file)["categories"]} == dict(
        enumerate(CLASSES)
    )


def write_open_images(folder, image):
    """One split, as FiftyOne's zoo keeps it, so that nothing is downloaded."""
    names, codes = [f"{folder.name}{number}" for number in range(3)], {"/m/01": "Baseball bat", "/m/02": "Tree"}
    box = {"XMin": 0.1, "XMax": 0.5, "YMin": 0.1, "YMax": 0.5}
    box |= dict.fromkeys(["IsOccluded", "IsTruncated", "IsGroupOf", "IsDepiction", "IsInside"], 0)
    header, labels = ["ImageID", "Source", "LabelName", "Confidence"], [[n, "", c, 1] for n in names for c in codes]
    tables = {
        "labels/detections.csv": [[*header, *box], *([*label, *box.values()] for label in labels)],
        "labels/classifications.csv": [header, *labels],
        "metadata/classes.csv": codes.items(),
        "metadata/image_ids.csv": [["ImageID", "Subset"], *([name, folder.name] for name in names)],
    }
    for part in ("data", "labels", "metadata"):
        (folder / part).mkdir(parents=True)
    for name in names:
        shutil.copy(image, folder / f"data/{name}.jpg")
    for name, lines in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    (folder / "metadata/hierarchy.json").write_text(json.dumps({"LabelName": "Entity", "Subcategory": []}))


def test_fetch_open_images(fo, files, monkeypatch):
    def no_downloads(*_, **__):
        pytest.fail("the zoo tried to download a file")

    monkeypatch.setattr("eta.core.web.download_file", no_downloads)
    monkeypatch.setattr("fiftyone.utils.aws.download_public_s3_files", no_downloads)
    monkeypatch.setattr(fo.config, "dataset_zoo_dir", str(files / "zoo"))
    for split in ("train", "validation"):
        write_open_images(files / "zoo/open-images-v7" / split, files / "data/val/images/1.png")
    result = dino_extend.fetch_open_images(
        classes="Baseball bat", output_dir=files / "bats", keep=["Tree"], max_images=2
    )
    assert (result.train.images, result.validation.images) == (2, 2)
    assert result.train.boxes["Tree"] == 2
    assert result.validation.source["json_file"] == str(files / "bats/validation/labels.json")
