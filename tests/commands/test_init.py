import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from jsonschema import Draft7Validator

from dino_extend import DinoExtendError, inference, init, load_spec, remap, spec_text, train, validate
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import FeatureMap, ForeignConfig
from dino_extend.prepare import prepare_training
from dino_extend.spec.keys import FIELDS, SECTIONS, can_hold
from dino_extend.spec.values import CONDITIONS, applies, is_set, value_of
from dino_extend.toy import DETECTOR, INPUT_SIDE, NEW_CLASS
from dino_extend.toy.scenes import write_scenes
from tests.datasets import BAT, CORNERS, OLD, coco, load, named_boxes, one_box_each, write_coco
from tests.scaffold.layouts import LAYOUTS, PASCAL_VOC, YAML_NAMES, YOLO, coco_split, label_split, write_tree
from tests.sizes import toy_storing
from tests.tao_cases import tiny_checkpoint

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    bare = tiny_checkpoint(tmp_path_factory.mktemp("model") / "base.pth", OLD)
    return remap(bare, input_size=64).output  # so that no probe runs


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def places(source, root):
    return tuple(path.relative_to(root).as_posix() for path in (source.json_file or source.label_dir, source.image_dir))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_layout_gives_a_spec_that_adds_the_class(layout, checkpoint, tmp_path):
    files, train_places, val_places = LAYOUTS[layout]
    root = write_tree(tmp_path / "set", files)
    result = init(checkpoint, "set")
    spec = load_spec(result.path, task="train")
    [trained], [validated] = spec.dataset.train_data_sources, spec.dataset.val_data_sources
    assert (places(trained, root), places(validated, root)) == (train_places, val_places)
    experiment = prepare_training(spec)
    assert experiment.report.ok, str(experiment.report)
    assert (experiment.classes, result.new_classes) == ([*OLD, BAT], [BAT])
    # The training annotations alone lead to the same.
    assert init(checkpoint, root / train_places[0], output="again.yaml").sources == result.sources


def test_splits_that_are_lists_are_read_in_place(checkpoint, tmp_path):
    sources = init(checkpoint, write_tree(tmp_path / "set", PASCAL_VOC)).sources
    boxes = {role: named_boxes(load(source.model_dump())[0]) for role, source in sources.items()}
    assert boxes == {"train": [("a.1.jpg", BAT, CORNERS), ("c.jpg", BAT, CORNERS)], "val": [("b.jpg", BAT, CORNERS)]}
    assert [path.name for path in tmp_path.glob("train.*")] == ["train.yaml"]
    fixed = validate("train.yaml", write_fixed="fixed").written
    assert [len(json.loads(path.read_text())["images"]) for path in fixed] == [2, 1]


@pytest.mark.slow
def test_the_spec_validates_and_trains_after_the_whole_folder_has_moved(tmp_path):
    project = tmp_path / "project"
    for seed, split in enumerate(("train", "val")):
        write_scenes(project / "scenes" / split, 4, seed=seed)
    result = init(shutil.copy(DETECTOR, project), project / "scenes", output=project / "specs" / "a b.yaml")
    assert f'add "{NEW_CLASS}"' in str(result)
    assert f"dino-extend train -e '{result.path}'" in str(result)

    path = project.rename(tmp_path / "moved") / "specs" / "a b.yaml"
    assert INPUT_SIDE in load_spec(path).dataset.augmentation.scales
    assert validate(path).ok
    assert "dry run passed" in str(train(path, ["train.is_dry_run=true", "dataset.workers=0"]))


def test_an_earlier_held_out_part_is_not_taken_for_a_validation_set(checkpoint, tmp_path):
    contents = coco([BAT], one_box_each(*[BAT] * 10))
    write_coco(tmp_path / "set", contents)
    write_coco(tmp_path / "set", contents | {"dino_extend_part": True}, "released.val.json")
    init(checkpoint, "set", output="set/a.yaml")
    again = init(checkpoint, "set", output="set/b.yaml").sources
    assert again["train"].exclude_list == again["val"].image_list == [tmp_path / "set" / "b.val.list"]


@pytest.mark.slow
def test_a_spec_for_fresh_classes_trains_reports_and_infers_as_written(tmp_path):
    write_scenes(tmp_path / "scenes", 10, seed=0, labelled=[NEW_CLASS])
    path = init(DETECTOR, "scenes", classes="circle,square", fresh_classes=True).path
    result = train(path, ["train.num_epochs=1", "dataset.workers=0", "model.dn_number=1"])
    assert [change.name for change in result.comparison.changes] == [NEW_CLASS] and result.report.is_file()
    found = inference(path)
    assert (found.classes, len(found.detections)) == (["BG", NEW_CLASS], 10)


