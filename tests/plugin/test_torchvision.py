"""The manual's example, on a tiny RetinaNet that is first trained on circles and squares."""

import copy
import json
import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.retinanet import RetinaNetClassificationHead
from torchvision.ops import Conv2dNormActivation, box_convert
from torchvision.transforms import v2

from dino_extend import RetentionReport
from dino_extend.toy.scenes import SCENE_SIDE, SHAPES, write_scenes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

MANUAL = Path(__file__).parents[2] / "docs/other-models.md"
CLASSES = ["background", *SHAPES]
SIDE, WIDTH = 64, 32
TO_TENSOR = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def scenes(folder, count, seed, labelled):
    """As (PIL image, target) items."""
    write_scenes(folder, count, seed=seed, labelled=labelled)
    coco, items = json.loads((folder / "annotations.json").read_text()), []
    for entry in coco["images"]:
        own = [box for box in coco["annotations"] if box["image_id"] == entry["id"]]
        boxes = torch.tensor([box["bbox"] for box in own]).view(-1, 4) * SIDE / SCENE_SIDE
        labels = torch.tensor([CLASSES.index(labelled[box["category_id"] - 1]) for box in own]).long()
        image = Image.open(folder / "images" / entry["file_name"]).resize((SIDE, SIDE))
        items.append((image, {"boxes": box_convert(boxes, "xywh", "xyxy"), "labels": labels}))
    return items


def retinanet():
    layers = [(3, 16, 2), (16, WIDTH, 2), (WIDTH, WIDTH, 1), (WIDTH, WIDTH, 2), (WIDTH, WIDTH, 1)]
    backbone = nn.Sequential(*(Conv2dNormActivation(before, after, stride=stride) for before, after, stride in layers))
    backbone.out_channels = WIDTH
    anchors = AnchorGenerator(((16, 21),), ((1.0,),))
    model = RetinaNet(backbone, len(CLASSES) - 1, SIDE, SIDE, anchor_generator=anchors, topk_candidates=50)
    for head in model.head.children():
        head.conv = Conv2dNormActivation(WIDTH, WIDTH)  # in place of four layers without norms, which learn slowly
    return model


def add_class(model):
    """Each anchor gets one more row, which starts as RetinaNet's own do."""
    head, anchors = model.head.classification_head, model.head.classification_head.num_anchors
    old, new = head.cls_logits, RetinaNetClassificationHead(WIDTH, anchors, len(CLASSES)).cls_logits
    for wide, narrow in zip(new.parameters(), old.parameters(), strict=True):
        wide.data.unflatten(0, (anchors, -1))[:, :-1] = narrow.data.unflatten(0, (anchors, -1))
    head.cls_logits, head.num_classes = new, len(CLASSES)


class Plain(pl.LightningModule):
    def __init__(self, model, lr):
        super().__init__()
        self.model, self.lr = model, lr

    def training_step(self, batch):
        return sum(self.model(*batch).values())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def fine_tune(model, items, epochs, lr, callbacks=()):
    items = [(TO_TENSOR(image), target) for image, target in items]
    loader = DataLoader(items, batch_size=8, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=epochs, callbacks=list(callbacks), **quiet).fit(Plain(model, lr), loader)


def test_it_forgets_without_the_plugin_and_not_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, old_set = retinanet(), scenes(tmp_path / "old", 320, 0, SHAPES[:2])
    fine_tune(model, old_set, epochs=8, lr=3e-3)
    fine_tune(model, old_set, epochs=2, lr=3e-4)
    add_class(model)
    train_set, val_set = scenes(tmp_path / "train", 160, 1, SHAPES[2:]), scenes(tmp_path / "val", 64, 2, SHAPES)

    unprotected = copy.deepcopy(model)
    without = RetentionReport(val_set, unprotected, CLASSES, "triangle", output_dir="plain", every_n_epochs=0)
    fine_tune(unprotected, train_set, epochs=10, lr=1e-3, callbacks=[without])
    names = {"model": model, "train_set": train_set, "val_set": val_set}
    exec(re.search(r"```python\n(import pytorch_lightning.*?)```", MANUAL.read_text(), re.DOTALL)[1], names)
    report = names["report"]

    lost, kept = without.comparison.means(), report.comparison.means()
    assert lost["old_mAP_before"] == kept["old_mAP_before"] > 0.7
    assert without.verdict.status == "lost" and lost["old_mAP_after"] < 0.3
    assert "PseudoLabelDataset" in without.verdict.advice
    # Not the verdict: its tolerance of 2 points is within what another processor's rounding can change.
    assert kept["old_mAP_after"] > kept["old_mAP_before"] - 0.05 and kept["new_mAP"] > 0.6
    assert report.verdict.headline in report.report.read_text()
