"""Settings on their way into the engine, and reports on their way out, for every front end."""

import gc
import signal
import sys
import weakref
from collections.abc import AsyncGenerator, Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from vllm import envs
from vllm.sampling_params import SamplingParams

from vllm_prism.config.settings import SettingError
from vllm_prism.engine.config import is_ours
from vllm_prism.engine.transport import unpack_report
from vllm_prism.serving import metrics
from vllm_prism.serving.admission import Admission
from vllm_prism.serving.conversation import Conversation
from vllm_prism.serving.params import PrismParams
from vllm_prism.serving.refusals import refusing
from vllm_prism.serving.reports import FinishReasonWithReport

_CONVERSATION = "prism_conversation"


def patch_inputs(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.InputProcessor, "__init__", _add_intake)
    wrapt.wrap_function_wrapper(module.InputProcessor, "process_inputs", _process_inputs)


def patch_outputs(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.RequestState, "make_request_output", _take_report)
    wrapt.wrap_function_wrapper(module.RequestState, "_new_completion_output", _attach_report)


def patch_async_engine(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.AsyncLLM, "__init__", _prepare_server)
    wrapt.wrap_function_wrapper(module.AsyncLLM, "generate", _admit_before_starting)


def patch_core(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "cleanup_dist_env_and_memory", _spare_other_engines)
    wrapt.wrap_function_wrapper(module.EngineCore, "collective_rpc", _forget_old_weights)
    wrapt.wrap_function_wrapper(module.EngineCoreProc, "run_busy_loop", _outlast_ctrl_c)


def patch_executor(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.WorkerProc, "worker_busy_loop", _outlast_ctrl_c)


def patch_client(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.MPClient, "start_engine_core_monitor", _close_before_the_engine)


def _forget_old_weights(call: Callable[..., Any], core: Any, args: Any, kwargs: Any) -> Any:
    """vLLM leaves this to the caller, and cached prompts would go on giving the old model's keys."""
    results = call(*args, **kwargs)
    method = args[0] if args else kwargs["method"]
    if method == "reload_weights" and is_ours(core.vllm_config.model_config):
        core.scheduler.reset_prefix_cache()
    return results


def _outlast_ctrl_c(loop: Callable[..., None], process: Any, args: Any, kwargs: Any) -> None:
    """A terminal or a notebook interrupts the caller's children too. If the caller ends, it sends SIGTERM."""
    config = getattr(process, "worker", process).vllm_config
    # An engine in the caller's own process would be cut off in the middle of a message to its workers.
    if is_ours(config.model_config) and envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return loop(*args, **kwargs)


def _close_before_the_engine(monitor: Callable[..., None], client: Any, args: Any, kwargs: Any) -> None:
    """At exit the newest finalizer runs first. vLLM's ends the engine, and its client reports a crash."""
    monitor(*args, **kwargs)
    if is_ours(client.vllm_config.model_config):
        weakref.finalize(client, client._finalizer)


def _spare_other_engines(clean_up: Callable[..., None], _: None, args: Any, kwargs: Any) -> None:
    """An engine that ends destroys its process's groups, which other engines there go on using."""
    if not getattr(sys.modules.get("vllm_prism.engine.worker.worker"), "live_workers", None):
        return clean_up(*args, **kwargs)
    gc.collect()
    torch.cuda.empty_cache()


def _add_intake(init: Callable[..., None], processor: Any, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    processor.prism_admission = None
    if is_ours(processor.model_config):
        processor.prism_admission = Admission(processor.vllm_config)
        wrapt.wrap_function_wrapper(processor.renderer, "render_chat", _render_chat)
        wrapt.wrap_function_wrapper(processor.renderer, "render_chat_async", _render_chat_async)


def _render_chat(render: Callable[..., Any], renderer: Any, args: Any, kwargs: Any) -> Any:
    args = _as_the_publisher(renderer, *args)
    return _with_conversations(render(*args, **kwargs), *args, **kwargs)


async def _render_chat_async(render: Callable[..., Any], renderer: Any, args: Any, kwargs: Any) -> Any:
    args = _as_the_publisher(renderer, *args)
    return _with_conversations(await render(*args, **kwargs), *args, **kwargs)


def _as_the_publisher(renderer: Any, conversations: Any, chat_params: Any, *rest: Any) -> tuple[Any, ...]:
    return conversations, chat_params.with_defaults(renderer.model_config.hf_config.chat_defaults), *rest


def _with_conversations(
    rendered: Any, conversations: Any, chat_params: Any, tok_params: Any = None, **unused: Any
) -> Any:
    """vLLM hands the engine a prompt's tokens alone, and a verifier needs its messages."""
    # A truncated prompt no longer says what its messages do.
    if tok_params is None or tok_params.truncate_prompt_tokens is None:
        for messages, prompt in zip(*rendered, strict=True):
            prompt[_CONVERSATION] = Conversation.from_messages(
                messages, chat_params.chat_template_kwargs, chat_params.chat_template
            )
    return rendered


def _process_inputs(process: Callable[..., Any], processor: Any, args: Any, kwargs: Any) -> Any:
    def admitted(request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        admission: Admission | None = processor.prism_admission
        if admission is None and isinstance(params, PrismParams):
            raise SettingError(
                "sampler", f"{processor.model_config.architecture} is not a masked-diffusion model"
            )
        if admission is None or not isinstance(params, SamplingParams):
            return process(request_id, prompt, params, *args, **kwargs)
        request = process(request_id, prompt, admission.resolve(params), *args, **kwargs)
        conversation = prompt.get(_CONVERSATION) if isinstance(prompt, dict) else None
        chat_template = processor.renderer.chat_template_config.chat_template
        admission.admit(request.sampling_params, request.prompt_token_ids, conversation, chat_template)
        return request

    with refusing():
        return admitted(*args, **kwargs)


def _take_report(make: Callable[..., Any], state: Any, args: Any, kwargs: Any) -> Any:
    # vLLM keeps `kv_transfer_params` once for a whole request, but the report belongs to one choice.
    if len(args) > 4 and (report := unpack_report(args[4])):
        state.prism_report = report
        metrics.count(report)
        args = (*args[:4], None, *args[5:])
    return make(*args, **kwargs)


def _attach_report(make: Callable[..., Any], state: Any, args: Any, kwargs: Any) -> Any:
    choice = make(*args, **kwargs)
    if hasattr(state, "prism_report"):
        choice.finish_reason = FinishReasonWithReport.of(choice.finish_reason, state.prism_report)
    return choice


def _prepare_server(init: Callable[..., None], engine: Any, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    if is_ours(engine.model_config):
        from vllm_prism_patches import http

        http.patch()
        if engine.log_stats:
            metrics.start(engine.model_config.served_model_name)


def _admit_before_starting(generate: Callable[..., Any], engine: Any, args: Any, kwargs: Any) -> Any:
    """By the time that a generator first runs, a stream's status is sent and other prompts have begun."""

    def admitted(prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Any:
        if isinstance(prompt, AsyncGenerator):
            raise SettingError("prompt", "vllm-prism can't take streamed input")
        if isinstance(prompt, dict) and "type" in prompt:
            request = engine.input_processor.process_inputs(
                request_id, prompt, sampling_params, ("generate",)
            )
            sampling_params = request.params
        return generate(prompt, sampling_params, request_id, **options)

    if not is_ours(engine.model_config):
        return generate(*args, **kwargs)
    with refusing():
        return admitted(*args, **kwargs)