@pytest.mark.parametrize(
    ("key", "value"), [("backbone.0.body.levels.0.weight", 1.0), ("transformer.level_embed", float("nan"))]
)
def test_a_checkpoint_that_cannot_train_is_refused(key, value, checkpoint, tmp_path):
    opened = open_checkpoint(checkpoint)
    broken = torch.full_like(opened.tensors["transformer.level_embed"], value)
    save_checkpoint(replace(opened, tensors=opened.tensors | {key: broken}), tmp_path / "broken.pth")
    with pytest.raises(DinoExtendError, match=r"cannot train here\. .*broken\.pth"):
        init(tmp_path / "broken.pth", write_tree(tmp_path / "set", PASCAL_VOC))
    assert not list(tmp_path.glob("train.*"))


def test_a_flat_folder_names_its_candidates_and_takes_one_as_data(shared):
    bccd = shared / "data" / "bccd"
    with pytest.raises(DinoExtendError, match=r"any of base\.json, extend\.json, extend_complete\.json\. Give"):
        init(bccd / "base.pth", bccd)
    result = init(bccd / "base.pth", bccd / "extend.json", input_size=240)
    assert (places(result.sources["val"], bccd), result.new_classes) == (("val.json", "images"), ["Platelets"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trained"), [("bccd", 240), ("chess", 256)])
def test_the_probe_finds_the_size_of_a_real_detector(shared, name, trained):
    result = init(shared / "data" / name / "base.pth", shared / "data" / name / "extend.json")
    assert load_spec(result.path).preprocessing(None).short_side == pytest.approx(trained, abs=16)


@pytest.mark.parametrize(
    ("stored", "given", "side", "reason"),
    [
        (Preprocessing(short_side=96), 128, 128, "as given"),
        (Preprocessing(short_side=96), None, 96, "stored in the checkpoint"),
        pytest.param(None, None, INPUT_SIDE, "from a probe", marks=pytest.mark.slow),
    ],
)
def test_the_size_is_the_users_else_the_checkpoints_else_a_probes(stored, given, side, reason, tmp_path):
    write_scenes(tmp_path / "scenes" / "train", 6, seed=0)
    result = init(toy_storing(tmp_path / "toy.pth", stored), "scenes", input_size=given)
    spec = load_spec(result.path)
    assert spec.preprocessing(stored).short_side == side and side in spec.dataset.augmentation.scales
    assert reason in str(result) and reason in result.path.read_text()
    assert spec.train.retention.mode == "auto"


def test_without_evidence_the_size_is_a_guess_and_not_that_of_the_images(tmp_path, capsys):
    write_coco(tmp_path / "set", coco([BAT], one_box_each(BAT)))
    result = init(tiny_checkpoint(tmp_path / "random.pth", OLD), "set")
    assert "augmentation" not in yaml.safe_load(result.path.read_text())["dataset"]
    assert "a guess" in str(result) and "--input-size" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["~odd: #1", "${results_dir}", "null"])
def test_users_names_stay_as_they_are(folder, tmp_path):
    old, new = ["BG", "no", "007", "a: #b"], "${x}\u2028'null"
    write_coco(tmp_path / folder, coco([new], one_box_each(new)))
    result = init(tiny_checkpoint(tmp_path / "bare.pth", 4), tmp_path / folder, classes=old, input_size=64)
    spec = load_spec(result.path, task="train")
    assert (spec.model.classes, spec.dataset.num_classes) == (old, 5)
    assert spec.dataset.train_data_sources[0].json_file == tmp_path / folder / "train.json"


def test_results_and_other_json_in_the_folder_are_no_candidates(checkpoint, tmp_path, capsys):
    files = coco_split("boxes.json", "images") | {"info.json": "{}", "results/train/status.json": "{}\n{}"}
    files |= coco_split("results/train/model_labels.json", "results/train/images")
    [(role, source)] = init(checkpoint, write_tree(tmp_path / "set", files)).sources.items()
    assert (role, places(source, tmp_path / "set")) == ("train", ("boxes.json", "images"))
    assert "no validation set" in capsys.readouterr().err


def test_labels_in_subfolders_are_chosen_by_their_parent(checkpoint, tmp_path):
    files = label_split("labels/a", "images/a", YOLO, "p") | label_split("labels/b", "images/b", YOLO, "q")
    root = write_tree(tmp_path / "set", files | {"data.yaml": YAML_NAMES})
    assert places(init(checkpoint, root).sources["train"], root) == ("labels", "images")


def test_a_missing_image_is_a_warning(checkpoint, tmp_path, capsys):
    root = write_tree(tmp_path / "set", coco_split("train.json", "images"))
    (root / "images" / "p2.jpg").unlink()
    assert init(checkpoint, root).path.is_file()
    assert "1 image not found" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "does not exist"),
        ({"images/a.jpg": None}, "Found no annotations"),
        ({"train.json": json.dumps(coco([BAT], one_box_each(BAT)))}, "None of the images"),
        ({"train.json": '{"images": [', **coco_split("val.json", "images")}, r"train\.json is not valid JSON"),
        (coco_split("a.json", "left") | coco_split("a.json", "right"), "in left and in right"),
    ],
)
def test_nothing_is_written_if_the_data_is_ambiguous(files, message, checkpoint, tmp_path):
    with pytest.raises(DinoExtendError, match=message):
        init(checkpoint, write_tree(tmp_path / "set", files))
    assert not (tmp_path / "train.yaml").exists()


