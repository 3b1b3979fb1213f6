"""A stand-in for a GPU's graphs and attention kernels, so that `KernelPath` computes real values on a CPU.

As a CUDA graph does, a `RecordedGraph` keeps each operation with the memory that it used, and runs no Python
when it is replayed. So whatever was not in a tensor at a fixed address stays as it was when captured.
"""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.platforms import current_platform

from tests.reference.kernels import STAND_IN_KERNELS
from vllm_prism.engine import compilation
from vllm_prism.engine.attention.kernel_attention import AttentionKernels
from vllm_prism.engine.worker.execution import Execution
from vllm_prism.engine.worker.paths import KernelPath
from vllm_prism.models import attention_op

_recording = []


class RecordedGraph(TorchDispatchMode):
    num_replays = 0

    def __init__(self):
        super().__init__()
        self.launches = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def capture_begin(self, pool=None):
        _recording.append(self.__enter__())

    def capture_end(self):
        _recording.pop().__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.vllm.prism_attention.default:
            # Python on a GPU too: only the kernels that it launches are captured.
            with self:
                return attention_op._attend(*args, **kwargs)
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph can't read a value back"
        output = operation(*args, **kwargs)
        inputs = {_address(leaf) for leaf in tree_leaves((args, kwargs))}
        # An alias keeps its memory, whatever is later done to the tensor that it was taken from.
        held = tree_map_only(torch.Tensor, _alias, (args, kwargs, output))
        is_new = [torch.is_tensor(leaf) and _address(leaf) not in inputs for leaf in tree_leaves(output)]
        if any(is_new) or operation._schema.is_mutable:
            self.launches.append(_Launch(operation, *held, is_new, get_forward_context()))
        return output

    def replay(self):
        RecordedGraph.num_replays += 1
        for launch in self.launches:
            launch()


class _Launch(NamedTuple):
    function: Callable
    args: tuple
    kwargs: dict
    output: Any
    is_new: list[bool]
    context: Any

    def __call__(self):
        # The experts are one operation, which finds its layer through the context.
        with override_forward_context(self.context):
            result = self.function(*self.args, **self.kwargs)
        for target, source, is_new in zip(
            tree_leaves(self.output), tree_leaves(result), self.is_new, strict=False
        ):
            if is_new:
                target.copy_(source)


def _address(leaf):
    return leaf.untyped_storage().data_ptr() if torch.is_tensor(leaf) and not leaf.is_mkldnn else None


def _alias(tensor):
    return tensor if tensor.is_mkldnn else tensor.detach()


def _as_one_launch(kernel):
    def launch(*args, **kwargs):
        if not _recording:
            return kernel(*args, **kwargs)
        with _disable_current_modes():
            held = tree_map_only(torch.Tensor, _alias, (args, kwargs))
        _recording[-1].launches.append(_Launch(kernel, *held, None, [], None))

    return launch


@contextlib.contextmanager
def _capture(graph, **unused):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


@contextlib.contextmanager
def kernel_path_on_a_cpu(kernels=STAND_IN_KERNELS):
    """An engine that starts in here runs as on a GPU, but for its sampler, and goes on doing so."""
    kernels = AttentionKernels(kernels.name, _as_one_launch(kernels.write), _as_one_launch(kernels.attend))
    stream = SimpleNamespace(synchronize=lambda: None)

    def fast_path(execution):
        return KernelPath(
            execution._vllm_config, execution._model, execution.plain_path.sampler, kernels, execution._device
        )

    def configure(vllm_config):
        compilation._configure_for_gpu(vllm_config)
        vllm_config.compilation_config.ir_enable_torch_wrap = False

    wrapper = f"{CUDAGraphWrapper.__module__}.{CUDAGraphWrapper.__name__}"
    platform = {
        "support_static_graph_mode": lambda *args: True,
        "get_static_graph_wrapper_cls": lambda *args: wrapper,
        "get_global_graph_pool": lambda *args: (0, 1),
    }
    with (
        mock.patch.multiple(type(current_platform), **platform),
        mock.patch.multiple(torch.cuda, CUDAGraph=RecordedGraph, graph=_capture),
        mock.patch.multiple(
            "vllm.compilation.cuda_graph", current_stream=lambda: stream, weak_ref_tensors=lambda value: value
        ),
        mock.patch(
            "vllm_prism.engine.worker.paths.graph_capture",
            lambda *args: contextlib.nullcontext(SimpleNamespace(stream=stream)),
        ),
        mock.patch.object(compilation, "_configure_for_cpu", configure),
        mock.patch.object(Execution, "_fast_path", fast_path),
    ):
        yield
