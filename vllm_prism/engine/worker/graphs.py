"""Which CUDA graph a forward runs in.

Most steps recompute one block of each row, and are short. Such a step runs in a *full* graph, which holds
its attention too. Any other runs in *piecewise* graphs, with attention launched between them.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.math_utils import round_up

from vllm_prism.engine.attention.kernel_attention import LaunchShape, Sequences
from vllm_prism.engine.attention.pages import pages_for
from vllm_prism.engine.compilation import padded
from vllm_prism.engine.forward_builder import MAX_ROWS

# The most queries of one sequence in a full graph: one tile of FlashAttention's.
SHORT_QUERY = 64
_MAX_FULL_GRAPH_TOKENS = 1024
# Triton compiles a kernel again for a count that is not a multiple of this.
_COUNT_STEP = 16


class Graph(NamedTuple):
    """How a forward runs, and the number of tokens that it is padded to. With mode NONE, it has no graph."""

    mode: CUDAGraphMode
    num_tokens: int


class StepGraphs:
    """The graphs of one model.

    Attributes:
        trunk: The model, which replays the graph that the forward context names, or captures it if it is new.
    """

    def __init__(self, vllm_config: VllmConfig, model: Callable[..., Any]) -> None:
        self._vllm_config = vllm_config
        config = vllm_config.compilation_config
        self._budget = vllm_config.scheduler_config.max_num_batched_tokens
        self._table_width = round_up(pages_for(vllm_config.model_config.max_model_len), _COUNT_STEP)
        sizes, mode = config.prefill_cudagraph_capture_token_sizes or [], config.cudagraph_mode
        limit = config.max_decode_cudagraph_capture_tokens or _MAX_FULL_GRAPH_TOKENS
        self._wanted_full = [size for size in sizes if size <= limit] if mode.has_full_cudagraphs() else []
        self._wanted_piecewise = sizes if mode.has_piecewise_cudagraphs() else []
        self._full: list[int] = []
        self._piecewise: list[int] = []
        if config.use_breakable_cudagraph:
            model = BreakableCUDAGraphWrapper(model, vllm_config, CUDAGraphMode.PIECEWISE)
        self._model = self.trunk = model

    @property
    def are_wanted(self) -> bool:
        return bool(self._wanted_full or self._wanted_piecewise)

    @property
    def max_input_bytes(self) -> int:
        """Of a forward's arrays. Under block-causal attention, each token can be a sequence."""
        is_block_causal = self._vllm_config.model_config.hf_config.conventions.block_causal
        num_sequences = self._budget if is_block_causal else max(MAX_ROWS, self._budget // 8)
        # Four int64 arrays by token; and by sequence, int32 lengths and a page table, with room for padding.
        return 4 * 8 * self._budget + 4 * (self._table_width + 3) * (num_sequences + 2 * _COUNT_STEP)

    def warm_size(self, num_tokens: int) -> int:
        return min(padded(num_tokens), self._budget)

    def find(self, num_tokens: int, sequences: Sequences) -> Graph:
        index = bisect_left(self._full, num_tokens)
        if index < len(self._full) and _fits_full_graph(self._full[index], num_tokens, sequences):
            return Graph(CUDAGraphMode.FULL, self._full[index])
        if (index := bisect_left(self._piecewise, num_tokens)) < len(self._piecewise):
            return Graph(CUDAGraphMode.PIECEWISE, self._piecewise[index])
        return Graph(CUDAGraphMode.NONE, self.warm_size(num_tokens))

    def launch_shape(self, graph: Graph, sequences: Sequences, table_width: int) -> LaunchShape:
        size = graph.num_tokens
        if graph.mode == CUDAGraphMode.FULL:
            return LaunchShape(size, _full_graph_sequences(size), SHORT_QUERY, self._table_width)
        # The padding is a sequence too.
        lengths = sequences.query_lengths.tolist()
        lengths.append(size - sum(lengths))
        num_sequences, width = round_up(len(lengths), _COUNT_STEP), round_up(table_width, _COUNT_STEP)
        return LaunchShape(size, num_sequences, max(SHORT_QUERY, *lengths), width)

    def capture(self, run: Callable[[Graph], object]) -> None:
        """Call again when the pages move, for the full graphs hold their addresses. Piecewise ones don't.

        Args:
            run: Runs `trunk` on any forward, in the given graph.
        """
        # The largest goes first, so that the others fit in its memory.
        if not self._piecewise:
            for size in reversed(self._wanted_piecewise):
                run(Graph(CUDAGraphMode.PIECEWISE, size))
            self._piecewise = self._wanted_piecewise
        if self._wanted_full:
            # A memory pool can't be used again once it has no graphs, so the earlier ones go last.
            earlier = self.trunk
            self.trunk = CUDAGraphWrapper(self._model, self._vllm_config, CUDAGraphMode.FULL)
            for size in reversed(self._wanted_full):
                run(Graph(CUDAGraphMode.FULL, size))
            self._full = self._wanted_full
            del earlier


def _full_graph_sequences(size: int) -> int:
    return round_up(max(size // 8, 2 * _COUNT_STEP), _COUNT_STEP)


def _fits_full_graph(size: int, num_tokens: int, sequences: Sequences) -> bool:
    lengths = sequences.query_lengths.tolist()
    return len(lengths) < _full_graph_sequences(size) and max(size - num_tokens, *lengths) <= SHORT_QUERY
