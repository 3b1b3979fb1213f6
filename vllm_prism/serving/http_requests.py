"""The fields of an HTTP request: each is honoured, left neutral, or refused by name."""

from collections.abc import Mapping
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.sampling_params import RequestOutputKind

from vllm_prism.config.settings import SAMPLING_FIELDS, SettingError
from vllm_prism.serving.admission import Admission
from vllm_prism.serving.keys import refuse_misplaced_keys, settings_in_extra_args
from vllm_prism.serving.params import PrismParams
from vllm_prism.serving.refusals import check_unicode, is_neutral

_IN_PARAMS = (
    *SAMPLING_FIELDS,
    *("n", "stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens", "stream_interval"),
)
# A field of vLLM's that is not here, such as one from a later version, is refused.
HONOURED_FIELDS = {
    *_IN_PARAMS,
    *("model", "messages", "prompt", "max_completion_tokens", "vllm_xargs"),
    *("stream", "stream_options", "echo", "return_token_ids", "return_prompt_text"),
    *("add_special_tokens", "truncate_prompt_tokens", "truncation_side"),
    *("add_generation_prompt", "continue_final_message", "chat_template", "chat_template_kwargs"),
    *("documents", "include_reasoning", "parallel_tool_calls"),
    *("logprobs", "top_logprobs", "return_tokens_as_token_ids", "suffix"),
    *("user", "priority", "request_id", "session_id", "cache_salt"),
}
_ALSO_NEUTRAL = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "best_of": 1,
    "tool_choice": "none",
    "reasoning_effort": "none",
}
# vLLM ignores a field that its route does not know. These would have changed the reply.
_KNOWN_ELSEWHERE = {
    *ChatCompletionRequest.model_fields,
    *BatchChatCompletionRequest.model_fields,
    *CompletionRequest.model_fields,
    *("functions", "function_call", "logits_processors", "max_new_tokens"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
}
_NOT_IN_A_BATCH = ("stream", "return_prompt_text")

_Request = ChatCompletionRequest | CompletionRequest
GenerationRequest = _Request | BatchChatCompletionRequest


def prepare_request(request: GenerationRequest, admission: Admission, max_tokens_cap: int | None) -> None:
    """Check a generation request, and leave its resolved parameters on it as `prism_params`.

    Args:
        max_tokens_cap: vLLM's server-wide limit, from the operator's generation config.
    """
    single: Any = request
    num_prompts = 1
    if isinstance(request, BatchChatCompletionRequest):
        single, num_prompts = request.to_chat_completion_request(request.messages[0]), len(request.messages)
        for name in _NOT_IN_A_BATCH:
            if getattr(single, name):
                raise SettingError(name, "a batch can't honour this field; leave it out")
    elif isinstance(request, CompletionRequest) and request.prompt and isinstance(request.prompt, list):
        num_prompts = 1 if isinstance(request.prompt[0], int) else len(request.prompt)

    _refuse_unsupported(single)
    params = _stated_params(single)
    suffix = _take_suffix(request)
    resolved = admission.resolve(params, num_prompts, suffix)
    if max_tokens_cap is not None and (resolved.max_tokens or 0) > max_tokens_cap:
        params.max_tokens = max_tokens_cap
        resolved = admission.resolve(params, num_prompts, suffix)
    request.prism_params = resolved  # type: ignore[union-attr]

    # vLLM's own length check knows nothing of blocks and verifiers, so it gets a length that always passes.
    request.max_tokens = 1
    if not isinstance(request, CompletionRequest):
        request.max_completion_tokens = None


def _take_suffix(request: GenerationRequest) -> str:
    """vLLM would refuse it, having no tokens to write it into the prompt with."""
    if not isinstance(request, CompletionRequest):
        return ""
    suffix, request.suffix = request.suffix or "", None
    if suffix and request.echo:
        raise SettingError("echo", "it can't go with a suffix")
    return suffix


def _refuse_unsupported(request: _Request) -> None:
    values, extras = vars(request), request.model_extra or {}
    refuse_misplaced_keys({"chat_template_kwargs": values.get("chat_template_kwargs")} | extras)
    for name, field in type(request).model_fields.items():
        value = values[name]
        if name in HONOURED_FIELDS or (name == "response_format" and getattr(value, "type", None) == "text"):
            continue
        if not is_neutral(value, _ALSO_NEUTRAL.get(name, field.default)):
            raise SettingError(name, "vllm-prism can't honour this field; leave it out")
    for name in sorted(_KNOWN_ELSEWHERE & extras.keys()):
        if not is_neutral(extras[name], _ALSO_NEUTRAL.get(name)):
            raise SettingError(name, "this route can't honour this field; leave it out")
    for name in ("request_id", "session_id"):
        check_unicode(name, values[name] or "")
    if request.truncate_prompt_tokens == -1:
        raise SettingError(
            "truncate_prompt_tokens", "-1 fills the context and leaves no room for an answer; give a length"
        )


def _stated_params(request: _Request) -> PrismParams:
    values: Mapping[str, Any] = vars(request)
    stated = {name: values[name] for name in _IN_PARAMS if values[name] is not None}
    if values.get("max_completion_tokens") is not None:
        stated["max_tokens"] = values["max_completion_tokens"]
    if isinstance(request, ChatCompletionRequest):
        stated["logprobs"] = request.top_logprobs or 0 if request.logprobs else None
    elif request.logprobs is not None:
        if request.echo:
            raise SettingError("echo", "a diffusion model has no log-probabilities of its prompt")
        stated["logprobs"] = request.logprobs
    if stated.get("seed") == -1:
        del stated["seed"]
    return PrismParams(
        **{"sampler": None} | stated | settings_in_extra_args(request.vllm_xargs or {}),
        output_kind=RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY,
    )
