"""Whether a reply is right."""

import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from vllm_prism.answers.answer import Answer
from vllm_prism.answers.equality import same_answer
from vllm_prism.answers.extraction import extract_answer, read_reference
from vllm_prism.answers.values import read_value
from vllm_prism.evaluate.execution import Limits, runs_to_end
from vllm_prism.evaluate.problem import Problem
from vllm_prism.evaluate.progress import tracked
from vllm_prism.evaluate.store import Log

# Raise it when a saved verdict could now come out otherwise. Older ones are then worked out again.
_RULES = 2


class Attempt(NamedTuple):
    """A text that was written for the problem with this index."""

    problem: int
    text: str
    is_cut_off: bool = False
    answer_pattern: str | None = None


class Grader:
    """Grades each distinct answer to a problem once, and keeps the verdicts in `log`.

    Args:
        limits: For running code. None for a task where nothing is run.
    """

    def __init__(self, problems: Sequence[Problem], limits: Limits | None, log: Log) -> None:
        self._problems = problems
        self._limits = limits
        self._log = log
        self._stamp = {"limits": vars(limits) if limits else None, "rules": _RULES}
        self._verdicts: dict[tuple[int, str], bool] = {
            (entry["problem"], entry["answer"]): entry["correct"]
            for entry in log.read()
            if all(entry.get(name) == value for name, value in self._stamp.items())
        }

    def grade(self, attempts: Iterable[Attempt]) -> dict[Attempt, bool]:
        keys: dict[Attempt, tuple[int, str]] = {}
        answers: dict[tuple[int, str], Answer | None] = {}
        for attempt in set(attempts):
            answer = self._extract(attempt)
            keys[attempt] = attempt.problem, answer.in_full if answer else ""
            answers[keys[attempt]] = answer
        new = sorted(answers.keys() - self._verdicts.keys())
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if self._limits else 1)
        try:
            verdicts = pool.map(lambda key: self._is_right(self._problems[key[0]], answers[key]), new)
            for (index, text), correct in tracked(zip(new, verdicts, strict=True), len(new), "grading"):
                self._verdicts[index, text] = bool(correct)
                if correct is None:
                    print(
                        f"Problem {index + 1}: {text[:60]!a} could not be compared by value with the "
                        "reference. It counts as wrong, and the next run tries again.",
                        file=sys.stderr,
                    )
                else:
                    self._log.append({"problem": index, "answer": text, "correct": correct} | self._stamp)
        finally:
            pool.shutdown(cancel_futures=True)
        return {attempt: self._verdicts[key] for attempt, key in keys.items()}

    def _extract(self, attempt: Attempt) -> Answer | None:
        problem = self._problems[attempt.problem]
        if problem.kind:
            return extract_answer(
                attempt.text, problem.kind, problem.prompt, attempt.is_cut_off, attempt.answer_pattern
            )
        if self._limits is None:
            return extract_answer(attempt.text, "math", problem.prompt, attempt.is_cut_off)
        # Whether code that was cut off is whole, its tests will tell.
        return extract_answer(attempt.text, "code", problem.opening)

    def _is_right(self, problem: Problem, answer: Answer | None) -> bool | None:
        if problem.kind:
            return same_answer(answer, read_reference(problem.answer or "", problem.prompt)[1])
        if self._limits is None:
            return same_answer(answer, read_value(problem.answer or ""))
        if not answer or answer.kind != "code":
            return False
        return runs_to_end([problem.opening, answer.text, problem.tests], self._limits)
