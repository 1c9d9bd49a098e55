import pytest

from benchmarks.classes import kinds, merge
from dino_extend.toy import DETECTOR
from dino_extend.toy.scenes import write_scenes


def test_merge_scores_both_models(tmp_path):
    source = write_scenes(tmp_path / "scenes", 4, seed=0, labelled=["circle", "square"])
    rows = merge(DETECTOR, source, ["circle", "square"], None, tmp_path).splitlines()[2:]
    assert [row.split()[-5] for row in rows] == ["merged", "merged"] and float(rows[0].split()[-4]) > 80


@pytest.mark.slow
def test_kinds_counts_the_same_objects_in_both_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.classes.VAL_SCENES", 20)
    undeclared, declared = (row.split() for row in kinds(8, 1, tmp_path).splitlines()[2:])
    assert undeclared[1:3] == declared[1:3] and int(declared[3]) == int(declared[1]) > 0
