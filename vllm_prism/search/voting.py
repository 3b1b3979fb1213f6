"""Pool the candidates whose answers are equal, and rank them."""

import ast
import functools
import math
import re
import textwrap
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from vllm_prism.search import symbolic
from vllm_prism.search.answers import (
    TASKS,
    boxed_parts,
    detect_task,
    extract_answer,
    normal_text,
    number_value,
    tidy_math,
)

METHODS = ("majority", "weighted", "best")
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


@dataclass(frozen=True)
class Vote:
    """The outcome of a vote.

    Attributes:
        index: The winner: the best-scored, then earliest, member of the winning group.
        answer: The winner's answer; None if no candidate has one.
        answers: Each candidate's answer.
        votes: Each group's count (its weight, in a weighted vote) by its best member's answer, best first.
        agreement: The winning group's share of all candidates, or of all weight; 0 if it has no answer.
        ranking: Every candidate's index, best first.
        groups: The candidates behind each entry of `votes`.
        notes: Where the count fell short, in words.
    """

    index: int
    answer: str | None
    answers: list[str | None]
    votes: dict[str, float]
    agreement: float
    ranking: list[int]
    groups: list[list[int]]
    notes: list[str]


class _Key(NamedTuple):
    """Answers with equal keys are equal. Only numbers and expressions can also equal another key."""

    kind: str
    value: Hashable


def vote(
    texts: Iterable[str],
    scores: Iterable[float] | None = None,
    task: str = "auto",
    *,
    method: str = "majority",
    prefix: str = "",
) -> Vote:
    """Choose among candidate answers to one question. Safe to call from any thread.

    Args:
        texts: The candidates.
        scores: One per candidate, higher is better; all equal if left out. They break ties.
        task: "math", "code", "text", or "auto" to tell from the candidates.
        method: The group with the most members ("majority"), the largest sum of scores ("weighted")
            or the highest score ("best") wins.
        prefix: Code that the candidates continue, such as a function's signature.
    """
    texts = _checked_texts(texts)
    merits = _checked_scores(scores, len(texts), method)
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
    return Ballots(texts, task, prefix).count(merits, method)


class Ballots:
    """The answers that some texts give. Unlike `vote`, this takes its arguments on trust."""

    def __init__(self, texts: Sequence[str], task: str, prefix: str) -> None:
        self._task, self._parts = _read(texts, task, prefix)
        self._prefix = prefix

    def need_helper(self) -> bool:
        """Whether a count would wait for the helper process."""
        answers = {part for own in self._parts for part in own}
        return self._task == "math" and _needs_algebra(set(map(_math_key, answers)))

    def count(
        self, merits: Sequence[float], method: str, has_quorum: Callable[[list[int]], bool] = bool
    ) -> Vote:
        """Groups of candidates for which `has_quorum` holds rank above all the others."""
        parts = self._parts
        answers = ["; ".join(own) or None for own in parts]
        keys, miss = _keys([part for own in parts for part in own], self._task, self._prefix)

        groups: dict[tuple[_Key, ...], list[int]] = {}
        group_of: dict[str | None, tuple[_Key, ...]] = {}
        for index in sorted(range(len(parts)), key=lambda index: -merits[index]):
            key = group_of.setdefault(answers[index], tuple(keys[part] for part in parts[index]))
            groups.setdefault(key, []).append(index)
        unanswered = groups.pop((), [])

        def weight(members: Sequence[int]) -> float:
            return math.fsum(merits[index] for index in members) if method == "weighted" else len(members)

        def place(key: tuple[_Key, ...]) -> tuple[bool, bool, float]:
            return (
                key[0].kind == "broken",
                not has_quorum(groups[key]),
                method != "best" and -weight(groups[key]),
            )

        # The groups already stand in order of their best members, and the sort is stable.
        ranked = [groups[key] for key in sorted(groups, key=place)]
        ranking = [index for members in (*ranked, unanswered) for index in members]
        winners = ranked[0] if ranked else []
        total = weight(ranking)
        return Vote(
            index=ranking[0],
            answer=answers[ranking[0]],
            answers=answers,
            votes={str(answers[members[0]]): weight(members) for members in ranked},
            agreement=weight(winners) / total if total else len(winners) / len(parts),
            ranking=ranking,
            groups=ranked,
            notes=[f"some answers were compared as text and not by value, since {miss}"] if miss else [],
        )


def same_answer(first: str | None, second: str | None) -> bool | None:
    """Whether two extracted maths answers are equal; None if that could not be worked out.

    A missing answer equals nothing.
    """
    first, second = tidy_math(first or ""), tidy_math(second or "")
    if not first or not second:
        return False
    keys, miss = _keys([first, second], "math", "")
    return None if miss else keys[first] == keys[second]


