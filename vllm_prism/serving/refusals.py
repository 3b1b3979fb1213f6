"""Refusing a request, by the name of what is wrong with it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_prism.config.settings import SettingError

_SURROGATE = re.compile("[\ud800-\udfff]")


class RequestRefused(VLLMValidationError, ValueError):
    """A 400 over HTTP, and a ValueError in Python."""

    @classmethod
    def of(cls, error: SettingError) -> "RequestRefused":
        # A key can hold half of a surrogate pair, which a reply could not be encoded with.
        message, name = (text.encode(errors="backslashreplace").decode() for text in (str(error), error.name))
        return cls(message, parameter=name)


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise RequestRefused.of(error) from None


def check_unicode(name: str, text: str) -> None:
    """JSON can hold half of a surrogate pair, but a message to the engine can't."""
    if _SURROGATE.search(text):
        raise SettingError(name, "must be valid Unicode")


def is_neutral(value: Any, default: Any) -> bool:
    """Whether a field asks for nothing, so that leaving it out changes nothing."""
    if isinstance(value, str | list | dict):
        return not value or value == default
    return value is None or value is False or (isinstance(value, int | float) and value == default)
