import pickle
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dino_extend.core.batch import Labels
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.transforms import KEY, UserTransforms
from dino_extend.spec.target import Target
from tests.data.transforms.factories import album, mine, vision

pytestmark = pytest.mark.filterwarnings("error")

CLASSES = ["BG", "cat", "dog"]
# A ground-truth box, a pseudo-label and a crowd, each painted in a channel of its own.
BOXES = [(10, 10, 50, 40), (70, 30, 110, 80), (130, 60, 190, 110)]
FACTS = [(1, 1.0, False, False), (2, 0.75, True, False), (2, 1.0, False, True)]  # as in Labels, after the boxes
LABELS = Labels(torch.tensor(BOXES).float(), *map(torch.tensor, zip(*FACTS, strict=True)))
FLOAT = vision("ToDtype", dtype={"_target_": "torch.float32"}, scale=True)


def pipeline(*entries):
    if "albumentations." in str(entries):
        pytest.importorskip("albumentations")
    return UserTransforms([Target(entry) for entry in entries], CLASSES)


def run(transforms, seed=0, labels=LABELS):
    image = Image.new("RGB", (200, 120))
    for box, color in zip(BOXES, ("red", "lime", "blue"), strict=True):
        image.paste(color, box)
    return transforms(image, labels, [seed], Path("scene.jpg"))


def facts(labels):
    return list(zip(*(column.tolist() for column in labels[1:]), strict=True))


def painted(image, fact):
    return image.getchannel(FACTS.index(fact)).point(lambda value: 255 * (value > 127)).getbbox()


GEOMETRY = {
    "crop": [vision("RandomResizedCrop", size=[90, 100], scale=[0.2, 0.6])],
    "iou crop": [vision("RandomIoUCrop"), vision("SanitizeBoundingBoxes")],
    "own compose": [mine("crop_and_sanitize")],
    "tensors": [vision("ToImage"), FLOAT, vision("RandomCrop", size=90), vision("ToPureTensor")],
    "other box format": [vision("ConvertBoundingBoxFormat", format="CXCYWH"), vision("RandomCrop", size=90)],
    "albumentations crop": [album("RandomResizedCrop", size=[90, 100], scale=[0.2, 0.6])],
    "one of": [album("OneOf", transforms=[album("RandomCrop", height=90, width=90), album("VerticalFlip")], p=1)],
    "mixed": [vision("RandomApply", transforms=[album("RandomCrop", height=90, width=90), FLOAT, album("D4")], p=0.8)],
}


@pytest.mark.parametrize("name", GEOMETRY)
def test_every_kind_of_box_follows_the_image(name):
    transforms, counts = pipeline(*GEOMETRY[name]), set()
    for seed in range(25):
        image, labels = run(transforms, seed)
        assert image.mode == "RGB"
        counts.add(len(labels.boxes))
        for box, fact in zip(labels.boxes, facts(labels), strict=True):
            if (box[2:] - box[:2]).min() > 2:
                assert box.tolist() == pytest.approx(painted(image, fact), abs=2)
    assert max(counts) > 1 and min(counts) < 3


@pytest.mark.parametrize("name", GEOMETRY)
def test_an_image_may_have_no_boxes(name):
    _, labels = run(pipeline(*GEOMETRY[name]), labels=LABELS.where(torch.zeros(3, dtype=torch.bool)))
    assert labels.boxes.shape == (0, 4)
    assert [column.dtype for column in labels] == [column.dtype for column in LABELS]


@pytest.mark.parametrize(
    "entries",
    [
        [vision("RandomErasing", p=1, value=128)],
        [FLOAT, vision("RandomErasing", p=1, value="random")],
        [vision("GaussianNoise")],
        [vision("Grayscale")],
        [album("ToFloat"), album("GaussNoise", p=1), album("ToTensorV2")],
    ],
)
def test_a_change_of_pixels_leaves_the_boxes(entries):
    image, labels = run(pipeline(*entries))
    assert (image.mode, image.size) == ("RGB", (200, 120)) and image != run(pipeline())[0]
    assert torch.allclose(labels.boxes, LABELS.boxes) and facts(labels) == FACTS


