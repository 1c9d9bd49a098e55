from pathlib import Path

from benchmarks.predict import mosaic, overhead
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.toy import DETECTOR, INPUT_SIDE, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.tao_cases import tiny_architecture

SIZE = Preprocessing().with_size(INPUT_SIDE)


def test_the_overhead_has_a_row_for_each_size_of_array():
    rows = overhead(tiny_architecture(), SIZE, 1, "cpu", half=False).splitlines()[2:]
    assert [row.split()[2] for row in rows] == ["60", "1080"]
    assert all(row.endswith("%") for row in rows)


def test_tiles_beat_the_mosaic_shrunk_whole(tmp_path):
    images, annotations = map(Path, write_scenes(tmp_path, 5, seed=3, labelled=OLD_CLASSES).values())
    title, _, _, *rows = mosaic(DETECTOR, images, annotations, SIZE, 2).splitlines()
    _, whole, tiled, _ = (float(row.split()[-2]) for row in rows)
    assert title == "4 images in mosaics of 2 x 2"
    assert tiled > whole + 20
