import errno
import io
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from dino_extend import DinoExtendError
from dino_extend.checkpoint import files
from dino_extend.checkpoint.files import save_contents
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import (
    file_contents,
    find_remaps,
    new_checkpoint,
    open_checkpoint,
    save_checkpoint,
)
from dino_extend.checkpoint.surgery import add_classes
from dino_extend.core.files import atomic_write
from dino_extend.core.preprocessing import Preprocessing
from tests.checkpoint.samples import dino_weights, linear, save, tao_file

NAMES = ("BG", "Person", "Face", "Bag")


@pytest.mark.parametrize("prefix", ["model.model.", "model.", "module.", "module.model.", ""])
@pytest.mark.parametrize("bare", [True, False])
def test_containers_keep_their_keys(tmp_path, prefix, bare):
    weights = dino_weights(prefix=prefix) | {"criterion.empty_weight": torch.ones(5)}
    checkpoint = open_checkpoint(save(tmp_path / "a.pth", weights if bare else {"state_dict": weights}))
    assert (checkpoint.layout.name, checkpoint.prefix, checkpoint.num_classes) == ("tao", prefix, 4)
    save_checkpoint(checkpoint, tmp_path / "b.pth")
    written = torch.load(tmp_path / "b.pth", weights_only=True)
    assert list(written["state_dict"]) == list(weights)
    torch.testing.assert_close(written["state_dict"], weights, rtol=0, atol=0)
    assert "pytorch-lightning_version" in written
    assert ("tao_model" in written) == (prefix == "model.model.")


def test_metadata_survives_a_round_trip(tmp_path):
    preprocessing = Preprocessing(short_side=240, stretch_to=(960, 544))
    metadata = Metadata(
        ("BG", None, "Face", "Bag"), (3,), preprocessing, "abc", {"a": 1, "b": 0.5, "c": [1]}, origin="x.pth"
    )
    save_checkpoint(new_checkpoint(dino_weights(), metadata), tmp_path / "a.pth")
    assert open_checkpoint(tmp_path / "a.pth").metadata == metadata
    assert torch.load(tmp_path / "a.pth", weights_only=True)["dino_extend"]["format_version"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 5, "classes": {}}, "version 5.*upgrade"),
        ({"classes": 4}, "damaged.*classes"),
        ({"untrained_rows": [1]}, "damaged.*last rows"),
        ({"branches": [[9]]}, "damaged.*an add-on names a class id"),
    ],
)
def test_unusable_metadata(tmp_path, change, message):
    path = tao_file(tmp_path / "a.pth", dino_extend=Metadata(NAMES).to_stored() | change)
    with pytest.raises(DinoExtendError, match=message):
        open_checkpoint(path)


@pytest.mark.parametrize(
    "extras",
    [{"dino_extend": Metadata(NAMES[:3]).to_stored()}, {"hyper_parameters": {"dataset": {"num_classes": 3}}}],
)
def test_tensors_win_over_a_stored_count(tmp_path, capsys, extras):
    assert open_checkpoint(tao_file(tmp_path / "a.pth", **extras)).metadata.classes == (None,) * 4
    assert "states 3 classes" in capsys.readouterr().err


def test_where_names_come_from(tmp_path):
    bare, named = tao_file(tmp_path / "a.pth"), tao_file(tmp_path / "b.pth", dino_extend=Metadata(NAMES).to_stored())
    assert open_checkpoint(bare).metadata.classes == (None,) * 4
    save_checkpoint(add_classes(open_checkpoint(bare), ["Bat"]), tmp_path / "c.pth")
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    assert open_checkpoint(bare).metadata.classes == tuple("abcd")
    assert open_checkpoint(tmp_path / "c.pth").metadata.classes == (*"abcd", "Bat")
    assert open_checkpoint(named).metadata.classes == NAMES
    assert open_checkpoint(named, "w,x,y,z").metadata.classes == tuple("wxyz")
    (tmp_path / "labels.txt").write_text("a\nb\n")
    with pytest.raises(DinoExtendError, match=r"labels\.txt has 2 names.*4 class rows"):
        open_checkpoint(bare)


def test_training_state_is_not_written_back(tmp_path):
    stale = ("optimizer_states", "lr_schedulers", "loops", "callbacks", "epoch", "global_step", "MixedPrecision")
    checkpoint = open_checkpoint(tao_file(tmp_path / "a.pth", note="kept", **dict.fromkeys(stale, 1)))
    assert set(file_contents(checkpoint)) == {
        "state_dict",
        "note",
        "dino_extend",
        "pytorch-lightning_version",
        "tao_model",
    }


def test_fingerprint_follows_the_weights_alone(tmp_path):
    checkpoint = open_checkpoint(tao_file(tmp_path / "a.pth"))
    assert checkpoint.fingerprint == open_checkpoint(save(tmp_path / "b.pth", dino_weights()), NAMES).fingerprint
    assert checkpoint.fingerprint != replace(checkpoint, tensors=dino_weights(seed=1)).fingerprint


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (linear("layer1.0.conv1", 4) | linear("fc", 4), "backbone.*pretrained_backbone_path"),
        ({"model": dino_weights() | {"transformer.level_embeds": torch.ones(1)}}, "detrex"),
        (linear("model.enc_score_head", 4), "RT-DETR"),
        ({"model": linear("transformer.enc_out_class_embed.0", 4)}, "RF-DETR"),
        (linear("model.class_embed.0", 4), "lacks DINO's"),
        (linear("class_labels_classifier", 4), "whole folder"),
        (dino_weights() | linear("transformer.enc_out_class_embed", 5), "inconsistent"),
        (dino_weights(0), "0 class rows"),
        (dino_weights(100_001), "limit"),
        (torch.nn.Linear(1, 1), "state_dict"),
        ({"epoch": 1}, "no weights"),
    ],
)
def test_other_models_get_one_sentence(tmp_path, contents, message):
    with pytest.raises(DinoExtendError, match=rf"a\.pth.*{message}"):
        open_checkpoint(save(tmp_path / "a.pth", contents))


@pytest.mark.parametrize("room", [0, 1000, 100_000])
def test_full_disk_keeps_the_previous_file(tmp_path, monkeypatch, room):
    class FullDisk(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    @contextmanager
    def onto_full_disk(path):
        with atomic_write(path):
            yield FullDisk()

    before = (path := tao_file(tmp_path / "a.pth")).read_bytes()
    monkeypatch.setattr(files, "atomic_write", onto_full_disk)
    with pytest.raises(DinoExtendError, match="No space left"):
        save_contents({"a": torch.ones(100_000)}, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_find_remaps(tmp_path):
    source = open_checkpoint(tao_file(tmp_path / "source.pth"))
    once = add_classes(source, ["Bat"])
    save_checkpoint(once, tmp_path / "once.pth")
    save_checkpoint(add_classes(once, ["Ball"]), tmp_path / "twice.pth")
    save_checkpoint(replace(once, metadata=replace(once.metadata, untrained_rows=())), tmp_path / "trained.pth")
    other = new_checkpoint(dino_weights(seed=1), source.metadata)
    save_checkpoint(add_classes(other, ["Bat"]), tmp_path / "other.pth")
    (tmp_path / "broken.pth").write_bytes(b"PK\x03\x04")
    assert [found.path.name for found in find_remaps(source)] == ["once.pth", "twice.pth"]
    assert [found.path.name for found in find_remaps(open_checkpoint(tmp_path / "once.pth"))] == ["twice.pth"]
    assert find_remaps(open_checkpoint(tmp_path / "trained.pth")) == []
