"""Refuses, at start-up, the options that would otherwise be ignored or break."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from vllm import envs
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_prism.config.engine_options import CONFIG_KEY, operator_options
from vllm_prism.engine.attention.pages import PAGE_SIZE
from vllm_prism.engine.config import is_ours
from vllm_prism.models.adapter import read_adapter_config
from vllm_prism.models.checkpoint import check_files, check_generation_config
from vllm_prism.serving.refusals import is_neutral

# By what they belong to, the engine's options that must keep their defaults.
UNSUPPORTED = {
    "LoRA by request (--prism-adapter merges one for all)": ".*lora.*",
    "speculative decoding": "speculative_config|spec_.*|per_request_spec_decode_metrics|diffusion_config",
    "this kind of parallelism": "(pipeline|.*_context)_parallel_size|(dcp|cp|pp|dbo|eplb|elastic_ep)_.*"
    "|enable_(expert_parallel|ep_weight_filter|elastic_ep|eplb|dbo|hc_sp|batch_sharded_sampling)"
    "|ubatch_size|expert_placement_strategy",
    "a quantized KV cache": "kv_cache_dtype.*",
    "moving the KV cache": "(kv|ec)_(transfer|events|manager)_config|kv_offloading_.*|kv_sharing_fast_prefill"
    "|max_.*_kv_loads.*|enable_extensible_kv_cache",
    "tuning the prefix cache": "prefix_match_unit|prefix_cache_retention_interval",
    "moving weights": "(cpu_)?offload_.*|.*sleep.*|enable_(cumem_allocator|nccl_comm_suspend)"
    "|(weight_transfer|model_share)_config|checkpoint_prepare_on_startup",
    "changing or returning logits": "logits_processors|masked_token_ids|watermark_config|enable_trace_replay"
    "|logprobs_mode|return_sampling_mask|enable_return_routed_experts|aux_output_config"
    "|use_fp64_gumbel",
    "structured outputs": "structured_outputs_config",
    "reasoning parsers": "reasoning_.*",
    "input that is not text": "skip_tokenizer_init|tokens_only|enable_(prompt|mm)_embeds|io_processor_plugin",
    "another runner": "runner|convert|pooler_config|model_impl|model_class_overrides|scheduler_cls|worker_cls"
    "|async_scheduling.*|enable_fault_tolerance|fault_tolerance_config|monokernel",
    "autoregressive scheduling": "enable_chunked_prefill|long_prefill_.*|(enable_)?prefill_(hold|schedule).*"
    "|max_num_(scheduled_tokens|active_seqs)|cache_aware_admission_.*|watermark",
    "per-step statistics": "enable_(logging_iteration_details|mfu_metrics|layerwise_nvtx_tracing)"
    "|kv_cache_metrics.*|cudagraph_metrics",
}
# The same for the server's options, all of which are off by default.
UNSUPPORTED_IN_SERVER = {
    "LoRA": ("lora_modules",),
    "tool calls": (
        *("enable_auto_tool_choice", "tool_call_parser", "tool_parser_plugin", "tool_strict_level"),
        *("tool_server", "exclude_tools_when_tool_choice_none"),
    ),
    "reasoning efforts": ("reasoning_effort_map",),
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


def check_engine_args(args: EngineArgs, model_config: ModelConfig, server_flags: Mapping[str, str]) -> None:
    """Raise a ValueError that names the first option that can't be honoured for this model."""
    if not is_ours(model_config):
        if isinstance(args.additional_config, dict) and CONFIG_KEY in args.additional_config:
            raise ValueError(
                "--sampler and --prism-* need a masked-diffusion model (such as LLaDA or Dream), whose "
                f"half-written answers PRISM scores and branches. {model_config.architecture} is not one: "
                "an autoregressive model has no masks to fill."
            )
        return
    check_files(model_config.model, model_config.revision)
    if adapter := operator_options(args).adapter:
        if args.load_format in _UNNAMED_FORMATS:
            raise _refusal("load_format", "an adapter is merged into a checkpoint's tensors, which it skips")
        read_adapter_config(adapter)
    if (source := model_config.generation_config) != "vllm":
        check_generation_config(model_config.model if source == "auto" else source, model_config.revision)
    for name, feature in (_unsupported_engine_flags(args) | dict(server_flags)).items():
        raise _refusal(name, f"vllm-prism does not support {feature}")
    if args.profiler_config.profiler:
        raise _refusal("profiler_config", "vllm-prism's steps have no prefill and decode parts to annotate")
    if not args.scheduler_reserve_full_isl:
        raise _refusal("scheduler_reserve_full_isl", "a search starts only if its prompt fits")
    if args.block_size not in (None, PAGE_SIZE):
        raise _refusal(
            "block_size", f"pages hold {PAGE_SIZE} tokens; for the decoder's blocks, see --prism-block-length"
        )
    if args.enable_prefix_caching and not model_config.hf_config.conventions.block_causal:
        raise _refusal("enable_prefix_caching", "in this model a prefix's keys depend on what follows it")
    if args.max_num_batched_tokens is not None and args.max_num_batched_tokens < model_config.max_model_len:
        raise _refusal(
            "max_num_batched_tokens",
            "a sequence can't be split across steps, so it must be at least max_model_len "
            f"({model_config.max_model_len})",
        )


def _unsupported_engine_flags(args: EngineArgs) -> dict[str, str]:
    return {
        field.name: feature
        for field in dataclasses.fields(args)
        for feature, names in UNSUPPORTED.items()
        if re.fullmatch(names, field.name) and not _asks_for_nothing(getattr(args, field.name), field)
    }


def _asks_for_nothing(value: Any, field: dataclasses.Field) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return is_neutral(value, default) or value in (default, _ALSO_NEUTRAL.get(field.name))


def _refusal(name: str, reason: str) -> ValueError:
    option = name if name.isupper() else f"--{name.replace('_', '-')} ({name})"
    return ValueError(f"{option} can't be honoured: {reason}.")
