"""Grading by the user's own function."""

import inspect
import pkgutil
import sys
from collections.abc import Iterable, Sequence

from vllm_prism.config.function import VerifierFunction
from vllm_prism.evaluate.grading import Attempt
from vllm_prism.evaluate.problem import Problem
from vllm_prism.evaluate.progress import tracked


class FunctionGrader:
    """Calls `grade(reply, row)` once for each distinct reply. Verdicts are not saved, for it may change."""

    def __init__(self, name: str, problems: Sequence[Problem]) -> None:
        self._problems = problems
        self._verdicts: dict[tuple[int, str], bool] = {}
        try:
            function = VerifierFunction.of(name)
            sys.path[:0] = [folder for folder in function.search_path if folder not in sys.path]
            self._grade = pkgutil.resolve_name(function)
            inspect.signature(self._grade).bind("reply", {})
        except Exception as error:
            raise ValueError(f"--grader {name} can't be called as grade(reply, row): {error}") from error

    def grade(self, attempts: Iterable[Attempt]) -> dict[Attempt, bool]:
        keys = {attempt: (attempt.problem, attempt.text) for attempt in attempts}
        new = sorted(set(keys.values()) - self._verdicts.keys())
        for index, text in tracked(new, len(new), "grading"):
            self._verdicts[index, text] = self._is_right(index, text)
        return {attempt: self._verdicts[key] for attempt, key in keys.items()}

    def _is_right(self, index: int, text: str) -> bool:
        try:
            verdict = self._grade(text, dict(self._problems[index].row))
            if verdict not in (True, False):
                raise ValueError(f"it must return True or False, and returned {verdict!r:.80}")
        except Exception as error:
            raise ValueError(
                f"--grader failed on problem {index + 1}, reply {text!r:.80}: "
                f"{type(error).__name__}: {error}. The answers are saved, so the next run only grades them"
            ) from error
        return bool(verdict)
