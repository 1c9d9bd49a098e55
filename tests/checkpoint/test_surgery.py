from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import layer_norm, linear

from dino_extend import DinoExtendError
from dino_extend.checkpoint.metadata import ADD_ON_PREFIX, Metadata
from dino_extend.checkpoint.store import new_checkpoint, open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import (
    add_classes,
    add_ons_of,
    drop_rows,
    merge_rows,
    rename_class,
    with_add_ons,
    with_names,
    with_only_classes,
    with_replaced_labels,
)
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.add_ons.config import AddOnConfig, DenseConfig
from tests.checkpoint import samples

NAMES = ("BG", "Person", "Face", "Bag")
ENCODER_HEAD = "transformer.enc_out_class_embed"


def sample(names=NAMES, **options):
    return new_checkpoint(samples.dino_weights(len(names), **options), Metadata(tuple(names)))


def has_class_rows(key):
    return "class_embed" in key or "label_enc" in key


@given(st.integers(1, 5), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]), st.data())
def test_any_sequence_of_edits_leaves_surviving_rows_intact(count, dtype, data):
    original = checkpoint = sample([f"old {row}" for row in range(count)], dtype=dtype)
    untouched = {key: tensor.clone() for key, tensor in original.tensors.items()}
    rows = {
        name: {k: t[row] for k, t in untouched.items() if has_class_rows(k)}
        for row, name in enumerate(original.metadata.classes)
    }
    names, added = list(rows), 0
    for step, edit in enumerate(data.draw(st.lists(st.sampled_from(["add", "drop", "rename"]), max_size=10))):
        row, new = data.draw(st.integers(0, len(names) - 1)), f"new {step}"
        is_added = row >= len(names) - added
        if edit == "add":
            checkpoint = add_classes(checkpoint, [new], data.draw(st.sampled_from([None, names[row]])))
            rows[new] = {key: checkpoint.tensors[key][len(names)].clone() for key in rows[names[0]]}
            names, added = [*names, new], added + 1
        elif edit == "rename":
            checkpoint = rename_class(checkpoint, names[row].upper(), new)
            rows[new], names[row] = rows[names[row]], new
        elif is_added or len(names) - added > 1:
            checkpoint, added = drop_rows(checkpoint, [row]), added - is_added
            del names[row]

    assert checkpoint.metadata.classes == tuple(names)
    assert checkpoint.metadata.untrained_rows == tuple(range(len(names) - added, len(names)))
    assert list(checkpoint.tensors) == list(untouched)
    for key, before in untouched.items():
        expected = (
            torch.cat([torch.stack([rows[name][key] for name in names]), before[count:]])
            if has_class_rows(key)
            else before
        )
        torch.testing.assert_close(checkpoint.tensors[key], expected, rtol=0, atol=0)
    torch.testing.assert_close(original.tensors, untouched, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("names", "init_from"), [(NAMES, None), (NAMES, "Face"), (["Car"], None), (["BG"], None)])
def test_a_new_row_never_holds_the_highest_encoder_logit(dtype, names, init_from):
    checkpoint = sample(names, dtype=dtype)
    checkpoint.tensors[f"{ENCODER_HEAD}.weight"] = torch.randn(len(names), 256).to(dtype)
    grown = add_classes(checkpoint, ["Bat"], init_from).tensors
    tokens = layer_norm(torch.randn(2000, 256), [256])
    logits = linear(tokens, grown[f"{ENCODER_HEAD}.weight"].float(), grown[f"{ENCODER_HEAD}.bias"].float())
    assert (logits[:, -1] < logits[:, :-1].amax(1) - 0.5).all()


def test_a_new_row_starts_from_the_real_classes_or_the_one_named():
    checkpoint = sample()
    for key in ("class_embed.0.weight", f"{ENCODER_HEAD}.weight", "label_enc.weight"):
        old = checkpoint.tensors[key]
        torch.testing.assert_close(add_classes(checkpoint, ["Bat"]).tensors[key][4], old[1:4].mean(0))
        torch.testing.assert_close(
            add_classes(add_classes(checkpoint, ["a"], "Bag"), ["b"]).tensors[key][5], old[1:4].mean(0)
        )
        assert torch.equal(add_classes(checkpoint, ["Bat"], "face").tensors[key][4], old[2])
    bias = add_classes(checkpoint, ["Bat"], "Face").tensors["class_embed.0.bias"]
    assert (bias[4] - bias[2]).exp() == pytest.approx(0.01, rel=1e-4)


def test_tied_tensors_stay_tied(tmp_path):
    save_checkpoint(add_classes(open_checkpoint(samples.tao_file(tmp_path / "a.pth")), ["Bat"]), tmp_path / "b.pth")
    tensors = open_checkpoint(tmp_path / "b.pth").tensors
    heads = [key for key in tensors if "class_embed" in key and key.endswith("weight")]
    assert (len(heads), len({tensors[key].data_ptr() for key in heads})) == (4, 2)


