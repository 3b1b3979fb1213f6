"""`vllm-prism eval`."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_prism.demo.toys import TOYS
from vllm_prism.evaluate.data import download, read_problems
from vllm_prism.evaluate.execution import Limits, runs_to_end
from vllm_prism.evaluate.methods import BUILT_IN_NAMES, DEFAULT_METHODS, plan_methods
from vllm_prism.evaluate.tasks import TASKS, Problem, Task
from vllm_prism.launch import (
    add_engine_flags,
    check_before_engine,
    engine_arguments,
    search_settings,
    start_engine,
)

if TYPE_CHECKING:
    from vllm_prism.evaluate.evaluation import Evaluation

_DEMO_PROBLEMS = 300


def add_parser(subcommands: Any) -> None:
    summary = "Compare sampling methods on a benchmark: accuracy, cost, the verifier's quality, and plots."
    parser = subcommands.add_parser(
        "eval", help=summary, description=summary, usage="%(prog)s MODEL --task TASK --out DIR [options]"
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A checkpoint's hub name or path.")
    add("--task", required=True, choices=TASKS, help="The benchmark.")
    add("--out", required=True, type=Path, metavar="DIR", help="For answers and results. A rerun resumes.")
    add("--data", type=Path, metavar="FILE", help="The task's .jsonl, .jsonl.gz or .parquet, not the hub's.")
    add(
        "--limit", type=int, metavar="N", help=f"The first N problems (default: all; toys: {_DEMO_PROBLEMS})."
    )

    add = parser.add_argument_group("Methods", "The --prism-* flags apply to every method.").add_argument
    add(
        "--method",
        action="append",
        default=[],
        metavar="NAME[:SETTING=VALUE,...]",
        help=f"{BUILT_IN_NAMES}, or your own name with settings. Repeatable. "
        f"Default: {', '.join(DEFAULT_METHODS)}; with --sweep, prism.",
    )
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="SETTING=VALUE,...",
        help="Run each method at each value. Repeat it for a grid. Write a pair as [0.1,0.6].",
    )
    add("--baseline", metavar="NAME", help="The row that the others are compared with (default: the first).")

    add = parser.add_argument_group("The demo tasks").add_argument
    add("--seed", type=int, help="Chooses the problems (default: 0). --prism-seed fixes the sampling.")
    add("--list-length", type=int, metavar="N", help="For demo: numbers in a question, as in training.")

    add = parser.add_argument_group("Code tasks").add_argument
    add("--allow-code-execution", action="store_true", help="Run the model's code, with your permissions.")
    add("--code-seconds", type=float, metavar="S", help=f"Time for a program (default: {Limits.seconds:g}).")
    add("--code-megabytes", type=int, metavar="MB", help=f"Memory for one (default: {Limits.megabytes}).")
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    evaluation = prepare(args)
    print(evaluation.run(lambda: start_engine(args.model, args.verbose, **evaluation.engine_arguments)))
    print(f"Answers, results.json and plots are in {args.out}")
    return 0


def prepare(args: argparse.Namespace) -> "Evaluation":
    """Check all that can be checked without an engine."""
    from vllm_prism.evaluate.evaluation import Evaluation

    task, arguments = TASKS[args.task], engine_arguments(args)
    methods = plan_methods(args.method, args.sweep, search_settings(args), task.settings)
    for method in methods:
        check_before_engine(method.settings, arguments)
    names = [method.name for method in methods]
    if args.baseline is not None and args.baseline not in names:
        raise ValueError(f"--baseline {args.baseline} is not among the methods: {'  '.join(names)}")
    path = Path(args.model).resolve()
    return Evaluation(
        model=args.model,
        title=next((toy.title for toy in TOYS.values() if Path(toy.model).resolve() == path), path.name),
        engine_arguments=arguments,
        task=task.name,
        methods=methods,
        baseline=args.baseline or names[0],
        limits=_limits(task, args),
        problems=_problems(task, args),
        directory=args.out,
    )


def _limits(task: Task, args: argparse.Namespace) -> Limits | None:
    stated = _stated(seconds=args.code_seconds, megabytes=args.code_megabytes)
    if task.kind != "code":
        for name in stated:
            raise ValueError(f"--code-{name} is for code tasks, and {task.name} runs no code")
        return None
    if not args.allow_code_execution:
        raise ValueError(
            f"grading {task.name} runs code that the model wrote, with your permissions. "
            "Pass --allow-code-execution, best inside a container"
        )
    for name, value in stated.items():
        if not 0 < value < math.inf:
            raise ValueError(f"--code-{name} must be above 0, got {value}")
    limits = Limits(**stated)
    # Otherwise every answer would be marked wrong, with no sign of why.
    if not runs_to_end(["import typing, collections; bytearray(1 << 20)"], limits):
        raise ValueError(
            f"even a trivial program can't run with --code-seconds {limits.seconds:g} "
            f"and --code-megabytes {limits.megabytes}"
        )
    return limits


def _problems(task: Task, args: argparse.Namespace) -> list[Problem]:
    if args.limit is not None and args.limit < 1:
        raise ValueError(f"--limit must be at least 1, got {args.limit}")
    stated = _stated(seed=args.seed, list_length=args.list_length)
    toy = next((toy for toy in TOYS.values() if toy.task == task.name), None)
    if args.data is None and toy is not None:
        if args.list_length is not None and toy is not TOYS["pairs"]:
            raise ValueError(f"--list-length is for --task demo: the lists of {task.name} have one length")
        rows = toy.problems(args.limit or _DEMO_PROBLEMS, **{"seed": 0} | stated)
        return [task.row.model_validate(row).problem() for row in rows]
    if stated:
        raise ValueError(
            "--seed and --list-length make the problems of a demo task, without --data. "
            "To fix the sampling, use --prism-seed"
        )
    return read_problems(task, args.data or download(*task.hub_file or ()))[: args.limit]


def _stated(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
