"""Lets vLLM's CUDA wheel start on a machine with no accelerator, for our models only."""

from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class FallbackPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # The first is what dtype="auto" makes of a float32 checkpoint, and not every CPU is quick at less.
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_prism.engine.config import is_ours

        if vllm_config.model_config is not None and not is_ours(vllm_config.model_config):
            raise ValueError(
                f"No accelerator was found, and {vllm_config.model_config.architecture} needs one with "
                "this build of vLLM. vllm-prism's CPU fallback runs only its masked-diffusion models."
            )

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return "vllm_prism.engine.cpu.passes.NoPasses"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    # The wheel has no CPU kernels, and a CPU needs neither choosing nor its own seed.
    @classmethod
    def import_kernels(cls) -> None: ...
    @classmethod
    def set_device(cls, device: torch.device) -> None: ...
    @classmethod
    def manual_seed_all(cls, seed: int) -> None: ...
