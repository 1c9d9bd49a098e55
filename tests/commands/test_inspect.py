from dino_extend import inspect, remap
from tests.checkpoint.samples import mmdetection_weights, save
from tests.tao_cases import tiny_checkpoint


def words(result):
    return [line.split() for line in str(result).splitlines()]


def test_family_architecture_and_classes(tmp_path):
    source = tiny_checkpoint(tmp_path / "a.pth", 2)
    assert "labels.txt" in str(inspect(source))
    result = inspect(remap(source, "[red]Bat").output, classes="BG,Person")
    assert (result.family, result.architecture["queries"], result.why_not_trainable) == ("TAO DINO", "20", None)
    assert words(result)[-3:] == [["0", "BG", "not", "an", "object"], ["1", "Person"], ["2", "[red]Bat", "untrained"]]


def test_a_family_that_does_not_train_here(tmp_path):
    result = inspect(save(tmp_path / "a.pth", {"state_dict": mmdetection_weights(80)}), classes="coco")
    assert (result.family, result.architecture["queries"], result.classes[0]) == ("MMDetection DINO", "80", "person")
    assert "its own framework" in result.why_not_trainable
    assert result.why_not_trainable in str(result)
