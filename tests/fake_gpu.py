"""Fake CUDA tensors, on a machine with no GPU.

PyTorch's own FakeTensorMode has shapes and no contents, so it stops at a matcher, a `nonzero` or a cache key. These
tensors say that they are on cuda:0, and keep their contents on the CPU. So they get a GPU's autocast rules and the code
paths for a GPU, and fail as real ones do: beside a CPU tensor, in NumPy, and with an index of the wrong device.
They cannot show what CUDA's own kernels compute, nor their speed or memory, and the backward pass does not run.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from dino_extend.ops.attention import REFERENCE

aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents):
        is_inference = contents.is_inference()
        with nullcontext() if is_inference == torch.is_inference_mode_enabled() else torch.inference_mode(is_inference):
            layout = {"strides": contents.stride(), "storage_offset": contents.storage_offset()}
            tensor = cls._make_wrapper_subclass(cls, contents.shape, dtype=contents.dtype, device=GPU, **layout)
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        return f"OnGpu({self.contents})"

    def __reduce_ex__(self, protocol):
        return self.contents.__reduce_ex__(protocol)

    def as_subclass(self, _):
        """torchvision's `Image` cannot be both."""
        return self

    def untyped_storage(self):
        return self.contents.untyped_storage()

    def tolist(self):
        return self.contents.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.contents.numpy(force=True)


def _mapped(function, value):
    """Over the tensors of an operator's arguments or results. PyTorch's own `tree_map` would double the tests' time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([_mapped(function, each) for each in value]) if type(value) in (list, tuple) else value


def _run(op, args, kwargs):
    tensors, wrappers = [], {}

    def unwrapped(tensor):
        tensors.append(tensor)
        if not isinstance(tensor, OnGpu):
            return tensor
        wrappers[id(tensor.contents)] = tensor
        return tensor.contents

    inner_args = _mapped(unwrapped, args)
    inner_kwargs = {name: _mapped(unwrapped, value) for name, value in kwargs.items()}
    asked = kwargs.get("device")
    if not wrappers and (asked is None or asked.type != "cuda"):
        return op(*args, **kwargs)
    if wrappers and op is not aten.copy_.default:
        _check_devices(op, args, tensors)
    if op in (aten._softmax.default, aten._log_softmax.default) and args[2]:  # only a GPU widens as it goes
        inner_args = (inner_args[0].float(), args[1], False)
    result = op(*inner_args, **inner_kwargs | ({"device": CPU} if asked else {}))
    if asked == CPU or (op is aten.copy_.default and not isinstance(args[0], OnGpu)):
        return result
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, args[0])
    return _mapped(lambda each: wrappers[id(each)] if id(each) in wrappers else OnGpu(each), result)


def _check_devices(op, args, tensors):
    """A GPU's operators take a CPU's scalars, and its indices."""
    if all(isinstance(tensor, OnGpu) for tensor in tensors):
        return
    if op.overloadpacket in INDEXING:
        tensors = [args[0], *args[2:3]]
        left = [tensor for tensor in tensors if not isinstance(tensor, OnGpu) and (tensor.dim() or tensor is args[0])]
    else:
        takes_scalars = torch.Tag.pointwise in op.tags or op.overloadpacket.__name__.startswith(("masked_fill", "fill"))
        left = [tensor for tensor in tensors if not isinstance(tensor, OnGpu) and (tensor.dim() or not takes_scalars)]
    if left:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got cuda:0 and cpu")


class _Operators(TorchDispatchMode):
    """Sees the operators that make a tensor, which have none to dispatch on."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.is_inference_mode_enabled():  # there, composite operators such as `to` arrive whole
            with self:
                if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        return _run(op, args, kwargs or {})


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """PyTorch would ask the driver which fused kernel to use."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (part.to(torch.get_autocast_dtype("cuda")) for part in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    with torch.autocast("cuda", enabled=False):
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _backward(loss, *_, **__):
    """Autograd's engine would ask the driver for its streams. Each weight that the loss depends on gets zeros."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                node.variable.grad = torch.zeros_like(node.variable)


def _gradients(loss, weights, **_):
    return [torch.zeros_like(weight) for weight in weights]


_STAND_INS = {
    F.scaled_dot_product_attention: _attention,
    torch.Tensor.backward: _backward,
    torch.autograd.grad: _gradients,
}


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function in _STAND_INS and isinstance(args[0][0] if type(args[0]) is tuple else args[0], OnGpu):
            function = _STAND_INS[function]
        return function(*args, **kwargs or {})


@contextmanager
def fake_gpu(name="NVIDIA GeForce RTX 2080", capability=(7, 5), built=None):
    """The machine has one such card, and PyTorch is `built` for it. Deformable attention runs on its reference."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": name,
        "get_device_capability": capability,
        "get_arch_list": built or [f"sm_{capability[0]}{capability[1]}"],
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (8 * 10**9, 8 * 10**9),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "device": nullcontext(),
        **dict.fromkeys(["_lazy_init", "set_device", "set_rng_state", "synchronize", "empty_cache"]),
    }
    torch._C._ensureCUDADeviceGuardSet()  # as FakeTensorMode does
    with ExitStack() as stack:
        for attribute, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, attribute, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch("dino_extend.ops.attention._cuda_backend", lambda *_: REFERENCE))
        for switch in (torch._C._set_only_lift_cpu_tensors, torch.__future__.set_swap_module_params_on_conversion):
            switch(True)  # the first sends `torch.tensor(..., device=)` our way, and the second keeps weights tied
            stack.callback(switch, False)
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(_Functions())
        stack.enter_context(_Operators())
        yield GPU
