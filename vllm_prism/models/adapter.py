"""A PEFT LoRA, merged into a checkpoint's tensors on their way to the model."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

_CONFIG, _WEIGHTS, _OLD_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_LORA_PART = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector)")
# With any of these, the adapter is more than a change to some weights.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# Other ways to initialise also change the base weights, which the adapter does not hold.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
MERGE_ADVICE = "Merge it with PEFT's merge_and_unload(), and save that."

type Weights = Iterable[tuple[str, torch.Tensor]]


def read_adapter_config(name: str) -> tuple[Path, dict[str, Any]]:
    """Its folder and its config, by path or hub name.

    Raises:
        ValueError: If it is missing, or can't be merged.
    """
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=[_CONFIG, _WEIGHTS, _OLD_WEIGHTS]))
        except (OSError, ValueError) as error:
            raise ValueError(f"The adapter {name} is no folder, and is not on the hub: {error}") from None
    if not (folder / _CONFIG).is_file() or not any(
        (folder / own).is_file() for own in (_WEIGHTS, _OLD_WEIGHTS)
    ):
        raise ValueError(f"The adapter {name} needs {_CONFIG} and {_WEIGHTS}, as PEFT saves them.")
    config = json.loads((folder / _CONFIG).read_bytes())
    refused = [option for option in _UNMERGEABLE if config.get(option)]
    if config.get("peft_type") != "LORA":
        refused.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        refused.append("init_lora_weights")
    for option in refused:
        raise ValueError(
            f"The adapter {name} has {option}={config.get(option)!r}, which can't be merged. {MERGE_ADVICE}"
        )
    return folder, config


class Adapter:
    def __init__(self, name: str, model_config: Any) -> None:
        self._name = name
        folder, self._config = read_adapter_config(name)
        if (folder / _WEIGHTS).is_file():
            tensors = load_file(folder / _WEIGHTS)
        else:
            tensors = torch.load(folder / _OLD_WEIGHTS, "cpu", weights_only=True)
        # Both are by the checkpoint's name for the tensor that they change.
        self._loras: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        self._replacements: dict[str, torch.Tensor] = {}
        for key, tensor in tensors.items():
            key = key.removeprefix("base_model.model.")
            if match := _LORA_PART.fullmatch(key):
                self._loras[f"{match[1]}.weight"][match[2].removesuffix(".weight")] = tensor
            else:
                self._replacements[key.replace(".base_layer.", ".")] = tensor
        self._targets = self._loras.keys() | self._replacements.keys()
        tied = {model_config.published_name(f"{own}.weight") for own in ("lm_head", "model.embed_tokens")}
        if model_config.tie_word_embeddings and self._targets & tied:
            raise ValueError(f"The adapter {name} changes the embedding or the head, which this model ties.")

    def merged(self, weights: Weights) -> Weights:
        unmerged = set(self._targets)
        for name, weight in weights:
            unmerged.discard(name)
            yield name, self._merge(name, weight) if name in self._targets else weight
        if unmerged:
            raise ValueError(
                f"The adapter {self._name} changes {min(unmerged)}, which the checkpoint lacks. "
                "It needs the unquantized model that it was trained on."
            )

    def _merge(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if weight.dtype.itemsize < 2 or not weight.is_floating_point():
            raise ValueError(
                "An adapter can't be merged into a quantized checkpoint; try --quantization fp8."
            )
        merged = self._fitting(name, self._replacements.get(name, weight), weight).to(
            weight.device, torch.float32
        )
        parts = {part: tensor.to(merged) for part, tensor in self._loras.get(name, {}).items()}
        if not parts:
            return merged
        is_embedding = "lora_embedding_A" in parts
        down, up = (parts[f"lora_embedding_{side}" if is_embedding else f"lora_{side}"] for side in "AB")
        change = self._scale(name.removesuffix(".weight"), rank=len(down)) * up @ down
        merged = merged + self._fitting(name, change.T if is_embedding else change, weight)
        if (magnitude := parts.get("lora_magnitude_vector")) is not None:
            # DoRA states the length of each output's weights.
            inputs = 0 if is_embedding else 1
            merged *= magnitude.unsqueeze(inputs) / merged.norm(dim=inputs, keepdim=True)
        return merged

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self._config["lora_alpha"])
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _fitting(self, name: str, own: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if own.shape != weight.shape:
            raise ValueError(
                f"The adapter {self._name} is for another model: its {name} has shape {list(own.shape)}, "
                f"and the checkpoint's {list(weight.shape)}."
            )
        return own
