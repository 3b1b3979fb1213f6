"""Markdown's code fences, as models write them: a CommonMark parser misses one that opens in mid-line."""

import re
from typing import NamedTuple

_FENCE = re.compile(r"(?:```|~~~)(?<![`~]{4})[`~]*+[ \t]*+([\w+#-]*+)[ \t\r]*+(?:\n|\Z)|^```", re.MULTILINE)


class Block(NamedTuple):
    """A fenced block, and the text that leads up to it. Only the last can be left open."""

    lead_in: str
    language: str
    code: str
    is_closed: bool


def split_fences(text: str) -> tuple[str, list[Block]]:
    """The text outside fences, and the blocks."""
    if "```" not in text and "~~~" not in text:
        return text, []
    pieces = _FENCE.split(text)
    blocks = [
        Block(pieces[start], (pieces[start + 1] or "").lower(), pieces[start + 2], start + 3 < len(pieces))
        for start in range(0, len(pieces) - 1, 4)
    ]
    return "\n".join(pieces[::4]), blocks
