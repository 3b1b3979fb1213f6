"""Pool the candidates whose answers are equal, and rank them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.equality import Key, answer_keys, needs_algebra
from vllm_prism.answers.extraction import Reader

METHODS = ("majority", "weighted", "best")

# What a candidate or a group is ranked by, in order of precedence. Less is better.
type Criteria = dict[str, float]


@dataclass(frozen=True)
class Vote:
    """The outcome of a vote.

    Attributes:
        index: The winner: the winning group's best-scored, then earliest, member; a finished one if any.
        answer: The winner's answer; None if no candidate has one.
        answers: Each candidate's answer.
        votes: Each group's count (its weight, in a weighted vote) by its best member's answer, best first.
        agreement: The winning group's share of all candidates, or of all weight; 0 if it has no answer.
        ranking: Every candidate's index, best first.
        groups: The candidates behind each entry of `votes`.
        task: What the candidates were read as. In "prose", the best score wins whatever the method.
        notes: Where the count fell short, in words.
    """

    index: int
    answer: str | None
    answers: list[str | None]
    votes: dict[str, float]
    agreement: float
    ranking: list[int]
    groups: list[list[int]]
    task: str
    notes: list[str]


def vote(
    texts: Iterable[str],
    scores: Iterable[float] | None = None,
    task: str = "auto",
    *,
    method: str = "majority",
    prefix: str = "",
    answer_pattern: str | None = None,
    finish_reasons: Iterable[str] | None = None,
) -> Vote:
    """Choose among candidate answers to one question. Safe to call from any thread.

    Args:
        texts: The candidates.
        scores: One per candidate, higher is better; all equal if left out. They break ties.
        task: "math", "choice", "json", "code", "text", or "auto" to tell from the candidates.
        method: The group with the most members ("majority"), the largest sum of scores ("weighted")
            or the highest score ("best") wins.
        prefix: The question, or code that the candidates continue, such as a function's signature.
        answer_pattern: A regular expression whose last match, or its first group, is the answer.
        finish_reasons: One per candidate. One that is "length" has only an answer that it marked.
    """
    texts = _checked_texts(texts)
    checked_scores = _checked_scores(scores, len(texts), method)
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
    if not isinstance(answer_pattern, str | None):
        raise TypeError(f"answer_pattern must be a string, not {type(answer_pattern).__name__}")
    reader = Reader(task, prefix, answer_pattern)
    return Ballots(reader, texts, _are_cut_off(finish_reasons, len(texts))).count(checked_scores, method)


class Ballots:
    """The answers that some texts give. Unlike `vote`, this takes its arguments on trust.

    Args:
        must_be_whole: One that was cut off has no answer, and loses to any that was not.
    """

    def __init__(
        self,
        reader: Reader,
        texts: Sequence[str],
        are_cut_off: Sequence[bool | None],
        must_be_whole: bool = False,
    ) -> None:
        self._are_void = [must_be_whole and bool(is_cut_off) for is_cut_off in are_cut_off]
        self._replies = list(map(reader.reply, texts, are_cut_off))
        self._task, answers = reader.read(self._replies)
        self._answers = {
            index: answer for index, answer in enumerate(answers) if answer and not self._are_void[index]
        }
        self._notes = []
        if reader.pattern and reader.pattern.has_timed_out:
            self._notes.append("answer_pattern took too long, so some candidates were read without it")

    def need_helper(self) -> bool:
        """Whether a count would wait for the process that compares expressions with math-verify."""
        return needs_algebra(list(self._answers.values()))

    def count(
        self, scores: Sequence[float], method: str, has_quorum: Callable[[list[int]], bool] = bool
    ) -> Vote:
        """Groups of candidates for which `has_quorum` holds rank above all the others."""
        found, miss = answer_keys(list(self._answers.values()))
        keys = dict(zip(self._answers, found, strict=True))
        shown = _shown(self._answers, keys)

        groups: dict[str | None, list[int]] = {}
        names: dict[Key, str] = {}
        for index in _best_first(range(len(scores)), lambda index: self._merit(index, scores)):
            name = names.setdefault(keys[index], shown[index]) if index in keys else None
            groups.setdefault(name, []).append(index)
        unanswered = groups.pop(None, [])

        def in_order(members: list[int]) -> list[int]:
            return _best_first(members, lambda index: self._as_reply(index, scores))

        by_place = _best_first(groups.values(), lambda own: self._as_group(own, scores, method, has_quorum))
        ranked = list(map(in_order, by_place))
        ranking = [index for members in (*ranked, in_order(unanswered)) for index in members]
        winners = ranked[0] if ranked else []
        total = _weight(ranking, scores, method)
        notes = [f"some answers were compared as text and not by value, since {miss}"] if miss else []
        return Vote(
            index=ranking[0],
            answer=shown.get(ranking[0]),
            answers=[shown.get(index) for index in range(len(scores))],
            votes={shown[members[0]]: _weight(members, scores, method) for members in ranked},
            agreement=_weight(winners, scores, method) / total if total else len(winners) / len(scores),
            ranking=ranking,
            groups=ranked,
            task=self._task,
            notes=self._notes + notes,
        )

    def finalists(
        self, vote: Vote, scores: Sequence[float], method: str, has_quorum: Callable[[list[int]], bool]
    ) -> tuple[list[Criteria], list[Criteria]]:
        """What ranked a count's first two answers, and the first two candidates for the reply."""
        members = vote.groups[0] if vote.groups else vote.ranking
        return (
            [self._as_group(group, scores, method, has_quorum) for group in vote.groups[:2]],
            [self._as_reply(index, scores) for index in members[:2]],
        )

    def _merit(self, index: int, scores: Sequence[float]) -> Criteria:
        return {"score": -scores[index], "stub": self._replies[index].is_stub, "order": index}

    def _as_reply(self, index: int, scores: Sequence[float]) -> Criteria:
        is_cut_off = self._replies[index].is_cut_off if index in self._answers else self._are_void[index]
        return {"cut off": is_cut_off} | self._merit(index, scores)

    def _as_group(
        self,
        members: list[int],
        scores: Sequence[float],
        method: str,
        has_quorum: Callable[[list[int]], bool],
    ) -> Criteria:
        best = _best_first(members, lambda index: self._merit(index, scores))[0]
        merit = self._merit(best, scores)
        if self._task == "prose":
            order = merit.pop("order")
            return merit | {
                "unstated": not self._replies[best].stated,
                "copies": -len(members),
                "order": order,
            }
        votes = {} if method == "best" else {"votes": -_weight(members, scores, method)}
        is_broken = self._answers[best].kind == "broken code"
        return {"broken": is_broken, "no quorum": not has_quorum(members), **votes, **merit}


def _best_first[T](items: Iterable[T], criteria: Callable[[T], Criteria]) -> list[T]:
    return sorted(items, key=lambda item: tuple(criteria(item).values()))


def _weight(members: Sequence[int], scores: Sequence[float], method: str) -> float:
    return math.fsum(scores[index] for index in members) if method == "weighted" else len(members)


def _shown(answers: dict[int, Answer], keys: dict[int, Key]) -> dict[int, str]:
    """Each answer's text, with its unit only where that is all that tells two apart."""
    num_units = Counter(value for value, *_ in set(keys.values()))
    return {
        index: answer.in_full if num_units[keys[index][0]] > 1 else answer.text
        for index, answer in answers.items()
    }


def _are_cut_off(finish_reasons: Iterable[str] | None, num_texts: int) -> Sequence[bool | None]:
    if finish_reasons is None:
        return [None] * num_texts
    reasons = [] if isinstance(finish_reasons, str) else list(finish_reasons)
    if len(reasons) != num_texts or not all(isinstance(reason, str) for reason in reasons):
        raise ValueError(f"finish_reasons must be a list with a string for each of the {num_texts} texts")
    return [reason == "length" for reason in reasons]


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
