"""JSON in a reply, compared by value."""

import json
import re
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import Any

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.fences import Block

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=str.encode)
# In the middle of a sentence, "[1]" is a citation.
_START = re.compile(r'(?:^|: )[ \t]{0,8}(?=[\[{])|(?=\{ ?")', re.MULTILINE)


def json_answer(outside: str, blocks: Sequence[Block], or_scalar: bool) -> Answer | None:
    """The last object or array, in a fence if there is one."""
    sources = [block.code for block in reversed(blocks) if block.language in ("", "json")]
    for source in sources or [outside]:
        if answer := _last_value(source.strip(), or_scalar):
            return answer
    return None


def _last_value(text: str, or_scalar: bool) -> Answer | None:
    # Values with nothing between them are JSON Lines, and one answer.
    lines: list[Hashable] = []
    start = end = scanned = 0
    try:
        while found := _START.search(text, scanned):
            value, scanned = _DECODER.raw_decode(text, found.end())
            if isinstance(value, dict) or text[scanned : scanned + 1] in ("", "\n", "\r", "."):
                if not lines or text[end : found.end()].strip():
                    lines, start = [], found.end()
                lines.append(_frozen(value))
                end = scanned
        if or_scalar and not lines:
            lines, end = [_frozen(_DECODER.decode(text))], len(text)
    except (ValueError, ArithmeticError, RecursionError):
        # What follows could be the inside of a broken value.
        pass
    return Answer(text[start:end], "json", tuple(lines)) if lines else None


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _frozen(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    # In Python, True equals 1.
    return repr(value).encode() if isinstance(value, bool) else value
