"""Add-on files beside the demo's detector, through the commands. tests/commands/test_train_add_ons.py trains some."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dino_extend
from dino_extend import DinoExtendError, combine, inspect, load, remap
from dino_extend.checkpoint.add_on_file import FORMAT_VERSION, save_add_on
from dino_extend.checkpoint.files import ADD_ON_KEY
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import with_replaced_labels
from dino_extend.cli import main
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import same_classes, with_add_on
from tests.sizes import toy_storing
from tests.tao_cases import tiny_checkpoint
from tests.training.runs import images

IMAGES, ALL = images(), [*OLD_CLASSES, "triangle", "star", "moon"]


def write_add_on(path, *names, base=DETECTOR, replaces=None, **options):
    checkpoint = with_add_on(open_checkpoint(base), *names, noise=0.01, bias=4, **options)
    checkpoint = with_replaced_labels(checkpoint, replaces or {})
    checkpoint = replace(checkpoint, metadata=replace(checkpoint.metadata, thresholds={names[0]: 0.25}))
    save_add_on(checkpoint, checkpoint.metadata.add_ons[-1].name, path)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two colleagues' add-ons, of different kinds and sizes."""
    folder = tmp_path_factory.mktemp("add_ons")
    return [
        write_add_on(folder / "shapes.safetensors", "triangle", "star", size=48),
        write_add_on(folder / "moon.safetensors", "moon", depth="decoder"),
    ]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 3, seed=1)


@pytest.fixture
def base(tmp_path):
    return Path(shutil.copy(DETECTOR, tmp_path / "base.pth"))


