r"""LaTeX's boxes: `\boxed{...}` and its other spellings."""

import re
from typing import NamedTuple

from vllm_prism.answers.asides import without_thinking

# A backspace is what JSON makes of an unescaped "\b".
_NAME = "(?:boxed|fbox|framebox|\boxed)"
_FIRST = re.compile(_NAME)
_TOKEN = re.compile(rf"(?P<box>\\{{0,2}}{_NAME}\s*+\{{)|\\boxed (?P<bare>[^\s${{}}]++)|\\.|[{{}}]", re.DOTALL)
_LAYOUT = r"(?:[\s{}$~<>\[\]()_?.…]|\\(?:boxed|text(?:bf|it)?|mathrm|q?quad|[lc]?dots|[,;:! ]))*+"
_PLACEHOLDER_WORD = r"(?:your|the|my|final|correct|insert|put|here|answer|result|number|value|letter|答案)"
_PLACEHOLDER = re.compile(rf"{_LAYOUT}(?:{_PLACEHOLDER_WORD}{_LAYOUT})*+", re.IGNORECASE)


class Box(NamedTuple):
    """Where a box starts and ends in a text, and what it holds."""

    start: int
    end: int
    contents: str


def is_placeholder(text: str) -> bool:
    """Whether this is blank, or echoes an instruction, as "your answer" and "..." do."""
    return _PLACEHOLDER.fullmatch(text) is not None


def find_boxes(text: str) -> list[Box]:
    """The outermost closed boxes that hold something."""
    first = _FIRST.search(text)
    if not first:
        return []
    # Each box's start, the span of its contents, and its end.
    spans: list[tuple[int, int, int, int]] = []
    open_braces: list[re.Match[str]] = []
    for token in _TOKEN.finditer(text, max(0, first.start() - 2)):
        if token["box"] or token[0] == "{":
            open_braces.append(token)
        elif token["bare"]:
            spans.append((token.start(), *token.span("bare"), token.end()))
        elif token[0] == "}" and open_braces and (opening := open_braces.pop())["box"]:
            while spans and spans[-1][0] > opening.start():
                spans.pop()
            spans.append((*opening.span(), *token.span()))
    boxes = (Box(start, end, text[left:right]) for start, left, right, end in spans)
    return [box for box in boxes if not is_placeholder(box.contents)]


def has_boxed_answer(text: str) -> bool:
    """Whether a reply that is still being written has closed a box around an answer."""
    reply = without_thinking(text)
    return any(reply[box.end - 1] == "}" for box in find_boxes(reply))
