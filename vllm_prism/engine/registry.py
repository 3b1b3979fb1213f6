"""Teaches transformers and vLLM the model families, and notices another plugin that does so too."""

from collections.abc import Iterable
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.tokenization_auto import REGISTERED_TOKENIZER_CLASSES
from vllm import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from vllm_prism.engine.config import PrismEngineConfig
from vllm_prism.models import FAMILIES, FamilyConfig

_OUR_PLUGINS = "prism,prism_patches,prism_cpu,prism_early_patches"
# The last holds a checkpoint's own code, once it has been trusted.
_NOT_PLUGINS = {"vllm_prism", "vllm", "transformers", "transformers_modules"}

# By architecture, the packages whose entries ours replaced.
_replaced: dict[str, set[str]] = {}


def register_families() -> None:
    # All first, since two families share a `model_type`.
    for family in FAMILIES:
        _replaced[family.architecture] = _replaced.get(family.architecture, set()) | _others_serving(family)
    for family in FAMILIES:
        AutoConfig.register(family.model_type, family, exist_ok=True)
        if family.local_tokenizer:
            # By name alone: registered for the config too, it loses to remote code that is trusted.
            REGISTERED_TOKENIZER_CLASSES[family.local_tokenizer.__name__] = family.local_tokenizer
        ModelRegistry.register_model(family.architecture, "vllm_prism.models.decoder:DiffusionDecoder")
        MODELS_CONFIG_MAP[family.architecture] = PrismEngineConfig


def rivalry(architectures: Iterable[str]) -> str | None:
    """Each of several registries holds whichever plugin came last, so a model could get parts of both."""
    for family in FAMILIES:
        if family.architecture in architectures and family.architecture in _replaced:
            for package in sorted(_replaced[family.architecture] | _others_serving(family)):
                return (
                    f"Both vllm-prism and {package} serve {family.architecture}. Uninstall one; or set "
                    f"VLLM_PLUGINS={_OUR_PLUGINS} for vllm-prism, or to the other plugin's names for that."
                )
    return None


def _others_serving(family: type[FamilyConfig]) -> set[str]:
    model: Any = ModelRegistry.models.get(family.architecture)
    entries = (
        getattr(model, "model_cls", None),
        MODELS_CONFIG_MAP.get(family.architecture),
        CONFIG_MAPPING._extra_content.get(family.model_type),
        dict.get(_CONFIG_REGISTRY, family.model_type),
    )
    modules = [
        getattr(model, "module_name", None),
        *(own.__module__ for own in entries if isinstance(own, type)),
    ]
    return {module.partition(".")[0] for module in modules if module} - _NOT_PLUGINS
