"""The three modes of retention, through `train`."""

import json

import pytest
import torch
import yaml

import dino_extend
from dino_extend import DinoExtendError, load, train
from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import file_contents
from dino_extend.models.architecture import BACKBONES, Architecture
from dino_extend.models.dino.detector import Dino
from tests.datasets import BAT, BOX, OLD, coco, one_box_each, write_coco, write_image
from tests.tao_peer import tao_outputs
from tests.training.runs import CLASSES, NO_VALIDATION, changed, images, output, saved_step, write_experiment

pytestmark = pytest.mark.slow

EXACT = "train.retention.mode=exact"


@pytest.fixture
def spec(tmp_path):
    return write_experiment(tmp_path)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    specs = {mode: write_experiment(tmp_path_factory.mktemp(mode)) for mode in ("distill", "exact")}
    return {mode: (spec, train(spec, [f"train.retention.mode={mode}"])) for mode, spec in specs.items()}


def assert_old_outputs_are_identical(old_path, new_path):
    old, new = load(old_path), load(new_path)
    padding = torch.zeros(2, 64, 80, dtype=torch.bool)
    padding[1, 50:] = padding[1, :, 61:] = True
    for mask in (None, padding):
        with torch.no_grad():
            before, after = old(images(), mask), new(images(), mask)
        _, queries, columns = before.pred_logits.shape
        assert torch.equal(after.pred_logits[:, :queries, :columns], before.pred_logits)
        assert torch.equal(after.pred_boxes[:, :queries], before.pred_boxes)
        assert after.pred_logits.shape[1] > queries and after.pred_logits.isfinite().all()


def test_exact_keeps_the_old_outputs_and_says_what_the_file_is(extended):
    spec, result = extended["exact"]
    for path in (result.checkpoint, result.best_checkpoint):
        assert_old_outputs_are_identical(spec.with_name("base.pth"), path)
    assert "TAO cannot load a model with an add-on" in str(result)


def test_exact_under_bf16_from_weights_stored_in_fp16(spec):
    base = spec.with_name("base.pth")
    contents = torch.load(base)
    halved = {
        key: value.half() if value.is_floating_point() else value for key, value in contents["state_dict"].items()
    }
    torch.save(contents | {"state_dict": halved}, base)
    result = train(spec, [EXACT, "train.precision=bf16", "model.dropout_ratio=0.1"])
    assert_old_outputs_are_identical(base, result.checkpoint)
    for before, after in zip(result.comparison.before, result.comparison.after, strict=True):
        assert after.scores[after.labels < len(OLD)].tolist() == before.scores.tolist()


def test_exact_trains_its_add_on_and_nothing_else(extended, spec):
    longer = train(spec, [EXACT, NO_VALIDATION, "train.num_epochs=2"]).checkpoint
    learnt = changed(extended["exact"][1].checkpoint, longer)
    assert "branches.0.class_head.weight" in learnt and all(key.startswith("branches.0.") for key in learnt)


def test_the_other_commands_take_an_exact_file(extended):
    spec, result = extended["exact"]
    assert dino_extend.compare(spec.with_name("base.pth"), result.checkpoint, spec, max_drop=0).ok
    assert dino_extend.evaluate(spec).mAP == result.comparison.means()["mAP"]
    folder, seen = spec.parent / "val" / "images", spec.parent / "seen"
    found = dino_extend.inference(checkpoint=result.checkpoint, images=folder, output=seen, threshold=0)
    assert all({2, 4} <= set(detections.labels) for detections in found.detections.values())


def test_tao_refuses_an_exact_file(spec, shared):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 30}
    detector = Dino(Architecture(BACKBONES["fan_tiny"], len(OLD), len(OLD) + 1, **sizes), OLD)
    torch.save(file_contents(checkpoint_of(detector, None, Metadata(tuple(OLD)))), spec.with_name("base.pth"))
    trained = train(spec, [EXACT, NO_VALIDATION, "dataset.batch_size=6", "train.keep_checkpoints=0"]).checkpoint
    with pytest.raises(AssertionError, match=r"Unexpected key\(s\) in state_dict: .model.branches") as refusal:
        tao_outputs(trained, images(), num_classes=5, backbone="fan_tiny", enc_layers=1, dec_layers=1, num_queries=30)
    assert "Missing key" not in str(refusal.value)


def test_exact_with_no_boxes_of_the_new_class_is_an_error(tmp_path):
    spec = write_experiment(tmp_path, one_box_each("Person", "Face"))
    dino_extend.remap(spec.with_name("base.pth"), [BAT], output=tmp_path / "bat.pth")
    with pytest.raises(DinoExtendError, match=f"the training data has no boxes of {BAT}"):
        train(spec, [EXACT, f"train.pretrained_model_path={tmp_path / 'bat.pth'}"])


@pytest.mark.parametrize(("first", "second"), [("distill", "distill"), ("distill", "exact"), ("exact", "distill")])
def test_a_class_can_be_added_again(extended, spec, tmp_path, first, second):
    start = extended[first][1].checkpoint
    hats = write_coco(tmp_path / "hats", coco(["Hat"], one_box_each("Hat", "Hat"), "h"))
    contents = yaml.safe_load(spec.read_text())
    contents["dataset"] |= {"train_data_sources": [hats], "num_classes": 6}
    result = train(contents, [f"train.pretrained_model_path={start}", f"train.retention.mode={second}"])

    model = load(result.checkpoint)
    assert model.classes == [*CLASSES, "Hat"] and [change.name for change in result.comparison.new] == ["Hat"]
    assert len(dino_extend.inspect(result.checkpoint).add_ons) == (second == "exact")
    if second == "exact":
        assert_old_outputs_are_identical(start, result.checkpoint)


def test_off_warns_and_makes_no_pseudo_labels(extended, spec, capsys):
    spec.write_text(spec.read_text().replace("mode: distill", "{mode: off, write_labels: true}"))
    result = train(spec)
    assert '"Face", "Bag" will be forgotten' in capsys.readouterr().err
    assert changed(result.checkpoint, extended["distill"][1].checkpoint)
    assert not (output(spec) / "model_labels.json").exists()


def test_replay_images_are_labelled_trained_on_and_written_out(tmp_path, capsys):
    spec = write_experiment(tmp_path, [[(BAT, BOX)]] * 2)
    replayed = [write_image(tmp_path / "replay" / f"r{number}.jpg") for number in range(2)]
    sources = f"replay_sources: [{{image_dir: {tmp_path / 'replay'}}}]"
    retention = f"{{mode: distill, confirm_labels: false, write_labels: true, {sources}}}"
    spec.write_text(spec.read_text().replace("mode: distill", retention))
    assert saved_step(train(spec).checkpoint) == 2
    assert "The training images hardly show Person, Bag (" in capsys.readouterr().err

    labels = json.loads((output(spec) / "model_labels.json").read_text())
    files = {image["id"]: image["file_name"] for image in labels["images"]}
    assert set(map(str, replayed)) <= {files[box["image_id"]] for box in labels["annotations"]}
    assert {(box["category_id"], box["model_labelled"]) for box in labels["annotations"]} == {(2, True)}
