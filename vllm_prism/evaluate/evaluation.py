"""Answer what is not yet answered, grade it all, and write the results."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_prism.config.resumption import Resumption
from vllm_prism.evaluate.answering import answer_all
from vllm_prism.evaluate.execution import Limits
from vllm_prism.evaluate.function_grader import FunctionGrader
from vllm_prism.evaluate.grading import Grader
from vllm_prism.evaluate.methods import Method
from vllm_prism.evaluate.plots import save_plots
from vllm_prism.evaluate.problem import Problem
from vllm_prism.evaluate.progress import tracked
from vllm_prism.evaluate.results import summarise, with_differences
from vllm_prism.evaluate.store import Store, locked
from vllm_prism.evaluate.tables import markdown
from vllm_prism.evaluate.tasks import TASKS
from vllm_prism.fingerprint import check_loaded

if TYPE_CHECKING:
    from vllm import LLM


@dataclass(frozen=True)
class Evaluation:
    """A comparison whose every part has been checked.

    Attributes:
        title: The model's name in tables and plots.
        limits: For running generated code; None if none is run.
        grader: The user's, if there is one.
    """

    model: str
    title: str
    engine_arguments: dict[str, Any]
    task: str
    problems: Sequence[Problem]
    methods: Sequence[Method]
    baseline: str
    limits: Limits | None
    directory: Path
    grader: FunctionGrader | None = None

    def run(self, start_engine: Callable[[], "LLM"]) -> str:
        """Returns the tables. The engine is started only if an answer is missing."""
        with locked(self.directory):
            rows = with_differences(self._rows(start_engine), self.baseline)
            tables = markdown(self.task, self.title, rows)
            listed = ",\n".join(map(json.dumps, rows))
            (self.directory / "results.json").write_text(f"[\n{listed}\n]\n", encoding="utf-8")
            (self.directory / "results.md").write_text(tables, encoding="utf-8")
            save_plots(f"{self.title}, {len(self.problems):,} {self.task} problems", rows, self.directory)
        return tables

    def _rows(self, start_engine: Callable[[], "LLM"]) -> list[dict[str, Any]]:
        store = Store(self.directory, self.task, self.model, self.engine_arguments, self.problems)

        @functools.cache
        def engine() -> "LLM":
            llm = start_engine()
            check_loaded(store.engine_fingerprint, self.model, self.engine_arguments)
            return llm

        # Opening a log checks it, and a mismatch should not surface hours into a run.
        logs = [store.answers(method) for method in self.methods]
        grader = self.grader or Grader(self.problems, self.limits, store.grades)

        rows = []
        for method, log in zip(self.methods, logs, strict=True):
            records = {record["problem"]: record for record in log.read()}
            missing = {index: problem for index, problem in enumerate(self.problems) if index not in records}
            num_saved = len(self.problems) - len(missing)
            print(f"{method.name}: {len(missing):,} to answer, {num_saved:,} saved", file=sys.stderr)
            if missing:
                answers = answer_all(engine(), method, self._resumed(missing, records.values()))
                for record in tracked(answers, len(missing), method.name):
                    store.save_problems()
                    log.append(record)
                    records[record["problem"]] = record
            rows.append(summarise(self.task, method, [records[i] for i in range(len(self.problems))], grader))
        return rows

    def _resumed(
        self, missing: Mapping[int, Problem], saved: Iterable[Mapping[str, Any]]
    ) -> dict[int, Problem]:
        """The problems, each with the settings that it inherits from the task and the saved answers."""
        resumption, resumed = Resumption(), {}
        for record in saved:
            if record["problem"] < len(self.problems):
                resumption.add(self.problems[record["problem"]].settings, record["report"])
        for index, problem in missing.items():
            settings = resumption.settings(problem.settings)
            settings["inherited"] = {**(TASKS[self.task].inherited or {}), **settings.get("inherited", {})}
            resumed[index] = replace(problem, settings=settings)
        return resumed
