"""The families in plain torch, straight from their checkpoints. It shares no code with the package."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional as F

RENAMES = {
    "transformer.wte": "embed_tokens",
    "word_embeddings": "embed_tokens",
    "transformer.ln_f": "norm",
    "model.transformer.ff_out": "lm_head",
    "transformer.blocks": "layers",
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "attn_out": "o_proj",
    "attention.dense": "o_proj",
    "ff_proj": "gate_proj",
    "ff_out": "down_proj",
    "self_attn.": "",
    "attention.": "",
    "mlp.": "",
    "query_layernorm": "q_norm",
    "key_layernorm": "k_norm",
}


class Network:
    def __init__(self, path, dtype=torch.float32, device="cpu", tensors=None):
        """`tensors` takes the place of the checkpoint's own."""
        self.config = config = json.loads((Path(path) / "config.json").read_text())
        self.weights = {}
        for name, tensor in (tensors or load_file(Path(path) / "model.safetensors")).items():
            for old, new in RENAMES.items():
                name = name.replace(old, new)
            self.weights[name.removeprefix("model.")] = tensor.to(device, dtype)
        self.device = device
        self.shift = int(config["model_type"] in ("Dream", "Fast_dLLM_Qwen"))
        self.is_bd3lm = "bd3lm" in config.get("diffusion_type", Path(path).name)
        self.block_causal = self.is_bd3lm or config["model_type"].startswith(("llada2", "Fast_dLLM", "sdar"))
        self.weights.setdefault("lm_head.weight", self.weights["embed_tokens.weight"])
        self.num_layers = config.get("n_layers") or config["num_hidden_layers"]
        self.num_heads = config.get("n_heads") or config["num_attention_heads"]
        self.head_size = config.get("head_dim") or self.weights["norm.weight"].numel() // self.num_heads

    @torch.inference_mode()
    def __call__(self, tokens, block_length=32, positions=None, cache=None, reply_start=0):
        """Logits for [batch, n] tokens. With `cache`, a dict, they are `positions` of a longer canvas."""
        positions = torch.arange(tokens.shape[1]) if positions is None else torch.tensor(positions)
        tokens, positions = tokens.to(self.device), positions.to(self.device)
        blocks = (positions - reply_start * self.is_bd3lm) // self.config.get("bd_size", block_length)
        mask = blocks[None, :] <= blocks[:, None] if self.block_causal else None
        hidden = self.weights["embed_tokens.weight"][tokens]
        half = int(self.head_size * self.config.get("partial_rotary_factor", 1)) // 2
        angles = positions[:, None] * self.config["rope_theta"] ** (
            -torch.arange(half, device=self.device) / half
        )
        rotation = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        for layer in range(self.num_layers):
            prefix = f"layers.{layer}."
            query, key, value = self.project(self.norm(hidden, prefix + "input_layernorm"), prefix, rotation)
            if cache is not None:
                if layer in cache:
                    key, value = (
                        old.index_copy(2, positions, new)
                        for old, new in zip(cache[layer], (key, value), strict=True)
                    )
                cache[layer] = key, value
            attended = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
            hidden = hidden + self.linear(attended.transpose(1, 2).flatten(2), prefix + "o_proj")
            feed_forward = self.experts if prefix + "gate.weight" in self.weights else self.mlp
            hidden = hidden + feed_forward(self.norm(hidden, prefix + "post_attention_layernorm"), prefix)
        return self.linear(self.norm(hidden, "norm"), "lm_head")

    def project(self, hidden, prefix, rotation):
        if prefix + "query_key_value.weight" in self.weights:
            heads = self.linear(hidden, prefix + "query_key_value").unflatten(2, (-1, self.head_size))
            query, key, value = heads.split([self.num_heads, *[self.config["num_key_value_heads"]] * 2], 2)
        else:
            query, key, value = (
                self.linear(hidden, f"{prefix}{part}_proj").unflatten(2, (-1, self.head_size))
                for part in "qkv"
            )
        if prefix + "q_norm.weight" in self.weights:
            query, key = self.norm(query, prefix + "q_norm"), self.norm(key, prefix + "k_norm")
        return (
            rotate(query.transpose(1, 2), *rotation),
            rotate(key.transpose(1, 2), *rotation),
            value.transpose(1, 2),
        )

    def linear(self, hidden, name):
        return F.linear(hidden, self.weights[name + ".weight"], self.weights.get(name + ".bias"))

    def norm(self, hidden, name):
        return F.rms_norm(
            hidden, hidden.shape[-1:], self.weights[name + ".weight"], self.config["rms_norm_eps"]
        )

    def mlp(self, hidden, prefix):
        gated = F.silu(self.linear(hidden, prefix + "gate_proj")) * self.linear(hidden, prefix + "up_proj")
        return self.linear(gated, prefix + "down_proj")

    def experts(self, hidden, prefix):
        flat = hidden.flatten(0, 1)
        logits = F.linear(flat.float(), self.weights[prefix + "gate.weight"].float())
        if prefix + "gate.expert_bias" in self.weights:
            weights, chosen = self.grouped_route(logits.sigmoid(), prefix)
            output = self.mlp(flat, prefix + "shared_experts.")
        else:
            (weights, chosen), output = logits.softmax(1).topk(self.config["num_experts_per_tok"]), 0 * flat
            weights /= weights.sum(1, keepdim=True) if self.config["norm_topk_prob"] else 1
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            own = self.mlp(flat[rows], f"{prefix}experts.{expert}.")
            output.index_add_(0, rows, own * weights[rows, slots, None].to(flat.dtype))
        return output.view_as(hidden)

    def grouped_route(self, scores, prefix):
        config = self.config
        groups = (scores + self.weights[prefix + "gate.expert_bias"]).unflatten(1, (config["n_group"], -1))
        best_groups = groups.topk(2).values.sum(2).topk(config["topk_group"]).indices
        is_dropped = groups.new_ones(groups.shape[:2], dtype=torch.bool).scatter(1, best_groups, False)
        candidates = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
        chosen = candidates.topk(config["num_experts_per_tok"]).indices
        weights = scores.gather(1, chosen)
        return weights / weights.sum(1, keepdim=True) * config["routed_scaling_factor"], chosen


def rotate(heads, cos, sin):
    half = cos.shape[1]
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
