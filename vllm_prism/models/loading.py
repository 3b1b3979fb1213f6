"""Load a checkpoint under its publisher's tensor names, and account for every one.

vLLM's own check takes a linear layer as loaded whether it was or not, and skips a stray bias.
"""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_prism.models.adapter import MERGE_ADVICE, Weights

_STACKED = WeightsMapper(
    orig_to_new_stacked={
        ".q_proj": (".qkv_proj", "q"),
        ".k_proj": (".qkv_proj", "k"),
        ".v_proj": (".qkv_proj", "v"),
        ".mlp.gate_proj": (".mlp.gate_up_proj", 0),
        ".mlp.up_proj": (".mlp.gate_up_proj", 1),
        ".shared_experts.gate_proj": (".shared_experts.gate_up_proj", 0),
        ".shared_experts.up_proj": (".shared_experts.gate_up_proj", 1),
    }
)
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# By the start of a parameter's name, the projections of each expert that it stacks.
_EXPERT_PARTS = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}
# What quantizers write and no layer reads: the order of GPTQ's columns, which vLLM has made sure is the
# plain one, and the scales of a quantized KV cache, which ours is not.
_UNREAD = ("inv_freq", ".g_idx", ".q_scale", ".k_scale", ".v_scale")
_NETWORK = ("model.", "lm_head.")
_NAMES_SHOWN = 5


def teach_names(quant_config: Any, config: Any) -> None:
    """Tell a quantization config what the checkpoint calls the parts of each fused module, and its head."""
    homes = {"qkv_proj": "self_attn", "gate_up_proj": "mlp"}
    quant_config.packed_modules_mapping = {
        fused: [config.published_name(f"{homes[fused]}.{part}").rpartition(".")[2] for part in parts]
        for fused, parts in _FUSED.items()
    }
    # compressed-tensors' recipes take every Linear but `lm_head`, so they take a head of another name too.
    head, targets = config.published_name("lm_head"), getattr(quant_config, "target_scheme_map", {})
    if head != "lm_head" and "Linear" in targets and not config.tie_word_embeddings:
        targets.setdefault(head, targets["Linear"])


def checkpoint_names(model: nn.Module, config: Any) -> dict[str, str]:
    """Each tensor that a checkpoint must hold, with the decoder's name for it."""
    return {
        config.published_name(own): own
        for name, parameter in model.named_parameters()
        if not _is_placeholder(name, parameter)
        for own in _parts(name, config)
    }


def load_checkpoint(model: nn.Module, config: Any, weights: Weights) -> set[str]:
    expected = checkpoint_names(model, config)
    missing = dict.fromkeys(expected)
    placeholders = {
        config.published_name(own)
        for name, parameter in model.named_parameters()
        if not parameter.numel()
        for own in _parts(name, config)
    }

    strangers: list[str] = []
    current = ""

    def renamed() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current
        for name, tensor in weights:
            if name in expected:
                if name not in missing:
                    raise ValueError(f"The checkpoint holds {name} twice; remove the stale file of weights.")
                del missing[name]
                current = f"{name} has shape {list(tensor.shape)}"
                if _width(expected[name], config) not in (None, *tensor.shape):
                    raise _misfit(current, config)
                yield expected[name], tensor
            elif not (name in placeholders or _is_unread(name, tensor, expected)):
                _refuse_if_part_of_network(name, config)
                strangers.append(name)

    try:
        loaded = AutoWeightsLoader(model).load_weights(renamed(), mapper=_STACKED)
    except AssertionError as error:
        raise _misfit(current, config) from error
    if missing:
        shown = ", ".join(list(missing)[:_NAMES_SHOWN])
        raise ValueError(
            f"The checkpoint lacks {len(missing)} of the model's tensors, among them: {shown}."
            + "".join(f" It has others, such as {name}." for name in strangers[:1])
        )
    return loaded


def check_update(config: Any, loaded: Mapping[str, torch.Size], weights: Weights) -> None:
    """Refuse new weights before any is written, unless they can take the place of those `loaded`."""
    missing = {name for name in loaded if name.startswith(_NETWORK) and not name.endswith(_UNREAD)}
    for name, tensor in weights:
        if name in missing and tensor.shape != loaded[name]:
            raise ValueError(f"The new {name} has shape {list(tensor.shape)}, not {list(loaded[name])}.")
        if name not in missing and not name.endswith(_UNREAD):
            _refuse_if_part_of_network(name, config)
        missing.discard(name)
    if missing:
        raise ValueError(f"The new weights lack {len(missing)} of the checkpoint's, such as {min(missing)}.")


def _misfit(tensor: str, config: Any) -> ValueError:
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_key_value_heads")
    stated = ", ".join(f"{name} {getattr(config, name)}" for name in sizes)
    return ValueError(f"The checkpoint's {tensor}, which does not fit its config.json ({stated}).")


def _width(name: str, config: Any) -> int | None:
    """vLLM's layers take their own share of a tensor, and so don't notice that it is too wide."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    widths = {
        "k_proj": config.num_key_value_heads * head_size,
        "qkv_proj": (config.num_attention_heads + 2 * config.num_key_value_heads) * head_size,
        r"mlp\.up_proj": config.intermediate_size,
        r"experts\.\d+\.(up|gate|down)_proj": getattr(config, "moe_intermediate_size", 0),
    }
    return next((width for part, width in widths.items() if re.search(rf"\.{part}\.weight$", name)), None)


def _is_unread(name: str, tensor: torch.Tensor, expected: Container[str]) -> bool:
    is_quantizers_bias = name.endswith(".bias") and name.replace(".bias", ".qweight") in expected
    return name.endswith(_UNREAD) or (is_quantizers_bias and not tensor.any())


def _refuse_if_part_of_network(name: str, config: Any) -> None:
    """vLLM reads every safetensors file in a folder, so tensors outside the network can turn up too."""
    if name.startswith("base_model.") or ".lora_" in name or ".base_layer." in name:
        raise ValueError(f"The checkpoint holds {name}, so it was saved with an adapter on. {MERGE_ADVICE}")
    if name.startswith(_NETWORK):
        raise ValueError(f"The checkpoint holds {name}, which this {config.architecture} has no place for.")


def _is_placeholder(name: str, parameter: torch.Tensor) -> bool:
    """Some quantized experts declare parameters that they drop unless a checkpoint fills them."""
    return not parameter.numel() or name.endswith(("w13_bias", "w2_bias"))


def _parts(parameter: str, config: Any) -> list[str]:
    """The separately stored tensors that one of the decoder's fused parameters is made of."""
    module, _, leaf = parameter.rpartition(".")
    stack, _, kind = leaf.partition("_")
    if stack in _EXPERT_PARTS:
        experts = module.removesuffix(".routed_experts")
        return [
            f"{experts}.{e}.{part}.{kind}" for e in range(config.num_experts) for part in _EXPERT_PARTS[stack]
        ]
    fused = module.rpartition(".")[2]
    if fused not in _FUSED or (fused == "qkv_proj" and config.stores_fused_qkv):
        return [parameter]
    return [parameter.replace(fused, part) for part in _FUSED[fused]]
