"""Rounds a checkpoint's linear layers to the nearest level, and stores them as quantizers do."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

SCHEMES = ("compressed-fp8", "compressed-w4a16", "awq", "gptq")
GROUP_SIZE = 128
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
# The embeddings and the experts' router, which quantizers leave as they are.
_KEPT = ("wte", "embed_tokens", "word_embeddings", ".gate")
_HEADS = ("lm_head", "transformer.ff_out")


class Quantized(NamedTuple):
    """`rounded` is an ordinary checkpoint with the values that `stored` stands for."""

    stored: dict[str, torch.Tensor]
    rounded: dict[str, torch.Tensor]
    config: dict[str, Any]


def quantize(
    tensors: dict[str, torch.Tensor], scheme: str, skipped: Collection[str] = (), with_head: bool = False
) -> Quantized:
    """`skipped` names more modules to leave as they are."""
    stored, rounded, ignored = {}, dict(tensors), []
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 1 or module.endswith(_KEPT if with_head else _KEPT + _HEADS) or module in skipped:
            stored[name] = tensor
            ignored += [module] * (tensor.dim() == 2)
            continue
        parts, values = _fp8(tensor) if scheme == "compressed-fp8" else _int4(tensor, scheme)
        stored |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
        rounded[name] = values.to(tensor.dtype)
    return Quantized(stored, rounded, _config(scheme, ignored))


def state_quantization(folder: Path, config: dict[str, Any]) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def _fp8(weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    scale = (weight.abs().amax(1, keepdim=True) / 440).to(weight.dtype)
    levels = (weight.float() / scale).to(torch.float8_e4m3fn)
    return {"weight": levels, "weight_scale": scale}, levels.float() * scale


def _int4(weight: torch.Tensor, scheme: str) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    groups = weight.float().unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(2) / 7).to(weight.dtype)
    zeros = torch.full_like(scales, 8, dtype=torch.int32)
    if scheme == "awq":
        # Zero points that differ, so that one in the wrong place shows.
        zeros -= (groups[..., 0] > 0).int()
    levels = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    values = ((levels - zeros[..., None]) * scales[..., None]).flatten(1)
    levels = levels.flatten(1).int()
    if scheme == "compressed-w4a16":
        shape = torch.tensor(weight.shape, device=weight.device)
        return {"weight_packed": _pack(levels), "weight_scale": scales, "weight_shape": shape}, values
    parts = {"scales": scales.T.contiguous()}
    if scheme == "awq":
        return parts | {"qweight": _pack(levels.T, _AWQ_ORDER), "qzeros": _pack(zeros.T, _AWQ_ORDER)}, values
    # GPTQ stores each zero point less one.
    parts |= {"qweight": _pack(levels).T.contiguous(), "qzeros": _pack(zeros.T - 1)}
    parts["g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32, device=weight.device) // GROUP_SIZE
    return parts, values


def _pack(levels: torch.Tensor, order: list[int] | slice = slice(None)) -> torch.Tensor:
    """Eight neighbouring 4-bit levels to an int32."""
    shifts = torch.arange(0, 32, 4, device=levels.device)
    return (levels.unflatten(1, (-1, 8))[..., order].long() << shifts).sum(2).int().contiguous()


def _config(scheme: str, ignored: list[str]) -> dict[str, Any]:
    if scheme == "awq":
        options = {"zero_point": True, "version": "gemm", "modules_to_not_convert": ignored}
        return {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE} | options
    if scheme == "gptq":
        return {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False}
    group: dict[str, Any] = {"targets": ["Linear"]}
    if scheme == "compressed-fp8":
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        group["weights"] = fp8 | {"strategy": "channel"}
        group["input_activations"] = fp8 | {"strategy": "token", "dynamic": True}
    else:
        int4 = {"num_bits": 4, "type": "int", "symmetric": True}
        group["weights"] = int4 | {"strategy": "group", "group_size": GROUP_SIZE}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if scheme == "compressed-fp8" else "pack-quantized",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
