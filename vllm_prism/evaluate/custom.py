"""The user's own questions and answers."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_prism.answers.extraction import read_reference
from vllm_prism.evaluate.choices import Options, right_letters
from vllm_prism.evaluate.problem import Problem
from vllm_prism.inputs.rows import is_filled

_ANSWER_COLUMNS = ("answer", "answerkey", "answer_key", "target", "label")


def problem_of(
    question: str,
    cells: Mapping[str, Any],
    options: Options | None,
    last_turn: str | None,
    needs_answer: bool,
) -> Problem:
    """`cells` has its names in lower case, and `last_turn` is the assistant's, if the row ends with one."""
    prompt = options.after(question) if options else question
    solution = last_turn or _text_in(cells, ["solution"])
    try:
        return _with_answer(Problem(prompt, solution=solution), cells, has_options=options is not None)
    except ValueError:
        if needs_answer:
            raise
        return Problem(prompt, solution=solution or _text_in(cells, _ANSWER_COLUMNS))


def _with_answer(problem: Problem, cells: Mapping[str, Any], has_options: bool) -> Problem:
    if (answer := _text_in(cells, _ANSWER_COLUMNS) or problem.solution) is None:
        if cells.keys() & _ANSWER_COLUMNS:
            raise ValueError("its answer is empty")
        raise ValueError(
            f"it has no answer among {list(cells)}. Name its column with --answer-column, or pass --grader"
        )
    if any(isinstance(cell := cells.get(name), list) and len(cell) > 1 for name in _ANSWER_COLUMNS):
        raise ValueError("its answer is a list; give one answer, or pass --grader")
    if has_options:
        return replace(problem, answer=answer)
    # A reply is read as the kind of thing that the reference is.
    kind, _ = read_reference(answer, problem.prompt)
    if kind in ("prose", "code"):
        raise ValueError(
            f"the reference {textwrap.shorten(answer, 80)!r} gives no short answer to compare a reply with. "
            "Put one in \\boxed{}, or pass --grader"
        )
    return replace(problem, answer=answer, kind=kind)


def with_letters(chosen: Sequence[tuple[str, Options, Problem]], form: str | None) -> list[Problem]:
    """Each multiple-choice problem, given with its place and options, with a letter for its answer."""
    letters = right_letters([(place, options, own.answer or "") for place, options, own in chosen], form)
    return [
        replace(own, answer=letter, kind="choice", solution=own.solution or f"The answer is {letter}.")
        for (*_, own), letter in zip(chosen, letters, strict=True)
    ]


def _text_in(cells: Mapping[str, Any], names: Sequence[str]) -> str | None:
    match next((cells[name] for name in names if is_filled(cells.get(name))), None):
        case None:
            return None
        case float(number) if number.is_integer():
            return str(int(number))
        case [value]:
            return str(value)
        case (list() | dict()) as value:
            return json.dumps(value, default=str)
        case value:
            return str(value)
