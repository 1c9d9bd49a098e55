"""Small detectors and their graphs, and ways to damage a graph."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.graph import trace
from dino_extend.deploy.metadata import describe
from dino_extend.models.dino.detector import Dino
from tests.tao_cases import tiny_architecture

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

SIZE = (96, 64)


@torch.no_grad()
def random_detector(classes=("BG", "a", "b"), **changes):
    torch.manual_seed(0)
    detector = Dino(replace(tiny_architecture(len(classes)), decoder_layers=1, **changes), classes)
    for parameter in detector.parameters():  # some start at zero, which would hide mistakes
        parameter += 0.02 * torch.randn_like(parameter)
    detector.head.class_head.bias.zero_()  # scores near a half, where the sigmoid hides least
    return detector.eval()


def traced(detector, size=SIZE, **options):
    return trace(detector, describe(detector, Preprocessing(stretch_to=size), "", fp16=False), size, **options)


def batch(count=3, size=SIZE):
    return torch.randn(count, 3, size[1], size[0], generator=torch.Generator().manual_seed(0))


def nodes(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def altered(model, name, op_type, operand, **attributes):
    """A copy in which the tensor `name` has been through one more operator."""
    model = deepcopy(model)
    index, source = next((index, node) for index, node in enumerate(model.graph.node) if name in node.output)
    before, constant = f"{name}_before_{op_type}", f"{name}_operand_of_{op_type}"
    source.output[list(source.output).index(name)] = before
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(operand), constant))
    model.graph.node.insert(index + 1, onnx.helper.make_node(op_type, [before, constant], [name], **attributes))
    return model
