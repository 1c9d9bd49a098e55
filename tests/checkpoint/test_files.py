import argparse
import collections
import os
import pathlib
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file

from dino_extend import DinoExtendError
from dino_extend.checkpoint import files
from dino_extend.checkpoint.files import read_file
from tests.checkpoint.samples import save, tao_file

WAYS_TO_SAVE = [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]


@pytest.mark.parametrize("options", WAYS_TO_SAVE)
def test_foreign_objects_become_plain_values(tmp_path, options):
    weight = torch.arange(4.0).half()
    contents = {
        "model": collections.OrderedDict(a=weight, b=weight.detach(), c=torch.nn.Parameter(torch.ones(1))),
        "args": argparse.Namespace(lr=np.float64(0.5), out=pathlib.PurePosixPath("/runs/a"), n=np.int64(3)),
        "windows": pathlib.PureWindowsPath("C:/runs"),
        "arrays": [np.asfortranarray([[1, 2], [3, 4]]), np.array(["cat", "dog"]), np.array([True])],
        "config": OmegaConf.create({"dataset": {"num_classes": 4, "scales": [1, 2]}}),
        "counts": collections.defaultdict(list, cat=[1]),
    }
    read = read_file(save(tmp_path / "a.pth", contents, **options))
    weights = read.pop("model")
    assert torch.equal(weights["a"], weight)
    assert weights["a"].data_ptr() == weights["b"].data_ptr()
    assert read == {
        "args": {"lr": 0.5, "out": "/runs/a", "n": 3},
        "windows": "C:\\runs",
        "arrays": [[[1, 2], [3, 4]], ["cat", "dog"], [True]],
        "config": {"dataset": {"num_classes": 4, "scales": [1, 2]}},
        "counts": {"cat": [1]},
    }


def test_objects_of_a_package_that_is_not_installed(tmp_path, monkeypatch):
    package = types.ModuleType("absent_trainer")
    package.Buffer = type("Buffer", (), {"__module__": package.__name__})
    package.Config = type("Config", (dict,), {"__module__": package.__name__})
    package.History = type("History", (list,), {"__module__": package.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, package.__name__, package)
        path = save(tmp_path / "a.pth", [package.Buffer(), package.Config(a=1), package.History([1, 2])])
    assert read_file(path) == [None, {"a": 1}, [1, 2]]


@pytest.mark.parametrize("options", WAYS_TO_SAVE)
def test_code_in_the_file_is_not_run(tmp_path, options):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert read_file(save(tmp_path / "a.pth", {"x": MakesAFolder()}, **options)) == {"x": None}
    assert not (tmp_path / "made").exists()


def test_safetensors(tmp_path):
    save_file({"a": torch.ones(2)}, tmp_path / "a.safetensors")
    assert read_file(tmp_path / "a.safetensors")["a"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.pth", b"", "is empty"),
        ("a.pth", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.pth", b"\n<!DOCTYPE html><html>Sign in", "web page"),
        ("a.tlt", bytes(range(9, 99)), "encrypted"),
        ("a.tlt", b"\x80 starts like a pickle by chance", "encrypted"),
        ("a.onnx", b"anything", "ONNX"),
        ("a.pth", b"\x08\x08\x12\x07pytorch", "ONNX"),
        ("a.engine", b"ftrt", "TensorRT"),
        ("train.yaml", b"train:\n  num_epochs: 1\n", "not a PyTorch checkpoint"),
    ],
)
def test_other_files_get_one_sentence(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DinoExtendError, match=f"{name}.*{message}") as refusal:
        read_file(tmp_path / name)
    assert ". " not in str(refusal.value)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("options", WAYS_TO_SAVE)
def test_truncated_download(tmp_path, share, options):
    data = save(path := tmp_path / "a.pth", {"a": torch.ones(1000)}, **options).read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(DinoExtendError, match="truncated"):
        read_file(path)


def test_encrypted_state_dict(tmp_path):
    with pytest.raises(DinoExtendError, match="encrypted"):
        read_file(save(tmp_path / "a.pth", {"state_dict": b"secret", "state_dict_encrypted": True}))


@pytest.mark.parametrize(("member", "message"), [("model/a.pth", "unpack it"), ("model/constants.pkl", "TorchScript")])
def test_other_archives(tmp_path, member, message):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member, "")
    with pytest.raises(DinoExtendError, match=message):
        read_file(tmp_path / "a.zip")


def test_missing_and_oversized(tmp_path, monkeypatch):
    with pytest.raises(DinoExtendError, match="does not exist"):
        read_file(tmp_path / "a.pth")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(DinoExtendError, match="over the limit"):
        read_file(tao_file(tmp_path / "a.pth"))


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_lack_of_memory_is_not_taken_for_damage(tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(torch, "load", lambda *_, **__: allocate(2**58))  # refused at once: no address space has room
    with pytest.raises(DinoExtendError, match=r"out of memory while reading .*a\.pth"):
        read_file(tao_file(tmp_path / "a.pth"))
