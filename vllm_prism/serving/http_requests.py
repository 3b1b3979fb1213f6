"""The fields of an HTTP request: each is honoured, left neutral, or refused by name."""

from collections.abc import Mapping
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.sampling_params import RequestOutputKind

from vllm_prism.config.settings import SAMPLING_FIELDS, SettingError
from vllm_prism.serving.admission import Admission
from vllm_prism.serving.keys import refuse_misplaced_keys, settings_in_extra_args
from vllm_prism.serving.params import PrismParams
from vllm_prism.serving.refusals import check_unicode, is_neutral
from vllm_prism.serving.resolution import ResolvedParams

_IN_PARAMS = (
    *SAMPLING_FIELDS,
    *("n", "stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens", "stream_interval"),
    *("min_tokens", "logit_bias", "allowed_token_ids"),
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
    *("response_format", "structured_outputs", "tools", "tool_choice", "reasoning_effort"),
    *("input", "instructions", "max_output_tokens", "text", "reasoning", "include", "max_tool_calls"),
    *("store", "background", "previous_response_id", "metadata", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "enable_response_messages"),
    *("user", "priority", "request_id", "session_id", "cache_salt"),
}
_ALSO_NEUTRAL = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "best_of": 1,
    "tool_choice": "none",
    "reasoning_effort": "none",
    "n": 1,
}
# vLLM ignores a field that its route does not know. These would have changed the reply.
_KNOWN_ELSEWHERE = {
    *ChatCompletionRequest.model_fields,
    *BatchChatCompletionRequest.model_fields,
    *CompletionRequest.model_fields,
    "max_output_tokens",
    *("functions", "function_call", "logits_processors", "max_new_tokens"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
}
_LENGTHS = {"max_tokens": 1, "max_completion_tokens": None, "max_output_tokens": 1}
_NOT_IN_A_BATCH = ("stream", "return_prompt_text", "tools")

_Request = ChatCompletionRequest | CompletionRequest | ResponsesRequest
GenerationRequest = _Request | BatchChatCompletionRequest


class PreparedRequest:
    """A generation request that has been checked. vLLM then sees it with a length that always fits.

    Args:
        max_tokens_cap: vLLM's server-wide limit, from the operator's generation config.
    """

    def __init__(self, request: GenerationRequest, admission: Admission, max_tokens_cap: int | None) -> None:
        single: Any = request
        self._admission, self._num_prompts = admission, 1
        if isinstance(request, BatchChatCompletionRequest):
            single, self._num_prompts = (
                request.to_chat_completion_request(request.messages[0]),
                len(request.messages),
            )
            for name in _NOT_IN_A_BATCH:
                if getattr(single, name):
                    raise SettingError(name, "a batch can't honour this field; leave it out")
        elif isinstance(request, CompletionRequest) and request.prompt and isinstance(request.prompt, list):
            self._num_prompts = 1 if isinstance(request.prompt[0], int) else len(request.prompt)

        _refuse_unsupported(single)
        self._stated, self._suffix = _stated_params(single), _take_suffix(request)
        self.params = self._resolve()
        if max_tokens_cap is not None and (self.params.max_tokens or 0) > max_tokens_cap:
            self._stated.max_tokens = max_tokens_cap
            self.params = self._resolve()

        # vLLM's own length check knows nothing of blocks and verifiers.
        for name in _LENGTHS.keys() & type(request).model_fields.keys():
            setattr(request, name, _LENGTHS[name])

    def params_for(self, request: _Request) -> ResolvedParams:
        """Once it is rendered, when vLLM's tool and reasoning parsers have had their say."""
        stated, grammar = self._stated, request.extract_structured_outputs()
        skips_special = request.skip_special_tokens is not False
        if (grammar, skips_special) != (stated.structured_outputs, stated.skip_special_tokens):
            stated.structured_outputs, stated.skip_special_tokens = grammar, skips_special
            self.params = self._resolve()
        return self.params

    def _resolve(self) -> ResolvedParams:
        return self._admission.resolve(self._stated, self._num_prompts, self._suffix)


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
        # A response's `prompt` names one that OpenAI has stored.
        if name in HONOURED_FIELDS and not (name == "prompt" and isinstance(request, ResponsesRequest)):
            continue
        if not is_neutral(value, _ALSO_NEUTRAL.get(name, field.default)):
            raise SettingError(name, "vllm-prism can't honour this field; leave it out")
    for name in sorted(_KNOWN_ELSEWHERE & extras.keys()):
        if not is_neutral(extras[name], _ALSO_NEUTRAL.get(name)):
            advice = "use structured_outputs" if name.startswith("guided_") else "leave it out"
            raise SettingError(name, f"this route can't honour this field; {advice}")
    for name in ("request_id", "session_id"):
        check_unicode(name, values[name] or "")
    if values.get("truncate_prompt_tokens") == -1:
        raise SettingError(
            "truncate_prompt_tokens", "-1 fills the context and leaves no room for an answer; give a length"
        )


def _stated_params(request: _Request) -> PrismParams:
    values: Mapping[str, Any] = vars(request)
    stated = {name: values[name] for name in _IN_PARAMS if values.get(name) is not None}
    for name in _LENGTHS:
        if values.get(name) is not None:
            stated["max_tokens"] = values[name]
    stated["structured_outputs"] = request.extract_structured_outputs()
    if isinstance(request, ResponsesRequest):
        stated["logprobs"] = request.top_logprobs if request.is_include_output_logprobs() else None
    elif isinstance(request, ChatCompletionRequest):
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
