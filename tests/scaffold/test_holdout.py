"""The validation set that `init` makes for a dataset without one."""

from pathlib import Path

import pytest
from PIL import ImageOps

from dino_extend.core.findings import Findings
from dino_extend.data.source import load_source
from dino_extend.prepare.leaks import unseen_images
from dino_extend.scaffold.holdout import with_validation
from dino_extend.scaffold.parts import save_sources
from dino_extend.scaffold.splits import find_splits
from tests.datasets import BAT, BOX, clip, coco, found, named_boxes, one_box_each, photo, save_images, write_coco
from tests.scaffold.layouts import LINE_NAMES, YOLO, write_tree


def write_yolo(root, images, label=lambda name: YOLO):
    save_images(root / "images", images)
    return write_tree(root, {f"labels/{name[:-4]}.txt": label(name) for name in images} | {"classes.txt": LINE_NAMES})


def split(root, spec="train.yaml"):
    splits = with_validation(find_splits(root, Findings()), Findings())
    return {role: source for role, [source] in save_sources(splits, root / spec).items()}


def read(sources, findings=None):
    return [load_source(role, sources[role], findings or Findings()) for role in ("train", "val")]


def names(source):
    return [Path(path).name for path in source.files.paths]


def test_each_class_gives_a_seeded_share_and_nothing_is_printed(tmp_path, capsys):
    boxes = [*one_box_each(*[BAT] * 20, "Face", "Face"), [("Bag", BOX), (BAT, BOX)], *[[]] * 5]
    write_coco(tmp_path, coco({7: BAT, 8: "Face", 9: "Bag"}, boxes))
    trained, held = read(split(tmp_path))
    assert sorted(name for _, name, _ in named_boxes(held)) == [BAT] * 4 + ["Face"]  # the only bag trains
    assert len(names(held)) == 6 and len({*names(trained), *names(held)}) == len(names(trained)) + 6 == 28
    assert names(read(split(tmp_path, "again.yaml"))[1]) == names(held)
    assert tuple(capsys.readouterr()) == ("", "")


def test_one_clip_gives_an_unbroken_run_with_no_neighbour_in_training(tmp_path):
    write_yolo(tmp_path, {f"{number:04}.png": frame for number, frame in enumerate(clip(0, 40))})
    sources = split(tmp_path)
    trained, held = ([int(name[:4]) for name in names(source)] for source in read(sources))
    assert held == list(range(held[0], held[0] + 8)) and len(trained) >= 28
    assert min(abs(one - other) for one in trained for other in held) > 1
    test, train = (load_source(role, sources[key], Findings()) for role, key in (("test", "val"), ("train", "train")))
    assert unseen_images([test], [train], Findings())[1:] == ([], False)


def test_of_several_clips_a_whole_one_is_held_out(tmp_path):
    write_yolo(tmp_path, {f"v{seed}_{at}.png": frame for seed in range(4) for at, frame in enumerate(clip(seed, 10))})
    trained, held = read(split(tmp_path))
    assert (len(names(trained)), len({name[:2] for name in names(held)}), len(names(held))) == (30, 1, 10)


def test_a_class_that_is_in_one_clip_alone_is_still_validated(tmp_path):
    frames = {f"v{seed}_{at}.png": frame for seed in range(2) for at, frame in enumerate(clip(seed, 20))}
    write_yolo(tmp_path, frames, lambda name: name[1] + YOLO[1:])
    assert [source.annotations.box_counts.all() for source in read(split(tmp_path))] == [True, True]


def test_the_versions_of_a_photo_stay_together(tmp_path):
    images = {}
    for seed, name in enumerate("abcdefghij"):
        images |= {f"{name}_jpg.rf.{angle:032}.jpg": photo(seed).rotate(angle) for angle in (0, 40)}
        images[f"{name}_flipped.png"] = ImageOps.mirror(photo(seed))
    trained, held = ({name[0] for name in names(source)} for source in read(split(write_yolo(tmp_path, images))))
    assert (len(trained), len(held), len(trained | held)) == (8, 2, 10)


def test_copies_of_one_image_give_no_validation_set(tmp_path):
    assert list(split(write_yolo(tmp_path, {f"{name}.png": photo(0) for name in "abcdef"}))) == ["train"]


@pytest.fixture
def ten(tmp_path):
    return write_yolo(tmp_path, {f"{seed}.png": photo(seed) for seed in range(10)})


def test_bad_labels_are_still_reported_and_count_once_they_are_fixed(ten):
    write_tree(ten, {f"labels/{seed}.txt": "7" + YOLO[1:] for seed in range(4)})
    sources, findings = split(ten), Findings()
    read(sources, findings)
    assert "4 labels cannot be read" in found(findings, "error")["bad_label"]
    write_tree(ten, {f"labels/{seed}.txt": YOLO * 2 for seed in range(4)})
    assert sum(len(source.annotations.boxes) for source in read(sources)) == 14


def test_later_images_are_trained_on_and_validation_stays_the_same(ten):
    sources = split(ten)
    trained, held = map(names, read(sources))
    write_yolo(ten, {"new.png": photo(10)})
    assert list(map(names, read(sources))) == [[*trained, "new.png"], held]
