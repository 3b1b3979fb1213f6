"""Says so when a model is about to run on the CPU, since a GPU may be there and hidden."""

import os
import warnings
from pathlib import Path

from vllm.config import ModelConfig
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")

# Layers times width squared, at about a billion parameters.
_LARGE = 1 << 26
_NVIDIA_DRIVER = Path("/proc/driver/nvidia")


def warn_of_fallback(model_config: ModelConfig) -> None:
    message = f"No usable GPU was found, so {model_config.model} runs on the CPU."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause = f"CUDA_VISIBLE_DEVICES is {visible!r}."
    elif _NVIDIA_DRIVER.exists():
        cause = "NVIDIA's driver is loaded, so check that nvidia-smi works here; a container needs --gpus."
    else:
        cause = "If you have one, check its driver, a container's --gpus, or that Ray's GPU nodes are up."
    config = model_config.hf_config
    if config.num_hidden_layers * config.hidden_size**2 < _LARGE:
        logger.warning("%s %s", message, cause)
    else:
        # Our commands hide vLLM's warnings, and this one must get through.
        warnings.warn(f"{message} At its size, a search will take many minutes. {cause}", stacklevel=1)
