import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from dino_extend.data.groups import SimilarImages, group_images
from dino_extend.toy.scenes import write_scenes
from tests.datasets import clip, photo, save_images

LARGE = (400, 320)
COPIES = {
    "resaved.bmp": lambda image: image,
    "small.jpg": lambda image: image.resize((120, 96)),
    "large.jpg": lambda image: image.resize((2000, 1600)),
    "stretched.jpg": lambda image: image.resize((416, 416)),
    "mirrored.jpg": ImageOps.mirror,
    "turned.png": lambda image: image.rotate(90, expand=True),
    "brighter.jpg": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "grey.jpg": lambda image: image.convert("L"),
}


def leaks(folder, seen, held):
    similar = SimilarImages(save_images(folder, seen | held))
    is_held, names = np.arange(len(similar.paths)) >= len(seen), [*seen, *held]
    return {names[one]: names[other] for one, other in similar.leaks(is_held, ~is_held).items()}


def board(number):
    """One scene from a fixed camera, with a small object in another place each time."""
    image, (x, y) = photo(0, LARGE), np.random.default_rng(number).integers(0, 300, 2).tolist()
    ImageDraw.Draw(image).ellipse((x, y, x + 10, y + 10), "white")
    return image


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_shares_its_originals_group(tmp_path, name):
    images = {"a.png": photo(0, LARGE), "b.png": photo(1, LARGE), name: COPIES[name](photo(0, LARGE))}
    assert group_images(save_images(tmp_path, images)).tolist() == [0, 1, 0]


def test_many_equal_files_do_not_hide_a_resized_one(tmp_path):
    images = {f"{name}.png": photo(0) for name in "abcdef"} | {f"{name}.png": photo(0, LARGE) for name in "uvwxyz"}
    assert not group_images(save_images(tmp_path, images)).any()


def test_a_roboflow_name_needs_a_likeness_to_be_a_leak(tmp_path):
    augmented = photo(0).crop((8, 4, 96, 76)).rotate(12).transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    seen = {"train/1_jpg.rf.0a1b2c3d.jpg": augmented, "train/2_jpg.rf.1a1b2c3d.jpg": photo(1)}
    held = {"valid/1_jpg.rf.ffeeddcc.jpg": photo(0), "valid/2_jpg.rf.aabbccdd.jpg": photo(2)}
    assert list(leaks(tmp_path, seen, held)) == ["valid/1_jpg.rf.ffeeddcc.jpg"]


def test_photos_from_a_fixed_camera_are_distinct_even_if_each_is_listed_twice(tmp_path):
    paths = save_images(tmp_path, {f"board_{number}.jpg": board(number) for number in range(12)})
    assert group_images(paths * 2).tolist() == list(range(12)) * 2


def test_generated_scenes_are_distinct(tmp_path):
    write_scenes(tmp_path, 200, seed=0)
    assert group_images((tmp_path / "images").iterdir()).tolist() == list(range(200))


@pytest.mark.parametrize("pattern", ["{}.png", "cam_2024-05-01_{:03}_left.png", "a_mp4-{}_jpg.rf.0123abcd.jpg"])
def test_clips_that_are_numbered_through_are_told_apart(tmp_path, pattern):
    frames = [*clip(0, 8), *clip(1, 8), photo(2)]
    paths = save_images(tmp_path, {pattern.format(5 * number): frame for number, frame in enumerate(frames)})
    assert group_images(paths).tolist() == [0] * 8 + [1] * 8 + [2]


def test_a_lone_clip_is_cut_into_stretches(tmp_path):
    paths = save_images(tmp_path, {f"{number}.png": frame for number, frame in enumerate(clip(0, 20))})
    assert group_images(paths).tolist() == np.arange(5).repeat(4).tolist()


def test_frames_that_were_dealt_out_to_the_splits_are_leaks_only_beside_a_training_frame(tmp_path):
    frames = clip(0, 30)
    held = {f"val/images/{number}.png": frames[number] for number in (7, 20, 27, 28, 29)}
    seen = {f"train/images/{number}.png": frames[number] for number in range(20) if number != 7}
    assert list(leaks(tmp_path, seen, held)) == ["val/images/7.png", "val/images/20.png"]


def test_unreadable_files_are_like_no_other(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8 and no more")
    paths = [tmp_path / "a.jpg", tmp_path / "absent.jpg", *save_images(tmp_path, {"black.png": Image.new("L", (1, 1))})]
    assert group_images(paths).tolist() == [0, 1, 2] and group_images([]).tolist() == []


def test_a_file_that_has_changed_is_read_again(tmp_path):
    for seed, groups in enumerate(([0, 0], [0, 1])):
        assert group_images(save_images(tmp_path, {"a.png": photo(0), "b.png": photo(seed)})).tolist() == groups


def test_real_chess_positions_are_distinct_but_for_those_shot_twice(shared):
    paths = sorted((shared / "data" / "chess" / "images").iterdir())
    groups = group_images(paths)
    repeated = [int(path.stem[-3:]) for path, group in zip(paths, groups, strict=True) if (groups == group).sum() > 1]
    assert {84, 265, 151, 195} <= set(repeated) <= {61, 200, 69, 84, 145, 265, 144, 181, 151, 195}
