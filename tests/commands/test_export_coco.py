import json
import shutil
from pathlib import Path

import pytest

from dino_extend import export_coco
from dino_extend.core.errors import DinoExtendError
from tests.datasets import BAT, BOX, OLD, load, write_image, write_remap
from tests.fiftyone_bridge.samples import boxes, make_dataset, read, states, verified
from tests.tao_cases import tiny_checkpoint

CLASSES = [*OLD, BAT]


@pytest.fixture(scope="module")
def dataset(fo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    samples = {
        "x/a.jpg": {"truth": boxes(fo, BAT), **verified(fo, [BAT, "Face"], ["Bag", "Tree"])},
        "y/A.jpg": {"truth": boxes(fo, "person", IsGroupOf=True), **verified(fo, ["Person"])},
        "y/A-2.jpg": {},
    }
    named = ({"filepath": str(write_image(folder / name)), **fields} for name, fields in samples.items())
    return make_dataset(fo, folder, *named)


def test_ids_are_rows_and_nothing_known_is_lost(dataset, tmp_path):
    checkpoint = write_remap(tiny_checkpoint(tmp_path / "a.pth", OLD), BAT)
    result = export_coco(dataset, tmp_path / "out", checkpoint=checkpoint)
    coco = json.loads(result.json_file.read_bytes())
    assert coco["categories"] == [{"id": class_id, "name": name} for class_id, name in enumerate(CLASSES)]
    entries = [(box["category_id"], box["bbox"], box["iscrowd"]) for box in coco["annotations"]]
    assert entries == [(4, BOX, 0), (1, BOX, 1)]
    assert (coco["images"][0]["neg_category_ids"], coco["images"][0]["not_exhaustive_category_ids"]) == ([3], [2])
    expected = ["CUICC", "CCUUU", "CUUUU"]
    assert states(load(result.source)[0], CLASSES) == states(read(dataset)[0], CLASSES) == expected
    assert (result.images, result.boxes[BAT]) == (3, 1) and str(result.json_file) in str(result)


def test_images_of_one_name_stay_apart(fo, dataset, tmp_path):
    result = export_coco(dataset.name, tmp_path, classes=CLASSES)
    back = fo.Dataset.from_dir(tmp_path, fo.types.COCODetectionDataset)
    copies, originals = back.values("filepath"), dataset.values("filepath")
    assert sorted(path.name for path in result.image_dir.iterdir()) == ["A-2-2.jpg", "A-2.jpg", "a.jpg"]
    assert [Path(path).read_bytes() for path in copies] == [Path(path).read_bytes() for path in originals]


def test_a_view_and_a_list_with_no_background(dataset, tmp_path, capsys):
    assert export_coco(dataset.limit(1), tmp_path, classes=[BAT]).boxes == {BAT: 1}
    assert f'"{BAT}" gets id 0' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give `checkpoint`, or"),
        ({"classes": "peoplenet"}, f'has boxes of "{BAT}", but the rows are BG, Person'),
        ({"classes": CLASSES, "label_field": "boxes"}, 'no Detections field "boxes"'),
    ],
)
def test_refusals_write_nothing(dataset, tmp_path, options, message):
    with pytest.raises(DinoExtendError, match=message):
        export_coco(dataset, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_unnamed_rows_need_classes(dataset, tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "a.pth", 5)
    with pytest.raises(DinoExtendError, match="has no class names"):
        export_coco(dataset, tmp_path / "out", checkpoint=checkpoint)
    assert list(export_coco(dataset, tmp_path / "out", checkpoint=checkpoint, classes=CLASSES).boxes) == CLASSES


def test_a_folder_in_use_is_left_alone(dataset, tmp_path):
    (tmp_path / "labels.json").write_text("mine")
    with pytest.raises(DinoExtendError, match="is not empty"):
        export_coco(dataset, tmp_path, classes=CLASSES)
    assert (tmp_path / "labels.json").read_text() == "mine"


def test_a_full_disk_leaves_no_half_folder(dataset, tmp_path, monkeypatch):
    def fill_up(source, target):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_up)
    with pytest.raises(DinoExtendError, match="No space left"):
        export_coco(dataset, tmp_path / "out", classes=CLASSES)
    assert list(tmp_path.iterdir()) == []