def test_unnamed_classes_need_names(tmp_path):
    with pytest.raises(DinoExtendError, match=r"no names for 4 of its 4 classes.*--classes"):
        init(tiny_checkpoint(tmp_path / "bare.pth", 4), tmp_path)


@pytest.mark.parametrize("name", ["train.yaml", "train.val.list"])
def test_no_file_is_overwritten(name, checkpoint, tmp_path):
    write_tree(tmp_path, {name: "mine"})
    write_coco(tmp_path / "set", coco([BAT], one_box_each(*[BAT] * 5)))
    with pytest.raises(DinoExtendError, match="already exists"):
        init(checkpoint, "set")
    assert [path.read_text() for path in tmp_path.glob("train.*")] == ["mine"]


def test_a_checkpoint_cannot_put_the_name_of_code_in_the_spec(checkpoint, tmp_path, capsys):
    opened = open_checkpoint(checkpoint)
    backbone = ForeignConfig("/theirs/evil.py:make", {}, (FeatureMap("0", 8, 8, False),))
    save_checkpoint(replace(opened, metadata=replace(opened.metadata, backbone=backbone)), tmp_path / "own.pth")
    result = init(tmp_path / "own.pth", write_tree(tmp_path / "set", LAYOUTS["fiftyone"][0]))
    assert "/theirs/evil.py:make" in capsys.readouterr().err
    with pytest.raises(DinoExtendError, match=r"a problem:\n.*model\.backbone: still \?\?\?"):
        load_spec(result.path, task="train")


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(spec_text(schema=True))
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "spec.yaml").write_text(text, encoding="utf-8")
        return tmp_path / "spec.yaml"

    return save


def test_the_starting_spec_loads_once_its_paths_are_filled_in(saved, editor, capsys):
    text = spec_text()
    with pytest.raises(DinoExtendError, match="5 problems"):
        load_spec(saved(text), task="train")
    uncommented = (
        text.replace("# model:\n#", "model:\n").replace("  # num_", "  num_").replace("  # class_", "  class_")
    )
    for version in (text, uncommented):
        spec = load_spec(saved(version.replace("???", "here")), task="train")
        assert spec.export.checkpoint == spec.task_dir("train") / "dino_model_final.pth"
        editor.validate(yaml.safe_load(version))
    assert (spec.model.classes, spec.dataset.num_classes) == ("peoplenet", 5)
    assert capsys.readouterr().err == ""


def test_the_schema_accepts_our_specs_and_their_resolved_values(editor):
    for path in CONFIGS:
        editor.validate(yaml.safe_load(path.read_bytes()))
        editor.validate(yaml.safe_load(spec_text(path)))


