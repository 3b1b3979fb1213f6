"""Checkpoints with random weights in each family's published layout."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vllm_prism.models import FAMILIES, FamilyConfig

_GOLDEN = Path(__file__).parents[1] / "tests" / "golden"
_CHAT = "{% for m in messages %}<|{{ m.role }}|> {{ m.content }} END {% endfor %}<|assistant|>"


@dataclass(frozen=True)
class Shape:
    """The defaults are the standard search's: the head is 7% of the weights, as in LLaDA-8B."""

    family: str = "llada"
    hidden: int = 512
    layers: int = 8
    heads: int = 4
    kv_heads: int = 4
    mlp: int = 1536
    vocab: int = 4096
    # For a mixture. In LLaDA2, a token's 5 routed experts and 1 shared one are as wide as the dense MLP.
    experts: int = 32
    routed: int = 5
    expert_width: int = 256
    expert_groups: int = 4
    # If it is not `hidden / heads`.
    head_width: int = 0
    is_tied: bool = False

    @property
    def head_size(self) -> int:
        return self.head_width or self.hidden // self.heads

    @property
    def has_experts(self) -> bool:
        return self.family in ("llada2", "llada_moe", "sdar_moe")

    @property
    def kv_width(self) -> int:
        return self.head_size * self.kv_heads

    @property
    def active_mlp(self) -> int:
        """The width of the feed-forward part that one token passes through."""
        return self.expert_width * (self.routed + (self.family == "llada2")) if self.has_experts else self.mlp


LLADA_8B = Shape(hidden=4096, layers=32, heads=32, kv_heads=32, mlp=12288, vocab=126464)
DREAM_7B = Shape("dream", hidden=3584, layers=28, heads=28, kv_heads=4, mlp=18944, vocab=152064)
FAST_DLLM_7B = replace(DREAM_7B, family="fast_dllm")
LLADA2_MINI = Shape(
    "llada2",
    2048,
    layers=20,
    heads=16,
    mlp=5120,
    vocab=157184,
    experts=256,
    routed=8,
    expert_width=512,
    expert_groups=8,
)
SDAR_8B = Shape("sdar", hidden=4096, layers=36, heads=32, kv_heads=8, mlp=12288, vocab=151936)
SDAR_30B = Shape(
    "sdar_moe", 2048, 48, 32, 4, 6144, 151936, experts=128, routed=8, expert_width=768, head_width=128
)
LLADA_MOE_7B = Shape("llada_moe", 2048, 16, 16, 16, 8192, 157184, experts=64, routed=8, expert_width=1024)
MDLM_06B = Shape("qwen3_mdlm", 1024, 28, 16, 8, 3072, 151936, head_width=128, is_tied=True)
BD3LM_06B = replace(MDLM_06B, family="qwen3_bd3lm")


def golden_config(name: str) -> dict[str, Any]:
    """SDAR's mixture has no golden checkpoint."""
    if name != "sdar_moe":
        return json.loads((_GOLDEN / name / "config.json").read_text())
    experts = dict.fromkeys(["num_experts", "num_experts_per_tok", "moe_intermediate_size"])
    return (
        golden_config("sdar")
        | experts
        | {"architectures": ["SDARMoeForCausalLM"], "model_type": name, "norm_topk_prob": True}
    )


def family_of(name: str) -> type[FamilyConfig]:
    return next(own for own in FAMILIES if [own.architecture] == golden_config(name)["architectures"])


