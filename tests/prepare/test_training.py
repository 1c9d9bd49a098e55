from tests.datasets import OLD, coco, found, one_box_each, prepare, write_coco
from tests.tao_cases import tiny_checkpoint


def test_a_misspelt_class_is_found_before_training(tmp_path):
    source = write_coco(tmp_path, coco(["Person"], one_box_each("Person")))
    retention = {"thresholds": {"face": 0.5, "Bags": 0.5}}
    report = prepare(tiny_checkpoint(tmp_path / "base.pth", OLD), source, retention=retention).report
    (message,) = found(report, "error").values()
    assert "train.retention.thresholds: There is no class 'Bags'" in message and "Did you mean 'Bag'?" in message
