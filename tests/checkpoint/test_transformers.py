import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dino_extend import DinoExtendError, inspect, load, load_spec, remap
from dino_extend.checkpoint.store import find_remaps, open_checkpoint


def write_folder(folder, config, tensors, processor=None):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"id2label": {"0": "cat", "1": "dog"}} | config))
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def head(name, rows):
    return {f"{name}.weight": torch.randn(rows, 4), f"{name}.bias": torch.randn(rows)}


@pytest.fixture
def detr(tmp_path):
    return lambda processor=None, **config: write_folder(
        tmp_path / "detr", {"model_type": "detr"} | config, head("class_labels_classifier", 3), processor
    )


def test_the_padding_row_of_rt_detr_stays_last(tmp_path):
    tensors = head("model.decoder.class_embed.0", 2) | head("model.enc_score_head", 2)
    tensors["model.denoising_class_embed.weight"] = table = torch.randn(3, 4)
    output = remap(write_folder(tmp_path / "rt", {"model_type": "rt_detr"}, tensors), "bat").output
    after = load_file(output / "model.safetensors")
    assert [len(after[key]) for key in tensors] == [3, 3, 3, 3, 4]
    assert torch.equal(after["model.denoising_class_embed.weight"][[0, 1, 3]], table)
    preprocessing = inspect(output).preprocessing
    assert (preprocessing.stretch_to, preprocessing.mean, preprocessing.std) == ((640, 640), (0,) * 3, (1,) * 3)


@pytest.mark.parametrize(
    ("processor", "size"),
    [
        (None, (1066, 800)),
        ({"size": 300, "max_size": 350}, (350, 262)),
        ({"size": {"shortest_edge": 300, "longest_edge": None}}, (400, 300)),
        ({"size": {"max_height": 320, "max_width": 320}}, (320, 240)),
        ({"size": {"height": 96, "width": 128}}, (128, 96)),
    ],
)
def test_each_way_that_a_processor_gives_its_size(detr, processor, size):
    assert inspect(detr(processor)).preprocessing.input_size(640, 480) == size


def test_a_new_input_size_reaches_the_processor(detr):
    output = remap(detr({"size": 300, "max_size": 350, "format": "coco_detection"}), input_size="480,640").output
    processor = json.loads((output / "preprocessor_config.json").read_bytes())
    assert processor["size"] == {"shortest_edge": 480, "longest_edge": 640}
    assert "max_size" not in processor
    assert processor["format"] == "coco_detection"


@pytest.mark.parametrize(
    ("processor", "message"),
    [({"do_resize": False}, "leaves resizing to its caller"), ({"image_processor_type": "Mine"}, "of the type Mine")],
)
def test_a_processor_that_is_not_followed_is_mentioned(detr, caplog, processor, message):
    inspect(detr(processor))
    assert message in caplog.text


def test_a_broken_processor_is_named(detr):
    with pytest.raises(DinoExtendError, match=r"image processor of .*detr has unusable settings: \{'size': \{'edge'"):
        inspect(detr({"size": {"edge": 3}}))


def test_another_family_is_refused_by_name(detr):
    with pytest.raises(DinoExtendError, match="of type 'yolos', which is not supported"):
        inspect(detr(model_type="yolos"))


def test_a_spec_keeps_a_hub_id_unless_there_is_such_a_folder(tmp_path):
    (path := tmp_path / "train.yaml").write_text("train: {pretrained_model_path: owner/detr}")
    spec = load_spec(path, ["evaluate.checkpoint=owner/other", "export.checkpoint=owner/model.pth"])
    assert load_spec(spec).train.pretrained_model_path == Path("owner/detr")
    assert spec.evaluate.checkpoint == Path("owner/other")
    assert spec.export.checkpoint.is_absolute()
    (tmp_path / "owner").mkdir()
    assert load_spec(path).train.pretrained_model_path == tmp_path / "owner/detr"


@pytest.mark.slow
def test_a_models_own_code_is_not_run_and_missing_weights_are_named(tmp_path):
    pytest.importorskip("transformers")
    from benchmarks.families import write_random_model

    folder = write_random_model("detr", tmp_path / "model")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_bytes())
    config["auto_map"] = {"AutoModelForObjectDetection": "mine.Model", "AutoConfig": "mine.Config"}
    config["_attn_implementation"] = "owner/kernel"
    (folder / "config.json").write_text(json.dumps(config))
    assert load(folder).classes == ["circle", "square"]
    assert not (tmp_path / "ran").exists()
    tensors = load_file(folder / "model.safetensors")
    del tensors["bbox_predictor.layers.0.bias"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(DinoExtendError, match=r"lacks, or has another shape for, bbox_predictor\.layers\.0\.bias"):
        load(folder)


def test_our_entry_does_not_describe_weights_that_were_trained_elsewhere(detr):
    output = remap(detr(), "bat").output
    assert inspect(output).untrained_rows == (2,)
    save_file(head("class_labels_classifier", 4), output / "model.safetensors")
    assert inspect(output).untrained_rows == ()
    assert find_remaps(open_checkpoint(output.with_name("detr"))) == []


def test_a_remap_that_also_drops_classes_is_not_taken_for_the_source(detr):
    source = detr()
    remap(source, "bat", drop_class="dog")
    assert find_remaps(open_checkpoint(source)) == []


def test_a_folder_of_other_files_is_not_written_into(detr, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(DinoExtendError, match="holds files that are not a model's"):
        remap(detr(), "bat", output=tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize("replaces", [False, True])
def test_a_remap_killed_at_any_step_leaves_no_mixed_model_and_can_be_rerun(detr, tmp_path, monkeypatch, replaces):
    source, output, states = detr({"size": 300}), tmp_path / "detr_add_bat", []
    options = {"output": output} if replaces else {}
    if replaces:
        remap(source, "owl", init_from="cat", output=output)

    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}

    def recording(call):
        def run(*arguments):
            states.append(shutil.copytree(output, tmp_path / f"state_{len(states)}"))
            return call(*arguments)

        return run

    before = contents(output)
    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace"):
            patch.setattr(os, name, recording(getattr(os, name)))
        remap(source, "bat", **options)
    after = contents(output)
    assert len(states) >= 6
    for state in states:
        assert contents(state) in (before, after) or not (state / "config.json").exists()
        shutil.rmtree(output)
        state.rename(output)
        assert remap(source, "bat", **options).output == output
        assert contents(output) == after and not list(output.glob(".*"))


def test_without_a_processor_the_size_is_called_a_guess(detr, caplog):
    inspect(detr())
    assert "has no preprocessor_config.json, so DETR's usual input size is a guess" in caplog.text