def _checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a list of strings, not one {type(texts).__name__}")
    texts = list(texts)
    if not texts:
        raise ValueError("texts is empty: a vote needs at least one candidate")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"texts[{index}] must be a string, not {type(text).__name__}")
    return texts


def _checked_scores(scores: Iterable[float] | None, num_texts: int, method: str) -> list[float]:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if scores is None:
        return [1.0] * num_texts
    given = list(scores) if isinstance(scores, Iterable) and not isinstance(scores, bytes | dict) else None
    if given is None or not all(hasattr(score, "__float__") for score in given):
        raise TypeError("scores must be a list of numbers")
    values = [float(score) for score in given]
    if len(values) != num_texts:
        raise ValueError(f"scores has {len(values)} entries for {num_texts} texts")
    if not all(map(math.isfinite, values)):
        raise ValueError("scores must be finite, not NaN or infinite")
    if method == "weighted" and (min(values) < 0 or math.isinf(sum(values))):
        raise ValueError('scores must not be negative, and must have a finite sum, for method="weighted"')
    return values


def _read(texts: Sequence[str], task: str, prefix: str) -> tuple[str, list[list[str]]]:
    """The task, and the parts of each candidate's answer: usually one, and none if it has no answer."""
    if task not in ("auto", *TASKS):
        raise ValueError(f"task must be one of auto, {', '.join(TASKS)}, not {task!r}")
    parts: list[list[str]] = [[] for _ in texts]
    if task == "auto":
        task = detect_task(texts, prefix)
        if task == "math" and any(text.count("\\boxed") > 1 for text in texts):
            # Different boxes in one candidate are a correction; in most of them, parts of the question.
            boxed = [boxed_parts(text) for text in texts]
            if 2 * sum(len(set(own)) > 1 for own in boxed) > sum(map(bool, boxed)):
                parts = boxed
    extract = functools.cache(extract_answer)
    for text, own in zip(texts, parts, strict=True):
        if not own and (answer := extract(text, task)):
            own.append(answer)
    return task, parts


def _keys(answers: Sequence[str], task: str, prefix: str) -> tuple[dict[str, _Key], str | None]:
    """A key for each answer, the same for answers that are equal; and why that may not hold, if so."""
    by_frequency = [answer for answer, _ in Counter(answers).most_common()]
    if task == "code":
        return {answer: _code_key(answer, prefix) for answer in by_frequency}, None
    if task == "text":
        return {answer: _text_key(answer) for answer in by_frequency}, None
    keys = {answer: _math_key(answer) for answer in by_frequency}
    if not _needs_algebra(set(keys.values())):
        return keys, None
    spellings: dict[_Key, str] = {}
    for answer, key in keys.items():
        spellings.setdefault(key, answer)
    numbers = {_latex(key.value): key for key in spellings if isinstance(key.value, Fraction)}
    expressions = {spelling: key for key, spelling in spellings.items() if key.kind == "expression"}
    known = numbers | expressions
    matches = symbolic.match(expressions, numbers)
    merged = {known[own]: known[other] for own, other in matches.equal.items()}
    return {answer: merged.get(key, key) for answer, key in keys.items()}, matches.miss


def _needs_algebra(keys: set[_Key]) -> bool:
    kinds = [key.kind for key in keys if key.kind != "text"]
    return len(kinds) > 1 and "expression" in kinds


def _latex(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _math_key(answer: str) -> _Key:
    if (value := number_value(answer)) is not None:
        return _Key("number", value)
    if clock := _CLOCK_TIME.fullmatch(answer):
        return _Key("text", (clock[1].removesuffix(":00"), clock[2].lower()))
    if _WORDS.fullmatch(answer):
        return _Key("text", normal_text(answer))
    kind = "expression" if len(answer) <= _MAX_EXPRESSION_LENGTH else "text"
    return _Key(kind, re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"\\[dt]frac", r"\\frac", answer)))


def _text_key(answer: str) -> _Key:
    normal = normal_text(answer)
    value = None if " " in normal else number_value(tidy_math(answer))
    return _Key("text", normal) if value is None else _Key("number", value)


def _code_key(code: str, prefix: str) -> _Key:
    if any(line.strip()[:1] not in ("", "#") for line in code.splitlines()) and len(code) <= _MAX_CODE_LENGTH:
        # An open fence in the prefix ends its instructions and starts its code.
        opening = prefix.rpartition("```")[2].partition("\n")[2] if prefix.count("```") % 2 else prefix
        continued = [opening + code, f"{opening}\n{code}"] if opening else []
        for source in (*continued, textwrap.dedent(code)):
            if tree := _syntax_tree(source):
                return _Key("code", tree)
    return _Key("broken", " ".join(code.split()))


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
