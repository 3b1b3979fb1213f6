"""Routes that a diffusion model can't serve, and a stream's keep-alive."""

import json
from argparse import Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from vllm.entrypoints.anthropic.api_router import create_messages, translate_error_response
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.entrypoints.serve.utils.sse_keep_alive import with_sse_keep_alive

from vllm_prism.config.settings import SettingError
from vllm_prism.serving.keys import refuse_misplaced_keys
from vllm_prism.serving.refusals import RequestRefused

# A search sends nothing until it ends, and proxies drop a silent connection after 30 to 60 seconds.
KEEP_ALIVE_SECONDS = 5

_REFUSALS = {
    "it reads next-token log-probabilities, which a diffusion model does not have": (
        *("/generative_scoring", "/v1/decisions", "/v1/systemone"),
    ),
    "a search's settings and report can't pass between separate render and token servers": (
        *("/inference/v1/generate", "/inference/v1/abort_requests", "/inference/v1/render_fingerprint"),
        *("/v1/chat/completions/render", "/v1/completions/render"),
        *("/v1/messages/render", "/v1/responses/render"),
        *("/v1/chat/completions/derender", "/v1/completions/derender"),
    ),
    "there is no expert parallelism": ("/scale_elastic_ep",),
}
REFUSED_ROUTES = {path: reason for reason, paths in _REFUSALS.items() for path in paths}


def prepare_app(app: FastAPI, args: Namespace) -> None:
    """Call before vLLM adds its routes: the first route that matches a path answers it."""
    args.sse_keep_alive_interval = args.sse_keep_alive_interval or KEEP_ALIVE_SECONDS
    if args.anthropic_disabled_thinking_effort == "auto":
        # Otherwise vLLM may turn "no thinking" into a low reasoning effort, which is refused.
        args.anthropic_disabled_thinking_effort = "none"
    app.add_api_route(
        "/v1/messages",
        _create_messages,
        methods=["POST"],
        dependencies=[Depends(validate_json_request)],
        include_in_schema=False,
    )
    for path in REFUSED_ROUTES:
        app.add_api_route(path, _refuse, methods=["GET", "POST"], include_in_schema=False)


async def _create_messages(request: AnthropicMessagesRequest, raw_request: Request) -> Response:
    """Unlike the OpenAI routes, this one drops unknown fields as it parses, and has no keep-alive."""
    try:
        refuse_misplaced_keys(await raw_request.json())
    except SettingError as error:
        return translate_error_response(create_error_response(RequestRefused.of(error)))
    response = await create_messages(request, raw_request)
    if isinstance(response, StreamingResponse):
        interval = raw_request.app.state.args.sse_keep_alive_interval
        response.body_iterator = with_sse_keep_alive(response.body_iterator, interval)  # type: ignore[arg-type]
    return response


def guarded_response_stream(events: AsyncGenerator[str, None], interval: float) -> AsyncGenerator[str, None]:
    """vLLM's has no keep-alive, and drops the connection if a request fails."""

    async def ending_in_errors() -> AsyncGenerator[str, None]:
        num_sent = 0
        try:
            async with aclosing(events):
                async for event in events:
                    yield event
                    num_sent += 1
        except Exception as error:
            body = {"type": "error", "code": "server_error", "message": _message(error), "param": None}
            yield f"event: error\ndata: {json.dumps(body | {'sequence_number': num_sent})}\n\n"

    return with_sse_keep_alive(ending_in_errors(), interval)


def _message(error: Exception) -> str:
    """vLLM fails in turn as it makes an event of a failure, whose own message is then that check's input."""
    refused = error.errors()[0]["input"] if isinstance(error, ValidationError) else None
    return refused["error"]["message"] if isinstance(refused, dict) and "error" in refused else str(error)


async def _refuse(request: Request) -> None:
    path = request.scope["route"].path
    raise RequestRefused(f"{path} is not supported by vllm-prism: {REFUSED_ROUTES[path]}.")
