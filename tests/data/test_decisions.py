import json

import pytest

from dino_extend.core.errors import DinoExtendError
from dino_extend.data.decisions import read_all, read_decisions
from tests.datasets import write_image
from tests.decisions import box, decision, on_image, write_decisions


@pytest.fixture
def path(tmp_path):
    image = on_image(write_image(tmp_path / "a.jpg"), decision(None, box("cat", [1, 2, 3, 4], 0.9)))
    return write_decisions(tmp_path / "decisions.json", ["cat"], image)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2.*upgrade"),
        ('"format"', '"other"', "is not a decisions file"),
        ("[1, 2, 3, 4]", "[3, 2, 1, 4]", r"images.0.decisions.0.proposal.box is \[3, 2, 1, 4\].*save them again"),
        ('"class": "cat"', '"class": "Cat."', "a box has the class 'Cat.'"),
        ("true", '"no"', "accepted is 'no'"),
        ('"sha256"', '"md5"', "images.0.sha256 is missing"),
        ("]}]}", "", "not valid JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_value(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DinoExtendError, match=f"decisions.json.*{message}"):
        read_decisions(path)


def test_a_file_that_was_not_saved_says_where_to_look(tmp_path):
    with pytest.raises(DinoExtendError, match=r"Press Save.*downloads folder"):
        read_decisions(tmp_path / "decisions.json")


def test_of_two_saves_of_one_review_the_later_counts(path):
    again, other = path.with_name("again.json"), write_decisions(path.with_name("other.json"), ["cat"])
    again.write_text(json.dumps(json.loads(path.read_text()) | {"images": []}))
    assert list(read_all([path, other, again])) == [again, other]
