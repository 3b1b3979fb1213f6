"""Checkpoints with random weights in each family's published layout."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vllm_prism.models import FAMILIES

_GOLDEN = Path(__file__).parents[1] / "tests" / "golden"
_FOLDERS = ("llada", "dream", "llada2", "fast_dllm")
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
    # LLaDA2 only. A token's 5 routed experts and 1 shared one together are as wide as the dense MLP.
    experts: int = 32
    routed: int = 5
    expert_width: int = 256
    expert_groups: int = 4

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def active_mlp(self) -> int:
        """The width of the feed-forward part that one token passes through."""
        return self.expert_width * (self.routed + 1) if self.family == "llada2" else self.mlp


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


def write_checkpoint(shape: Shape, folder: Path, with_weights: bool = True) -> Path:
    family = FAMILIES[_FOLDERS.index(shape.family)]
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

    config = json.loads((_GOLDEN / shape.family / "config.json").read_text())
    for name, value in _sizes(shape).items():
        config |= {spelling: value for spelling in name.split() if spelling in config}
    config.pop("layer_types", None)
    config |= {"dtype": "bfloat16", "torch_dtype": "bfloat16", "mask_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))
    if with_weights:
        save_file(random_tensors(shape), folder / "model.safetensors")
    return folder


def random_tensors(shape: Shape, device: str = "cpu") -> dict[str, torch.Tensor]:
    return dict(draw_tensors(shape, device))


def draw_tensors(shape: Shape, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Under the publisher's names. On the meta device they have only their sizes."""
    family = FAMILIES[_FOLDERS.index(shape.family)]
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
        "head_dim": shape.hidden // shape.heads,
        "mlp_hidden_size intermediate_size": shape.mlp,
        "vocab_size embedding_size": shape.vocab,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.routed,
        "moe_intermediate_size": shape.expert_width,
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
    sizes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (shape.vocab, hidden))
    for index in range(shape.layers):
        own: dict[str, tuple[int, ...]] = {"self_attn.o_proj.weight": (hidden, hidden)}
        own |= dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (hidden,))
        widths = {"q": hidden, "k": shape.kv_width, "v": shape.kv_width}
        if shape.family == "llada2":
            own |= {f"self_attn.{part}_norm.weight": (hidden // shape.heads,) for part in "qk"}
            widths = {"qkv": sum(widths.values())}
        own |= {f"self_attn.{part}_proj.weight": (width, hidden) for part, width in widths.items()}
        if shape.family in ("dream", "fast_dllm"):
            own |= {f"self_attn.{part}_proj.bias": (width,) for part, width in widths.items()}
        if shape.family == "llada2" and index:
            own |= {"mlp.gate.weight": (shape.experts, hidden), "mlp.gate.expert_bias": (shape.experts,)}
            for name in ("shared_experts", *(f"experts.{expert}" for expert in range(shape.experts))):
                own |= mlp(f"mlp.{name}", shape.expert_width)
        else:
            own |= mlp("mlp", shape.mlp)
        sizes |= {f"model.layers.{index}.{name}": size for name, size in own.items()}
    return sizes
