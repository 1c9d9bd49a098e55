from dataclasses import replace

import pytest
import torch

from dino_extend import DinoExtendError, inspect, remap
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.preprocessing import Preprocessing
from tests.checkpoint.samples import dino_weights, mmdetection_weights, save, tao_file
from tests.tao_cases import tiny_checkpoint


@pytest.fixture
def source(tmp_path):
    return tao_file(tmp_path / "ckpt.pth", optimizer_states=[{}])


@pytest.mark.parametrize("init_from", [None, "Person"])
def test_old_logits_and_boxes_are_unchanged(tmp_path, init_from):
    source = tiny_checkpoint(tmp_path / "ckpt.pth", ["BG", "Person", "Face"])
    result = remap(source, ["Bat", "Ball"], init_from=init_from)
    images = torch.randn(2, 3, 96, 128)
    with torch.no_grad():
        before, after = (build_detector(open_checkpoint(path))(images) for path in (source, result.output))
    torch.testing.assert_close(after.pred_logits[..., :3], before.pred_logits, rtol=0, atol=1e-5)
    torch.testing.assert_close(after.pred_boxes, before.pred_boxes, rtol=0, atol=1e-5)
    assert (after.pred_logits[..., 3:].amax(-1) < before.pred_logits.amax(-1) - 4).all()
    assert str(result).splitlines()[-1].startswith("Next: dino-extend train -e train.yaml")


def test_the_bare_command(source):
    before = source.read_bytes()
    result = remap(str(source), "Baseball bat")
    assert result.output == source.with_name("ckpt_add_baseball_bat.pth")
    assert source.read_bytes() == before
    metadata = open_checkpoint(result.output).metadata
    assert metadata.classes == result.classes == (None, None, None, None, "Baseball bat")
    assert (metadata.untrained_rows, metadata.preprocessing) == ((4,), Preprocessing())
    assert metadata.source_fingerprint == inspect(source).fingerprint
    for fact in ("4 -> 5", "Baseball bat", "label_enc.weight", "optimizer_states", "4 classes have no name"):
        assert fact in str(result)


def test_all_edits_at_once(source, capsys):
    swap = {"Person": "Bag", "Bag": "Person"}
    result = remap(source, ["Face"], classes="peoplenet", drop_class=["face"], rename_class=swap)
    assert result.classes == ("BG", "Bag", "Person", "Face")
    assert "which queries are picked" in capsys.readouterr().err
    for fact in ("renamed from Person", "dropped from id 2", "added, untrained"):
        assert fact in str(result)


def test_names_alone_can_be_stored(source):
    stored = inspect(remap(source, classes="peoplenet").output)
    assert (stored.classes, stored.fingerprint) == (("BG", "Person", "Face", "Bag"), inspect(source).fingerprint)


@pytest.mark.parametrize(("size", "text"), [("256,448", "short side 256, long side at most 448"), (800, "side 800")])
def test_a_size_can_be_stored_and_outlives_further_remaps(source, size, text):
    sized = remap(source, input_size=size)
    assert text in str(sized) and inspect(sized.output).fingerprint == inspect(source).fingerprint
    assert text in str(inspect(remap(sized.output, "Bat").output))


@pytest.mark.parametrize("edit", [{"add_class": "Bat"}, {"classes": "peoplenet"}, {"drop_class": "2"}])
def test_taos_default_does_not_pass_for_a_stored_size(source, edit):
    result = remap(source, **edit)
    assert inspect(result.output).preprocessing is None and "--input-size" in str(result)


def test_another_size_never_replaces_a_file_silently(source):
    remap(source, "Bat", input_size=256)
    with pytest.raises(DinoExtendError, match=r"ckpt_add_bat_at_256\.pth already exists and differs"):
        remap(source, "Bat", input_size="256,448")


def test_a_remap_of_a_remap(source):
    second = inspect(remap(remap(source, "Bat").output, "Ball").output)
    assert (second.untrained_rows, second.source_fingerprint) == ((4, 5), inspect(source).fingerprint)


def test_a_different_file_is_never_replaced_silently(source, capsys):
    output = remap(source, "Bat").output
    assert remap(source, "Bat").output == output
    before = output.read_bytes()
    with pytest.raises(DinoExtendError, match="already exists and differs"):
        remap(source, "Bat", init_from="1")
    assert (output.read_bytes(), capsys.readouterr().err) == (before, "")
    remap(source, "Bat", init_from="1", output=output)
    assert "Replacing" in capsys.readouterr().err
    assert output.read_bytes() != before


def test_inputs_are_never_overwritten(source):
    (link := source.with_name("link.pth")).symlink_to(source)
    (names := source.with_name("names.txt")).write_text("a\nb\nc\nd")
    for output in (source, link, names):
        with pytest.raises(DinoExtendError, match=r"never overwritten|not a \.txt file"):
            remap(source, "Bat", classes=str(names), output=output)


@pytest.mark.parametrize("name", ["../up/Ball", "野球" * 200, "$(x) [red]"])
def test_any_name_gives_a_file_beside_the_input(source, name):
    result = remap(source, name)
    assert result.output.parent == source.parent
    assert inspect(result.output).classes[-1] == name


def test_output_may_be_a_folder(source, tmp_path):
    assert remap(source, "Bat", output=f"{tmp_path}/new/").output == tmp_path / "new" / "ckpt_add_bat.pth"


