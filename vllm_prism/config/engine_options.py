"""Our settings, as an engine's configs hold them."""

from collections.abc import Mapping
from typing import Any

from vllm_prism.config.settings import OperatorOptions, SettingError, checked

# The key of `additional_config`, and of a generation config, that holds our settings.
CONFIG_KEY = "prism"


def operator_options(holder: Any) -> OperatorOptions:
    """Of a `VllmConfig` or `EngineArgs`."""
    flags = settings_in(holder.additional_config)
    return checked(OperatorOptions, {name: flags.get(name) for name in OperatorOptions.model_fields})


def settings_in(config: Any) -> dict[str, Any]:
    settings = config.get(CONFIG_KEY, {}) if isinstance(config, Mapping) else {}
    if not isinstance(settings, Mapping):
        raise SettingError(CONFIG_KEY, "must be an object of settings by name")
    return dict(settings)
