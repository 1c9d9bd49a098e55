import shutil

import numpy as np
import pytest

from dino_extend.core.detections import Detections
from dino_extend.prepare import evidence
from tests.tao_cases import tiny_checkpoint


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    tiny_checkpoint(folder / "named.pth", ["BG", "Person", "Face", "Bag"])
    tiny_checkpoint(folder / "nameless.pth", 4)
    return folder


@pytest.fixture
def named(originals, tmp_path):
    """A checkpoint of BG, Person, Face and Bag."""
    return shutil.copy(originals / "named.pth", tmp_path / "base.pth")


@pytest.fixture
def nameless(originals, tmp_path):
    return shutil.copy(originals / "nameless.pth", tmp_path / "base.pth")


@pytest.fixture(autouse=True)
def teacher_sees(monkeypatch):
    """{file name: [(class id, corners, score)]} that stands in for the teacher. Each run adds its images to `runs`."""

    class Detected(dict):
        def __init__(self):
            self.runs = []

    detected = Detected()

    def detect(checkpoint, spec, paths, preprocessing, device):
        detected.runs.append([path.name for path in paths])
        tables = [
            np.array([[class_id, *box, score] for class_id, box, score in detected.get(path.name, [])])
            for path in paths
        ]
        tables = [table.reshape(-1, 6).astype(np.float32) for table in tables]
        return [Detections(table[:, 1:5], table[:, 5], table[:, 0].astype(np.int64)) for table in tables]

    monkeypatch.setattr(evidence, "detect_old_classes", detect)
    return detected