def test_the_schema_accepts_nvidias_specs(editor, shared):
    paths = list((shared / "tao" / "specs").rglob("*.yaml"))
    assert len(paths) > 30
    assert [path.name for path in paths if not editor.is_valid(yaml.safe_load(path.read_bytes()))] == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("train: {optim: {lr: 2e-4, lr_steps: 8, lr_scheduler: cosine}}", True),
        ("train: {retention: {mode: off}, gpu_ids: '0,1', is_dry_run: 'yes', precision: FP16}", True),
        ("train: {seed: '${train.num_epochs}', results_dir: '', optim: null, pretrained_model_path: '???'}", True),
        ("train: {loggers: {_target_: a.b, anything: [1]}}", True),
        ("dataset: {val_data_sources: {image_dir: a}, test_data_sources: '${dataset.val_data_sources}'}", True),
        ("dataset: {batch_size: -1, ignore_classes: [no, 007], class_aliases: {a: 1}}", True),
        ("tune: {space: {train: {optim: {lr: {low: 1, high: 2}}}}}", True),
        ("{wandb: {enable: true}, model: {pre_norm: false, classes: peoplenet}}", True),
        ("trian: {}", False),
        ("train: {optim: {lr_bakbone: 1}}", False),
        ("dataset: {val_data_sources: [{image_dir: a, json: b}]}", False),
        ("dataset: {val_data_sources: {image_dir: a, json: b}}", False),
        ("train: {optim: {optimizer: Adam}}", False),
        ("train: {num_epochs: 0}", False),
        ("train: {num_epochs: many}", False),
        ("train: {callbacks: [{target: a.b}]}", False),
        ("model: {two_stage_type: none}", False),
    ],
)
def test_the_schema_agrees_with_load_spec(editor, saved, text, is_valid):
    assert editor.is_valid(yaml.safe_load(text)) == is_valid
    if is_valid:
        load_spec(saved(text))
    else:
        with pytest.raises(DinoExtendError):
            load_spec(saved(text))


def test_the_schema_is_not_of_one_spec():
    with pytest.raises(DinoExtendError, match="same for every spec"):
        spec_text(CONFIGS[0], schema=True)


def behaviour(spec):
    """Every value in effect, and all that depends on whether a key is set."""
    plain = [
        key
        for key in FIELDS.keys() - SECTIONS
        if not can_hold(key.rpartition(".")[0], list) and not key.endswith("results_dir") and applies(spec, key)
    ]
    stored = Preprocessing(mean=(0.5, 0.5, 0.5), std=(1, 1, 1), short_side=240, max_side=400, stretch_to=(3, 4))
    return (
        {key: value_of(spec, key) for key in plain},
        [spec.task_dir(task) for task in ("train", "evaluate", "compare", "tune", "export")],
        [spec.dataset.train_data_sources, spec.dataset.test_data_sources, spec.preprocessing(stored)],
    )


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["train.optim.optimizer=SGD", "train.optim.lr_scheduler=Cosine", "train.retention.mode=off"],
        ["dataset.augmentation.built_in=false", "dataset.augmentation.test_random_resize=800", "model.use_dn=false"],
    ],
)
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_resolved_values_load_back_to_the_same_behaviour_and_set_no_idle_key(path, overrides, saved):
    spec = load_spec(path, overrides)
    text = spec_text(spec)
    again = load_spec(saved(text))
    assert spec_text(again) == text
    assert [key for key in CONDITIONS if is_set(again, key) and not applies(again, key)] == []
    assert behaviour(again) == behaviour(spec)


def test_resolved_values_show_what_the_spec_decides_and_explain_the_rest():
    text = spec_text(None, ["train.pretrained_model_path=a.pth", "train.optim.lr=0.5", "results_dir=/out"])
    train = yaml.safe_load(text)["train"]
    assert (train["optim"]["lr_class_heads"], train["ema"]["enabled"]) == (5, True)
    assert "results_dir: null  # Unset: /out/train\n" in text  # so that results_dir=NAME still moves it
    assert "lr_class_heads: null" in spec_text({})  # which keeps them in one group with the rest
    assert "momentum: null  # Applies only when train.optim.optimizer is SGD.\n" in text
    assert "test_random_resize: null  # Unset: the checkpoint's, if it stores one. Else 800.\n" in text


def test_a_gap_stays_a_gap_and_decides_nothing(saved):
    path = saved(spec_text(saved(spec_text().replace("results_dir: results", "results_dir: ???"))))
    with pytest.raises(DinoExtendError, match="4 problems"):
        load_spec(path, task="train")
    filled = load_spec(path, ["train.pretrained_model_path=a.pth", "results_dir=/out"])
    assert (value_of(filled, "train.ema.enabled"), filled.task_dir("train")) == (True, Path("/out/train"))


def test_the_reference_page_is_current_and_names_every_key():
    script = runpy.run_path(str(ROOT / "scripts" / "make_spec_reference.py"))
    page = script["render"]()
    assert [key for key in FIELDS if f"`{key}`" not in page and f"| `{key.rpartition('.')[2]}` |" not in page] == []
    is_current = script["PAGE"].read_text(encoding="utf-8") == page
    assert is_current, "docs/spec-reference.md is stale. Run: python scripts/make_spec_reference.py"
