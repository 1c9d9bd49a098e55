import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import to_dtype, to_pil_image

from dino_extend import DinoExtendError, PseudoLabelDataset, loss_mask
from tests.plugin.samples import BLUE, BOXES, CLASSES, GREEN, HEIGHT, RED, WIDTH, Gains, read_off, scene, target

SIZE = torch.tensor([WIDTH, HEIGHT] * 2)


def wrapped(*items, teacher=read_off, **options):
    return PseudoLabelDataset(list(items), teacher, CLASSES, "blue", **options)


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image,
        to_pil_image,
        tv_tensors.Image,
        lambda image: to_dtype(image, torch.uint8, scale=True),
        lambda image: np.array(to_pil_image(image.flip(0)))[..., ::-1],  # as from OpenCV
    ],
)
def test_confident_boxes_become_targets_and_uncertain_ones_ignore_regions(convert):
    given = convert(scene())
    ((image, made),) = wrapped((given, target(BLUE) | {"image_id": 7, "masks": torch.zeros(1, HEIGHT, WIDTH)}))
    assert image is given and made["image_id"] == 7 and "masks" not in made
    assert type(made["boxes"]) is torch.Tensor and made["boxes"].tolist() == [BOXES[BLUE], BOXES[RED]]
    assert made["labels"].tolist() == [BLUE, RED] and made["model_labelled"].tolist() == [False, True]
    assert made["area"].tolist() == [400, 600] and made["ignore_labels"].tolist() == [GREEN]
    assert (made["ignore_boxes"] * SIZE).round().tolist() == [BOXES[GREEN]]


def test_images_without_boxes_are_labelled_even_if_others_have_that_class():
    empty = [None, {}, [], {"image_id": 1}, {"boxes": [], "labels": []}, {"boxes": torch.zeros(0, 4), "labels": []}]
    items = [(scene(), target(RED)), scene(), *((scene(), each) for each in empty)]
    assert [made["model_labelled"].tolist() for _, made in wrapped(*items)] == [[False]] + [[True]] * 7
    _, made = wrapped(*items, labelled_classes=["red", GREEN])[-1]
    assert made["boxes"].shape == made["ignore_boxes"].shape == (0, 4) and made["labels"].dtype == torch.int64


def test_boxes_keep_their_format():
    boxes = tv_tensors.BoundingBoxes([[70, 30, 20, 20]], format="XYWH", canvas_size=(HEIGHT, WIDTH))
    _, made = wrapped((scene(), {"boxes": boxes, "labels": [BLUE]}))[0]
    assert made["boxes"].format == boxes.format and made["boxes"].tolist() == [[70, 30, 20, 20], [10, 10, 20, 30]]
    assert (made["ignore_boxes"] * SIZE).round().tolist() == [BOXES[GREEN]]


def test_every_kind_of_box_follows_the_transforms():
    steps = v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((HEIGHT, 40)), v2.SanitizeBoundingBoxes()])
    image, made = wrapped((scene(red=0.2, green=0.8), target(BLUE)), transforms=steps)[0]
    assert image.shape == (3, HEIGHT, 40) and not len(made["ignore_boxes"])
    assert made["labels"].tolist() == [GREEN] and made["boxes"].tolist() == [[10, 5, 30, 25]]
    _, made = wrapped((scene(), target(BLUE)), transforms=steps)[0]
    assert not len(made["boxes"]) and (made["ignore_boxes"] * torch.tensor([40, HEIGHT] * 2)).tolist() == [
        [10, 5, 30, 25]
    ]


def test_a_detection_that_does_not_survive_the_mirror_is_only_ignored():
    def stuck(images):
        return [target(RED) | {"scores": [0.9]} for _ in images]

    assert wrapped(scene(), teacher=stuck)[0][1]["ignore_labels"].tolist() == [RED]
    assert wrapped(scene(), teacher=stuck, confirm_labels=False)[0][1]["labels"].tolist() == [RED]
    assert wrapped(scene(), thresholds={"green": 0.15})[0][1]["labels"].tolist() == [RED, GREEN]


def test_the_model_behind_the_teacher_is_left_alone_and_not_kept(capsys):
    model = Gains().double()  # as with a device, the images must be made to suit it
    model.head.eval()
    dataset = wrapped(scene(), teacher=lambda images: model(images))
    assert model.training and model.norm.training and not model.head.training
    assert model.norm.num_batches_tracked == 0
    assert "hardly show red, green" in (printed := capsys.readouterr().err) and "train.retention" not in printed
    model.gains.data.zero_()
    assert pickle.loads(pickle.dumps(dataset))[0][1]["labels"].tolist() == [RED]


