"""The `--sampler` and `--prism-*` flags, made from the settings' declarations."""

import argparse
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from vllm_prism.config.settings import OperatorOptions, Settings

FIELDS = Settings.model_fields | OperatorOptions.model_fields


def keyword(name: str) -> str:
    """A setting's name as an argument of `LLM` and `EngineArgs`, and as a flag's destination."""
    return name if name == "sampler" else f"prism_{name}"


def flag(name: str) -> str:
    return "--" + keyword(name).replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Values stay text, and unset flags None: the settings' own checks convert and refuse them."""
    group = parser.add_argument_group("Prism", "Search settings for masked-diffusion models.")
    for name, field in FIELDS.items():
        group.add_argument(flag(name), default=None, help=_help(field), **_shape(field))


def stated_flags(args: argparse.Namespace | Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, by their own names."""
    values = args if isinstance(args, Mapping) else vars(args)
    return {name: values[keyword(name)] for name in FIELDS if values.get(keyword(name)) is not None}


def _shape(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is Literal:
        return {"choices": get_args(field.annotation)}
    if get_origin(field.annotation) is tuple:
        return {"nargs": 2, "metavar": ("MIN", "MAX")}
    return {"metavar": "VALUE"}


def _help(field: FieldInfo) -> str:
    text = " ".join(str(field.description).split())
    if field.default_factory is None and field.default is not None:
        text += f" Unless inherited: {field.default}."
    return text.replace("%", "%%")
