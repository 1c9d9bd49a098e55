import json
import runpy
import socket
import sys
from pathlib import Path

import pytest

from dino_extend import validate
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.annotations import Annotations, BoxList, Category, ImageRecord
from dino_extend.fiftyone_bridge.attribution import attributions
from dino_extend.fiftyone_bridge.open_images import fetch_open_images, merge_people
from tests.datasets import BAT, load
from tests.fiftyone_bridge.samples import states
from tests.open_images import LICENCE, write_open_images
from tests.tao_cases import tiny_checkpoint

NAMES = ["Person", "Man", "Woman", "Boy", "Girl", "Bat"]
HERE, NEARLY, THERE = (0, 0, 10, 20), (0, 1, 10, 20), (30, 0, 40, 20)
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def zoo(fo, tmp_path_factory):
    """The generated labels. Looking up any host but the database's fails, before anything is sent."""
    folder, attempts, look_up = tmp_path_factory.mktemp("zoo"), [], socket.getaddrinfo
    database = {host for host, _ in fo.core.odm.get_db_client().nodes}

    def only_the_database(host, *arguments, **options):
        if host not in database:
            attempts.append(host)
            raise OSError("no network in tests")
        return look_up(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fo.config, "dataset_zoo_dir", str(folder))
        patch.setattr(socket, "getaddrinfo", only_the_database)
        yield write_open_images(folder)
    assert attempts == []


@pytest.fixture(scope="module")
def fetched(fo, zoo, tmp_path_factory):
    before = fo.list_datasets()
    subset = fetch_open_images(
        "baseball BAT", tmp_path_factory.mktemp("project") / "data", keep=["Person", "Human face"]
    )
    assert fo.list_datasets() == before
    return subset


def test_people_are_merged_and_verdicts_kept(zoo, fetched):
    source, _ = load(fetched.train.source)
    labels = [zoo["train"][Path(path).stem] for path in source.files.paths]
    assert len(labels) == sum(verdicts[BAT] for _, verdicts in zoo["train"].values())

    def expected(verdicts):
        person = "C" if "Person" in verdicts else "I" if verdicts.get("Man") else "U"
        return person + "UC"["Human face" in verdicts] + "C"

    found = states(source, ["Person", "Human face", BAT])
    assert found == [expected(verdicts) for _, verdicts in labels]
    assert {state[0] for state in found} == set("CIU")
    people = sum(len({tuple(box) for name, box, _ in boxes if name in ("Man", "Person")}) for boxes, _ in labels)
    assert list(fetched.train.boxes) == ["BG", "Person", "Human face", BAT]
    assert fetched.train.boxes["Person"] == people
    assert source.annotations.boxes.crowd.sum() == sum(group for boxes, _ in labels for *_, group in boxes) > 0


def test_each_image_keeps_its_author_and_licence(fetched):
    for split in (fetched.train, fetched.validation):
        images = json.loads(split.json_file.read_bytes())["images"]
        names = [Path(image["file_name"]).stem for image in images]
        credits = [(image["author"], image["source_url"], image["license_url"]) for image in images]
        assert credits == [(f"Zoë, {name}", f"https://photos.example/{name}", LICENCE) for name in names] != []


def test_an_image_with_no_listed_author_is_named(tmp_path, capsys):
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata" / "image_ids.csv").write_text("ImageID,Author\na1,Ann\n")
    paths = [tmp_path / "data" / "a1.jpg", tmp_path / "data" / "b2.jpg", tmp_path / "own" / "data" / "a1.jpg"]
    assert attributions(paths) == [{"author": "Ann"}, {}, {}]
    assert "names no author for b2." in capsys.readouterr().err