def cli(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code


@torch.no_grad()
def assert_same_model(one, other):
    assert (one.classes, one.preprocessing, one.thresholds) == (other.classes, other.preprocessing, other.thresholds)
    assert all(map(torch.equal, one(IMAGES), other(IMAGES)))


def test_each_gives_the_same_detections_together_as_apart(files, scenes):
    image = Path(scenes["image_dir"], "0001.jpg")
    for order, classes in ((files, ALL), (files[::-1], [*OLD_CLASSES, "moon", "triangle", "star"])):
        together = load(DETECTOR, add_ons=order)
        assert together.classes == classes and together.thresholds["triangle"] == together.thresholds["moon"] == 0.25
        for apart in (load(DETECTOR), *(load(DETECTOR, add_ons=file) for file in files)):
            assert same_classes(apart, together, IMAGES) == apart.classes
            for name in apart.classes:
                one, other = (model.predict(image, 0, classes=name) for model in (apart, together))
                assert sorted(one.boxes.tolist()) == sorted(other.boxes.tolist()) != []


def test_combine_writes_one_file_that_needs_no_other(base, files, tmp_path, capsys):
    own = [shutil.copy(file, tmp_path) for file in files]
    assert cli("combine", base, own[0], "--add-on", own[1], "-o", tmp_path / "all.pth") == 0
    assert "the base with triangle, star, moon" in capsys.readouterr().out
    half = combine(base, own[0], output=tmp_path / "half.pth")
    assert (half.classes, half.added) == (ALL[:4], ALL[2:4])
    for file in (base, *own):
        Path(file).unlink()
    for model in (load(tmp_path / "all.pth"), load(half.weights, add_ons=files[1])):
        assert_same_model(model, load(DETECTOR, add_ons=files))


def test_combine_refuses_to_replace_its_input_or_to_do_nothing(base, files, tmp_path):
    for add_ons, output, message in [
        (files, base, "is an input"),
        (files, files[0], "is an input"),
        (files, tmp_path / "all.safetensors", r"End .* with \.pth"),
        ([], tmp_path / "all.pth", "nothing to combine"),
    ]:
        with pytest.raises(DinoExtendError, match=message):
            combine(base, add_ons, output=output)
    assert list(tmp_path.iterdir()) == [base] and base.read_bytes() == DETECTOR.read_bytes()


def test_the_base_may_have_other_classes_and_need_not_store_its_size(base, files, tmp_path):
    expected = load(DETECTOR, add_ons=files[0])
    assert_same_model(load(toy_storing(tmp_path / "sizeless.pth"), add_ons=files[0]), expected)
    edited = remap(base, ["sun", "Star"], drop_class="circle", rename_class={"square": "box"}, input_size=48).output
    model = load(edited, add_ons=files[0])
    assert model.classes == ["box", "triangle", "star", "sun"] and model.preprocessing == expected.preprocessing
    assert inspect(edited, add_ons=files[0]).untrained_rows == (3,)
    assert same_classes(model, expected, IMAGES) == ["triangle", "star"]


def test_a_wrong_base_is_named(files, tmp_path):
    toy = open_checkpoint(DETECTOR)
    key = next(key for key in toy.tensors if key.startswith("backbone.") and toy.tensors[key].any())
    save_checkpoint(replace(toy, tensors=toy.tensors | {key: toy.tensors[key] * 1.01}), tmp_path / "tuned.pth")
    for other in (tmp_path / "tuned.pth", tiny_checkpoint(tmp_path / "tiny.pth")):
        with pytest.raises(DinoExtendError, match=rf"features of detector\.pth .*{other.name} has other weights"):
            load(other, add_ons=files[0])


def test_two_add_ons_with_one_class_are_refused_with_a_command_that_helps(base, files, tmp_path, capsys):
    rival = write_add_on(tmp_path / "rival.safetensors", "Moon")
    with pytest.raises(DinoExtendError, match=r"moon\.safetensors and .*rival\.safetensors both have") as refusal:
        load(base, add_ons=[files[1], rival])
    assert cli(*shlex.split(str(refusal.value).splitlines()[-1])[1:], "-o", tmp_path / "renamed.pth") == 0
    assert load(tmp_path / "renamed.pth", add_ons=rival).classes[2:] == ["Moon 2", "Moon"]
    with pytest.raises(DinoExtendError, match=r"renamed\.pth and .*rival\.safetensors both have"):
        load(tmp_path / "renamed.pth", classes="circle,square,moon", add_ons=rival)


def rewritten(source, path, change):
    """`change` edits the header and the tensors."""
    with safe_open(source, "pt") as file:
        header, tensors = json.loads(file.metadata()[ADD_ON_KEY]), load_file(source)
    change(header, tensors)
    save_file(tensors, path, {ADD_ON_KEY: json.dumps(header)})
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=FORMAT_VERSION + 1, parts=None), "upgrade dino-extend"),
        (lambda header, _: header.pop("base"), "is damaged"),
        (lambda header, _: header["classes"].pop(), "is damaged"),
        (lambda header, _: header.update(classes=["a", "A"]), "class ids 0 and 1"),
        (lambda header, _: header["parts"][0]["head"].update(kind="other"), "is damaged"),
        (lambda _, tensors: tensors.clear(), "is damaged"),
        (lambda _, tensors: tensors.pop("0.box_head.bias"), "is damaged"),
        (lambda _, tensors: tensors["0.box_head.bias"].fill_(torch.nan), "holds NaN"),
    ],
)
def test_a_damaged_or_later_file_is_named(files, tmp_path, change, message):
    with pytest.raises(DinoExtendError, match=message) as refusal:
        load(DETECTOR, add_ons=rewritten(files[0], tmp_path / "sent.safetensors", change))
    assert "sent" in str(refusal.value) or "add-on triangle_star" in str(refusal.value)


def test_other_files_in_the_place_of_an_add_on_or_of_its_base(files, tmp_path):
    (cut := tmp_path / "cut.safetensors").write_bytes(files[0].read_bytes()[:-100])
    save_file({"weight": torch.ones(1)}, other := tmp_path / "other.safetensors")
    messages = dict.fromkeys([cut, other], "is not an add-on, or is damaged") | {DETECTOR: "has every class of"}
    for path, message in (messages | {tmp_path: "is a folder", tmp_path / "absent": "does not exist"}).items():
        with pytest.raises(DinoExtendError, match=f"{path.name} {message}"):
            load(DETECTOR, add_ons=path)
    with pytest.raises(DinoExtendError, match="is an add-on, which needs the model that it extends"):
        load(files[0])


def test_inspect_describes_an_add_on_alone_and_beside_its_base(files):
    alone, beside = inspect(files[0]), inspect(DETECTOR, add_ons=files)
    assert (alone.family, alone.classes, alone.preprocessing.short_side) == ("add-on", ("triangle", "star"), 48)
    for text in ("detector.pth (TAO DINO", "a dense head", "suggested threshold 0.250", "file size"):
        assert text in str(alone)
    assert (list(beside.classes), beside.preprocessing.short_side) == (ALL, 64)
    assert list(beside.add_ons) == ["triangle, star", "moon"] and "from its decoder on" in str(beside)


