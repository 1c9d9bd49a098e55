import pytest

from dino_extend.data.annotations import Annotations, BoxList, Category, ImageRecord
from dino_extend.fiftyone_bridge.open_images import merge_people

NAMES = ["Person", "Man", "Woman", "Boy", "Girl", "Bat"]
HERE, NEARLY, THERE = (0, 0, 10, 20), (0, 1, 10, 20), (30, 0, 40, 20)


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