def test_the_peoplenet_spec_takes_the_result(fetched):
    project = fetched.train.image_dir.parents[2]
    (project / "model").mkdir()
    tiny_checkpoint(project / "model/peoplenet.pth", 4)
    (project / "train.yaml").write_bytes((ROOT / "configs/peoplenet_baseball_bat.yaml").read_bytes())
    report = validate(project / "train.yaml", ["dataset.augmentation.test_random_resize=64"])
    assert report.ok, str(report)
    assert {summary.name for summary in report.classes if summary.boxes} == {"Person", "Face", BAT}


def test_the_script(zoo, tmp_path, monkeypatch, capsys):
    script = str(ROOT / "scripts/fetch_open_images.py")
    monkeypatch.setattr(sys, "argv", [script, BAT, "--max-images", "2", "-o", str(tmp_path)])
    runpy.run_path(script, run_name="__main__")
    assert len(list(tmp_path.glob("*/data/*.jpg"))) == 4
    assert str(tmp_path / "validation/labels.json") in capsys.readouterr().out
    with pytest.raises(SystemExit, match="train is not empty"):
        runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize(("name", "message"), [("Basebal bat", f'Did you mean "{BAT}"'), ("Boy", "no boxes of Boy")])
def test_a_class_that_is_not_there(zoo, tmp_path, name, message):
    with pytest.raises(DinoExtendError, match=message):
        fetch_open_images(name, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_bad_limit_is_refused(tmp_path):
    with pytest.raises(DinoExtendError, match="max_images is 0"):
        fetch_open_images(BAT, tmp_path, max_images=0)


def test_a_failed_download_writes_nothing(zoo, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("connection lost")

    monkeypatch.setattr("fiftyone.zoo.load_zoo_dataset", fail)
    with pytest.raises(DinoExtendError, match=r"connection lost.*run this again"):
        fetch_open_images(BAT, tmp_path)
    assert list(tmp_path.iterdir()) == []


def merged(*boxes, absent=(), partial=()):
    listed = BoxList()
    for name, *rest in boxes:
        listed.add(0, NAMES.index(name), *rest)
    image = ImageRecord(1, "a.jpg", None, tuple(map(NAMES.index, absent)), tuple(map(NAMES.index, partial)))
    categories = [Category(number, name) for number, name in enumerate(NAMES)]
    return merge_people(Annotations("a", "fiftyone", categories, [image], listed.finish()))


@pytest.mark.parametrize(
    ("boxes", "kept"),
    [
        ([("Man", NEARLY), ("Person", HERE), ("Boy", NEARLY)], [HERE]),
        ([("Man", HERE), ("Woman", THERE)], [HERE, THERE]),
        ([("Man", HERE), ("Man", NEARLY)], [HERE, NEARLY]),
        ([("Person", HERE), ("Man", HERE), ("Man", NEARLY)], [HERE, NEARLY]),
        ([("Person", HERE, True), ("Man", NEARLY)], [HERE, NEARLY]),
    ],
)
def test_each_person_keeps_one_box(boxes, kept):
    result = merged(*boxes, ("Bat", HERE)).boxes
    assert list(map(tuple, result.corners)) == [*kept, HERE]
    assert [NAMES[category] for category in result.categories] == ["Person"] * len(kept) + ["Bat"]


@pytest.mark.parametrize(
    ("boxed", "absent", "partial", "expected"),
    [
        (["Person", "Man"], [], [], ([], [])),
        (["Man"], ["Woman", "Boy", "Girl"], [], ([], ["Person"])),
        (["Man"], [], ["Person"], ([], ["Person"])),
        (["Man"], ["Person"], [], ([], ["Person"])),
        ([], [], ["Girl"], ([], ["Person"])),
        ([], ["Man", "Bat"], [], (["Bat"], [])),
        ([], ["Person"], ["Bat"], (["Person"], ["Bat"])),
    ],
)
def test_only_person_itself_verifies_person(boxed, absent, partial, expected):
    image = merged(*((name, HERE) for name in boxed), absent=absent, partial=partial).images[0]
    assert tuple([NAMES[index] for index in part] for part in (image.absent, image.not_exhaustive)) == expected