class Noise:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.rand(3, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": []}, "no items in the dataset"),
        ({"dataset": ChainDataset([])}, "A ChainDataset cannot be the dataset"),
        ({"dataset": Noise()}, "Item 0 of the dataset differs each time"),
        ({"dataset": [("a.jpg", {})]}, "has a str for its image"),
        ({"dataset": [(scene().permute(1, 2, 0), {})]}, r"Tensor of shape \(60, 100, 3\) for its image"),
        ({"dataset": [(scene(), [{"bbox": [1, 2, 3, 4]}])]}, "a list for its target.*wrap_dataset"),
        ({"dataset": [(scene(), {"bboxes": [], "image_id": 1, "labels": [1]})]}, r'shape \(0, 4\) and 1 "labels"'),
        ({"dataset": [(scene(), {"bboxes": []})]}, "with the keys bboxes"),
        ({"dataset": [(scene(), {"boxes": [[9, 9, 2, 2]], "labels": [1]})]}, r"the box \[9.0, 9.0, 2.0, 2.0\]"),
        ({"dataset": [(scene(), target(RED) | {"labels": ["red"]})]}, "not numbers"),
        ({"classes": CLASSES[1:]}, "has the label 3, but classes names only 0 to 2"),
        ({"classes": {"blue": 3}}, "Map labels"),
        ({"new_classes": ["bleu"]}, "Did you mean 'blue'"),
        ({"new_classes": CLASSES[1:]}, "none to keep"),
        ({"thresholds": {"red": 40}}, "at most 1"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"teacher": "model.pth"}, "not a str"),
        ({"teacher": lambda images: {"loss": 1}}, "returned {'loss': 1}. Return a list"),
        ({"teacher": lambda images: [target(RED) | {"scores": [4.0]}]}, "a probability"),
    ],
)
def test_mistakes_are_named(arguments, message):
    valid = {"dataset": [(scene(), target(BLUE))], "teacher": read_off, "classes": CLASSES, "new_classes": "blue"}
    with pytest.raises(DinoExtendError, match=message):
        PseudoLabelDataset(**valid | arguments)


@pytest.mark.parametrize(("scale", "box_format"), [(1, "xyxy"), (3, "xywh"), (1 / SIZE, "cxcywh")])
def test_the_mask_hides_only_the_class_of_a_region_and_never_an_object(scale, box_format):
    def converted(boxes):
        return box_convert(torch.as_tensor(boxes).float() * scale, "xyxy", box_format)

    crowd = {"boxes": [[65, 0, 100, 60], BOXES[BLUE]], "labels": [BLUE, BLUE], "iscrowd": [1, 0]}
    targets = [made | {"boxes": converted(made["boxes"])} for _, made in wrapped((scene(), crowd), scene(0, 0, 0))]
    on_green, inside_green, inside_crowd = [41, 6, 60, 25], [45, 10, 50, 15], [70, 2, 80, 12]
    boxes = converted([on_green, inside_green, inside_crowd, BOXES[BLUE], BOXES[RED]]).expand(2, -1, -1)
    mask = loss_mask(boxes, targets, [(SIZE * scale)[[1, 0]]] * 2, len(CLASSES), box_format=box_format)
    assert mask.shape == (2, 5, 4) and (~mask).nonzero().tolist() == [[0, 0, GREEN], [0, 2, BLUE]]


def test_the_mask_needs_the_wrappers_targets():
    with pytest.raises(DinoExtendError, match="Keep every key"):
        loss_mask(torch.zeros(1, 2, 4), [target(RED)], [(1, 1)], 4)
    with pytest.raises(DinoExtendError, match="1 targets and 2 image_sizes"):
        loss_mask(torch.zeros(1, 2, 4), [target(RED)], (HEIGHT, WIDTH), 4)


def test_thresholds_may_be_given_as_on_the_command_line():
    ((_, made),) = wrapped((scene(), target(BLUE)), thresholds=["green=0.15"])
    assert made["labels"].tolist() == [BLUE, RED, GREEN]


def in_fractions(entry):
    return entry | {"boxes": entry["boxes"].as_subclass(torch.Tensor) / SIZE}


@pytest.mark.parametrize("format", ["xyxy", "cxcywh"])
def test_a_datasets_boxes_in_fractions_are_refused(format):
    given = target(BLUE) | {"boxes": box_convert(target(BLUE)["boxes"] / SIZE, "xyxy", format)}
    with pytest.raises(DinoExtendError, match=r"Item 1 .* like fractions"):
        wrapped((scene(), target(BLUE)), (scene(), given))


def test_fractions_from_the_teacher_the_transforms_and_the_loss_are_refused():
    item = (scene(), target(BLUE))
    with pytest.raises(DinoExtendError, match="detector's boxes look like fractions"):
        wrapped(item, teacher=lambda images: list(map(in_fractions, read_off(images))))
    with pytest.raises(DinoExtendError, match="transforms gave boxes that look like fractions"):
        wrapped(item, transforms=lambda image, made: (image, in_fractions(made)))[0]
    made = wrapped(item)[0][1]
    with pytest.raises(DinoExtendError, match="loss_mask got boxes that look like fractions"):
        loss_mask([made["boxes"] / SIZE], [made], [(HEIGHT, WIDTH)], len(CLASSES))


def test_a_sliver_in_the_corner_is_no_fraction():
    ((_, made),) = wrapped((scene(red=0), target(BLUE) | {"boxes": torch.tensor([[0, 0, 0.5, 1]])}))
    assert made["labels"].tolist() == [BLUE]


def test_too_many_boxes_in_an_item_are_refused():
    with pytest.raises(DinoExtendError, match="10,001 boxes, over the limit of 10,000"):
        wrapped((scene(), target(*[BLUE] * 10_001)))
