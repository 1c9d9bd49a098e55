import numpy as np
import pytest
import torch

from dino_extend.ops import reference
from dino_extend.ops.onnx_plugin import PLUGIN, has_plugin, runnable

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

LEVELS = [(5, 7), (3, 2), (1, 1)]
NAMES = ["value", "shapes", "starts", "locations", "weights"]


def attend(value, locations, weights, opset=17, domain="nvidia", integers=np.int32):
    """Through a graph of one plugin node, whose levels are not even constants."""
    arrays = [value.numpy(), integers(LEVELS), integers([0, 35, 41]), locations.numpy(), weights.numpy()]
    helper, feeds = onnx.helper, dict(zip(NAMES, arrays, strict=True))
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in feeds.items()
    ]
    node = helper.make_node(PLUGIN, NAMES, ["out"], domain=domain, version="1", namespace="")
    graph = helper.make_graph([node], "one", inputs, [helper.make_empty_tensor_value_info("out")])
    opsets = [helper.make_opsetid(name, opset) for name in {"", domain}]
    model = helper.make_model(graph, ir_version=7, opset_imports=opsets)
    plain = runnable(model)
    assert has_plugin(model) and not has_plugin(plain) and not plain.functions
    return torch.from_numpy(onnxruntime.InferenceSession(plain.SerializeToString()).run(None, feeds)[0])


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    locations = 1.6 * torch.rand(2, 9, 4, 3, 2, 2) - 0.3  # many on an edge, or outside
    return torch.randn(2, 42, 4, 5), locations, torch.randn(2, 9, 4, 6).softmax(-1).unflatten(-1, (3, 2))


@pytest.mark.parametrize("form", [{}, {"opset": 20}, {"opset": 12, "domain": "", "integers": np.int64}])
def test_the_replacement_samples_as_grid_sample_does(inputs, form):
    value, locations, weights = inputs
    anchors = torch.tensor([0.0, 0, 1, 1]).expand(2, 9, 3, 4)
    expected = reference.forward(value, LEVELS, locations, weights.log(), anchors).unflatten(-1, (4, 5))
    torch.testing.assert_close(attend(*inputs, **form), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("place", [-1e30, 1e30, 3e9, float("inf"), float("nan")])
def test_a_wild_location_reads_nothing(inputs, place):
    value, locations, weights = inputs
    assert not attend(value, torch.full_like(locations, place), weights).any()
