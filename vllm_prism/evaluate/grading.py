"""Whether a reply is right."""

import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm_prism.answers.equality import same_answer
from vllm_prism.answers.extraction import extract_answer
from vllm_prism.evaluate.execution import Limits, runs_to_end
from vllm_prism.evaluate.progress import tracked
from vllm_prism.evaluate.store import Log
from vllm_prism.evaluate.tasks import Problem

# A problem's index, and some text written for it.
Reply = tuple[int, str]


class Grader:
    """Grades each distinct answer to a problem once, and keeps the verdicts in `log`.

    Args:
        limits: For running code. None for a maths task, where nothing is run.
    """

    def __init__(self, problems: Sequence[Problem], limits: Limits | None, log: Log) -> None:
        self._problems = problems
        self._limits = limits
        self._log = log
        self._stamp = vars(limits) if limits else None
        self._verdicts: dict[tuple[int, str], bool] = {
            (entry["problem"], entry["answer"]): entry["correct"]
            for entry in log.read()
            # Without `timed_by`, the limit was on wall time, which a right answer can miss on a busy machine.
            if entry["limits"] == self._stamp and (entry["correct"] or "timed_by" in entry)
        }

    def grade(self, replies: Iterable[Reply]) -> dict[Reply, bool]:
        kind = "code" if self._limits else "math"
        answers = {(index, text): (index, extract_answer(text, kind) or "") for index, text in set(replies)}
        new = sorted(set(answers.values()) - self._verdicts.keys())
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if self._limits else 1)
        try:
            verdicts = zip(new, pool.map(self._is_right, new), strict=True)
            for (index, answer), correct in tracked(verdicts, len(new), "grading"):
                self._verdicts[index, answer] = bool(correct)
                if correct is None:
                    print(
                        f"Problem {index + 1}: {answer[:60]!a} could not be compared by value with the "
                        "reference. It counts as wrong, and the next run tries again.",
                        file=sys.stderr,
                    )
                else:
                    verdict = {"problem": index, "answer": answer, "correct": correct}
                    self._log.append(verdict | {"limits": self._stamp, "timed_by": "processor"})
        finally:
            pool.shutdown(cancel_futures=True)
        return {reply: self._verdicts[answer] for reply, answer in answers.items()}

    def _is_right(self, attempt: tuple[int, str]) -> bool | None:
        index, answer = attempt
        problem = self._problems[index]
        if self._limits is None:
            return same_answer(answer, problem.answer)
        is_body = answer[:1].isspace()
        sources = [f"{problem.opening}\n{answer}"] if is_body else [problem.opening, answer]
        return bool(answer) and runs_to_end([*sources, problem.tests], self._limits)
