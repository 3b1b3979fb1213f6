"""Carries `--sampler`, `--prism-*` and their keyword forms into `additional_config`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

from vllm_prism.config import flags
from vllm_prism.config.settings import OperatorOptions, checked

# vLLM's own default for a CPU. It would take our fallback platform for a GPU, whose steps outgrow the cache.
_CPU_TOKEN_BUDGET = 4096


@functools.cache
def patch() -> None:
    for cls in (EngineArgs, AsyncEngineArgs):
        wrapt.wrap_function_wrapper(cls, "__init__", _init)
    wrapt.wrap_function_wrapper(EngineArgs, "add_cli_args", _add_cli_args)
    wrapt.wrap_function_wrapper(EngineArgs, "from_cli_args", _from_cli_args)
    wrapt.wrap_function_wrapper(EngineArgs, "create_model_config", _create_model_config)
    wrapt.wrap_function_wrapper(
        EngineArgs, "_set_default_chunked_prefill_and_prefix_caching_args", _never_chunk
    )


def _carry(engine_args: EngineArgs, stated: dict[str, Any]) -> None:
    # vLLM hashes its options as JSON, which a callable is not.
    if "verifier_fn" in stated:
        stated["verifier_fn"] = checked(OperatorOptions, {"verifier_fn": stated["verifier_fn"]}).verifier_fn
    if stated:
        config = engine_args.additional_config
        engine_args.additional_config = config | {"prism": config.get("prism", {}) | stated}


def _init(init: Callable[..., None], self: EngineArgs, args: Any, kwargs: dict[str, Any]) -> None:
    ours = {name: value for name, value in kwargs.items() if name == "sampler" or name.startswith("prism_")}
    init(*args, **{name: value for name, value in kwargs.items() if name not in ours})
    _carry(self, {name.removeprefix("prism_"): value for name, value in ours.items() if value is not None})


def _add_cli_args(add: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    parser = add(*args, **kwargs)
    flags.add_flags(parser)
    return parser


def _from_cli_args(build: Callable[..., Any], _: type, args: Any, kwargs: Any) -> EngineArgs:
    from vllm_prism.serving.engine_flags import unsupported_server_flags

    engine_args = build(*args, **kwargs)
    engine_args.prism_server_flags = unsupported_server_flags(*args, **kwargs)
    _carry(engine_args, flags.stated_flags(*args, **kwargs))
    return engine_args


def _create_model_config(create: Callable[..., Any], self: Any, args: Any, kwargs: Any) -> Any:
    from vllm.platforms import current_platform

    from vllm_prism.engine.config import is_ours
    from vllm_prism.engine.registry import rivalry
    from vllm_prism.models import FAMILIES
    from vllm_prism.models.checkpoint import refuse_adapter
    from vllm_prism.serving.engine_flags import StartRefused, check_engine_args

    # With no config, there is no telling whose model this is, and vLLM would only say that it is missing.
    if Path(self.model).is_dir() and not Path(self.model, "config.json").exists() and not self.hf_config_path:
        refuse_adapter(self.model, None)
    # Only once: vLLM goes on to write its defaults into these arguments, where they would look stated.
    if getattr(self, "prism_checked", False):
        return create(*args, **kwargs)
    try:
        model_config = create(*args, **kwargs)
    except Exception as error:
        if conflict := rivalry([family.architecture for family in FAMILIES]):
            error.add_note(f"This may be the cause: {conflict}")
        raise
    try:
        if conflict := rivalry(model_config.architectures):
            raise ValueError(conflict)
        check_engine_args(self, model_config, getattr(self, "prism_server_flags", {}))
    except ValueError as error:
        if hasattr(self, "prism_server_flags"):
            raise StartRefused(str(error)) from None
        raise
    self.prism_checked = True
    if (
        is_ours(model_config)
        and current_platform.device_type == "cpu"
        and self.max_num_batched_tokens is None
    ):
        self.max_num_batched_tokens = max(
            _CPU_TOKEN_BUDGET, model_config.max_model_len, self.max_num_seqs or 0
        )
    return model_config


def _never_chunk(set_defaults: Callable[..., None], self: Any, args: Any, kwargs: Any) -> None:
    """Set any earlier, this has vLLM warn of crashes; left on, it is logged as if it were in use."""
    from vllm_prism.engine.config import is_ours

    set_defaults(*args, **kwargs)
    if is_ours(args[0]):
        self.enable_chunked_prefill = False