def test_remap_edits_an_add_ons_classes(base, files, capsys):
    edits = {"merge_class": {"pointed": "triangle,star"}, "rename_class": {"moon": "crescent"}}
    edited = load(remap(base, add_ons=files, **edits).output)
    assert edited.classes == [*OLD_CLASSES, "pointed", "crescent"] and edited.thresholds["crescent"] == 0.25
    assert "pointed" not in edited.thresholds
    dropped = load(remap(base, add_ons=files, drop_class=["triangle", "moon"]).output)
    assert same_classes(dropped, load(base, add_ons=files), IMAGES) == [*OLD_CLASSES, "star"]
    assert capsys.readouterr().err == ""  # neither is approximate, as it is in a base


def test_remap_stores_which_labels_a_class_replaces(base, files, tmp_path, capsys):
    assert inspect(base, add_ons=files).replaces == {}
    assert cli("remap", base, "--add-on", files[1], "--replace-label", "moon=circle, square") == 0
    assert "replaces circle, square" in capsys.readouterr().out
    stored = inspect(tmp_path / "base_replace_moon.pth")
    assert stored.replaces == {"moon": OLD_CLASSES} and "replaces circle, square" in str(stored)
    assert inspect(remap(stored.path, replace_label={"moon": []}, output=tmp_path / "off.pth").output).replaces == {}
    assert cli("remap", base, "--replace-label", "circle=square") == 1
    assert "only an add-on's class can" in capsys.readouterr().err
    assert cli("remap", base, "--replace-label", "moon") == 2
    assert "--rename-class" not in capsys.readouterr().err


def test_a_replaced_label_that_the_base_lacks_is_mentioned(base, tmp_path, capsys):
    file = write_add_on(tmp_path / "ring.safetensors", "ring", replaces={"ring": ["circle"]})
    assert inspect(file).replaces == inspect(base, add_ons=file).replaces == {"ring": ("circle",)}
    assert capsys.readouterr().err == ""
    load(base, classes="disc,square", add_ons=file)
    assert "ring replaces circle, which" in capsys.readouterr().err


@pytest.mark.slow
def test_the_commands_run_a_base_with_add_ons_as_they_run_the_combined_file(files, scenes, tmp_path):
    combined, folder = combine(DETECTOR, files, output=tmp_path / "all.pth").weights, scenes["image_dir"]
    spec = {"results_dir": tmp_path, "dataset": {"val_data_sources": scenes, "workers": 0}}

    def results(model, add_ons):
        evaluated = dino_extend.evaluate(spec, [f"evaluate.checkpoint={model}"], add_ons=add_ons)
        found = dino_extend.inference(model, folder, add_ons=add_ons, output=tmp_path / "found", threshold=0.1)
        compared = dino_extend.compare(DETECTOR, model, spec, add_ons=add_ons).comparison
        assert compared.old_outputs_identical and [change.name for change in compared.new] == ALL[2:]
        labels = tmp_path / f"{model.stem}.json"
        labelled = dino_extend.label(folder, "moon", model=model, add_ons=add_ons, threshold=0.1, output=labels)
        detections = [one.scores.tolist() for one in found.detections.values()]
        return evaluated.detections_file.read_bytes(), found.classes, detections, labelled.boxes

    assert results(DETECTOR, files) == results(combined, ())


@pytest.mark.slow
def test_export_and_verify_take_add_ons_and_an_exported_file_is_another_base(files, scenes, tmp_path):
    pytest.importorskip("onnxruntime")
    spec = {"results_dir": tmp_path, "dataset": {"val_data_sources": scenes, "workers": 0}}
    exported = dino_extend.export(spec, checkpoint=DETECTOR, add_ons=files, fp16=True)
    assert exported.classes == ("BG", *ALL) and exported.input_size == (64, 64)
    assert dino_extend.verify(DETECTOR, exported.onnx_file, spec, add_ons=files, tolerance=5).ok
    with pytest.raises(DinoExtendError, match="has other weights"):
        load(exported.onnx_file, add_ons=files[1])
