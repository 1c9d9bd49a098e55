import pytest
import torch
import torch.nn.functional as F

from dino_extend.ops import cpu, depthwise_convolution
from tests.ops.agreement import answers, thread_count


def inputs(height, width, channels=32):
    generator = torch.Generator().manual_seed(height)
    shapes = (2, height, width, channels), (channels, 1, 7, 7), (channels,)
    return [torch.randn(shape, generator=generator) / 3 for shape in shapes]


def in_double(x, weight, bias):
    maps = F.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), bias.double(), padding=3, groups=len(bias))
    return maps.permute(0, 2, 3, 1).float()


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize("size", [(1, 1), (3, 9), (37, 22)], ids=str)
def test_outputs_and_gradients_are_pytorch_s(use_instruction_set, instruction_set, size):
    use_instruction_set(instruction_set)
    output, gradients = answers(depthwise_convolution, inputs(*size))
    assert output.grad_fn.name() == "_ParameterGradientsBackward"
    torch.testing.assert_close((output, gradients), answers(in_double, inputs(*size)), atol=1e-4, rtol=1e-4)


def test_under_autocast_the_gradients_are_close_and_in_fp32():
    with torch.autocast("cpu"):
        output, gradients = answers(depthwise_convolution, inputs(37, 22))
    assert output.dtype == torch.bfloat16
    for found, wanted in zip(gradients, answers(in_double, inputs(37, 22))[1], strict=True):
        assert found.dtype == torch.float32 and (found - wanted).norm() < 0.02 * wanted.norm()


def test_the_thread_count_changes_no_bit_of_the_weight_s_gradient(cpu_kernels):
    results = []
    for count in (1, 3):
        with thread_count(count):
            parts = [part.requires_grad_() for part in inputs(37, 22)]
            results.append(torch.autograd.grad(depthwise_convolution(*parts).sum(), parts[1])[0])
    assert torch.equal(*results)


@pytest.mark.parametrize(("instruction_set", "channels"), [("baseline", 10), (None, 32)])
def test_an_odd_width_or_a_missing_kernel_goes_to_pytorch(use_instruction_set, instruction_set, channels):
    use_instruction_set(instruction_set)
    parts = inputs(5, 6, channels)
    torch.testing.assert_close(answers(depthwise_convolution, parts), answers(in_double, parts), atol=1e-4, rtol=1e-4)


def test_a_hook_can_change_the_result_in_place():
    found, wanted = (answers(lambda *x, f=f: f(*x).mul_(2), inputs(5, 6)) for f in (depthwise_convolution, in_double))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
