"""Each framework loads what `remap` writes. A test skips where its framework is not installed."""

import numpy as np
import pytest
import torch

from dino_extend import inspect, remap
from tests.checkpoint.samples import mmdetection_weights, save
from tests.tao_cases import CASES, make_batch, make_state_dict
from tests.tao_peer import tao_outputs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("case", "layout"), [("peoplenet", 5), ("peoplenet_tao7", 7)])
def test_tao(tmp_path, case, layout):
    before = np.load(CASES / f"{case}.npz")  # what TAO computes from these weights
    images = make_batch(int(before["batch_seed"]))[0][:1]
    output = remap(save(tmp_path / "a.pth", make_state_dict(case)), "Baseball bat", classes="peoplenet").output
    logits, boxes = tao_outputs(output, images, layout=layout, num_classes=5)
    np.testing.assert_allclose(logits[..., :4], before["pred_logits"][:1], rtol=0, atol=1e-5)
    np.testing.assert_allclose(boxes, before["pred_boxes"][:1], rtol=0, atol=1e-5)


def test_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download("facebook/detr-resnet-50", allow_patterns=["*.json", "*.safetensors"])
    except OSError:
        pytest.skip("facebook/detr-resnet-50 cannot be downloaded")
    output = remap(folder, "Drone", output=tmp_path / "out").output
    old = transformers.DetrForObjectDetection.from_pretrained(folder)
    new, loading = transformers.DetrForObjectDetection.from_pretrained(output, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["mismatched_keys"]
    assert new.config.id2label == {**old.config.id2label, 91: "Drone"}
    images = make_batch()[0]
    with torch.no_grad():
        before, after = old(images), new(images)
    torch.testing.assert_close(after.logits[..., [*range(91), 92]], before.logits, rtol=0, atol=1e-5)
    assert torch.equal(after.pred_boxes, before.pred_boxes)


def test_mmengine(tmp_path):
    mmengine = pytest.importorskip("mmengine")
    from mmengine.runner.checkpoint import load_checkpoint

    def model(classes):
        root = torch.nn.Module()
        for key, tensor in mmdetection_weights(classes).items():
            *parents, name = key.split(".")
            module = root
            for parent in parents:
                module = module._modules.setdefault(parent, torch.nn.Module())
            module.register_buffer(name, torch.zeros(3, 4) if key == "query_embedding.weight" else tensor)
        return root

    hub = mmengine.MessageHub.get_instance("test_mmengine")
    hub.update_scalar("train/loss", 1.0)
    meta = {"dataset_meta": mmengine.ConfigDict(classes=("cat", "dog", "cow"))}
    old, new = model(3), model(4)
    source = save(tmp_path / "a.pth", {"state_dict": old.state_dict(), "meta": meta, "message_hub": hub.state_dict()})
    assert inspect(source).classes == ("cat", "dog", "cow")
    loaded = load_checkpoint(new, str(remap(source, "Bat").output), strict=True)
    assert loaded["meta"]["dataset_meta"]["classes"] == ("cat", "dog", "cow", "Bat")
    key = "bbox_head.cls_branches.6.weight"
    assert torch.equal(new.state_dict()[key][:3], old.state_dict()[key])
