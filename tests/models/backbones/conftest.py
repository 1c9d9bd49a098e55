import importlib.util
import shutil

import pytest

from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.models.backbones.keras import import_keras
from dino_extend.models.dino.detector import Dino
from dino_extend.spec import ModelSpec
from tests.models.backbones import samples

SMALL = {"hidden_dim": 32, "dim_feedforward": 32, "enc_layers": 1, "dec_layers": 1, "num_queries": 10}


@pytest.fixture(scope="session")
def keras():
    if importlib.util.find_spec("keras") is None:  # importorskip would load it with the wrong back end
        pytest.skip("needs keras")
    return import_keras()


@pytest.fixture
def mine(tmp_path):
    return shutil.copy(samples.__file__, tmp_path / "mine.py")


@pytest.fixture(scope="session")
def detector_with():
    def build(backbone, **keys):
        architecture = architecture_from_spec(ModelSpec(backbone=backbone, **SMALL, **keys), 2)
        return Dino(architecture, ["BG", "Cat"]).eval()

    return build