def test_a_backbone_that_does_not_train_here(tmp_path):
    weights = dino_weights(prefix="model.model.") | {"model.model.backbone.0.body.levels.0.weight": torch.ones(4)}
    assert "In TAO, set dataset.num_classes to 5" in str(remap(save(tmp_path / "gc_vit.pth", weights), "Bat"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to change"),
        ({"input_size": 0}, "input size 0"),
        ({"init_from": "1"}, "needs --add-class"),
        ({"drop_class": "Face"}, "--classes"),
        ({"add_class": "Bag", "classes": "peoplenet"}, "already has 'Bag'"),
        ({"keep_class": "1", "drop_class": "2"}, "cannot go with --drop-class"),
        ({"fresh_classes": "a,b", "add_class": "c"}, "cannot go with --add-class"),
        ({"merge_class": {"a": "1,2", "b": "2,3"}}, "'class_2' is in two merges"),
        ({"merge_class": {"a": "1,2"}, "drop_class": "2"}, "both merged and dropped"),
        ({"merge_class": {"Bag": "Person,Face"}, "classes": "peoplenet"}, "class ids 1 and 2"),
        ({"add_class": [""]}, "empty class name"),
        ({"add_class": "Bat", "classes": "a,b"}, "2 names.*4 class rows"),
    ],
)
def test_refusals_write_nothing(source, options, message):
    with pytest.raises(DinoExtendError, match=message):
        remap(source, **options)
    assert list(source.parent.iterdir()) == [source]


def test_keeping_classes_drops_the_rest_but_taos_background(source, tmp_path):
    kept = remap(source, keep_class=["Bag", "person"], classes="peoplenet")
    assert (kept.classes, kept.output.name) == (("BG", "Person", "Bag"), "ckpt_keep_bag_person.pth")
    assert inspect(kept.output).fingerprint == inspect(remap(source, drop_class="2").output).fingerprint
    assert remap(source, keep_class="3").classes == (None, None)
    other = save(tmp_path / "mm.pth", {"state_dict": mmdetection_weights()})
    assert remap(other, keep_class="c", classes="a,b,c").classes == ("c",)


def test_a_merged_class_scores_the_objects_of_each_part(source, capsys):
    result = remap(source, classes="peoplenet", merge_class={"Thing": ["Bag", "Person"]}, keep_class="thing")
    assert result.classes == ("BG", "Thing") and "merged from Person, Bag" in str(result)
    assert "approximate" in capsys.readouterr().err
    old, new = (open_checkpoint(path).tensors for path in (source, result.output))
    for head in ("class_embed.0", "transformer.enc_out_class_embed"):
        wanted = torch.tensor([[2.0, -4.6], [-4.6, 1.0], [-4.6, -4.6]])  # of the parts: one each, and neither
        features = (wanted - old[f"{head}.bias"][[1, 3]]) @ old[f"{head}.weight"][[1, 3]].pinverse().T
        logits = features @ new[f"{head}.weight"][1] + new[f"{head}.bias"][1]
        torch.testing.assert_close(logits, wanted.amax(1), rtol=0, atol=0.02)


def test_thresholds_follow_their_classes(source):
    opened, thresholds = open_checkpoint(source, "peoplenet"), {"Person": 0.1, "Face": 0.2, "Bag": 0.3}
    save_checkpoint(replace(opened, metadata=replace(opened.metadata, thresholds=thresholds)), source)
    for edit, expected in [
        ({"drop_class": "Face", "rename_class": {"Person": "Bag", "Bag": "Face"}}, {"Bag": 0.1, "Face": 0.3}),
        ({"drop_class": "Face", "add_class": "Face"}, {"Person": 0.1, "Bag": 0.3}),
        ({"merge_class": {"Person": "Person,Face"}}, {"Bag": 0.3}),
        ({"classes": "BG,a,b,c"}, {"a": 0.1, "b": 0.2, "c": 0.3}),
        ({"fresh_classes": "Bag,Bat"}, {"Bag": 0.3}),
    ]:
        assert open_checkpoint(remap(source, **edit).output).metadata.thresholds == expected


def test_fresh_classes_without_any_old_one_leave_a_silent_background(tmp_path):
    source = save(tmp_path / "mm.pth", {"state_dict": mmdetection_weights()})
    assert remap(source, fresh_classes="x,b", classes="a,b,c").classes == ("b", "x")
    fresh = inspect(remap(source, fresh_classes="x,y", classes="a,b,c").output)
    assert (fresh.classes, fresh.untrained_rows) == (("BG", "x", "y"), (1, 2))


def test_output_stays_short_with_many_classes(tmp_path):
    names = [f"product {number}" for number in range(1200)]
    result = remap(tao_file(tmp_path / "a.pth", 1200), "Bat", classes=names, merge_class={"few": names[1:99]})
    shown = inspect(result.output)
    for text in (str(result), str(shown)):
        assert "Bat" in text and len(text.splitlines()) < 45 and len(text) < 5000
    assert "merged from" in str(result)
    assert shown.full_text().count("product ") == len(names) - 98


@pytest.mark.parametrize(
    ("edits", "classes"),
    [
        ({"rename_class": ["Person=Human", "Face = Head"]}, ("BG", "Human", "Head")),
        ({"rename_class": "Person=Human"}, ("BG", "Human", "Face")),
        ({"merge_class": ["Person, Face=Human"]}, ("BG", "Human")),
        ({"merge_class": "Person,Face=Human"}, ("BG", "Human")),
    ],
)
def test_python_takes_the_command_lines_form(tmp_path, edits, classes):
    assert remap(tiny_checkpoint(tmp_path / "ckpt.pth", ["BG", "Person", "Face"]), **edits).classes == classes


@pytest.mark.parametrize("edits", [{"rename_class": ["Person"]}, {"merge_class": [("a", "b")]}, {"rename_class": 3}])
def test_another_form_is_refused(source, edits):
    with pytest.raises(DinoExtendError, match="is not of the form"):
        remap(source, **edits)
