"""Which images `init` trains and validates on, where the dataset itself says so."""

import json
from pathlib import Path

import pytest
from PIL import Image

from dino_extend import DinoExtendError, init, load_spec, remap, validate
from dino_extend.data.image_set import Coverage
from dino_extend.prepare import prepare_training
from tests.datasets import BAT, BOX, OLD, coco, found, load, one_box_each, write_coco
from tests.scaffold.layouts import KITTI, LINE_NAMES, YAML_NAMES, YOLO, label_split, write_tree
from tests.tao_cases import tiny_checkpoint
from tests.tool_exports import cvat, cvat_image

DAYS = {}
for day in ("day1", "day2", "day3"):
    DAYS |= label_split(f"labels/{day}", f"images/{day}", YOLO, day)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return remap(tiny_checkpoint(tmp_path_factory.mktemp("model") / "base.pth", OLD), input_size=64).output


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepared(checkpoint, data):
    experiment = prepare_training(load_spec(init(checkpoint, data).path, task="train"))
    assert experiment.report.ok, str(experiment.report)
    return experiment


def stems(experiment):
    parts = (experiment.train, experiment.val or ())
    return [sorted(Path(part.path(index)).stem for index in range(len(part))) for part in parts]


@pytest.mark.parametrize(
    ("data", "splits"),
    [
        ("data.yaml", "path: .\ntrain: [images/day1, images/day2]\nval: [images/day3]\ntest:"),
        (".", "path: /elsewhere\ntrain:\n- ../images/day1\n- /content/set/images/day2\nval: images\\day3\ntest: gone"),
        ("labels", "train: images\nval: images/day3"),
        (".", "train: first.txt\nval: second.txt"),
    ],
)
def test_the_folders_and_lists_of_data_yaml_are_followed(checkpoint, tmp_path, data, splits):
    lists = {
        "first.txt": "./images/day1/day1.jpg\nD:\\set\\images\\day2\\day2.jpg",
        "second.txt": "images/day3/day3.jpg",
    }
    root = write_tree(tmp_path / "set", DAYS | lists | {"data.yaml": f"{splits}\n{YAML_NAMES}"})
    assert stems(prepared(checkpoint, root / data)) == [["day1", "day2"], ["day3"]]


def test_a_class_without_boxes_in_one_folder_of_a_split_is_absent_there(checkpoint, tmp_path):
    files = DAYS | {"labels/day2/day2.txt": YOLO.replace("1", "0"), "images/empty/e.jpg": None}
    files["data.yml"] = f"train: [images/day1, images/day2, images/empty]\nval: images/day3\n{YAML_NAMES}"
    experiment = prepared(checkpoint, write_tree(tmp_path / "set", files))
    assert experiment.train.coverage[:, [1, 4]].tolist() == [[Coverage.COMPLETE] * 2] * 3


def test_a_validation_set_that_is_the_training_set_is_held_out_instead(checkpoint, tmp_path):
    files = {"coco8.yaml": f"train: images\nval: images\n{YAML_NAMES}"}
    for stem in "abcde":
        files |= label_split("labels", "images", YOLO, stem)
    trained, held = stems(prepared(checkpoint, write_tree(tmp_path / "set", files)))
    assert (sorted(trained + held), len(held)) == (list("abcde"), 1)


def test_a_training_folder_that_does_not_exist_is_named(checkpoint, tmp_path):
    with pytest.raises(DinoExtendError, match="train: images/day4, which does not exist"):
        init(checkpoint, write_tree(tmp_path / "set", DAYS | {"data.yaml": f"train: images/day4\n{YAML_NAMES}"}))


def test_init_does_not_choose_between_names_files(checkpoint, tmp_path, capsys):
    files = label_split("labels", "images", YOLO) | {"data.yaml": YAML_NAMES, "classes.txt": f"{BAT}\nPerson"}
    path = init(checkpoint, write_tree(tmp_path / "set", files)).path
    assert "disagree" in capsys.readouterr().err and "names_disagree" in found(validate(path), "error")


def test_the_subsets_of_a_cvat_project_are_kept_apart(checkpoint, tmp_path):
    images = [("Train", "a"), ("Train", "b"), ("Validation", "a"), ("Test", "c")]
    files = {f"images/{subset}/{stem}.jpg": None for subset, stem in images}
    files["annotations.xml"] = cvat(*(cvat_image(f"{stem}.jpg", subset=subset) for subset, stem in images))
    experiment = prepared(checkpoint, write_tree(tmp_path / "set", files))
    assert stems(experiment) == [["a", "b"], ["a"]] and "Validation" in experiment.val.path(0).parts
    assert "several_subsets" not in found(experiment.report, "warning")


def yolo_files(*stems):
    return {name: text for stem in stems for name, text in label_split("obj", "obj", YOLO, stem).items()} | {
        "obj.names": LINE_NAMES
    }


