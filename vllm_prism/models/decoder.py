"""The one network that all families share, built from vLLM's layers.

Modules have Llama's names. Their `prefix` is the checkpoint's name for them, which is what a quantized
checkpoint's lists and patterns of layers are matched against.
"""

from typing import Any

import torch
from torch import nn
from vllm.compilation.backends import set_model_tag
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_prism.config.engine_options import operator_options
from vllm_prism.models.adapter import Adapter, Weights
from vllm_prism.models.attention_op import attend
from vllm_prism.models.feed_forward import feed_forward
from vllm_prism.models.loading import check_update, load_checkpoint, teach_names
from vllm_prism.models.rotary import Float32RotaryEmbedding


class SelfAttention(nn.Module):
    """`forward` stops short of `o_proj`, which the last layer applies to fewer tokens."""

    def __init__(self, vllm_config: VllmConfig, index: int, rotary_emb: Float32RotaryEmbedding) -> None:
        super().__init__()
        config, prefix = vllm_config.model_config.hf_config, f"model.layers.{index}.self_attn"
        self.index = index
        self.head_size = head_size = vllm_config.model_config.get_head_size()
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size,
            head_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            bias=config.use_qkv_bias,
            quant_config=vllm_config.quant_config,
            prefix=config.published_name(f"{prefix}.qkv_proj"),
            return_bias=False,
        )
        self.o_proj = RowParallelLinear(
            config.num_attention_heads * head_size,
            config.hidden_size,
            bias=config.use_bias,
            quant_config=vllm_config.quant_config,
            prefix=config.published_name(f"{prefix}.o_proj"),
            return_bias=False,
        )
        self.q_norm = RMSNorm(head_size, config.rms_norm_eps) if config.use_qk_norm else None
        self.k_norm = RMSNorm(head_size, config.rms_norm_eps) if config.use_qk_norm else None
        self.rotary_emb = rotary_emb
        query_width, key_width = self.qkv_proj.num_heads * head_size, self.qkv_proj.num_kv_heads * head_size
        self._widths = [query_width, key_width, key_width]

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv_proj(hidden).split(self._widths, dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(self._heads(query)).flatten(1), self.k_norm(self._heads(key)).flatten(1)
        query, key = self.rotary_emb(positions, query, key)
        return attend(self.index, self._heads(query), self._heads(key), self._heads(value))

    def _heads(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.unflatten(1, (-1, self.head_size))


class DecoderLayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, rotary_emb: Float32RotaryEmbedding) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(vllm_config, index, rotary_emb)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = feed_forward(config, index, vllm_config.quant_config)

    def attend(
        self, hidden: torch.Tensor, residual: torch.Tensor | None, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The part in which tokens meet."""
        if residual is None:
            hidden, residual = self.input_layernorm(hidden), hidden
        else:
            hidden, residual = self.input_layernorm(hidden, residual)
        return self.self_attn(hidden, positions), residual

    def feed_forward(
        self, attended: torch.Tensor, residual: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The part that takes each token by itself."""
        hidden, residual = self.post_attention_layernorm(self.self_attn.o_proj(attended.flatten(1)), residual)
        return self.mlp(hidden), residual


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0})
class Trunk(nn.Module):
    """The network up to the last layer's attention: all that has to run on every token."""

    def __init__(self, *, vllm_config: VllmConfig) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        rotary_emb = Float32RotaryEmbedding(vllm_config.model_config)
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(
            DecoderLayer(vllm_config, index, rotary_emb) for index in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        *inner, last = self.layers
        hidden, residual = self.embed_tokens(input_ids), None
        for layer in inner:
            hidden, residual = layer.feed_forward(*layer.attend(hidden, residual, positions))
        return last.attend(hidden, residual, positions)


@support_torch_compile(dynamic_arg_dims={"attended": 0, "residual": 0})
class Tail(nn.Module):
    """The rest. Nothing attends to its output, so it runs only on the tokens whose predictions are read."""

    def __init__(self, *, vllm_config: VllmConfig, trunk: Trunk) -> None:
        super().__init__()
        self.layer, self.norm = trunk.layers[-1], trunk.norm

    def forward(self, attended: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return self.norm(*self.layer.feed_forward(attended, residual))[0]


class DiffusionDecoder(nn.Module):
    """The runner calls `forward`, then `tail` on the tokens that it reads, then `compute_logits`."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.quant_config = vllm_config.quant_config
        self._adapter = operator_options(vllm_config).adapter
        self._loaded_shapes: dict[str, torch.Size] = {}
        if self.quant_config is not None:
            teach_names(self.quant_config, config)
        self.model = Trunk(vllm_config=vllm_config)
        with set_model_tag("tail"):
            self.tail = Tail(vllm_config=vllm_config, trunk=self.model)
        self.lm_head = ParallelLMHead(
            config.vocab_size,
            config.hidden_size,
            quant_config=self.quant_config,
            prefix=config.published_name("lm_head"),
        )
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.model(input_ids, positions)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        return load_checkpoint(self, self.config, self._noting(self._with_adapter(weights)))

    def check_update(self, weights: Weights) -> None:
        """Raise the ValueError that `load_weights` would, while the model is still whole."""
        if self._loaded_shapes:
            check_update(self.config, self._loaded_shapes, self._with_adapter(weights))

    def _with_adapter(self, weights: Weights) -> Weights:
        # It is read at each load, since training may have changed it.
        return Adapter(self._adapter, self.config).merged(weights) if self._adapter else weights

    def _noting(self, weights: Weights) -> Weights:
        shapes = {}
        for name, tensor in weights:
            shapes[name] = tensor.shape
            yield name, tensor
        self._loaded_shapes = shapes
