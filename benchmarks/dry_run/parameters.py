"""Lets a fake tensor be a parameter of one of vLLM's classes, which know how to load and repack it."""

import functools
import inspect
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearKernel
from vllm.model_executor.model_loader.reload import meta
from vllm.model_executor.parameter import BasevLLMParameter


def keep_parameter_classes() -> None:
    BasevLLMParameter.__new__ = _new_parameter
    inspect.getmodule(MPLinearKernel)._shallow_copy = lambda parameter: _like(parameter, parameter.detach())
    meta.materialize_meta_tensor = lambda parameter: _like(
        parameter, torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype)
    )


class _PassesForItsBase(type(BasevLLMParameter)):
    """vLLM's loaders also ask for a parameter's exact type."""

    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]


@functools.cache
def _fake_class(kind: type) -> type:
    members = {"__torch_function__": torch._C._disabled_torch_function_impl}
    return _PassesForItsBase(kind.__name__, (kind, FakeTensor), members)


def _new_parameter(kind: type, data: Any = None, **unused: Any) -> Any:
    if not isinstance(data, FakeTensor):
        return torch.nn.Parameter.__new__(kind, data, requires_grad=False)
    parameter = data.detach()
    parameter.__class__ = _fake_class(kind)
    return parameter


def _like(parameter: Any, tensor: FakeTensor) -> FakeTensor:
    """`tensor`, with the class and attributes of `parameter` and its own device."""
    tensor.__class__, tensor.__dict__ = parameter.__class__, vars(parameter) | vars(tensor)
    return tensor