def stems_by_role(spec="train.yaml"):
    dataset = load_spec(spec).dataset
    roles = (dataset.train_data_sources, dataset.val_data_sources, dataset.test_data_sources)
    paths = [[path for source in sources for path in load(source.model_dump())[0].files.paths] for sources in roles]
    return ["".join(sorted(Path(path).stem for path in own)) for own in paths]


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train.txt": "a b c", "test.txt": "d e"}, ["abc", "", "de"]),
        ({"2007_test.txt": "d e"}, ["abc", "", "de"]),
        ({"train.txt": "a b", "valid.txt": "c", "test.txt": "d"}, ["ab", "c", "d"]),
        ({"trainval.txt": "a b c d", "val.txt": "c", "bat_val.txt": "a", "test.txt": "e"}, ["abd", "c", "e"]),
        ({"train.list": "a b c d", "val.list": "d e"}, ["abc", "de", "de"]),
        ({"train.txt": "a b c", "test.txt": "a b c"}, ["abc", "", ""]),
    ],
)
def test_lists_beside_the_data_are_followed(checkpoint, tmp_path, lists, expected):
    lists = {name: "\n".join(f"data/obj/{stem}.jpg" for stem in text.split()) for name, text in lists.items()}
    init(checkpoint, write_tree(tmp_path / "set", yolo_files(*"abcde") | lists))
    assert stems_by_role() == expected


def test_later_images_are_trained_on_unless_the_datasets_own_lists_take_them(checkpoint, tmp_path):
    root = write_tree(tmp_path / "set", yolo_files(*"abc") | {"train.txt": "a", "val.txt": "b", "test.txt": "c"})
    init(checkpoint, root)
    write_tree(root, yolo_files(*"de") | {"test.txt": "c\ne"})
    assert stems_by_role() == ["ad", "b", "ce"]


@pytest.mark.parametrize("test", ["test.txt", "obj/later"])
def test_test_images_without_labels_are_not_learnt_as_background(checkpoint, tmp_path, test):
    files = yolo_files("a") | {"obj/later/z.jpg": None, "test.txt": "obj/later/z.jpg"}
    init(checkpoint, write_tree(tmp_path / "set", files | {"data.yaml": f"train: obj\ntest: {test}\n{YAML_NAMES}"}))
    assert stems_by_role() == ["a", "", ""]


def test_kittis_test_list_is_about_another_folder(checkpoint, tmp_path):
    files = {"testing/image_2/a.jpg": None, "ImageSets/test.txt": "a", "ImageSets/val.txt": "c"}
    for stem in "abc":
        files |= label_split("training/label_2", "training/image_2", KITTI, stem)
    init(checkpoint, write_tree(tmp_path / "set", files))
    assert stems_by_role() == ["ab", "c", "c"]


def test_a_training_file_that_includes_the_other_splits_leaves_them_out(checkpoint, tmp_path):
    contents = coco([BAT], one_box_each(*[BAT] * 3))
    write_coco(tmp_path / "set", contents)
    write_coco(tmp_path / "set", coco([BAT], one_box_each(BAT)), "val.json")
    assert stems(prepared(checkpoint, "set")) == [["p2", "p3"], ["p1"]]


def test_taos_shards_become_a_pattern(checkpoint, tmp_path):
    for shard, prefix in enumerate("ab"):
        write_coco(tmp_path / "set", coco([BAT], one_box_each(BAT), prefix), f"cam-shard-0000{shard}-of-00002.json")
    assert stems(prepared(checkpoint, "set")) == [["a1", "b1"], []]
    assert [path.name for path in validate("train.yaml", write_fixed="fixed").written] == ["set.json"]


def test_any_image_that_pillow_opens_is_found_and_other_media_are_named(checkpoint, tmp_path, capsys):
    root = write_tree(tmp_path / "set", {"labels/a.txt": YOLO, "images/b.heic": "", "data.yaml": YAML_NAMES})
    Image.new("RGB", (100, 80)).save(root / "images" / "a.gif")
    assert stems(prepared(checkpoint, root)) == [["a"], []]
    assert "b.heic is a HEIC image" in capsys.readouterr().err


def test_output_stays_short_with_many_classes(checkpoint, tmp_path, capsys):
    names = [f"product {number}" for number in range(1200)]
    write_coco(tmp_path / "set", coco(names, [[(name, BOX) for name in names]]))
    result = init(checkpoint, "set")
    report = validate(result.path)
    text = "\n".join([str(result), result.path.read_text(), str(report), capsys.readouterr().err])
    assert len(text.splitlines()) < 120 and len(text) < 8000, text[:8000]
    assert len(json.loads(json.dumps(report.to_json()))["classes"]) == 1204