def test_an_albumentations_compose_keeps_its_filters():
    filters = {"format": "coco", "label_fields": ["names"], "min_area": 1500}
    _, labels = run(pipeline(album("Compose", transforms=[album("HorizontalFlip", p=1)], bbox_params=filters)))
    assert facts(labels) == FACTS[1:]
    assert labels.boxes[0].tolist() == pytest.approx([90, 30, 130, 80])


def test_changing_only_boxes_and_labels_keeps_scores_and_crowds_right():
    _, labels = run(pipeline(mine("reverse_drop_and_add", label=2)))
    assert labels.boxes.tolist() == [list(BOXES[2]), list(BOXES[1]), [1, 2, 3, 4]]
    assert facts(labels) == [FACTS[2], FACTS[1], (2, 1.0, False, False)]


def test_every_label_has_a_class_name():
    assert facts(run(pipeline(mine("keep_class", name="dog")))[1]) == FACTS[1:]


@pytest.mark.parametrize(
    "entry", [mine("patches"), vision("ColorJitter", hue=0.5), album("Affine", rotate=[-40, 40], p=1)]
)
def test_the_seed_alone_decides_the_result(entry):
    transforms = pipeline(entry)
    first = [run(transforms, seed)[0].tobytes() for seed in range(4)]
    copy = pickle.loads(pickle.dumps(transforms))
    assert [run(copy, seed)[0].tobytes() for seed in (3, 2, 1, 0)] == first[::-1]
    assert len(set(first)) == 4


def test_the_callers_generators_are_left_alone():
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: run(pipeline(mine("patches")))) == draws(lambda: None)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (mine("faulty", fault="raises"), r"KeyError: 'masks' \(.*factories.py, line \d+\). The image was scene.jpg"),
        (mine("faulty", fault="no return"), r"returned nothing. It must return \(image, target\)"),
        (mine("faulty", fault="only the image"), r"must return \(image, target\)"),
        (mine("faulty", fault="swapped"), "returned a dict as the image"),
        (mine("faulty", fault="only boxes"), "returned a BoundingBoxes as the target"),
        (mine("faulty", fault="channels last"), r"A tensor must be \(3, height, width\)"),
        (mine("faulty", fault="empty crop"), "no pixels"),
        (mine("faulty", fault="normalises"), "Do not normalise"),
        (mine("faulty", fault="fewer boxes"), "`boxes` and `labels` together"),
        (mine("faulty", fault="unknown label"), "the label 77"),
        (mine("faulty", fault="names as labels"), "`labels` that cannot be read"),
        (mine("faulty", fault="reversed box"), "ends before it starts"),
        (mine("faulty", fault="nan box"), "NaN"),
        (mine("faulty", fault="not callable"), "not a transform"),
        (mine("not_a_factory"), "Name a factory"),
        (vision("Normalize", mean=[0], std=[1]), "normalise images twice"),
        (album("OneOf", transforms=[album("Normalize")]), r"\.transforms\.0 .* normalise images twice"),
        (vision("ColorJitter", brightnes=1), "unexpected keyword argument 'brightnes'"),
        (album("HorizontalFlip", prob=1), "'prob' are not valid"),
        (album("RandomResizedCrop", height=9, width=9), "size"),
        (vision("RandAugment"), "BoundingBoxes are not supported"),
        (vision("Compose", transforms=[vision("RandomCrop", size=500)]), r"\.transforms\.0 .*\(200 x 120\)"),
        (vision("Compose", transforms=["ColorJitter"]), r"\.transforms\.0 is 'ColorJitter'"),
        ({"_target_": "torchvision.transforms.ColorJitter"}, "Use torchvision.transforms.v2.ColorJitter"),
    ],
)
def test_a_mistake_names_its_entry_and_cause(entry, message):
    with pytest.raises(DinoExtendError) as raised:
        run(pipeline(vision("Identity"), entry))
    assert str(raised.value).startswith(f"{KEY}.1")
    assert re.search(message, str(raised.value))
