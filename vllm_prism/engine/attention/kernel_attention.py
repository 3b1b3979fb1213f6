"""Attention over pages by vLLM's kernels: one launch writes a layer's keys, and one attends."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_prism.engine.attention.pages import NULL_PAGE, PAGE_SIZE, Layout, PageMemory

logger = init_logger(f"vllm.{__name__}")

# The cache write skips a token with this slot.
NO_SLOT = -1


class AttentionKernels(NamedTuple):
    """`write` has the signature of `reshape_and_cache_flash`, and `attend` of `flash_attn_varlen_func`."""

    name: str
    write: Callable[..., None]
    attend: Callable[..., object]


def select_kernels(vllm_config: VllmConfig) -> AttentionKernels:
    """FlashAttention where the card and the dtype allow it, unless the operator asked for Triton."""
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    model_config, asked = vllm_config.model_config, vllm_config.attention_config.backend
    head_size, version = model_config.get_head_size(), None
    fits_flash = model_config.dtype != torch.float32 and head_size % 8 == 0 and head_size <= 256
    if fits_flash and asked != AttentionBackendEnum.TRITON_ATTN:
        with set_current_vllm_config(vllm_config):
            version = get_flash_attn_version(head_size=head_size)
    kernels = flash_kernels(version) if version else triton_kernels()
    if asked is not None and asked.name != kernels.name:
        logger.warning(
            "The attention backend %s can't serve this model here; using %s.", asked.name, kernels.name
        )
    return kernels


def flash_kernels(version: int) -> AttentionKernels:
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, reshape_and_cache_flash

    attend = functools.partial(flash_attn_varlen_func, fa_version=version, num_splits=1)
    return AttentionKernels("FLASH_ATTN", reshape_and_cache_flash, attend)


def triton_kernels() -> AttentionKernels:
    from vllm._custom_ops import reshape_and_cache_flash

    from vllm_prism.engine.attention.triton_attention import TritonAttention

    return AttentionKernels("TRITON_ATTN", reshape_and_cache_flash, TritonAttention())


class Sequences(NamedTuple):
    """A kernel takes no mask, so neighbouring queries of a row that see the same keys are one *sequence*."""

    rows: np.ndarray | slice
    query_lengths: np.ndarray
    key_lengths: np.ndarray

    @classmethod
    def of(cls, layout: Layout) -> "Sequences":
        visible = layout.visible
        if visible is None:
            return cls(slice(None), layout.query_lengths, layout.key_lengths)
        rows = np.arange(len(layout.key_lengths)).repeat(layout.query_lengths)
        is_last = np.ones(len(rows), bool)
        is_last[:-1] = (rows[1:] != rows[:-1]) | (visible[1:] != visible[:-1])
        (lasts,) = is_last.nonzero()
        counts = lasts + 1
        counts[1:] -= lasts[:-1] + 1
        return cls(rows[lasts], counts, visible[lasts])


class LaunchShape(NamedTuple):
    """The sizes that a forward is padded to. A CUDA graph is captured for one of these."""

    num_tokens: int
    num_sequences: int
    max_query_length: int
    table_width: int


def plan_launch(
    memory: PageMemory, layout: Layout, sequences: Sequences, shape: LaunchShape
) -> list[np.ndarray]:
    """The arrays that `KernelAttention` takes, padded to `shape`.

    Padding tokens write nothing. They are one more sequence, which attends to the null page: left
    undefined, their output could reach a quantized layer's scale or an expert's index.
    """
    table, own_slots = memory.locate(layout)
    count = len(sequences.key_lengths)
    slots = np.full(shape.num_tokens, NO_SLOT, np.int64)
    slots[: len(own_slots)] = own_slots
    query_starts = np.full(shape.num_sequences + 1, shape.num_tokens, np.int32)
    query_starts[0], query_starts[1 : count + 1] = 0, sequences.query_lengths.cumsum()
    key_lengths = np.zeros(shape.num_sequences, np.int32)
    key_lengths[:count], key_lengths[count] = sequences.key_lengths, 1
    page_table = np.full((shape.num_sequences, shape.table_width), NULL_PAGE, np.int32)
    page_table[:count, : table.shape[1]] = table[sequences.rows]
    return [slots, query_starts, key_lengths, page_table]


class KernelAttention(NamedTuple):
    """An `Attention`. Its last four fields are the arrays of `plan_launch`, on the device."""

    kernels: AttentionKernels
    memory: PageMemory
    shape: LaunchShape
    slots: torch.Tensor
    query_starts: torch.Tensor
    key_lengths: torch.Tensor
    page_table: torch.Tensor

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> None:
        memory = self.memory
        keys, values = memory.keys[layer], memory.values[layer]
        self.kernels.write(key, value, keys, values, self.slots, "auto", memory.scale, memory.scale)
        self.kernels.attend(
            q=query,
            k=keys,
            v=values,
            out=output,
            cu_seqlens_q=self.query_starts,
            max_seqlen_q=self.shape.max_query_length,
            seqused_k=self.key_lengths,
            max_seqlen_k=self.shape.table_width * PAGE_SIZE,
            softmax_scale=query.shape[2] ** -0.5,
            causal=False,
            block_table=self.page_table,
        )
