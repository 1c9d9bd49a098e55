import pytest
import torch

import dino_extend
from dino_extend import DinoExtendError
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.detections import DetectorOutput, QuerySet, select_top
from dino_extend.deploy.runtime import open_model
from dino_extend.toy import DETECTOR
from tests.deploy import faults
from tests.deploy.faults import after, as_taos, onnx


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return faults.toy_project(tmp_path_factory.mktemp("runtime"), images=5)


def per_class(toy, model, *overrides):
    scores = dino_extend.evaluate(toy.spec, [f"evaluate.checkpoint={model}", *overrides]).scores
    return {entry.name: entry.ap for entry in scores.listed().values()}


def test_selection_equals_the_detectors():
    detector = build_detector(open_checkpoint(DETECTOR))
    with torch.no_grad():
        output = detector(torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
    ours = select_top(output, [QuerySet(output.pred_boxes.shape[1], (0, 1))], 7)
    assert all(map(torch.equal, ours, detector.select(output, 7)))


def test_each_set_of_queries_gives_its_own_best():
    logits = torch.tensor([[[5.0, 9], [4, 9], [9, -3]]])
    scores, columns, _ = select_top(
        DetectorOutput(logits, torch.ones(1, 3, 4)), [QuerySet(2, (0,)), QuerySet(1, (1,))], 1
    )
    assert columns.tolist() == [[0, 1]] and torch.equal(scores, torch.tensor([[5.0, -3]]).sigmoid())


def test_evaluate_takes_ours_and_taos_in_place_of_a_checkpoint(toy, tmp_path, capsys):
    expected = pytest.approx(per_class(toy, DETECTOR), abs=1e-3)
    assert per_class(toy, toy.onnx, "evaluate.input_width=96", "evaluate.input_height=96") == expected
    assert "takes only 64 x 64" in capsys.readouterr().err
    taos = toy.changed(tmp_path / "tao.onnx", as_taos)
    assert per_class(toy, taos) == expected and "names from the data" in capsys.readouterr().err
    assert per_class(toy, taos, "model.classes=BG,square,circle")["circle"] < 0.5
    (tmp_path / "labels.txt").write_text("unknown\ncircle\nunknown\n")
    assert list(per_class(toy, taos)) == ["circle"]


def test_inference_and_compare_take_an_onnx_file(toy, tmp_path):
    ours, theirs = (
        dino_extend.inference(checkpoint=model, images=toy.folder / "scenes/images", output=tmp_path / model.suffix[1:])
        for model in (toy.onnx, DETECTOR)
    )
    assert ours.classes == ["BG", *theirs.classes] and sum(map(len, ours.detections.values())) > 3
    for one, other in zip(ours.detections.values(), theirs.detections.values(), strict=True):
        assert one.labels.tolist() == (other.labels + 1).tolist() and one.boxes == pytest.approx(other.boxes, abs=0.1)
    compared = dino_extend.compare(DETECTOR, toy.onnx, toy.spec, max_drop=0.1)
    assert compared.ok and [change.name for change in compared.comparison.old] == ["circle", "square"]


@pytest.mark.parametrize("contents", [b"", b"not a model\n", b"PK\x03\x04" * 9, None])
def test_a_file_that_is_not_whole_onnx_is_named(toy, tmp_path, contents):
    (tmp_path / "bad.onnx").write_bytes(toy.onnx.read_bytes()[:100_000] if contents is None else contents)
    with pytest.raises(DinoExtendError, match=r"bad\.onnx is not an ONNX file, or is cut short"):
        open_model(tmp_path / "bad.onnx")


def test_other_models_are_refused(toy, tmp_path):
    def renamed(model):
        model.graph.output[0].name = "scores"

    def grey(model):
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1

    cases = [
        ([renamed], "gives scores, pred_boxes, but a DINO"),
        ([grey], r"shape \['\?', 1, 64, 64\]"),
        ([after("pred_boxes", "Gather", [0, 1], axis=2), as_taos], r"\[queries, 4\]"),
        ([faults.metadata(classes=("BG", "a", "b", "c"))], "not what its metadata says"),
    ]
    for planted, message in cases:
        with pytest.raises(DinoExtendError, match=message):
            open_model(toy.changed(tmp_path / "other.onnx", *planted))
    for path, message in (
        (tmp_path / "absent.onnx", "Cannot read"),
        (DETECTOR, "is a checkpoint"),
        ("a.etlt", "encry"),
    ):
        with pytest.raises(DinoExtendError, match=message):
            open_model(path)


def test_weights_in_another_file_are_read_or_missed(toy, tmp_path):
    onnx.save(onnx.load(toy.onnx), tmp_path / "split.onnx", save_as_external_data=True, location="weights")
    images = torch.ones(1, 3, 64, 64)
    assert torch.equal(open_model(tmp_path / "split.onnx")(images).pred_boxes, open_model(toy.onnx)(images).pred_boxes)
    (tmp_path / "weights").unlink()
    with pytest.raises(DinoExtendError, match="weights in another file"):
        open_model(tmp_path / "split.onnx")


def test_a_file_whose_input_and_outputs_are_half_runs(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
    half (float16[1, 3, 2, 2] inputs) => (float16[1, 3, 4] pred_logits, float16[1, 3, 4] pred_boxes) {
        shape = Constant <value_ints = [1, 3, 4]> ()
        pred_boxes = Reshape (inputs, shape)
        pred_logits = Cast <to = 10> (pred_boxes)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "half.onnx")
    assert torch.equal(open_model(tmp_path / "half.onnx")(torch.ones(2, 3, 2, 2)).pred_logits, torch.ones(2, 3, 4))


def test_nan_points_to_verify(toy, tmp_path):
    with pytest.raises(DinoExtendError, match="gives NaN"):
        per_class(toy, toy.changed(tmp_path / "nan.onnx", faults.overflowing))
