"""NVIDIA's digests of its COCO checkpoints' key sets: tao-automl at 3fde570, `serializer_qualification.v1.json`."""

import hashlib

import pytest
import torch

from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import file_contents
from dino_extend.core.classes import read_class_names
from dino_extend.models.dino.detector import Dino
from dino_extend.spec import ModelSpec


@pytest.mark.parametrize(
    ("backbone", "count", "digest"),
    [
        ("fan_small", 782, "44af92bed643d0634c61508dfb1b8f3302c530f62366ac135dc96558761d6f18"),
        ("fan_large", 1172, "05a735ba15212e6a9273196921a7710e193091889f5555fcb2821c5d9ae22111"),
        ("resnet_50", 626, "763f5554b996953e4f98e4486c723f6a155ff59391eec3e2a3a8298455e37081"),
    ],
)
def test_we_write_the_keys_of_nvidias_published_checkpoints(backbone, count, digest):
    names = tuple(read_class_names("coco"))
    architecture = architecture_from_spec(ModelSpec(backbone=backbone, num_queries=900), len(names))
    with torch.device("meta"):
        detector = Dino(architecture, names)
    weights = dict.fromkeys(detector.state_dict(), torch.zeros(1))
    keys = sorted(file_contents(checkpoint_of(detector, None, Metadata(classes=names), weights))["state_dict"])
    stream = b"".join(len(key).to_bytes(8, "big") + key.encode() for key in keys)
    assert (len(keys), hashlib.sha256(stream).hexdigest()) == (count, digest)
