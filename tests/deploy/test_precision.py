import pytest
import torch

from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.deploy.detection_check import DetectionCheck
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.deploy.parity import check_parity
from dino_extend.deploy.precision import to_half
from dino_extend.ops.onnx_plugin import runnable
from dino_extend.toy import DETECTOR
from tests.add_ons import with_add_on
from tests.deploy.graphs import batch, onnx, random_detector, traced

HALF = onnx.TensorProto.FLOAT16


def square():
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1,2,2] x) => (float[1,2,2] y)'
        "{ product = MatMul(x, x) y = Abs(product) }"
    )


def test_only_heavy_layers_become_half():
    detector = random_detector()
    model = traced(detector)
    size = model.ByteSize()
    to_half(model)
    model = runnable(model)
    onnx.checker.check_model(model, full_check=True)
    types = {
        each.name: each.type.tensor_type.elem_type for each in onnx.shape_inference.infer_shapes(model).graph.value_info
    }
    half = [node for node in model.graph.node if types.get(node.output[0]) == HALF and node.op_type != "Cast"]
    assert {"Conv", "MatMul", "Gemm"} <= {node.op_type for node in half}
    assert not {"LayerNormalization", "Softmax", "Gather", "Sigmoid", "Sin", "TopK"} & {node.op_type for node in half}
    for part in ("sampling_offsets", "position", "proposals", "box_head", "class_head"):
        assert any(part in node.name for node in model.graph.node)
        assert not any(part in node.name for node in half)
    assert {each.type.tensor_type.elem_type for each in (*model.graph.input, *model.graph.output)} == {1}
    assert model.ByteSize() < size
    assert check_parity(detector, model, [batch()], 0.01).ok(0.01)


def test_an_add_ons_prototypes_and_refiner_stay_float32():
    model = traced(build_detector(with_add_on(open_checkpoint(DETECTOR), "new")).eval())
    to_half(model)
    inferred = onnx.shape_inference.infer_shapes(runnable(model)).graph
    halves = {each.name for each in inferred.value_info if each.type.tensor_type.elem_type == HALF}
    products = [node for node in inferred.node if node.op_type in ("MatMul", "Gemm", "Conv")]
    for part, is_half in (("prototypes", False), ("refiner", False), ("laterals", True)):
        assert {node.output[0] in halves for node in products if part in node.name} == {is_half}
    assert "GridSample" not in {node.op_type for node in inferred.node}


def test_the_cpu_rounds_and_overflows_as_a_gpu_would():
    model, x = square(), torch.tensor([[[1.0001, 0], [0, 300]]])
    assert Session(model)(x)["y"].flatten().tolist() == pytest.approx([1.0002, 0, 0, 90000])
    to_half(model)
    assert Session(model)(x)["y"].flatten().tolist() == [1, 0, 0, float("inf")]


def test_a_layer_whose_weights_do_not_fit_stays_float32():
    model = square()
    model.graph.initializer.append(onnx.numpy_helper.from_array(1e6 * torch.eye(2).numpy(), "weight"))
    model.graph.node[0].input[1] = "weight"
    to_half(model)
    assert Session(model)(torch.ones(1, 2, 2))["y"].unique().tolist() == [1e6]


@pytest.mark.parametrize(
    ("agreeing", "mAPs", "ok"),
    [(95, (None, None), True), (94, (None, None), False), (100, (0.5, 0.495), True), (100, (0.5, 0.48), False)],
)
def test_both_agreement_and_ap_must_hold(agreeing, mAPs, ok):
    assert DetectionCheck(10, 100, agreeing, *mAPs, harmed=()).ok is ok
    assert not DetectionCheck(10, 100, agreeing, *mAPs, harmed=("Face",)).ok