def test_the_source_is_the_last_trained_model():
    source = sample()
    twice = add_classes(add_classes(source, ["Bat"]), ["Ball"])
    assert twice.metadata.untrained_rows == (4, 5)
    assert twice.metadata.source_fingerprint == source.fingerprint == drop_rows(twice, [4, 5]).fingerprint
    trained = replace(twice, metadata=replace(twice.metadata, untrained_rows=()))
    assert add_classes(trained, ["Glove"]).metadata.source_fingerprint == trained.fingerprint


def with_heads(checkpoint, *class_ids):
    """With an add-on for each tuple of class ids. Surgery never looks into their tensors."""
    configs = (AddOnConfig(f"a{ids[0]}", DenseConfig(), ids, Preprocessing()) for ids in class_ids)
    return with_add_ons(checkpoint, [(one, samples.linear("class_head", len(one.class_ids))) for one in configs])


def test_dropping_rows_mutes_an_add_ons_outputs_and_removes_one_that_has_none_left():
    checkpoint = with_heads(sample([*NAMES, "Bat", "Ball", "Glove"]), (4,), (5, 6))
    dropped = drop_rows(checkpoint, [1, 4, 5])
    ((config, tensors),) = add_ons_of(dropped)
    assert config.class_ids == (None, 3) and dropped.metadata.classes[3] == "Glove"
    torch.testing.assert_close(tensors, add_ons_of(checkpoint)[1][1], rtol=0, atol=0)
    assert sum(key.startswith(ADD_ON_PREFIX) for key in dropped.tensors) == len(tensors)
    new_row = add_classes(checkpoint, ["Cap"]).tensors[f"{ENCODER_HEAD}.weight"]
    torch.testing.assert_close(new_row[7], new_row[1:4].mean(0))  # from the rows that pick the main queries


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: add_classes(c, [" person "]), "already has 'Person' as row 1"),
        (lambda c: add_classes(c, ["Bat", "bat"]), "class ids 4 and 5"),
        (lambda c: add_classes(c, [" "]), "empty class name"),
        (lambda c: add_classes(c, ["a\nb"]), "control character"),
        (lambda c: add_classes(c, ["Bat"], "Bags"), "Did you mean 'Bag'"),
        (lambda c: rename_class(c, "Face", "bag"), "class ids 2 and 3"),
        (lambda c: rename_class(c, "Face", ""), "empty class name"),
        (lambda c: drop_rows(c, range(4)), "every class"),
        (lambda c: drop_rows(c, [4]), "no row 4"),
        (lambda c: merge_rows(c, [1, 1]), "two or more different"),
        (lambda c: merge_rows(c, [0, 1]), "the background"),
        (lambda c: merge_rows(add_classes(c, ["Bat"]), [1, 4]), "untrained"),
        (lambda c: with_only_classes(c, ["BG"]), "no classes to fine-tune"),
        (lambda c: with_names(c, ["a"]), "has 4 class rows"),
    ],
)
def test_refusals(edit, message):
    with pytest.raises(DinoExtendError, match=message):
        edit(sample())


def test_classes_merge_within_an_add_on_and_not_across_query_sets():
    checkpoint = with_heads(sample([*NAMES, "Bat", "Ball", "Glove"]), (4, 5), (6,))
    merged = drop_rows(merge_rows(checkpoint, [4, 5]), [5])
    assert [config.class_ids for config in merged.metadata.add_ons] == [(4, 4), (5,)]
    for rows, names in (([3, 4], '"Bag", "Bat"'), ([5, 6], '"Ball", "Glove"')):
        with pytest.raises(DinoExtendError, match=f"{names}.*an add-on detects some of them"):
            merge_rows(checkpoint, rows)


def test_replaced_labels_follow_their_classes():
    checkpoint = with_replaced_labels(with_heads(sample([*NAMES, "Bat"]), (4,)), {"bat": ["bag", "Face"]})
    assert checkpoint.metadata.replaces == {"Bat": ("Bag", "Face")}
    renamed = rename_class(rename_class(checkpoint, "Bag", "Sack"), "Bat", "Club")
    assert renamed.metadata.replaces == {"Club": ("Sack", "Face")}
    assert drop_rows(checkpoint, [2]).metadata.replaces == {"Bat": ("Bag",)}
    for emptied in (
        drop_rows(checkpoint, [2, 3]),
        drop_rows(checkpoint, [4]),
        with_replaced_labels(checkpoint, {"Bat": []}),
    ):
        assert emptied.metadata.replaces == {}
    for replaces in ({"Bag": ["Bat"]}, {"Bat": ["Bat"]}):
        with pytest.raises(DinoExtendError, match="only an add-on's class can, and only other classes"):
            with_replaced_labels(checkpoint, replaces)


def test_fresh_classes_keep_matching_rows_and_start_the_others_from_all_the_old():
    checkpoint = add_classes(sample(), ["Stale"])
    fresh, old = with_only_classes(checkpoint, ["Bat", "bag"]), checkpoint.tensors["class_embed.0.weight"]
    assert (fresh.metadata.classes, fresh.metadata.untrained_rows) == (("BG", "Bag", "Bat"), (2,))
    torch.testing.assert_close(fresh.tensors["class_embed.0.weight"], torch.stack([old[0], old[3], old[1:4].mean(0)]))
    assert with_only_classes(sample([None] * 4), ["Bat"]).metadata.classes == ("BG", "Bat")