def write_checkpoint(shape: Shape, folder: Path, with_weights: bool = True) -> Path:
    family = family_of(shape.family)
    folder.mkdir(parents=True, exist_ok=True)
    controls = ["<|endoftext|>", "<|mask|>", family.end_of_turn, "<|user|>", "<|assistant|>"]
    words = [*controls, "?", "Yes", "No"]
    words += [f"w{index}" for index in range(len(words), shape.vocab)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(controls)
    template = _CHAT.replace("END", family.end_of_turn)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=controls[0], chat_template=template
    ).save_pretrained(folder)

    config = golden_config(shape.family)
    for name, value in _sizes(shape).items():
        config |= {spelling: value for spelling in name.split() if spelling in config}
    config.pop("layer_types", None)
    config |= {"dtype": "bfloat16", "torch_dtype": "bfloat16", "mask_token_id": 1}
    if shape.family == "llada_moe":
        config["moe_layer_freq"] = [1] * shape.layers
    if shape.family.startswith("qwen"):
        config |= {"diffusion_type": shape.family.partition("_")[2], "tie_word_embeddings": shape.is_tied}
    (folder / "config.json").write_text(json.dumps(config))
    if with_weights:
        save_file(random_tensors(shape), folder / "model.safetensors")
    return folder


def random_tensors(shape: Shape, device: str = "cpu") -> dict[str, torch.Tensor]:
    return dict(draw_tensors(shape, device))


def draw_tensors(shape: Shape, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Under the publisher's names. On the meta device they have only their sizes."""
    family = family_of(shape.family)
    generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
    for name, size in _tensor_sizes(shape).items():
        weight = torch.empty(size, dtype=torch.float32, device=device)
        if generator:
            spread = 0.01 if len(size) == 1 else size[-1] ** -0.5
            weight = weight.normal_(generator=generator) * spread + ("norm" in name)
        yield family.published_name(name), weight.bfloat16()


def _sizes(shape: Shape) -> dict[str, int]:
    return {
        "d_model hidden_size": shape.hidden,
        "n_layers num_hidden_layers": shape.layers,
        "n_heads num_attention_heads": shape.heads,
        "n_kv_heads num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "mlp_hidden_size intermediate_size dense_intermediate_size": shape.mlp,
        "vocab_size embedding_size": shape.vocab,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.routed,
        "moe_intermediate_size expert_intermediate_size": shape.expert_width,
        "n_group": shape.expert_groups,
        "topk_group": shape.expert_groups // 2,
        "max_sequence_length max_position_embeddings": 4096,
        "eos_token_id pad_token_id bos_token_id": 0,
    }


def _tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden = shape.hidden

    def mlp(prefix: str, width: int) -> dict[str, tuple[int, ...]]:
        parts = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        return {f"{prefix}.{part}.weight": size for part, size in parts.items()}

    sizes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}
    sizes |= dict.fromkeys(
        ["model.embed_tokens.weight", *["lm_head.weight"] * (not shape.is_tied)], (shape.vocab, hidden)
    )
    for index in range(shape.layers):
        widths = {"q": shape.heads * shape.head_size, "k": shape.kv_width, "v": shape.kv_width}
        own: dict[str, tuple[int, ...]] = {"self_attn.o_proj.weight": (hidden, widths["q"])}
        own |= dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (hidden,))
        if shape.has_experts or shape.family.startswith(("sdar", "qwen3")):
            own |= {f"self_attn.{part}_norm.weight": (shape.head_size,) for part in "qk"}
        if shape.family == "llada2":
            widths = {"qkv": sum(widths.values())}
        own |= {f"self_attn.{part}_proj.weight": (width, hidden) for part, width in widths.items()}
        if shape.family.startswith(("dream", "fast_dllm", "qwen2")):
            own |= {f"self_attn.{part}_proj.bias": (width,) for part, width in widths.items()}
        if shape.has_experts and (index or shape.family != "llada2"):
            own["mlp.gate.weight"] = (shape.experts, hidden)
            if shape.family == "llada2":
                own |= {"mlp.gate.expert_bias": (shape.experts,)} | mlp(
                    "mlp.shared_experts", shape.expert_width
                )
            for expert in range(shape.experts):
                own |= mlp(f"mlp.experts.{expert}", shape.expert_width)
        else:
            own |= mlp("mlp", shape.mlp)
        sizes |= {f"model.layers.{index}.{name}": size for name, size in own.items()}
    return sizes
