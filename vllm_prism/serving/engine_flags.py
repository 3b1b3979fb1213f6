"""At start-up, refuses the options that can't be honoured, and drops the speed hints that can't apply."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from vllm import envs
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger

from vllm_prism.config.engine_options import CONFIG_KEY, operator_options
from vllm_prism.engine.attention.pages import PAGE_SIZE
from vllm_prism.engine.config import is_ours
from vllm_prism.engine.deployment import read_levels
from vllm_prism.models.adapter import read_adapter_config
from vllm_prism.models.checkpoint import check_files, check_generation_config
from vllm_prism.serving.refusals import is_neutral

logger = init_logger(f"vllm.{__name__}")

# By what they belong to, the engine's options that must keep their defaults.
UNSUPPORTED = {
    "LoRA by request (--prism-adapter merges one for all)": ".*lora.*",
    "vLLM's own diffusion path": "diffusion_config",
    "this kind of parallelism": "(pipeline|.*_context)_parallel_size|(dcp|cp|pp|elastic_ep)_.*"
    "|enable_elastic_ep",
    "a quantized KV cache": "kv_cache_dtype.*",
    "moving the KV cache": "(kv|ec)_(transfer|events|manager)_config|max_.*_kv_loads.*",
    "moving weights": "(cpu_)?offload_.*|.*sleep.*|enable_(cumem_allocator|nccl_comm_suspend)"
    "|(weight_transfer|model_share)_config|checkpoint_prepare_on_startup",
    "changing or returning logits": "logits_processors|masked_token_ids|watermark_config|enable_trace_replay"
    "|logprobs_mode|return_sampling_mask|enable_return_routed_experts|aux_output_config|use_fp64_gumbel",
    "a budget for thinking": "reasoning_config",
    "input that is not text": "skip_tokenizer_init|tokens_only|enable_(prompt|mm)_embeds|io_processor_plugin",
    "another runner": "runner|convert|pooler_config|model_impl|model_class_overrides|scheduler_cls|worker_cls"
    "|enable_fault_tolerance|fault_tolerance_config",
}
# By why they can't apply, those that change no reply.
SPEED_HINTS = {
    "a step needs no draft": "speculative_config|spec_.*|per_request_spec_decode_metrics",
    "experts are split as tensors are": "(dbo|eplb)_.*|ubatch_size|expert_placement_strategy"
    "|enable_(expert_parallel|ep_weight_filter|eplb|dbo|hc_sp|batch_sharded_sampling)",
    "pages that are dropped are computed again": "kv_offloading_.*|kv_sharing_fast_prefill"
    "|enable_extensible_kv_cache|prefix_match_unit|prefix_cache_retention_interval",
    "a step depends on the one before it": "async_scheduling.*|monokernel",
    "steps have no prefill and decode parts": "enable_chunked_prefill|long_prefill_.*"
    "|(enable_)?prefill_(hold|schedule).*|max_num_(scheduled_tokens|active_seqs)|cache_aware_admission_.*"
    "|watermark|enable_(logging_iteration_details|mfu_metrics|layerwise_nvtx_tracing)|kv_cache_metrics.*"
    "|cudagraph_metrics",
}
# The same as UNSUPPORTED for the server's options, all of which are off by default.
UNSUPPORTED_IN_SERVER = {
    "LoRA by request (--prism-adapter merges one for all)": ("lora_modules",),
    "tools that the server runs": ("tool_server",),
    "gRPC": ("grpc", "grpc_port"),
    "separate render and token servers": ("enable_scale_out", "enable_prompt_token_ids"),
}
_UNSUPPORTED_VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": "the Rust front end",
    "VLLM_ENABLE_COHERE_API": "the Cohere API",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "LoRA",
}
_UNNAMED_FORMATS = ("dummy", "sharded_state", "runai_streamer_sharded", "tensorizer")
_ALSO_NEUTRAL = {"runner": "generate", "convert": "none", "model_impl": "vllm"}


def unsupported_server_flags(args: Namespace) -> dict[str, str]:
    """The server's options in use that our models would refuse, each with the feature it belongs to."""
    found = {
        name: feature
        for feature, names in UNSUPPORTED_IN_SERVER.items()
        for name in names
        if getattr(args, name, None)
    }
    if envs.VLLM_SERVER_DEV_MODE:
        # Development mode turns this on by itself; its routes then answer 400.
        found.pop("enable_scale_out", None)
    if hasattr(args, "api_server_count"):
        found |= {name: feature for name, feature in _UNSUPPORTED_VARIABLES.items() if getattr(envs, name)}
    return found


