import pytest

from dino_extend.core.errors import DinoExtendError
from dino_extend.data.image_lists import list_contents
from tests.datasets import found, load, write_labels

NAMES = ["#1.jpg", "a.1.jpg", "day/b c.jpg", "night/b c.jpg"]


@pytest.fixture
def listed(tmp_path):
    source = write_labels(tmp_path, {f"{name[:-4]}.txt": "0 0.5 0.5 0.2 0.2" for name in NAMES}, class_names=["bat"])

    def read(contents, key="image_list"):
        (tmp_path / "list.txt").write_bytes(contents)
        loaded, findings = load(source | {key: tmp_path / "list.txt"})
        return [image.file_name for image in loaded.annotations.images], findings

    return read


@pytest.mark.parametrize(
    "contents",
    [
        b"a.1\nday/b c\n",
        b"# a comment\r\n./images/a.1.jpg\r\n\r\nD:\\set\\images\\day\\b c.jpg",
        "/content/a.1.png\ndata/images/day/b c.jpg".encode("utf-16"),
    ],
)
def test_a_line_is_a_stem_or_any_machines_path(listed, contents):
    assert listed(contents)[0] == ["a.1.jpg", "day/b c.jpg"]
    assert listed(contents, "exclude_list")[0] == ["#1.jpg", "night/b c.jpg"]


def test_our_own_lists_are_read_back_unless_a_later_version_wrote_them(listed, tmp_path):
    contents = list_contents([str(tmp_path / "images" / name) for name in NAMES[::2]], tmp_path / "images")
    assert listed(contents)[0] == NAMES[::2]
    with pytest.raises(DinoExtendError, match="later version"):
        listed(contents.replace(b"format 1", b"format 2"))


def test_another_sources_image_of_the_same_name_is_not_meant(listed, tmp_path):
    write_labels(tmp_path / "other", {"a.1.txt": ""})
    names, findings = listed(b"/content/other/images/a.1.jpg", "exclude_list")
    assert names == NAMES and not found(findings, "warning")


def test_a_line_that_names_no_image_is_reported(listed):
    assert "renamed.jpg" in found(listed(b"a.1\nrenamed.jpg")[1], "warning")["listed_image_missing"]
    with pytest.raises(DinoExtendError, match=r"No image of .* is left by .*list\.txt"):
        listed(b"renamed.jpg")
