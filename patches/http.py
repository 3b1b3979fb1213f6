"""The OpenAI-style routes. Applied only in a process that serves one of our models."""

import asyncio
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from vllm_prism.serving.refusals import refusing
from vllm_prism.serving.reports import FinishReasonWithReport

_RESPONSES = "vllm.entrypoints.openai.responses.api_router"


@functools.cache
def patch() -> None:
    wrapt.register_post_import_hook(_patch_chat, "vllm.entrypoints.openai.chat_completion.protocol")
    wrapt.register_post_import_hook(_patch_completion, "vllm.entrypoints.openai.completion.protocol")
    wrapt.register_post_import_hook(_patch_responses, _RESPONSES)
    for user in ("serving", "stream_processor"):
        wrapt.register_post_import_hook(_patch_tool_calls, f"vllm.entrypoints.openai.chat_completion.{user}")
    wrapt.register_post_import_hook(_patch_serving, "vllm.entrypoints.generate.base.serving")
    wrapt.register_post_import_hook(_patch_app, "vllm.entrypoints.launchers.app")


def _patch_chat(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.ChatCompletionRequest, "to_sampling_params", _resolved_params)
    for choice in (module.ChatCompletionResponseChoice, module.ChatCompletionResponseStreamChoice):
        wrapt.wrap_function_wrapper(choice, "__init__", _add_report)


def _patch_completion(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.CompletionRequest, "to_sampling_params", _resolved_params)
    for choice in (module.CompletionResponseChoice, module.CompletionResponseStreamChoice):
        wrapt.wrap_function_wrapper(choice, "__init__", _add_report)
    # A validator writes this default into a request that has none, hiding that it was unstated.
    module.CompletionRequest.model_fields["max_tokens"].default = None


def _patch_responses(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module.ResponsesRequest, "to_sampling_params", _resolved_params)
    wrapt.wrap_function_wrapper(
        module.OpenAIServingResponses, "responses_full_generator", _add_response_report
    )


def _patch_tool_calls(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "resolve_finish_reason", _keep_report)


def _patch_serving(module: ModuleType) -> None:
    # Every route's handler calls this first, with the parsed request; so does `vllm run-batch`.
    wrapt.wrap_function_wrapper(module.GenerateBaseServing, "_check_model", _check_request)


def _patch_app(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "register_api_routers", _register_routes)


async def _check_request(check: Callable[..., Any], serving: Any, args: Any, kwargs: Any) -> Any:
    from vllm_prism.serving.http_requests import GenerationRequest, PreparedRequest

    (request,) = args
    error = await check(request)
    admission = serving.engine_client.input_processor.prism_admission
    if error is None and admission is not None and isinstance(request, GenerationRequest):
        with refusing():
            prepared = PreparedRequest(request, admission, serving.override_max_tokens)
        if prepared.params.structured_outputs:
            # This parses the grammar, which must not hold up the event loop.
            await asyncio.to_thread(admission.check_grammar, prepared.params)
        request.prism_prepared = prepared  # type: ignore[union-attr]
    return error


def _resolved_params(convert: Callable[..., Any], request: Any, args: Any, kwargs: Any) -> Any:
    # vLLM's conversion fills in its own defaults and the checkpoint's, which then look stated.
    if not hasattr(request, "prism_prepared"):
        return convert(*args, **kwargs)
    with refusing():
        return request.prism_prepared.params_for(request)


def _keep_report(resolve: Callable[..., str], _: None, args: Any, kwargs: Any) -> str:
    resolved = resolve(*args, **kwargs)
    return (
        FinishReasonWithReport.of(resolved, args[0].report)
        if isinstance(args[0], FinishReasonWithReport)
        else resolved
    )


async def _add_response_report(respond: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    response, context = await respond(*args, **kwargs), args[3]
    for choice in getattr(getattr(context, "last_output", None), "outputs", ()):
        if isinstance(choice.finish_reason, FinishReasonWithReport) and hasattr(response, "output"):
            response.prism = choice.finish_reason.report
    return response


def _add_report(init: Callable[..., None], choice: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if isinstance(reason := kwargs.get("finish_reason"), FinishReasonWithReport):
        kwargs = kwargs | {"finish_reason": str(reason), "prism": reason.report}
    init(*args, **kwargs)


def _register_routes(register: Callable[..., None], _: None, args: Any, kwargs: Any) -> None:
    from vllm_prism.serving.routes import guarded_response_stream, prepare_app

    server_args, app = args[:2]
    prepare_app(app, server_args)
    register(*args, **kwargs)

    def guard_stream(convert: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
        return guarded_response_stream(convert(*args, **kwargs), server_args.sse_keep_alive_interval)

    wrapt.wrap_function_wrapper(_RESPONSES, "_convert_stream_to_sse_events", guard_stream)
