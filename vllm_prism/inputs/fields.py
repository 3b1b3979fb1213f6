"""The fields of a row that say how to answer it. They have the names of OpenAI's requests."""

import json
from collections.abc import Mapping
from typing import Any

from vllm_prism.config.settings import SAMPLING_FIELDS, SettingError, checked_level
from vllm_prism.inputs.conversations import BadRow, parsed
from vllm_prism.serving.keys import PREFIX

_OF_THE_TEMPLATE = {"tools": list, "chat_template_kwargs": dict, "continue_final_message": bool}
_OF_ANY_ROW = {
    *SAMPLING_FIELDS,
    *_OF_THE_TEMPLATE,
    *("system", "max_completion_tokens", "response_format", "vllm_xargs"),
}
# A column with such a name is as likely to be data, so these count only in the body of a batch line.
OF_A_BODY = (
    *("n", "stop", "stop_token_ids", "min_tokens", "ignore_eos", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_WITHOUT_EFFECT = {"messages", "prompt", "model", "user", "metadata", "store", "stream", "service_tier"}
_NEUTRAL = {"tool_choice": "auto", "logprobs": False}


def is_field(name: str) -> bool:
    return name in _OF_ANY_ROW or name.startswith(PREFIX)


def check_body(body: Mapping[str, Any]) -> None:
    for name, value in body.items():
        is_known = is_field(name) or name in OF_A_BODY or name in _WITHOUT_EFFECT
        if not is_known and value != _NEUTRAL.get(name):
            raise BadRow(f"the body's {name!r:.80} can't be honoured here; leave it out")


def settings_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As arguments of `PrismParams`, with `structured_outputs` as a dict."""
    keys = _typed(fields.get("vllm_xargs", {}), "vllm_xargs", dict)
    for name in keys:
        if not name.startswith(PREFIX):
            raise BadRow(f"a key of vllm_xargs is {PREFIX}NAME, not {name!r:.80}")
    stated: dict[str, Any] = {}
    for key, value in (*fields.items(), *keys.items()):
        name = "max_tokens" if key == "max_completion_tokens" else key.removeprefix(PREFIX)
        if name != key or name in SAMPLING_FIELDS:
            if stated.get(name, value) != value:
                raise BadRow(f"{name} is given twice, with different values")
            stated[name] = value
    if "window" in stated:
        stated["window"] = parsed(stated["window"], f"{PREFIX}window")
    if not isinstance(data := stated.get("verifier_data"), str | None):
        stated["verifier_data"] = json.dumps(data, default=str)
    try:
        settings = checked_level(stated)
    except SettingError as error:
        raise BadRow(f"{'' if error.name in SAMPLING_FIELDS else PREFIX}{error}") from None
    if grammar := _grammar(_typed(fields.get("response_format", {}), "response_format", dict)):
        settings["structured_outputs"] = grammar
    return settings | {name: fields[name] for name in OF_A_BODY if name in fields}


def template_options_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As arguments of `LLM.chat`."""
    options = {
        name: _typed(fields[name], name, kind) for name, kind in _OF_THE_TEMPLATE.items() if name in fields
    }
    options = {name: value for name, value in options.items() if value}
    return options | {"add_generation_prompt": False} if "continue_final_message" in options else options


def _grammar(response_format: dict[str, Any]) -> dict[str, Any] | None:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case _ if response_format.get("type", "text") == "text":
            return None
    raise BadRow("response_format must be text, json_object, or json_schema with a schema")


def _typed(cell: Any, name: str, kind: type) -> Any:
    # A spreadsheet writes TRUE.
    value = parsed(cell.lower() if kind is bool and isinstance(cell, str) else cell, name)
    if not isinstance(value, kind):
        raise BadRow(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value
