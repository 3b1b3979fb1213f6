"""The `prism_*` keys of `vllm_xargs` and `extra_args`."""

import difflib
from collections.abc import Mapping
from typing import Any

from vllm_prism.config.settings import SAMPLING_FIELDS, OperatorOptions, SettingError, Settings, checked_level

PREFIX = "prism_"

_OWN_NAMES = {*Settings.model_fields, *OperatorOptions.model_fields} - set(SAMPLING_FIELDS)
_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")
# Arguments of the openai client and of `SamplingParams`, which mean nothing in a request's JSON.
_WRAPPERS = ("extra_body", "extra_args")
_WHERE = f'search settings go in vllm_xargs, as in "vllm_xargs": {{"{PREFIX}final_width": 4}}'


def settings_in_extra_args(extra_args: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the keys state, checked. Keys of other extensions are left to them."""
    stated = {}
    for key, value in extra_args.items():
        name = str(key).removeprefix(PREFIX)
        if name in SAMPLING_FIELDS:
            raise SettingError(key, f"set {name} in the request's own field")
        if name in _TRANSFERS:
            raise SettingError(key, "vllm-prism can't honour this; leave it unset")
        if name != str(key):
            stated[name] = value
        elif name in _OWN_NAMES or _has_our_prefix(name):
            raise SettingError(name[:64], f"a setting's key is {PREFIX}NAME, such as {PREFIX}final_width")
    try:
        return checked_level(stated)
    except SettingError as error:
        problem = error.problem.replace("did you mean ", f"did you mean {PREFIX}")
        raise SettingError(PREFIX + error.name, problem) from None


def refuse_misplaced_keys(fields: Mapping[str, Any]) -> None:
    """Refuse settings among a request's fields other than `vllm_xargs`, where they would be ignored."""
    for name, value in fields.items():
        if name in _WRAPPERS and value:
            raise SettingError(name, f"this is an argument in Python, not a field of the JSON; {_WHERE}")
        if name in _OWN_NAMES or _has_our_prefix(name):
            raise SettingError(name[:64], _WHERE)
        # Metadata is the client's own, whatever it is called.
        if isinstance(value, dict) and name not in ("vllm_xargs", "metadata"):
            for key in filter(_has_our_prefix, value):
                raise SettingError(key[:64], _WHERE)


def _has_our_prefix(key: str) -> bool:
    """Also if the prefix is misspelt, before the name of a setting."""
    spelling = key[:64].lower().replace("-", "_")
    head, _, rest = spelling.partition("_")
    return "prism" in spelling or (
        rest in _OWN_NAMES and difflib.SequenceMatcher(None, head, "prism").ratio() >= 0.7
    )
