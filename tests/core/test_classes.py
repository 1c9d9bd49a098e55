import pytest

from dino_extend import DinoExtendError
from dino_extend.core import classes
from dino_extend.core.classes import class_count, read_class_names, with_gaps_freed

NAMES = ["BG", "Person", "Baseball bat", "Café"]


@pytest.mark.parametrize(
    "text",
    [
        "BG\nPerson\nBaseball bat\nCafé",
        "\ufeffBG\r\nPerson\r\nBaseball bat\r\nCafé\r\n",
        "\n BG \n\nPerson\t\nBaseball bat\nCafé\n\n\n",
        "BG\rPerson\rBaseball bat\rCafé\r",
        "BG;Person;Baseball bat;Café;\n",
        "BG;\nPerson;\nBaseball bat;\nCafé;\n",
        "BG, Person, Baseball bat, Café\n",
        "BG,\nPerson,\nBaseball bat,\nCafé\n",
        "BG\tPerson\tBaseball bat\tCafé\r\n",
        '"BG"\r\n"Person"\r\n"Baseball bat"\r\n"Café"\r\n',
        "['BG', 'Person', 'Baseball bat', 'Café']",
    ],
)
def test_labels_file_as_people_save_it(tmp_path, text):
    (path := tmp_path / "labels.txt").write_bytes(text.encode())
    assert classes.read_class_names(path) == classes.read_class_names(str(path)) == NAMES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("BG\nCafé".encode("utf-16"), "UTF-8"),
        ("BG\nCar".encode("utf-16-le"), "UTF-8"),
        ("BG\nCafé".encode("cp1252"), "UTF-8"),
        (b" \n", "empty"),
        (b"BG\ncar\nCar\n", "class ids 1 and 2"),
    ],
)
def test_unusable_labels_file_is_named(tmp_path, data, message):
    (path := tmp_path / "labels.txt").write_bytes(data)
    with pytest.raises(DinoExtendError, match=rf"labels\.txt.*{message}"):
        classes.read_class_names(path)


def test_a_structured_file_is_not_read_line_by_line(tmp_path):
    (path := tmp_path / "names.json").write_text('{"0": "BG", "1": "Car"}')
    with pytest.raises(DinoExtendError, match=r"names\.json is not a plain list"):
        classes.read_class_names(path)


def test_lists_and_presets():
    assert classes.read_class_names("BG, Person,Baseball bat ,Café,") == classes.read_class_names(NAMES) == NAMES
    assert classes.read_class_names("PeopleNet") == ["BG", "Person", "Face", "Bag"]
    assert len(classes.read_class_names(",".join(f"class {class_id}" for class_id in range(2000)))) == 2000
    with pytest.raises(DinoExtendError, match="empty class name for class id 1"):
        classes.read_class_names("BG,,Car")


def test_a_mistyped_path_is_not_taken_for_a_name():
    with pytest.raises(DinoExtendError, match=r"Cannot read the class names in lables\.txt"):
        classes.read_class_names("lables.txt")


@pytest.mark.parametrize(("count", "bat"), [(91, 39), (80, 34), (81, 35)])
def test_coco_fits_heads_with_and_without_gaps(count, bat):
    names = classes.names_for_classes("coco", [None] * count, 0, background_first=True)
    assert len(set(names)) == count
    assert names[bat] == "baseball bat"
    assert sum(not classes.is_background(name) for name in names) == 80


def test_taos_classmap_gets_its_background_class(capsys):
    assert classes.names_for_classes("Person,Face", [None] * 3, 0, background_first=True) == ["BG", "Person", "Face"]
    assert "class 0 is taken to be BG" in capsys.readouterr().err


@pytest.mark.parametrize(("names", "background_first"), [("BG,Person", True), ("Person", True), ("a,b", False)])
def test_other_counts_are_refused(names, background_first):
    with pytest.raises(DinoExtendError, match="has 3 class rows"):
        classes.names_for_classes(names, [None] * 3, 0, background_first=background_first)


@pytest.mark.parametrize("names", ["BG,Person,Bat", "BG,Person", "Person,Bat", "Person"])
def test_added_classes_may_be_left_out(names):
    assert classes.names_for_classes(names, [None, None, "Bat"], 1, background_first=True) == ["BG", "Person", "Bat"]


def test_names_match_whatever_their_case_spaces_and_unicode_form():
    assert classes.find_class([None, *NAMES], " CAFE\u0301 ") == 4
    assert classes.find_class(NAMES, "Bat") is None
    assert classes.nearest("baseball_bats", NAMES) == "Baseball bat"
    assert classes.nearest("Zygxwv", NAMES) is None


def test_a_class_is_found_by_name_before_number():
    assert classes.require_class([None, "2", "1"], "1") == 2
    assert classes.require_class([None, None], "class_1") == classes.require_class([None, None], "1") == 1
    with pytest.raises(DinoExtendError, match="Did you mean 'Person'"):
        classes.require_class(NAMES, "Persn")


def test_class_count_limit():
    with pytest.raises(DinoExtendError, match="over the limit"):
        classes.check_names([None] * (classes.MAX_CLASSES + 1), "The list")


def test_the_coco_preset_is_torchvisions():
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    theirs = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    ours = classes.read_class_names("coco")
    assert ["N/A" if name.startswith("unused_") else name for name in ours[1:]] == theirs[1:]


def test_comments_in_a_names_file(tmp_path):
    (path := tmp_path / "labels.txt").write_text("# Stationery\nBG\n#2 pencil\n#\n# Others\nbolt # 2\n")
    assert classes.read_class_names(path) == ["BG", "#2 pencil", "#", "bolt # 2"]


def test_the_ids_that_coco_never_labelled_are_no_classes():
    published = read_class_names("coco")
    gaps = [class_id for class_id, name in enumerate(published) if name.startswith("unused_")]
    names = ["street sign", "hat", "shoe", "eye glasses", "plate", "mirror", "window", "desk", "door", "blender"]
    for class_id, name in zip([0, *gaps], ["N/A", *names], strict=True):
        published[class_id] = name
    assert class_count(published) == "80, in 91 ids"
    assert set(published) - set(with_gaps_freed(published, ["Hat", "person"])) == {"hat"}
    assert with_gaps_freed([*published[:-1], "comb"]) == (*published[:-1], "comb")
