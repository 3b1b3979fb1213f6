"""What an engine's operator and checkpoint settled before any request came."""

import functools
from typing import Any

from transformers import AutoConfig
from vllm.config import ModelConfig, VllmConfig
from vllm.tokenizers import cached_get_tokenizer, cached_tokenizer_from_config

from vllm_prism.config.conventions import Conventions
from vllm_prism.config.engine_options import CONFIG_KEY, operator_options, settings_in
from vllm_prism.config.inheritance import Level, resolve
from vllm_prism.config.settings import (
    NEEDS_A_VERIFIER,
    SAMPLING_FIELDS,
    OperatorOptions,
    SettingError,
    checked_level,
)
from vllm_prism.decoding.chat_markup import learn_exchange
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.models.checkpoint import check_files
from vllm_prism.verifiers.judges.base import Judge
from vllm_prism.verifiers.judges.function import FunctionJudge
from vllm_prism.verifiers.judges.remote import RemoteJudge
from vllm_prism.verifiers.reward import RewardModelInfo

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# A large one takes a second to build, and the front end, the scheduler and the runner may share a process.
_vocabulary = functools.lru_cache(maxsize=8)(Vocabulary)


def read_levels(model_config: ModelConfig, holder: Any) -> list[Level]:
    """The server's settings, from a `VllmConfig` or `EngineArgs`, and then the checkpoint's.

    A generation config's top-level sampling values are left out: publishers wrote them for their own
    loops (Dream's has a temperature of 0). The operator's overrides of them count.

    Raises:
        SettingError: If a request that stated nothing could not be served.
    """
    options = operator_options(holder)
    overrides = dict(model_config.override_generation_config)
    overrides["max_tokens"] = overrides.pop("max_new_tokens", None)
    for name in overrides.keys() - {*SAMPLING_FIELDS, CONFIG_KEY}:
        raise SettingError(name, "vllm-prism can't honour this in override_generation_config")
    flags = {name: overrides.get(name) for name in SAMPLING_FIELDS} | settings_in(overrides)
    if options.has_verifier:
        flags.setdefault("verifier", "external")
    flags |= settings_in(holder.additional_config)
    server = checked_level(
        {name: value for name, value in flags.items() if name not in OperatorOptions.model_fields}
    )

    generation_config = {}
    if model_config.generation_config != "vllm":
        generation_config = model_config.try_get_generation_config()
    levels: list[Level] = [server, checked_level(settings_in(generation_config))]
    settings, _ = resolve({"sampler": "prism"}, levels, model_config.hf_config.conventions)
    if settings.verifier == "external" and not options.has_verifier:
        raise SettingError("verifier", NEEDS_A_VERIFIER)
    if settings.initial_width > options.max_width:
        widest = max(server.get(name, 0) for name in ("initial_width", "final_width", "survivors"))
        if widest > options.max_width:
            raise SettingError("max_width", f"{options.max_width} is below a width that the server states")
        server["initial_width"] = options.max_width
    return levels


def describe_model(vllm_config: VllmConfig) -> ModelInfo:
    model_config = vllm_config.model_config
    config, tokenizer = model_config.hf_config, cached_tokenizer_from_config(model_config)
    external = _external_verifier(operator_options(vllm_config), model_config)
    vocabulary = _vocabulary(tokenizer, *config.control_ids(tokenizer))
    return ModelInfo(
        vocabulary, config.conventions, model_config.max_model_len, external, model_config.get_vocab_size()
    )


def _external_verifier(
    options: OperatorOptions, model_config: ModelConfig
) -> ModelInfo | RewardModelInfo | Judge | None:
    if options.verifier_fn:
        return FunctionJudge(options)
    if options.verifier_url:
        return RemoteJudge(options)
    return _describe_verifier(options.verifier_model, model_config) if options.verifier_model else None


def _describe_verifier(name: str, model_config: ModelConfig) -> ModelInfo | RewardModelInfo:
    trust = model_config.hf_config.trusts_verifier
    tokenizer = cached_get_tokenizer(name, tokenizer_mode="hf", trust_remote_code=trust)
    vocabulary = _vocabulary(tokenizer, -1, ())
    check_files(name, None)
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
    limit = getattr(config.get_text_config(), "max_position_embeddings", model_config.max_model_len)
    limit = min(limit, model_config.max_model_len)
    architecture = config.architectures[0] if config.architectures else _LANGUAGE_MODELS[0]
    if architecture.endswith("ForSequenceClassification"):
        if config.num_labels > 2:
            raise SettingError("verifier_model", f"{name} has {config.num_labels} labels, not one or two")
        return RewardModelInfo(vocabulary, min(limit, tokenizer.model_max_length), learn_exchange(tokenizer))
    if not architecture.endswith(_LANGUAGE_MODELS):
        raise SettingError(
            "verifier_model",
            f"{name} is a {architecture}, whose own head would go unused; it must be a causal language "
            "model or a sequence classifier, or be wrapped in a verifier_fn",
        )
    if not vocabulary.has_yes_and_no:
        raise SettingError("verifier_model", f"{name} has no single token for Yes or for No")
    return ModelInfo(vocabulary, Conventions(), limit)
