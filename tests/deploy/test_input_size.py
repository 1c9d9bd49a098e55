import pytest

from dino_extend import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.detection_check import RESIZING, DetectionCheck
from dino_extend.deploy.input_size import SizeChoice
from dino_extend.spec.tasks import ExportSpec

SMALL = Preprocessing(short_side=256, max_side=448)
TAO = {"input_width": 960, "input_height": 544}


def check(agreeing, onnx_mAP=0.48, confident=100, boxes=50):
    return DetectionCheck(24, confident, agreeing, 0.48, onnx_mAP, (), boxes, RESIZING)


@pytest.mark.parametrize(
    ("keys", "trained", "image", "has_samples", "sizes"),
    [
        ({}, Preprocessing(), None, False, [(960, 544)]),
        ({}, Preprocessing(), (1920, 1080), False, [(960, 544)]),
        ({}, Preprocessing(), (640, 480), True, [(960, 544), (1066, 800)]),
        ({}, Preprocessing(), (640, 480), False, [(1066, 800)]),
        ({}, Preprocessing(), (480, 640), True, [(800, 1066)]),
        ({}, SMALL, (512, 768), False, [(256, 384)]),
        ({}, SMALL, None, False, [(448, 254)]),
        ({}, Preprocessing(stretch_to=(640, 640)), (768, 512), True, [(640, 640)]),
        (TAO, SMALL, (768, 512), True, [(960, 544)]),
        ({"input_width": 1280}, Preprocessing(), None, False, [(1280, 544)]),
    ],
)
def test_the_sizes_that_are_tried(keys, trained, image, has_samples, sizes):
    assert SizeChoice(ExportSpec(**keys), trained, image, has_samples).candidates() == sizes


def test_taos_size_must_be_nearly_as_good():
    choice = SizeChoice(ExportSpec(), Preprocessing(), (640, 480), True)
    assert choice.is_as_good((960, 544), check(95, 0.47))
    assert not any(choice.is_as_good((960, 544), each) for each in (check(85), check(95, 0.45)))


def test_a_loss_is_an_error_unless_the_user_chose_the_size(capsys):
    choice = SizeChoice(ExportSpec(), SMALL, (768, 512), True)
    choice.judge((384, 256), check(2, 0.3, confident=4, boxes=3))  # too few to tell
    for loss in (check(70), check(95, 0.17)):
        with pytest.raises(DinoExtendError, match="changes the detections"):
            choice.judge((384, 256), loss)
    SizeChoice(ExportSpec(**TAO), SMALL, (768, 512), True).judge((960, 544), check(70))
    assert "Warning: Stretching the images to 960 x 544" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "image", "message"),
    [({}, None, "stores no shape"), (TAO, (768, 512), "sees its images at 384 x 256"), ({}, (768, 512), "")],
)
def test_a_size_that_could_not_be_checked(keys, image, message, capsys):
    choice = SizeChoice(ExportSpec(**keys), SMALL, image, False)
    choice.judge(choice.candidates()[0], None)
    said = capsys.readouterr().err
    assert message in said and bool(said) == bool(message)
