"""Load a checkpoint under its publisher's tensor names, and account for every one.

vLLM's own check takes a linear layer as loaded whether it was or not, and skips a stray bias.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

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


def load_checkpoint(model: nn.Module, config: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
    expected = checkpoint_names(model, config)
    missing = dict.fromkeys(expected)
    placeholders = {
        config.published_name(own)
        for name, parameter in model.named_parameters()
        if not parameter.numel()
        for own in _parts(name, config)
    }

    def renamed() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name in expected:
                missing.pop(name, None)
                yield expected[name], tensor
            elif (
                name in placeholders
                or name.endswith(_UNREAD)
                or (
                    name.endswith(".bias")
                    and name.replace(".bias", ".qweight") in expected
                    and not tensor.any()
                )
            ):
                continue
            # vLLM reads every safetensors file in a folder, so tensors outside the network can turn up.
            elif name.startswith("model."):
                raise ValueError(
                    f"The checkpoint holds {name}, which this {config.architecture} has no place for."
                )

    loaded = AutoWeightsLoader(model).load_weights(renamed(), mapper=_STACKED)
    if missing:
        shown = ", ".join(list(missing)[:_NAMES_SHOWN])
        raise ValueError(f"The checkpoint lacks {len(missing)} of the model's tensors, among them: {shown}.")
    return loaded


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
