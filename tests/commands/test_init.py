import json
import shutil
from dataclasses import replace

import pytest

from dino_extend import DinoExtendError, init, load_spec, train, validate
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.models.architecture import FeatureMap, ForeignConfig
from dino_extend.prepare import prepare_training
from dino_extend.toy import DETECTOR, INPUT_SIDE, NEW_CLASS
from dino_extend.toy.scenes import write_scenes
from tests.datasets import BAT, CORNERS, OLD, coco, load, named_boxes, one_box_each, write_coco
from tests.scaffold.layouts import LAYOUTS, PASCAL_VOC, YAML_NAMES, YOLO, coco_split, label_split, write_tree
from tests.tao_cases import tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model") / "base.pth", OLD)


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def places(source, root):
    return tuple(path.relative_to(root).as_posix() for path in (source.json_file or source.label_dir, source.image_dir))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_layout_gives_a_spec_that_adds_the_class(layout, checkpoint, tmp_path):
    files, train_places, val_places = LAYOUTS[layout]
    root = write_tree(tmp_path / "set", files)
    result = init(checkpoint, "set")
    spec = load_spec(result.path, task="train")
    [trained], [validated] = spec.dataset.train_data_sources, spec.dataset.val_data_sources
    assert (places(trained, root), places(validated, root)) == (train_places, val_places)
    experiment = prepare_training(spec)
    assert experiment.report.ok, str(experiment.report)
    assert (experiment.classes, result.new_classes) == ([*OLD, BAT], [BAT])
    # The training annotations alone lead to the same.
    assert init(checkpoint, root / train_places[0], output="again.yaml").sources == result.sources


def test_splits_that_are_lists_become_coco_files(checkpoint, tmp_path):
    sources = init(checkpoint, write_tree(tmp_path / "set", PASCAL_VOC)).sources
    boxes = {role: named_boxes(load(source.model_dump())[0]) for role, source in sources.items()}
    assert boxes == {"train": [("a.1.jpg", BAT, CORNERS), ("c.jpg", BAT, CORNERS)], "val": [("b.jpg", BAT, CORNERS)]}
    assert validate("train.yaml").ok


@pytest.mark.slow
def test_the_spec_validates_and_trains_after_the_whole_folder_has_moved(tmp_path):
    project = tmp_path / "project"
    for seed, split in enumerate(("train", "val")):
        write_scenes(project / "scenes" / split, 4, seed=seed)
    result = init(shutil.copy(DETECTOR, project), project / "scenes", output=project / "specs" / "a b.yaml")
    assert f'add "{NEW_CLASS}"' in str(result)
    assert f"dino-extend train -e '{result.path}'" in str(result)

    path = project.rename(tmp_path / "moved") / "specs" / "a b.yaml"
    assert INPUT_SIDE in load_spec(path).dataset.augmentation.scales
    assert validate(path).ok
    assert "dry run passed" in str(train(path, ["train.is_dry_run=true", "dataset.workers=0"]))


def test_a_flat_folder_names_its_candidates_and_takes_one_as_data(shared):
    bccd = shared / "data" / "bccd"
    with pytest.raises(DinoExtendError, match=r"any of base\.json, extend\.json, extend_complete\.json\. Give"):
        init(bccd / "base.pth", bccd)
    result = init(bccd / "base.pth", bccd / "extend.json")
    assert (places(result.sources["val"], bccd), result.new_classes) == (("val.json", "images"), ["Platelets"])
    assert load_spec(result.path).preprocessing(None).input_size(320, 240) == (320, 240)


@pytest.mark.parametrize("folder", ["~odd: #1", "${results_dir}", "null"])
def test_users_names_stay_as_they_are(folder, tmp_path):
    old, new = ["BG", "no", "007", "a: #b"], "${x}\u2028'null"
    write_coco(tmp_path / folder, coco([new], one_box_each(new)))
    result = init(tiny_checkpoint(tmp_path / "bare.pth", 4), tmp_path / folder, classes=old)
    spec = load_spec(result.path, task="train")
    assert (spec.model.classes, spec.dataset.num_classes) == (old, 5)
    assert spec.dataset.train_data_sources[0].json_file == tmp_path / folder / "train.json"


def test_results_and_other_json_in_the_folder_are_no_candidates(checkpoint, tmp_path, capsys):
    files = coco_split("boxes.json", "images") | {"info.json": "{}", "results/train/status.json": "{}\n{}"}
    files |= coco_split("results/train/model_labels.json", "results/train/images")
    [(role, source)] = init(checkpoint, write_tree(tmp_path / "set", files)).sources.items()
    assert (role, places(source, tmp_path / "set")) == ("train", ("boxes.json", "images"))
    assert "no validation set" in capsys.readouterr().err


def test_labels_in_subfolders_are_chosen_by_their_parent(checkpoint, tmp_path):
    files = label_split("labels/a", "images/a", YOLO, "p") | label_split("labels/b", "images/b", YOLO, "q")
    root = write_tree(tmp_path / "set", files | {"data.yaml": YAML_NAMES})
    assert places(init(checkpoint, root).sources["train"], root) == ("labels", "images")


def test_a_missing_image_is_a_warning(checkpoint, tmp_path, capsys):
    root = write_tree(tmp_path / "set", coco_split("train.json", "images"))
    (root / "images" / "p2.jpg").unlink()
    assert init(checkpoint, root).path.is_file()
    assert "1 image not found" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "does not exist"),
        ({"images/a.jpg": None}, "Found no annotations"),
        ({"train.json": json.dumps(coco([BAT], one_box_each(BAT)))}, "None of the images"),
        ({"train.json": '{"images": [', **coco_split("val.json", "images")}, r"train\.json is not valid JSON"),
        (coco_split("a.json", "left") | coco_split("a.json", "right"), "in left and in right"),
    ],
)
def test_nothing_is_written_if_the_data_is_in_doubt(files, message, checkpoint, tmp_path):
    with pytest.raises(DinoExtendError, match=message):
        init(checkpoint, write_tree(tmp_path / "set", files))
    assert not (tmp_path / "train.yaml").exists()


def test_unnamed_rows_need_classes(tmp_path):
    with pytest.raises(DinoExtendError, match=r"no names for 4 of its 4 rows.*--classes"):
        init(tiny_checkpoint(tmp_path / "bare.pth", 4), tmp_path)


@pytest.mark.parametrize("name", ["train.yaml", "train.val.json"])
def test_no_file_is_overwritten(name, checkpoint, tmp_path):
    write_tree(tmp_path, {name: "mine"})
    with pytest.raises(DinoExtendError, match="already exists"):
        init(checkpoint, write_tree(tmp_path / "set", PASCAL_VOC))
    assert [path.read_text() for path in tmp_path.glob("train.*")] == ["mine"]


def test_a_checkpoint_cannot_put_the_name_of_code_in_the_spec(checkpoint, tmp_path, capsys):
    opened = open_checkpoint(checkpoint)
    backbone = ForeignConfig("/theirs/evil.py:make", {}, (FeatureMap("0", 8, 8, False),))
    save_checkpoint(replace(opened, metadata=replace(opened.metadata, backbone=backbone)), tmp_path / "own.pth")
    result = init(tmp_path / "own.pth", write_tree(tmp_path / "set", LAYOUTS["fiftyone"][0]))
    assert "/theirs/evil.py:make" in capsys.readouterr().err
    with pytest.raises(DinoExtendError, match=r"a problem:\n.*model\.backbone: still \?\?\?"):
        load_spec(result.path, task="train")
