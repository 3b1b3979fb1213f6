"""What an engine's operator and checkpoint settled before any request came."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_prism.models.checkpoint import check_files
from vllm_prism.search.family import Conventions
from vllm_prism.search.inheritance import Level, resolve
from vllm_prism.search.scorer import Model
from vllm_prism.search.settings import (
    SAMPLING_FIELDS,
    OperatorOptions,
    SettingError,
    checked,
    checked_level,
)
from vllm_prism.search.vocabulary import Vocabulary

# The key of `additional_config`, and of a generation config, that holds our settings.
CONFIG_KEY = "prism"
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def operator_options(vllm_config: VllmConfig) -> OperatorOptions:
    flags = _settings_in(vllm_config.additional_config)
    return checked(OperatorOptions, {name: flags.get(name) for name in OperatorOptions.model_fields})


def read_levels(vllm_config: VllmConfig) -> list[Level]:
    """The server's settings and then the checkpoint's.

    A generation config's top-level sampling values are left out: publishers wrote them for their own
    loops (Dream's has a temperature of 0). The operator's overrides of them count.

    Raises:
        SettingError: If a request that stated nothing could not be served.
    """
    model_config = vllm_config.model_config
    options = operator_options(vllm_config)
    overrides = dict(model_config.override_generation_config)
    overrides["max_tokens"] = overrides.pop("max_new_tokens", None)
    for name in overrides.keys() - {*SAMPLING_FIELDS, CONFIG_KEY}:
        raise SettingError(name, "vllm-prism can't honour this in override_generation_config")
    flags = {name: overrides.get(name) for name in SAMPLING_FIELDS} | _settings_in(overrides)
    if options.verifier_model:
        flags.setdefault("verifier", "external")
    flags |= _settings_in(vllm_config.additional_config)
    server = checked_level(
        {name: value for name, value in flags.items() if name not in OperatorOptions.model_fields}
    )

    generation_config = (
        {} if model_config.generation_config == "vllm" else model_config.try_get_generation_config()
    )
    levels: list[Level] = [server, checked_level(_settings_in(generation_config))]
    settings, _ = resolve({"sampler": "prism"}, levels, model_config.hf_config.conventions)
    if settings.verifier == "external" and not options.verifier_model:
        raise SettingError("verifier", "external needs --prism-verifier-model")
    if settings.initial_width > options.max_width:
        if any(
            server.get(name, 0) > options.max_width for name in ("initial_width", "final_width", "survivors")
        ):
            raise SettingError("max_width", f"{options.max_width} is below a width that the server states")
        server["initial_width"] = options.max_width
    return levels


def describe_model(vllm_config: VllmConfig) -> Model:
    model_config = vllm_config.model_config
    config = model_config.hf_config
    external = None
    if name := operator_options(vllm_config).verifier_model:
        trust = model_config.trust_remote_code
        vocabulary = Vocabulary(AutoTokenizer.from_pretrained(name, trust_remote_code=trust), -1, ())
        if not (vocabulary.yes_ids and vocabulary.no_ids):
            raise SettingError("verifier_model", f"{name} has no single token for Yes or for No")
        check_files(name, None)
        own_config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
        for architecture in own_config.architectures or ():
            if not architecture.endswith(_LANGUAGE_MODELS):
                raise SettingError(
                    "verifier_model",
                    f"{name} is a {architecture}, whose own head would go unused; "
                    "it must be a causal language model that can answer Yes or No",
                )
        limit = getattr(own_config.get_text_config(), "max_position_embeddings", model_config.max_model_len)
        external = Model(vocabulary, Conventions(), min(limit, model_config.max_model_len))
    vocabulary = config.vocabulary(cached_tokenizer_from_config(model_config))
    return Model(vocabulary, config.conventions, model_config.max_model_len, external)


def _settings_in(config: Any) -> dict[str, Any]:
    settings = config.get(CONFIG_KEY, {}) if isinstance(config, Mapping) else {}
    if not isinstance(settings, Mapping):
        raise SettingError(CONFIG_KEY, "must be an object of settings by name")
    return dict(settings)
