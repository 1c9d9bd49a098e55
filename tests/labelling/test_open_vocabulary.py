import json

import numpy as np
import pytest
import torch

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.data.images import open_image
from dino_extend.labelling import open_vocabulary
from dino_extend.labelling.open_vocabulary import text_labeller
from tests.datasets import SIZE, write_image
from tests.labelling.samples import write_model

transformers = pytest.importorskip("transformers")
PHRASES = {"Fox": "red fox", "Cat": "cat"}


@pytest.fixture
def image(tmp_path):
    return write_image(tmp_path / "images" / "a.png")


@pytest.fixture
def owl(tmp_path):
    return write_model(tmp_path / "owl", "OwlViT")


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("family", ["OwlViT", "Owlv2", "GroundingDino", "MMGroundingDino"])
def test_detections_are_those_of_transformers_own_processor(family, image, tmp_path, monkeypatch):
    monkeypatch.setattr(open_vocabulary, "choose_precision", lambda *_: "fp32")
    folder = write_model(tmp_path / "model", family)
    (found,) = text_labeller(folder, PHRASES).detect([image])

    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    if is_owl := family.startswith("Owl"):
        text = {"text": [[f"a photo of a {phrase}" for phrase in PHRASES.values()]], "max_length": 24}
    else:
        text = {"text": list(PHRASES.values())}
    with torch.no_grad():
        output = model(**processor(images=open_image(image), **text, return_tensors="pt"))
    (own,) = processor.post_process_grounded_object_detection(output, threshold=-1, target_sizes=[SIZE[::-1]])
    if is_owl:
        scores, labels = own["scores"], own["labels"]
    else:
        tokens = output.logits[0].sigmoid()  # [CLS] red fox . cat . [SEP]
        scores, labels = torch.stack([(tokens[:, 1] + tokens[:, 2]) / 2, tokens[:, 4]]).max(0)
    order = scores.argsort(descending=True, stable=True)
    assert found.labels.tolist() == labels[order].tolist()
    np.testing.assert_allclose(found.scores, scores[order], atol=1e-5)
    np.testing.assert_allclose(found.boxes, own["boxes"][order].numpy().clip(0, SIZE * 2), atol=1e-2)


def test_names_become_categories_and_no_code_of_the_model_runs(owl, image, tmp_path):
    (owl / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(["AutoConfig", "AutoProcessor", "AutoModelForZeroShotObjectDetection"], "mine.Mine")
    edit_config(owl, auto_map=classes, attn_implementation="no_such_attention")
    result = dino_extend.label(image, ["Fox=red fox", "cat"], model=owl, output=tmp_path / "labels.json")
    coco = json.loads(result.json_file.read_text())
    assert coco["categories"] == [{"id": 1, "name": "Fox"}, {"id": 2, "name": "cat"}]
    best = max(coco["annotations"], key=lambda box: box["score"])
    assert max(result.thresholds.values()) == pytest.approx(max(best["score"] / 8, 0.1), abs=1e-3)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "damage", "message"),
    [
        ([], None, "Add --text NAME"),
        (["cat", "Cat "], None, "a name of its own"),
        (["cat=" + "very " * 9], None, "the model reads 24"),
        (["cat"], lambda owl: (owl / "model.safetensors").write_text("cut"), "Cannot load the model"),
        (["cat"], lambda owl: (owl / "tokenizer.json").unlink(), "Cannot load the model"),
        (["cat"], lambda owl: edit_config(owl, quantization_config={"quant_method": "fp8"}), "it is quantized"),
    ],
)
def test_problems_are_explained(owl, image, tmp_path, text, damage, message):
    if damage:
        damage(owl)
    with pytest.raises(DinoExtendError, match=message):
        dino_extend.label(image, text, model=owl, output=tmp_path / "labels.json")


@pytest.mark.slow
def test_the_published_owl_vit_finds_starfish(shared, tmp_path):
    model, image = "google/owlvit-base-patch32", shared / "data/aquarium/images/tank_092.jpg"
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(model, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
    result = dino_extend.label(image, ["shark", "starfish"], model=model, output=tmp_path / "labels.json")
    assert result.boxes == {"shark": 0, "starfish": 2}
