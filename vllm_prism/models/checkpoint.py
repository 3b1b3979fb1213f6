"""Refuses a checkpoint with a file that vLLM's loader would pass over, and so serve another model."""

import json
from pathlib import Path

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def refuse_adapter(model: str, revision: str | None) -> None:
    for name in _ADAPTER_FILES:
        if file_or_path_exists(model, name, revision):
            raise ValueError(
                f"{model} holds a LoRA or other adapter ({name}). "
                "Name its base model as the model, and the adapter with --prism-adapter."
            )


def check_files(model: str, revision: str | None) -> None:
    refuse_adapter(model, revision)
    whole, index = Path(model, "model.safetensors"), Path(model, "model.safetensors.index.json")
    # A save into the folder of a sharded one leaves both. transformers loads the one, and vLLM the other.
    if (
        whole.is_file()
        and index.is_file()
        and whole.name not in json.loads(index.read_bytes())["weight_map"].values()
    ):
        raise ValueError(
            f"{model} holds two sets of weights: {whole.name}, and the shards that {index.name} lists. "
            "Remove the stale one."
        )


def check_generation_config(model: str, revision: str | None) -> None:
    """vLLM takes one that it can't parse for a missing one."""
    try:
        get_hf_file_to_dict("generation_config.json", model, revision)
    except ValueError as error:
        raise ValueError(f"generation_config.json in {model} is not valid JSON: {error}") from None
