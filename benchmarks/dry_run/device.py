"""A stand-in for a GPU's tensors and graphs, which counts what the host asks of it.

Tensors have shapes, types and a device, and no values. So reading one back fails, as does mixing in a CPU's.
"""

import contextlib
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.dry_run.card import Card, replace_everywhere

_COMPILED_LIBRARIES = ("_C", "_moe_C", "_C_cache_ops", "_vllm_fa2_C", "_vllm_fa3_C")
_CONTEXT_BYTES = 550 << 20
# Calls under these functions are the stand-in's own, except for those under `_as_on_a_gpu`.
# The first three are how torch reaches a dispatch mode, and the fourth how it reports a freed tensor.
_STAND_IN_FUNCTIONS = {
    "find_torch_dispatch_rule",
    "_disable_dynamo.<locals>.inner",
    "Device.__torch_dispatch__",
    "finalize.__call__",
    "Device._replace_triton_launch.<locals>._compile_instead",
    "invented_results",
}


class Device(TorchDispatchMode):
    """Operations reach it only inside `active`.

    Attributes:
        counts: Of launches, uploads, pageable uploads and Python calls.
        compiled: The name of each kernel variant that has been compiled.
    """

    def __init__(self, card: Card, bytes_in_use: int) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.compiled: list[str] = []
        self.live_bytes = self.peak_bytes = 0
        self._card = card
        self._free_bytes = card.num_bytes - _CONTEXT_BYTES - bytes_in_use
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._storages: set[int] = set()
        self._pinned: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kernel_hashes: set[str] = set()
        self._python_ops: dict[str, Callable[..., Any]] = {}
        self._is_active = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def install(self) -> None:
        """Call before vLLM registers its operations."""
        type(self._fake_mode).avoid_device_init = property(lambda mode: True)
        self._replace_memory()
        self._replace_graphs()
        self._replace_triton_launch()
        self._note_python_ops()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._is_active:
                stack.enter_context(self._fake_mode)
                stack.enter_context(self)
                stack.callback(setattr, self, "_is_active", False)
                self._is_active = True
            yield

    @contextlib.contextmanager
    def counting_calls(self) -> Iterator[None]:
        """Of Python and built-in functions, as cProfile counts them."""
        is_counted = [True]

        def count(frame: FrameType, event: str, argument: Any) -> None:
            if event == "call":
                name = frame.f_code.co_qualname
                is_real = name == "_as_on_a_gpu" or (is_counted[-1] and name not in _STAND_IN_FUNCTIONS)
                self.counts["Python calls"] += is_real
                is_counted.append(is_real)
            elif event == "c_call":
                self.counts["Python calls"] += is_counted[-1]
            elif event == "return" and len(is_counted) > 1:
                is_counted.pop()

        sys.setprofile(count)
        try:
            yield
        finally:
            sys.setprofile(None)

    def weak_ref(self, tensor: torch.Tensor) -> torch.Tensor:
        """What a graph keeps of its output: a tensor like it that holds no memory."""
        with _disable_current_modes(), self._fake_mode:
            twin = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
        self._hold(twin.untyped_storage(), num_bytes=0)
        return twin

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "prim":
            return operation(*args, **kwargs)
        if operation is torch.ops.aten.is_pinned.default:
            return args[0].untyped_storage() in self._pinned
        if kwargs.get("pin_memory"):
            output = operation(*args, **kwargs | {"pin_memory": False})
            self._pinned.add(output.untyped_storage())
            return output
        if operation.namespace == "aten" and operation.has_kernel_for_dispatch_key(
            "CompositeImplicitAutograd"
        ):
            with self:
                if (output := operation.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        if implementation := self._python_ops.get(operation.name()):
            with self:
                return _as_on_a_gpu(implementation, args, kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operation.namespace in _COMPILED_LIBRARIES:
            assert all(tensor.is_cuda for tensor in inputs), f"{operation} got a CPU tensor"
        has_no_effect = operation.namespace in _COMPILED_LIBRARIES and not operation._schema.returns
        output = None if has_no_effect else operation(*args, **kwargs)
        self._count(
            operation, inputs, [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        )
        return output

    def _count(self, operation: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        for tensor in outputs:
            if tensor.is_cuda:
                self._hold(tensor.untyped_storage(), tensor.untyped_storage().nbytes())
        only_describes = operation.is_view or any(
            word in operation.name() for word in ("empty", "_unsafe_view")
        )
        if only_describes or not any(tensor.is_cuda for tensor in inputs + outputs):
            return
        self.counts["launches"] += 1
        for source in (tensor for tensor in inputs if tensor.dim() and not tensor.is_cuda):
            self.counts["uploads"] += 1
            self.counts["pageable uploads"] += source.untyped_storage() not in self._pinned

    def _hold(self, storage: torch.UntypedStorage, num_bytes: int) -> None:
        def free(key: int) -> None:
            self._storages.discard(key)
            self.live_bytes -= num_bytes

        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self.live_bytes += num_bytes
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, free, storage._cdata)
            if self.live_bytes > self._free_bytes:
                raise torch.OutOfMemoryError(f"the pretended {self._card.name} is full")

    def _replace_memory(self) -> None:
        def free_and_total(*device: Any) -> tuple[int, int]:
            return self._free_bytes - self.live_bytes, self._card.num_bytes

        def statistics(*device: Any) -> dict[str, int]:
            return {
                "allocated_bytes.all.peak": self.peak_bytes,
                "allocated_bytes.all.current": self.live_bytes,
            }

        replace_everywhere(
            get_memory_info=free_and_total,
            mem_get_info=free_and_total,
            memory_stats=statistics,
            memory_allocated=lambda *device: self.live_bytes,
            memory_reserved=lambda *device: self.live_bytes,
            max_memory_allocated=lambda *device: self.peak_bytes,
            reset_peak_memory_stats=lambda *device: setattr(self, "peak_bytes", self.live_bytes),
        )

    def _replace_graphs(self) -> None:
        counts = self.counts

        class Graph:
            def capture_begin(self, **unused: Any) -> None: ...
            def capture_end(self) -> None: ...

            def replay(self) -> None:
                counts["launches"] += 1

        torch.cuda.CUDAGraph = Graph
        torch.cuda.graph = lambda *args, **kwargs: contextlib.nullcontext()

    def _replace_triton_launch(self) -> None:
        from triton.runtime.jit import JITFunction

        run = JITFunction.run

        def pointer(value: Any) -> Any:
            """Triton compiles for a pointer's type and alignment."""
            if not isinstance(value, FakeTensor):
                assert not isinstance(value, torch.Tensor), "a Triton kernel got a CPU tensor"
                return value
            assert value.is_cuda, "a Triton kernel got a CPU tensor"
            return _Pointer(value.dtype, 512 + value.storage_offset() * value.element_size())

        def _compile_instead(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            self.counts["launches"] += not warmup
            kwargs = {name: pointer(value) for name, value in kwargs.items()}
            pointers = [pointer(value) for value in args]
            with _disable_current_modes():
                compiled = _as_on_a_gpu(run, (kernel, *pointers), kwargs | {"grid": grid, "warmup": True})
            if compiled.hash not in self._kernel_hashes:
                assert compiled.asm["cubin"] and compiled.metadata.shared <= self._card.shared_bytes, kernel
                self._kernel_hashes.add(compiled.hash)
                self.compiled.append(kernel.__name__)
            return compiled

        JITFunction.run = _compile_instead

    def _note_python_ops(self) -> None:
        """Operations that are written in Python are to run, in place of their shape functions."""
        register = torch.library.Library.impl

        @functools.wraps(register)
        def noted(library: Any, name: Any, function: Any, dispatch_key: str = "", **kwargs: Any) -> None:
            if library.ns == "vllm" and dispatch_key == "CUDA":
                self._python_ops[f"vllm::{name}"] = function
            register(library, name, function, dispatch_key, **kwargs)

        torch.library.Library.impl = noted


class _Pointer:
    def __init__(self, dtype: torch.dtype, address: int) -> None:
        self.dtype = dtype
        self.data_ptr = lambda: address


def _as_on_a_gpu(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)
