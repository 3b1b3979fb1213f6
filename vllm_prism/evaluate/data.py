"""A task's problems, from a file or from the Hugging Face Hub."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from vllm_prism.evaluate import custom
from vllm_prism.evaluate.choices import Options, options_of
from vllm_prism.evaluate.problem import Problem
from vllm_prism.evaluate.tasks import Task
from vllm_prism.inputs.conversations import Message, has_system, text_of
from vllm_prism.inputs.request import RowRequest
from vllm_prism.inputs.rows import normal

if TYPE_CHECKING:
    from vllm_prism.inputs.source import Source


class Answers(NamedTuple):
    """Where a file's right answers are, and in which of `ANSWER_FORMS`. A user's grader needs none."""

    column: str | None = None
    form: str | None = None
    are_needed: bool = True


def read_problems(task: Task, source: "Source", answers: Answers) -> list[Problem]:
    """Raises `ValueError`, naming the first row that is not one of this task's."""
    problems: list[Problem] = []
    chosen: dict[int, tuple[str, Options, Problem]] = {}
    columns: dict[str, None] = {}
    for row in source.rows():
        if not problems and not row.problem:
            source.reader.check(row.values)
        columns.update(dict.fromkeys(row.values))
        request = source.request(row)
        try:
            cells = _cells(row.values, source.reader.ignored, answers.column)
            options = None if task.row else options_of(cells)
            problem = _problem(task, request, cells, options, answers.are_needed)
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}") from None
        problems.append(replace(problem, row=row.values))
        if options and problem.answer is not None:
            chosen[len(problems) - 1] = row.place, options, problems[-1]
    if not problems:
        raise ValueError(f"{source.path} has no problems")
    if answers.form and not chosen:
        raise ValueError(f"--answer-is is for multiple choice, and no row of {source.path} has options")
    for index, problem in zip(chosen, custom.with_letters(list(chosen.values()), answers.form), strict=True):
        problems[index] = problem
    source.notices.update(dict.fromkeys(source.reader.notices(columns)))
    return problems


def with_shots(problems: Sequence[Problem], shots: Sequence[Problem]) -> list[Problem]:
    """Each shot is asked and answered before a problem's own turns, and after its system prompt."""
    turns: list[Message] = []
    asked = {problem.prompt: number for number, problem in enumerate(problems, 1)}
    for number, shot in enumerate(shots, 1):
        if shot.prompt in asked:
            raise ValueError(f"shot {number} is problem {asked[shot.prompt]}, and would give its answer away")
        if not (reply := shot.solution or shot.answer):
            raise ValueError(f"shot {number} has no solution to show")
        turns += [
            *shot.conversation[has_system(shot.conversation) :],
            {"role": "assistant", "content": reply},
        ]

    def shown(messages: list[Message]) -> list[Message]:
        start = int(has_system(messages))
        return [*messages[:start], *turns, *messages[start:]]

    return [replace(problem, messages=shown(problem.conversation)) for problem in problems]


def download(dataset: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(dataset, filename, repo_type="dataset"))
    except OSError as error:
        raise ValueError(f"can't get {filename} of {dataset}; pass a copy with --data. {error}") from error


def problem_of(task: Task, cells: Mapping[str, Any]) -> Problem:
    """From a row in the format of a benchmark's publisher."""
    assert task.row is not None
    try:
        return task.row.model_validate(cells).problem()
    except ValidationError as error:
        first = error.errors()[0]
        cause = {
            "missing": f"--task {task.name} needs it, and the row has only {list(cells)}",
            "string_pattern_mismatch": "it is blank",
        }.get(first["type"], first["msg"].removeprefix("Value error, "))
        raise ValueError(f"field {first['loc'][0]!r}: {cause}") from None


def _cells(row: Mapping[str, Any], ignored: Sequence[str], answer_column: str | None) -> dict[str, Any]:
    skipped = set(map(normal, ignored))
    cells = {name: cell for column, cell in row.items() if (name := normal(column)) not in skipped}
    if answer_column is None:
        return cells
    if normal(answer_column) not in cells:
        raise ValueError(f"--answer-column {answer_column} is not among its columns, {list(row)}")
    return cells | {"answer": cells[normal(answer_column)]}


def _problem(
    task: Task, request: RowRequest, cells: dict[str, Any], options: Options | None, needs_answer: bool
) -> Problem:
    if isinstance(request.prompt, str) or request.settings.get("n", 1) != 1:
        raise ValueError("a problem is a chat with one reply, not a raw completion or a request with n")
    *earlier, last = request.prompt
    question = text_of(last)
    if task.row:
        reference = {"answer": request.reference} if request.reference else {}
        problem = problem_of(task, reference | cells | {task.row.prompt_column: question})
    else:
        problem = custom.problem_of(question, cells, options, request.reference, needs_answer)
    messages = [*earlier, last | {"content": problem.prompt}]
    return replace(
        problem,
        messages=None if messages == problem.conversation else messages,
        settings=request.settings,
        template_options=request.template_options,
    )
