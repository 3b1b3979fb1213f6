"""Checks the fields that restrict a reply's tokens, and says what a structured output means for the vote."""

import json
import math
from collections.abc import Collection
from dataclasses import replace

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from vllm_prism.config.settings import SettingError
from vllm_prism.serving.refusals import check_unicode

MAX_GRAMMAR_CHARACTERS = 100_000
# vLLM's back ends read these from the engine's --structured-outputs-config alone.
_NOT_BY_REQUEST = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_NOT_WITH_A_GRAMMAR = ("min_tokens", "allowed_token_ids", "ignore_eos")


def checked_grammar(params: SamplingParams, is_infill: bool) -> StructuredOutputsParams | None:
    """A copy of the request's structured output, if it has one. vLLM goes on to check the grammar itself."""
    if (grammar := params.structured_outputs) is None:
        return None
    for name in filter(vars(grammar).get, _NOT_BY_REQUEST):
        raise SettingError("structured_outputs", f"a request can't set {name}")
    for name in _NOT_WITH_A_GRAMMAR:
        if getattr(params, name):
            raise SettingError(name, "it can't go with a structured output, whose grammar says what may come")
    if is_infill:
        raise SettingError("structured_outputs", "it can't go with a template or a suffix")
    try:
        text = json.dumps([own for own in vars(grammar).values() if own], ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SettingError("structured_outputs", f"it is not JSON: {error}") from None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise SettingError("structured_outputs", f"may have at most {MAX_GRAMMAR_CHARACTERS:,} characters")
    check_unicode("structured_outputs", text)
    return replace(grammar)


def is_json(grammar: StructuredOutputsParams | None) -> bool:
    return grammar is not None and (grammar.json is not None or bool(grammar.json_object))


def checked_bias(params: SamplingParams) -> dict[int, float] | None:
    """By token id, and within OpenAI's bounds, as vLLM takes it."""
    try:
        bias = {int(token): float(value) for token, value in (params.logit_bias or {}).items()}
    except (TypeError, ValueError):
        raise SettingError("logit_bias", "it must map token ids to numbers") from None
    if any(map(math.isnan, bias.values())):
        raise SettingError("logit_bias", "a bias can't be NaN")
    return {token: max(-100, min(value, 100)) for token, value in bias.items()} or None


def check_allowed(params: SamplingParams, banned_ids: Collection[int], end_ids: Collection[int]) -> None:
    early_ends = [*end_ids, *(params.stop_token_ids or ())] if params.min_tokens else []
    if not set(params.allowed_token_ids or ()).difference(banned_ids, early_ends):
        raise SettingError("allowed_token_ids", "none of them is a token that the reply can start with")
