import pytest
import torch

from dino_extend import DinoExtendError, load_spec, remap, train
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint

pytestmark = pytest.mark.slow


def test_a_softmax_keeps_no_object_last_and_cannot_merge(tiny, tmp_path, capsys):
    source, key = tiny("detr"), "class_labels_classifier.weight"
    kept = remap(source, keep_class="square", output=tmp_path / "kept")
    assert torch.equal(open_checkpoint(kept.output).tensors[key], open_checkpoint(source).tensors[key][1:])
    assert "raises the others' scores" in capsys.readouterr().err
    with pytest.raises(DinoExtendError, match=r'Cannot merge "circle", "square".*softmax'):
        remap(source, merge_class={"shape": "circle,square"}, output=tmp_path / "merged")


def test_a_sigmoid_merges(tiny, tmp_path):
    source = tiny("conditional_detr")
    merged = remap(source, merge_class={"shape": "circle,square"}, output=tmp_path / "merged").output
    images = torch.randn(1, 3, 64, 64)
    before, after = (build_detector(open_checkpoint(path))(images).pred_logits for path in (source, merged))
    torch.testing.assert_close(after, before.sum(-1, keepdim=True) + 4.595, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "overrides", "classes"),
    [
        ("rt_detr", ["train.fresh_classes=true", "dataset.ignore_classes=circle", "train.retention.mode=off"], ["BG"]),
        ("detr", ["model.class_parents.triangle=square", "train.retention.mode=distill"], ["circle", "square"]),
    ],
)
def test_training(tiny, scenes, tmp_path, family, overrides, classes):
    sizes = {"scales": [64], "train_random_resize": [64]}
    dataset = {
        "train_data_sources": scenes,
        "val_data_sources": scenes,
        "workers": 0,
        "num_classes": len(classes) + 1,
        "augmentation": sizes,
    }
    spec = {
        "results_dir": tmp_path,
        "dataset": dataset,
        "train": {"pretrained_model_path": tiny(family), "num_epochs": 1},
    }
    result = train(load_spec(spec, overrides))
    assert build_detector(open_checkpoint(result.model_folder)).classes == [*classes, "triangle"]
