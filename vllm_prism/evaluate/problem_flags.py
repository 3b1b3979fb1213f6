"""From the flags that say what to ask, to the problems."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_prism.demo.toys import TOYS
from vllm_prism.evaluate.choices import ANSWER_FORMS
from vllm_prism.evaluate.data import Answers, download, problem_of, read_problems, with_shots
from vllm_prism.evaluate.problem import Problem
from vllm_prism.evaluate.store import began_in_format_1
from vllm_prism.evaluate.tasks import Task
from vllm_prism.inputs.conversations import with_system
from vllm_prism.inputs.flags import add_input_flags, open_source
from vllm_prism.inputs.rows import RowReader

_DEMO_PROBLEMS = 300
_DEFAULT_SHOTS = 5
_OF_A_FILE = ("column", "answer_column", "answer_is", "ignore_column", "split", "quoting")


def add_problem_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("The problems").add_argument
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="A file or a dataset's folder, in any format that batch reads.",
    )
    add(
        "--limit", type=int, metavar="N", help=f"The first N problems (default: all; toys: {_DEMO_PROBLEMS})."
    )
    add("--answer-column", metavar="NAME", help="The right answer's column, if it is not answer.")
    add("--answer-is", choices=ANSWER_FORMS, help="How an answer names an option, if the file can't tell.")
    add("--shots", type=Path, metavar="PATH", help="Solved problems like those of --data, shown before each.")
    add("--num-shots", type=int, metavar="N", help=f"How many of those (default: up to {_DEFAULT_SHOTS}).")
    add_input_flags(parser)

    add = parser.add_argument_group("The demo tasks").add_argument
    add("--seed", type=int, help="Chooses the problems (default: 0). --prism-seed fixes the sampling.")
    add("--list-length", type=int, metavar="N", help="For demo: numbers in a question, as in training.")


def problems_for(task: Task, args: argparse.Namespace) -> list[Problem]:
    for name in ("limit", "num_shots"):
        if (count := getattr(args, name)) is not None and count < 1:
            raise ValueError(f"{_flag(name)} must be at least 1, got {count}")
    problems = _asked(task, args)
    if args.shots is None:
        if args.num_shots:
            raise ValueError("--num-shots needs --shots, a file of solved problems")
        return problems
    shots = _read(task, args.shots, args, None, usual_split="train")
    if len(shots) < (args.num_shots or 0):
        raise ValueError(f"--num-shots is {args.num_shots}, and {args.shots} has only {len(shots)}")
    return with_shots(problems, shots[: args.num_shots or _DEFAULT_SHOTS])


def _asked(task: Task, args: argparse.Namespace) -> list[Problem]:
    stated: dict[str, Any] = {
        name: value for name in ("seed", "list_length") if (value := getattr(args, name)) is not None
    }
    toy = next((toy for toy in TOYS.values() if toy.task == task.name), None)
    if args.data is None and toy is not None:
        if args.list_length is not None and toy is not TOYS["pairs"]:
            raise ValueError(f"--list-length is for --task demo: the lists of {task.name} have one length")
        for name in _OF_A_FILE:
            if getattr(args, name) and not args.shots:
                raise ValueError(f"{_flag(name)} is for a file, and there is no --data")
        rows = toy.problems(args.limit or _DEMO_PROBLEMS, **{"seed": 0} | stated)
        problems = [replace(problem_of(task, row), row=row) for row in rows]
        if args.system:
            return [replace(own, messages=with_system(own.conversation, args.system)) for own in problems]
        return problems
    if stated:
        raise ValueError(
            "--seed and --list-length make the problems of a demo task, without --data. "
            "To fix the sampling, use --prism-seed"
        )
    if not (args.data or task.hub_file):
        raise ValueError("name a benchmark with --task, or your own problems with --data")
    path = args.data or download(*task.hub_file or ())
    return _read(task, path, args, args.split, usual_split="test")[: args.limit]


def _read(
    task: Task, path: Path, args: argparse.Namespace, split: str | None, usual_split: str
) -> list[Problem]:
    fallbacks = (*RowReader.fallbacks, "question", "problem")
    reading = {"fallbacks": fallbacks, "is_prompt_only": began_in_format_1(args.out)}
    if task.row:
        reading["column"] = args.column or task.row.prompt_column
    source = open_source(path, args, split, **reading)
    if split is None and len(splits := source.splits()) > 1:
        if usual_split not in splits:
            raise ValueError(f"{path} holds the splits {', '.join(splits)}; name a file of one")
        source = open_source(path, args, usual_split, **reading)
        source.notices[f"Reading the {usual_split} split of {path}."] = None
    # Such as GSM8K's main and socratic, which ask the same questions.
    if len(folders := sorted({file.parent for file in source.files})) > 1:
        raise ValueError(f"{path} has data in several folders; name one, such as {folders[0]}")
    problems = read_problems(task, source, Answers(args.answer_column, args.answer_is, not args.grader))
    for notice in source.notices:
        print(notice, file=sys.stderr)
    return problems


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
