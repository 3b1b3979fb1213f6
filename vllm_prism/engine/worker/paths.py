"""The two ways of running a forward: in torch, or on a GPU's kernels and CUDA graphs."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed.parallel_state import graph_capture
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.worker.workspace import current_workspace_manager

from vllm_prism.engine.attention.kernel_attention import (
    AttentionKernels,
    KernelAttention,
    Sequences,
    plan_launch,
)
from vllm_prism.engine.attention.pages import PageMemory
from vllm_prism.engine.attention.torch_attention import Attention, TorchAttention
from vllm_prism.engine.messages import Forward
from vllm_prism.engine.sample.sampler import Sampler
from vllm_prism.engine.worker.graphs import Graph, StepGraphs
from vllm_prism.engine.worker.input_buffer import InputBuffer

logger = init_logger(f"vllm.{__name__}")


class ExecutionPath(ABC):
    def __init__(
        self, vllm_config: VllmConfig, model: Any, sampler: Sampler, is_compiled: bool = True
    ) -> None:
        self._vllm_config = vllm_config
        self._model = model
        self._is_compiled = is_compiled
        self.sampler = sampler

    @abstractmethod
    def hidden_states(self, forward: Forward, memory: PageMemory) -> torch.Tensor:
        """The network's output at the forward's reads, which padding may follow."""

    def _context(self, attention: Attention | None, num_tokens: int, **graph: Any) -> Any:
        return set_forward_context(
            attention, self._vllm_config, num_tokens, skip_compiled=not self._is_compiled, **graph
        )

    def _tail(self, attended: torch.Tensor, residual: torch.Tensor, reads: torch.Tensor) -> torch.Tensor:
        with self._context(None, len(reads)):
            return self._model.tail(attended.index_select(0, reads), residual.index_select(0, reads))


class TorchPath(ExecutionPath):
    """With nothing compiled, this is the *plain* path, which any other is checked against."""

    def hidden_states(self, forward: Forward, memory: PageMemory) -> torch.Tensor:
        layout, device = forward.layout, memory.pool.device
        tokens, positions, reads = (
            torch.from_numpy(array).to(device) for array in (forward.tokens, forward.positions, layout.reads)
        )
        memory.copy(layout.copies)
        # Some of vLLM's layers would compile themselves.
        with torch.compiler.set_stance("default" if self._is_compiled else "force_eager"):
            with self._context(_attention_for(memory)(memory, layout), len(tokens)):
                attended, residual = self._model(tokens, positions)
            return self._tail(attended, residual, reads)


class KernelPath(ExecutionPath):
    """Pads each forward to a size that was warmed up, and replays that size's graph if it has one."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        model: Any,
        sampler: Sampler,
        kernels: AttentionKernels,
        device: torch.device,
    ) -> None:
        super().__init__(vllm_config, model, sampler)
        self._device = device
        self._kernels = kernels
        self._graphs = StepGraphs(vllm_config, model)
        self._inputs = InputBuffer(self._graphs.max_input_bytes, device)
        # Graphs hold the address of the experts' workspace, which another engine in this process would free.
        self._workspace = current_workspace_manager()
        self._capture_stream: torch.cuda.Stream | None = None
        logger.info("Attention runs on %s.", kernels.name)

    def hidden_states(self, forward: Forward, memory: PageMemory) -> torch.Tensor:
        sequences = Sequences.of(forward.layout)
        return self._tail(
            *self._trunk(forward, memory, sequences, self._graphs.find(len(forward.tokens), sequences))
        )

    def capture(self, forward: Forward, memory: PageMemory) -> None:
        """Capture all graphs around `forward`, which must fit the smallest."""
        if not self._graphs.are_wanted:
            return
        sequences = Sequences.of(forward.layout)
        with freeze_gc_for_cudagraph_capture(), graph_capture(self._device, self._capture_stream) as context:
            self._capture_stream = context.stream
            # cuBLAS sets up its workspace on a stream's first product, which must not be a captured one.
            self._trunk(forward, memory, sequences, Graph(CUDAGraphMode.NONE, self._graphs.warm_size(1)))
            self._graphs.capture(lambda graph: self._trunk(forward, memory, sequences, graph))
            context.stream.synchronize()

    def _trunk(
        self, forward: Forward, memory: PageMemory, sequences: Sequences, graph: Graph
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        layout = forward.layout
        shape = self._graphs.launch_shape(graph, sequences, layout.page_table.shape[1])
        # A graph finds its inputs where they were when it was captured, so those of any size come last.
        tokens, positions, *launch, reads = self._inputs.upload(
            _pad(forward.tokens, shape.num_tokens),
            _pad(forward.positions, shape.num_tokens),
            *plan_launch(memory, layout, sequences, shape),
            _pad(layout.reads, self._graphs.warm_size(len(layout.reads))),
        )
        memory.copy(layout.copies)
        attention = KernelAttention(self._kernels, memory, shape, *launch)
        with self._context(attention, shape.num_tokens, cudagraph_runtime_mode=graph.mode):
            attended, residual = self._graphs.trunk(tokens, positions)
        return attended, residual, reads


def _attention_for(memory: PageMemory) -> type[TorchAttention]:
    if memory.pool.is_cpu and memory.pool.dtype == torch.bfloat16:
        # numba is slow to import.
        from vllm_prism.engine.cpu.attention import NumbaAttention

        if NumbaAttention.is_supported():
            return NumbaAttention
    return TorchAttention


def _pad(array: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros(length, array.dtype)
    padded[: len(array)] = array
    return padded
