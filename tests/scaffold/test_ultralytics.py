"""Where the paths in Ultralytics' data.yaml lead."""

import pytest

from dino_extend.core.findings import Findings
from dino_extend.scaffold.tree import DatasetTree
from dino_extend.scaffold.ultralytics import stated_splits
from tests.scaffold.layouts import YAML_NAMES, YOLO, label_split, write_tree


@pytest.mark.parametrize("name", ["data.yaml", "configs/data.yaml"])
@pytest.mark.parametrize("root", ["/Users/someone/project/sets/bats", r"C:\project\sets\bats", "../../old/sets/bats/"])
def test_another_machines_path_is_found_by_its_ending(tmp_path, name, root):
    files = label_split("sets/bats/train/labels", "sets/bats/train/images", YOLO, "train")
    project = write_tree(tmp_path / "project", files | {name: f"{YAML_NAMES}\npath: {root}\ntrain: train/images"})
    [part] = stated_splits(project / name, DatasetTree(project / name), Findings())["train"]
    assert part.source.spec.image_dir == project / "sets/bats/train/images" and len(part.source.annotations.boxes)
