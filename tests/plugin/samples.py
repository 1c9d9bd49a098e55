"""Images in which each colour channel holds one object, and a model that reads them off."""

import pytorch_lightning as pl
import torch
from torch import nn
from torchvision.ops import masks_to_boxes

CLASSES = ["background", "red", "green", "blue"]
RED, GREEN, BLUE = 1, 2, 3
WIDTH, HEIGHT = 100, 60
BOXES = {RED: [10, 10, 30, 40], GREEN: [40, 5, 60, 25], BLUE: [70, 30, 90, 50]}
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def scene(red=0.8, green=0.2, blue=1.0):
    """Each object's brightness is the score that `read_off` gives it."""
    image = torch.zeros(3, HEIGHT, WIDTH)
    for plane, brightness, (left, top, right, bottom) in zip(image, (red, green, blue), BOXES.values(), strict=True):
        plane[top:bottom, left:right] = brightness
    return image


def target(*labels):
    return {"boxes": torch.tensor([BOXES[label] for label in labels]).float(), "labels": torch.tensor(labels)}


def read_off(images, labels=(RED, GREEN)):
    found = []
    for image in images:
        seen = [label for label in labels if image[label - 1].any()]
        planes = image[[label - 1 for label in seen]]
        boxes = masks_to_boxes(planes > planes.amax((1, 2), keepdim=True) / 2) + torch.tensor([0, 0, 1, 1])
        found.append({"boxes": boxes, "scores": planes.amax((1, 2)).clamp(max=1), "labels": torch.tensor(seen)})
    return found


class Gains(nn.Module):
    """Scales each channel, and so each class's score. It begins blind to blue."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.tensor([1.0, 1.0, 0.0]))
        self.norm, self.head = nn.BatchNorm1d(1), nn.Linear(1, 1)

    def forward(self, images):
        self.norm(torch.stack(images).view(-1, 1))
        return read_off([image * self.gains.clamp(min=0)[:, None, None] for image in images], BOXES)


def learner(package=pl):
    class Learner(package.LightningModule):
        """Each optimizer step lowers red's gain by 0.25 and raises blue's as much."""

        def __init__(self):
            super().__init__()
            self.model = Gains()

        def training_step(self, batch):
            assert self.model.training
            gains, inputs = self.model.gains, batch.view(-1, 1)
            return gains[0] - gains[2] + self.model.head(self.model.norm(inputs) + inputs).square().mean() / 100

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(8.0), batch_size=2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    return Learner()
