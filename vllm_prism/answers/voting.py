"""Pool the candidates whose answers are equal, and rank them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vllm_prism.answers.equality import Key, answer_keys, math_key, needs_algebra
from vllm_prism.answers.extraction import (
    TASKS,
    boxed_parts,
    detect_task,
    extract_answer,
)

METHODS = ("majority", "weighted", "best")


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
    checked_scores = _checked_scores(scores, len(texts), method)
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
    return Ballots(texts, task, prefix).count(checked_scores, method)


class Ballots:
    """The answers that some texts give. Unlike `vote`, this takes its arguments on trust."""

    def __init__(self, texts: Sequence[str], task: str, prefix: str) -> None:
        self._task, self._parts = _read(texts, task, prefix)
        self._prefix = prefix

    def need_helper(self) -> bool:
        """Whether a count would wait for the process that compares expressions with math-verify."""
        answers = {part for own in self._parts for part in own}
        return self._task == "math" and needs_algebra(set(map(math_key, answers)))

    def count(
        self, scores: Sequence[float], method: str, has_quorum: Callable[[list[int]], bool] = bool
    ) -> Vote:
        """Groups of candidates for which `has_quorum` holds rank above all the others."""
        parts = self._parts
        answers = ["; ".join(own) or None for own in parts]
        keys, miss = answer_keys([part for own in parts for part in own], self._task, self._prefix)

        groups: dict[tuple[Key, ...], list[int]] = {}
        group_of: dict[str | None, tuple[Key, ...]] = {}
        for index in sorted(range(len(parts)), key=lambda index: -scores[index]):
            key = group_of.setdefault(answers[index], tuple(keys[part] for part in parts[index]))
            groups.setdefault(key, []).append(index)
        unanswered = groups.pop((), [])

        def weight(members: Sequence[int]) -> float:
            return math.fsum(scores[index] for index in members) if method == "weighted" else len(members)

        def place(key: tuple[Key, ...]) -> tuple[bool, bool, float]:
            members = groups[key]
            return (
                key[0].kind == "broken",
                not has_quorum(members),
                0 if method == "best" else -weight(members),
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
