"""Rotary positions in float32, as LLaDA's publisher applies them."""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


class Float32RotaryEmbedding(RotaryEmbedding):
    """vLLM's CUDA kernel takes a float32 table as it is, but its torch version would round the table."""

    def __init__(self, model_config: ModelConfig) -> None:
        head_size, rope = model_config.get_head_size(), model_config.hf_config.rope_parameters
        rotary_dim = int(head_size * rope.get("partial_rotary_factor", 1))
        length, base = model_config.max_model_len, rope["rope_theta"]
        super().__init__(head_size, rotary_dim, length, base, is_neox_style=True, dtype=torch.float32)

    def forward_native(  # type: ignore[override]
        self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cos, sin = self.cos_sin_cache.index_select(0, positions).unsqueeze(1).chunk(2, dim=2)
        return self._rotate(query, cos, sin), self._rotate(key, cos, sin)

    def _rotate(self, tokens: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = tokens.unflatten(1, (-1, self.head_size))
        first, second = heads[..., : self.rotary_dim].float().chunk(2, dim=2)
        rotated = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
        parts = [half.to(tokens.dtype) for half in rotated]
        if self.rotary_dim < self.head_size:
            parts.append(heads[..., self.rotary_dim :])
        return torch.cat(parts, dim=2).flatten(1)
