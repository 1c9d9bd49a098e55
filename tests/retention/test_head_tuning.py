import pytest
import torch
import yaml

from dino_extend import DinoDataModule, DinoModule, remap
from dino_extend.evaluation.metrics import score
from dino_extend.evaluation.predict import predict
from dino_extend.retention.cache import FeatureCache
from dino_extend.toy import DETECTOR, NEW_CLASS, TRAIN_YAML
from dino_extend.toy.scenes import write_scenes


@pytest.mark.slow
def test_the_head_makes_up_for_drifted_features_and_learns_the_new_class(tmp_path):
    write_scenes(tmp_path / "scenes/train", 48, seed=1, labelled=[NEW_CLASS])
    write_scenes(tmp_path / "scenes/val", 24, seed=3)
    remap(DETECTOR, [NEW_CLASS], output=tmp_path / "detector_add_triangle.pth")
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(yaml.safe_load(TRAIN_YAML) | {"results_dir": str(tmp_path)}))
    data = DinoDataModule(tmp_path / "train.yaml", ["train.retention.mode=distill"])
    detector, supervision, experiment = DinoModule(data).detector.eval(), data.make_supervision(), data.experiment
    with torch.no_grad():
        drift = torch.randn(detector.architecture.width, generator=torch.Generator().manual_seed(0))
        detector.encoder.layers[-1].feed_forward_norm.bias += 0.5 * drift

    def ap():
        found = predict(detector, experiment.val.paths(), experiment.preprocessing)
        circle, square, triangle = (one.ap for one in score(experiment.val, found, experiment.classes).per_class)
        return (circle + square) / 2, triangle

    (old_before, new_before), encoder = ap(), [weight.clone() for weight in detector.encoder.parameters()]
    tuning = data.retention.head_tuning(
        supervision, data.retention.loss_options(supervision, data.teacher), data.teacher
    )
    tuning.run(detector, FeatureCache(detector, "decoder", "student", data.cache), data.retention.new_ids, 200)
    old_after, new_after = ap()
    assert old_before < 0.8 < 0.9 < old_after and new_after > new_before + 0.05
    assert all(map(torch.equal, encoder, detector.encoder.parameters()))
    assert all(weight.grad is None for weight in detector.parameters())
