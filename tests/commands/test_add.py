"""`add` on the demo's detector. The encoders are tiny and random, so benchmarks/suite.py measures what is learnt."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from dino_extend import DinoExtendError, add, inspect, load, remap, train
from dino_extend.checkpoint.add_on_file import read_add_on
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.cli import main
from dino_extend.core.classes import read_class_names
from dino_extend.core.findings import Findings
from dino_extend.scaffold.add_draft import draft_of
from dino_extend.scaffold.add_folder import Request
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from dino_extend.training.module import DinoModule
from tests.add_ons import outputs_of_class, same_classes
from tests.encoders import write_encoders
from tests.tao_cases import tiny_checkpoint
from tests.training.runs import images

pytestmark = pytest.mark.slow
IMAGES = images()
SHAPES = ("square", "triangle", "square")


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield [*write_encoders(folder), "train.num_epochs=2", "train.num_gpus=0", "dataset.workers=0"]


def scenes(folder, count, seed, labelled=("triangle",)):
    write_scenes(folder, count, seed=seed, labelled=labelled)
    return folder


@pytest.fixture(scope="module")
def first(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return add(DETECTOR, scenes(folder / "data", 9, 1, ["triangle", "circle"]), output=folder / "out", overrides=quick)


def test_it_leaves_only_the_result_and_the_old_outputs_are_the_same(first):
    left = {path.name for path in first.weights.parent.iterdir()}
    assert left == {"model.pth", "triangle.safetensors", "report.html", "report.json", "train.yaml", "add.json"}
    whole, apart = load(first.weights), load(DETECTOR, add_ons=first.add_on)
    assert same_classes(load(DETECTOR), whole, IMAGES) == list(OLD_CLASSES)
    assert same_classes(whole, apart, IMAGES) == [*OLD_CLASSES, "triangle"]
    assert "circle already" in str(first) and len(str(first).splitlines()) <= 20


def test_few_images_are_cross_validated(first):
    report = json.loads(first.report.with_suffix(".json").read_bytes())
    assert (report["cross_validation_folds"], report["images"]) == (3, 9)
    assert len(read_add_on(first.add_on).header.parts[0].trained_on) == 9


def test_its_spec_trains_the_same_add_on(first, tmp_path):
    again = train(first.spec, [f"results_dir={tmp_path}"])
    assert same_classes(load(first.weights), load(again.weights), IMAGES) == [*OLD_CLASSES, "triangle"]


def test_an_accurate_add_on_works_beside_any_base(first, tmp_path):
    tiny_checkpoint(tmp_path / "other.pth")
    other, own = (load(base, add_ons=first.add_on) for base in (tmp_path / "other.pth", DETECTOR))
    torch.testing.assert_close(*(outputs_of_class(model, "triangle", IMAGES) for model in (other, own)))
    assert inspect(first.add_on).architecture["base"] == "any"


def test_a_rerun_adds_its_data_to_the_earlier_and_keeps_the_earlier_add_on(quick, tmp_path):
    output, one, two = tmp_path / "out", scenes(tmp_path / "one", 30, 1), scenes(tmp_path / "two", 25, 2)
    earlier = add(DETECTOR, text=["triangle=a three-sided shape", "fox"], output=output, overrides=quick)
    assert earlier.comparison is None and load(earlier.weights).classes == [*OLD_CLASSES, "triangle", "fox"]
    stored = earlier.add_on.read_bytes()
    result = add(DETECTOR, [one, two, shutil.copytree(two, tmp_path / "copy")], output=output)
    assert (output / "earlier_1" / earlier.add_on.name).read_bytes() == stored
    assert [path.stem for path in result.add_ons] == ["fox", "triangle"]
    assert "on 55 labelled images" in str(result) and result.comparison.folds is None
    assert yaml.safe_load(result.spec.read_bytes())["model"]["class_prompts"] == {"triangle": "a three-sided shape"}
    shutil.rmtree(one)
    with pytest.raises(DinoExtendError, match="one, which is gone"):
        add(DETECTOR, two, output=output)


def test_datasets_are_labelled_only_for_their_own_classes(quick, tmp_path):
    data = [scenes(tmp_path / "one", 3, 1), scenes(tmp_path / "two", 3, 2, ["circle", "square"])]
    result = add(DETECTOR, data, output=tmp_path / "out", merge="circle,square=blob", overrides=quick)
    assert load(result.weights).classes == [*OLD_CLASSES, "triangle", "blob"]
    assert "labelled_classes" not in result.spec.read_text()


def test_training_on_does_not_score_the_images_that_were_learnt_before(first, quick, tmp_path):
    data = [first.weights.parents[1] / "data", scenes(tmp_path / "more", 6, 5)]
    result = add(first.weights, data, output=tmp_path / "out", overrides=quick)
    assert {path.parents[1].name for path in result.comparison.images.paths()} == {"more"}
    assert len(inspect(result.weights).add_ons) == 1


def test_an_interrupted_run_resumes_to_the_same_add_on(first, quick, tmp_path, monkeypatch):
    data, steps, step = first.weights.parents[1] / "data", [], DinoModule.training_step

    def counted(module, batch, index):
        steps.append(module.global_step)
        if len(steps) == 5:
            raise DinoExtendError("stopped")
        return step(module, batch, index)

    monkeypatch.setattr(DinoModule, "training_step", counted)
    with pytest.raises(DinoExtendError, match="stopped"):
        add(DETECTOR, data, output=tmp_path / "out", overrides=quick)
    result = add(DETECTOR, data, output=tmp_path / "out", overrides=quick)
    assert steps[5] == 3
    assert same_classes(load(first.weights), load(result.weights), IMAGES) == [*OLD_CLASSES, "triangle"]


def test_a_folder_of_crops_serves_as_data(quick, tmp_path):
    for name, colour in (("red thing", "red"), ("blue", "blue")):
        (folder := tmp_path / "crops" / name).mkdir(parents=True)
        for side in (20, 31, 44):
            Image.new("RGB", (side, 25), colour).save(folder / f"{side}.png")
    result = add(DETECTOR, tmp_path / "crops", output=tmp_path / "out", overrides=quick)
    assert load(result.weights).classes == [*OLD_CLASSES, "blue", "red thing"]
    assert result.comparison is None and "6 example crops" in str(result)
    pasted = json.loads((tmp_path / "out/crops/pasted.json").read_bytes())
    for box in pasted["annotations"]:
        left, top, width, height = box["bbox"]
        image = Image.open(tmp_path / "out/crops" / pasted["images"][box["image_id"]]["file_name"])
        red, _, blue = image.getpixel((left + width // 2, top + height // 2))
        assert (blue > red) == (box["category_id"] == 1)


def test_the_fast_add_on_learns_from_unlabelled_images_through_its_teacher(quick, tmp_path):
    data, pool = scenes(tmp_path / "data", 4, 1), scenes(tmp_path / "pool", 4, 2) / "images"
    result = add(DETECTOR, data, output=tmp_path / "out", fast=True, unlabelled=pool, overrides=quick)
    assert result.cost.encoder_bytes == 0 and read_add_on(result.add_on).header.reads_base
    retention = yaml.safe_load(result.spec.read_bytes())["train"]["retention"]
    assert not read_add_on(result.spec.parent / retention["teacher_add_on"]).header.reads_base
    assert retention["replay_sources"] == [{"image_dir": "../pool/images"}]


def test_without_encoders_the_fast_add_on_learns_alone(quick, tmp_path, capsys):
    overrides = [*quick, f"train.retention.encoders.detector={tmp_path}"]
    result = add(DETECTOR, scenes(tmp_path / "data", 3, 1), output=tmp_path / "out", fast=True, overrides=overrides)
    assert "without a teacher" in capsys.readouterr().err and "teacher" not in result.spec.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to add"),
        (["--text", "Circle"], 'has "Circle" already'),
        (["old"], "--merge 'circle=my circle'"),
        (["old/images"], "give the folder with --crops"),
        (["--text", "fox", "--fast"], "learns from boxes"),
        (["--text", "fox", "--unlabelled", "old"], "Add --fast"),
        (["--text", "fox", "-o", "old"], "holds files that `add` did not write"),
    ],
)
def test_refusals_name_the_fix_and_write_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes(Path("old"), 3, 1, ["circle"]) / "images", "photos")
    with pytest.raises(SystemExit) as stop:
        main(["add", str(DETECTOR), *("photos" if each == "old/images" else each for each in arguments)])
    assert stop.value.code == 1 and message in capsys.readouterr().err
    assert not Path("added").exists()


def test_a_result_is_never_overwritten_for_another_model_or_as_an_input(first, tmp_path):
    remap(DETECTOR, drop_class=["square"], output=tmp_path / "other.pth")
    for model, message in ((tmp_path / "other.pth", "another model"), (first.weights, "never overwritten")):
        with pytest.raises(DinoExtendError, match=message):
            add(model, text="fox", output=first.weights.parent)


def draft_for(*data, **request):
    request = Request(data=tuple(map(str, data)), **request)
    return draft_of(request, open_checkpoint(DETECTOR), DETECTOR, [], [], Path("unused/crops"), Findings())


def counts_of(draft):
    return {role: [int(part.kept.sum()) for part in parts] for role, parts in draft.splits.items()}


def test_the_same_images_labelled_for_another_class_keep_the_first(tmp_path):
    first, second, again = (scenes(tmp_path / name, 6, 1, [shape]) for name, shape in zip("abc", SHAPES, strict=True))
    draft = draft_for(first, second, again)
    assert draft.data_classes == ["triangle", "square"] and counts_of(draft) == {"train": [6, 6]}


def test_a_stated_split_is_never_trained_on_and_a_further_class_is_measured_too(tmp_path):
    for name, sizes in (("tiny", (8, 2)), ("split", (8, 6))):
        scenes(tmp_path / name / "train", sizes[0], 1), scenes(tmp_path / name / "valid", sizes[1], 2)
    assert counts_of(draft_for(tmp_path / "tiny")) == {"train": [8], "test": [2]}
    same, further = scenes(tmp_path / "same", 20, 3), scenes(tmp_path / "further", 20, 4, ["square"])
    assert counts_of(draft_for(tmp_path / "split", same)) == {"train": [8, 20], "val": [6]}
    assert counts_of(draft_for(tmp_path / "split", further)) == {"train": [8, 16], "val": [6, 4]}


def test_a_name_follows_the_datas_spelling_and_can_be_dropped(tmp_path):
    settings = {"dataset": {"class_aliases": {"triangle": "sea_turtle"}, "ignore_classes": ["jelyfish"]}}
    phrases = {"Sea turtle": "a turtle", "jelyfish": "jelyfish", "fox": "fox"}
    draft = draft_for(scenes(tmp_path / "data", 2, 1), phrases=phrases, settings=settings)
    assert draft.phrases == {"sea_turtle": "a turtle", "fox": "fox"} and list(draft.named_only) == ["fox"]


def test_photos_without_labels_are_not_taken_for_crops(tmp_path):
    for width in (600, 640, 700):
        Image.new("RGB", (width, 480)).save(tmp_path / f"{width}.jpg")
    with pytest.raises(DinoExtendError, match="give the folder with --crops"):
        draft_for(tmp_path)


def test_a_name_that_coco_never_labelled_can_be_added(quick, tmp_path):
    names = [{26: "hat"}.get(class_id, name) for class_id, name in enumerate(read_class_names("coco"))]
    base, data = tiny_checkpoint(tmp_path / "coco.pth", names), scenes(tmp_path / "data", 2, 1)
    overrides = [*quick, "train.repeats=1", "dataset.augmentation.test_random_resize=64"]
    result = add(base, data, merge="triangle=hat", output=tmp_path / "out", overrides=overrides)
    for model in (load(result.weights), load(base, add_ons=result.add_on)):
        assert (model.classes[26], model.classes[91:]) == ("unused_26", ["hat"])
