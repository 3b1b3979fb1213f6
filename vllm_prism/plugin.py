"""The entry points that vLLM calls. They import little, since every vLLM process runs them."""

import functools
import logging
from importlib.metadata import version

_SUPPORTED_VLLM = "0.36."


def check_vllm_version() -> None:
    """Raises ValueError unless this package can work with the installed vLLM."""
    if not (found := version("vllm")).startswith(_SUPPORTED_VLLM):
        raise ValueError(
            f"vllm-prism needs vLLM {_SUPPORTED_VLLM}x, but {found} is installed. "
            f"Install 'vllm=={_SUPPORTED_VLLM}*', or uninstall vllm-prism."
        )


@functools.cache
def vllm_is_supported() -> bool:
    """With another vLLM the plugin stands down, so that other models can still be served."""
    try:
        check_vllm_version()
    except ValueError as error:
        logging.getLogger(__name__).warning("%s Until then, its models and flags are not available.", error)
        return False
    return True


def register() -> None:
    """Teach transformers and vLLM the model families."""
    if not vllm_is_supported():
        return
    from vllm_prism.engine.registry import register_families

    register_families()


def fallback_platform() -> str | None:
    """Our CPU platform, if no other platform can run on this machine."""
    if not vllm_is_supported():
        return None
    from vllm_prism.engine.cpu.detection import another_platform_is_active

    return None if another_platform_is_active() else "vllm_prism.engine.cpu.platform.FallbackPlatform"
