"""When two extracted answers are equal."""

import ast
import re
import textwrap
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from vllm_prism.answers import symbolic
from vllm_prism.answers.extraction import (
    normal_text,
    number_value,
    tidy_math,
)

_MAX_EXPRESSION_LENGTH = 400
_MAX_CODE_LENGTH = 50_000

# As algebra, "east" and "seat" would be the same product.
_WORDS = re.compile(
    r"\(?[A-Z]\)?|(?!(?:sin|cos|tan|log) )(?=.*[^\W\d_]{3})[^\W\d_](?:[^\W\d]|[ ,.'!-](?!-))*+"
)

# As algebra, both halves of the day would be dropped as units.
_CLOCK_TIME = re.compile(r"(\d\d?(?::\d\d)?) ?(?:\\text\{ ?)?([ap])\.?m\.?\}?", re.IGNORECASE)

# CPython 3.11 keeps one recursion counter for all threads that build syntax trees.
_PARSER_LOCK = threading.Lock()
warnings.filterwarnings("ignore", module="<candidate>")


class Key(NamedTuple):
    """Answers with equal keys are equal. Only numbers and expressions can also equal another key."""

    kind: str
    value: Hashable


def same_answer(first: str | None, second: str | None) -> bool | None:
    """Whether two extracted maths answers are equal; None if that could not be worked out.

    A missing answer equals nothing.
    """
    first, second = tidy_math(first or ""), tidy_math(second or "")
    if not first or not second:
        return False
    keys, miss = answer_keys([first, second], "math", "")
    return None if miss else keys[first] == keys[second]


def answer_keys(answers: Sequence[str], task: str, prefix: str) -> tuple[dict[str, Key], str | None]:
    """A key for each answer, the same for answers that are equal; and why that may not hold, if so."""
    by_frequency = [answer for answer, _ in Counter(answers).most_common()]
    if task == "code":
        return {answer: _code_key(answer, prefix) for answer in by_frequency}, None
    if task == "text":
        return {answer: _text_key(answer) for answer in by_frequency}, None
    keys = {answer: math_key(answer) for answer in by_frequency}
    if not needs_algebra(set(keys.values())):
        return keys, None
    spellings: dict[Key, str] = {}
    for answer, key in keys.items():
        spellings.setdefault(key, answer)
    numbers = {_latex(key.value): key for key in spellings if isinstance(key.value, Fraction)}
    expressions = {spelling: key for key, spelling in spellings.items() if key.kind == "expression"}
    known = numbers | expressions
    matches = symbolic.match(expressions, numbers)
    merged = {known[own]: known[other] for own, other in matches.equal.items()}
    return {answer: merged.get(key, key) for answer, key in keys.items()}, matches.miss


def needs_algebra(keys: set[Key]) -> bool:
    kinds = [key.kind for key in keys if key.kind != "text"]
    return len(kinds) > 1 and "expression" in kinds


def _latex(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def math_key(answer: str) -> Key:
    if (value := number_value(answer)) is not None:
        return Key("number", value)
    if clock := _CLOCK_TIME.fullmatch(answer):
        return Key("text", (clock[1].removesuffix(":00"), clock[2].lower()))
    if _WORDS.fullmatch(answer):
        return Key("text", normal_text(answer))
    kind = "expression" if len(answer) <= _MAX_EXPRESSION_LENGTH else "text"
    return Key(kind, re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"\\[dt]frac", r"\\frac", answer)))


def _text_key(answer: str) -> Key:
    normal = normal_text(answer)
    value = None if " " in normal else number_value(tidy_math(answer))
    return Key("text", normal) if value is None else Key("number", value)


def _code_key(code: str, prefix: str) -> Key:
    if any(line.strip()[:1] not in ("", "#") for line in code.splitlines()) and len(code) <= _MAX_CODE_LENGTH:
        # An open fence in the prefix ends its instructions and starts its code.
        opening = prefix.rpartition("```")[2].partition("\n")[2] if prefix.count("```") % 2 else prefix
        continued = [opening + code, f"{opening}\n{code}"] if opening else []
        for source in (*continued, textwrap.dedent(code)):
            if tree := _syntax_tree(source):
                return Key("code", tree)
    return Key("broken", " ".join(code.split()))


def _syntax_tree(source: str) -> str | None:
    """The program without its layout, comments and docstrings; None if it is not Python."""
    try:
        with _PARSER_LOCK:
            tree = ast.parse(source, "<candidate>")
        # A lone word, such as "Sorry", parses too.
        if all(isinstance(node, ast.Expr) and isinstance(node.value, ast.Name) for node in tree.body):
            return None
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node, clean=False):
                del node.body[0]
        return ast.dump(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