class StartRefused(ValueError, SystemExit):
    """A command ends with its message, and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = message


def check_engine_args(args: EngineArgs, model_config: ModelConfig, server_flags: Mapping[str, str]) -> None:
    """Raise one ValueError that names all that can't be honoured for this model. Reset the speed hints."""
    if not is_ours(model_config):
        if isinstance(args.additional_config, dict) and CONFIG_KEY in args.additional_config:
            raise ValueError(
                "--sampler and --prism-* need a masked-diffusion model (such as LLaDA or Dream), whose "
                f"half-written answers PRISM scores and branches. {model_config.architecture} is not one: "
                "an autoregressive model has no masks to fill."
            )
        return
    unsupported = _stated(args, UNSUPPORTED) | dict(server_flags)
    problems = [
        _refusal(name, f"vllm-prism does not support {feature}") for name, feature in unsupported.items()
    ]
    if args.profiler_config.profiler:
        problems.append(_refusal("profiler_config", "steps have no prefill and decode parts to annotate"))
    try:
        _check_sources(args, model_config)
        read_levels(model_config, args)
    except ValueError as error:
        problems.append(str(error))
    if problems:
        raise ValueError("\n".join(problems))
    defaults = {field.name: _default(field) for field in dataclasses.fields(args)}
    # The smallest budget that works is nearest to one that is too small.
    defaults["max_num_batched_tokens"] = max(model_config.max_model_len, args.max_num_seqs or 0)
    for name, reason in _idle_hints(args, model_config).items():
        logger.warning("%s has no effect: %s.", _spelt(name), reason)
        setattr(args, name, defaults[name])


def _check_sources(args: EngineArgs, model_config: ModelConfig) -> None:
    check_files(model_config.model, model_config.revision)
    if (source := model_config.generation_config) != "vllm":
        check_generation_config(model_config.model if source == "auto" else source, model_config.revision)
    if adapter := operator_options(args).adapter:
        if args.load_format in _UNNAMED_FORMATS:
            raise ValueError(_refusal("load_format", "it skips the tensors that an adapter is merged into"))
        read_adapter_config(adapter)


def _idle_hints(args: EngineArgs, model_config: ModelConfig) -> dict[str, str]:
    hints = _stated(args, SPEED_HINTS)
    if not args.scheduler_reserve_full_isl:
        hints["scheduler_reserve_full_isl"] = "a search starts only if its prompt fits"
    if args.block_size not in (None, PAGE_SIZE):
        hints["block_size"] = f"pages hold {PAGE_SIZE} tokens; the decoder's blocks are --prism-block-length"
    if args.enable_prefix_caching and not model_config.hf_config.conventions.block_causal:
        hints["enable_prefix_caching"] = "in this model a prefix's keys depend on what follows it"
    if args.max_num_batched_tokens is not None and args.max_num_batched_tokens < model_config.max_model_len:
        hints["max_num_batched_tokens"] = (
            f"a step must hold a whole sequence, and max_model_len is {model_config.max_model_len}"
        )
    return hints


def _stated(args: EngineArgs, classes: Mapping[str, str]) -> dict[str, str]:
    return {
        field.name: label
        for field in dataclasses.fields(args)
        for label, names in classes.items()
        if re.fullmatch(names, field.name) and not _asks_for_nothing(getattr(args, field.name), field)
    }


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _asks_for_nothing(value: Any, field: dataclasses.Field) -> bool:
    return is_neutral(value, _default(field)) or value in (_default(field), _ALSO_NEUTRAL.get(field.name))


def _spelt(name: str) -> str:
    return name if name.isupper() else f"--{name.replace('_', '-')} ({name})"


def _refusal(name: str, reason: str) -> str:
    return f"{_spelt(name)} can't be honoured: {reason}."
