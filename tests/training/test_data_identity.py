"""Which changes to the data make a run another experiment."""

import json
import shutil

import pytest
import yaml

from dino_extend import DinoDataModule, train
from dino_extend.training.identity import describe_run, differences, is_same_validation
from tests.datasets import OLD, coco, one_box_each, write_coco, write_image
from tests.training.runs import changed, output, saved_step

TWO_EPOCHS = "train.num_epochs=2"


def run_of(spec, *overrides):
    return describe_run(DinoDataModule(spec, overrides), 1)


def edit(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def reverse(contents):
    for entries in contents.values():
        entries.reverse()


def replace_image(path):
    write_image(path.with_name("other.jpg")).replace(path)


def add_source(spec, section, key, source):
    tree = yaml.safe_load(spec.read_text())
    (tree["train"]["retention"] if section == "retention" else tree[section]).setdefault(key, []).append(source)
    spec.write_text(yaml.safe_dump(tree))


def test_order_and_names_do_not_count(spec):
    replay = write_coco(spec.parent / "replay", coco(OLD, one_box_each(*["Face"] * 10), "r"))
    add_source(spec, "retention", "replay_sources", replay)
    before = run_of(spec)
    for folder in ("train", "val", "replay"):
        edit(spec.parent / folder / "train.json", reverse)
    (spec.parent / "train/images/p1.jpg").rename(spec.parent / "train/images/renamed.jpg")
    edit(spec.parent / "train/train.json", lambda contents: contents["images"][-1].update(file_name="renamed.jpg"))
    after = run_of(spec)
    assert differences(before, after) == [] and is_same_validation(before["validation"], after)


def test_images_that_swap_their_labels_and_other_validation_images_count(spec):
    before, (first, second) = run_of(spec), (spec.parent / f"train/images/p{number}.jpg" for number in (1, 2))
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    replace_image(spec.parent / "val/images/v1.jpg")
    after = run_of(spec)
    assert differences(before, after) == ["training data"] and not is_same_validation(before["validation"], after)


def test_the_teacher_adds_nothing_to_negatives_and_a_run_from_before_them_goes_on(spec):
    add_source(spec, "dataset", "train_data_sources", write_coco(spec.parent / "empty", coco(OLD, [[]], "e")))
    # The release took such a source to be labelled for no class.
    stored = run_of(spec, "dataset.train_data_sources.1.labelled_classes=[BG]")
    stored = stored | {"format_version": 1, "experiment": stored["experiment"] | stored["former"]}
    del stored["images"]
    data = DinoDataModule(spec)
    assert differences(stored, describe_run(data, 1)) == []
    supervision = data.make_supervision()
    assert supervision.is_pseudo.any() and not len(supervision.labels(6).boxes) and supervision.exhaustive[6].all()


@pytest.mark.slow
def test_a_rerun_takes_reordered_annotations_and_starts_again_with_another_image(spec, unbroken):
    finished = unbroken(TWO_EPOCHS, "train.retention.mode=distill").checkpoint
    shutil.copytree(finished.parent, output(spec))
    edit(spec.parent / "train/train.json", reverse)
    assert not changed(train(spec, [TWO_EPOCHS]).checkpoint, finished)
    replace_image(spec.parent / "train/images/p3.jpg")
    assert changed(train(spec, [TWO_EPOCHS]).checkpoint, finished)
    assert not changed(output(spec) / "earlier_1" / finished.name, finished)


@pytest.mark.slow
def test_an_image_that_training_skipped_may_be_repaired(spec):
    image = spec.parent / "train/images/p3.jpg"
    whole = write_image(image, format="PNG").read_bytes()
    image.write_bytes(whole[:100] + whole[-12:])  # its header and its ending pass validation
    overrides = ["train.retention.mode=off", "dataset.skip_broken=true"]
    train(spec, overrides)
    assert "p3.jpg" in next(output(spec).glob("unreadable_images/*")).read_text()
    image.write_bytes(whole)
    assert saved_step(train(spec, [*overrides, TWO_EPOCHS]).checkpoint) == 6
