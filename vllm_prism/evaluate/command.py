"""`vllm-prism eval`."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_prism.demo.toys import TOYS
from vllm_prism.evaluate.execution import Limits, runs_to_end
from vllm_prism.evaluate.methods import BUILT_IN_NAMES, DEFAULT_METHODS, check_open, plan_methods
from vllm_prism.evaluate.problem_flags import add_problem_flags, problems_for
from vllm_prism.evaluate.tasks import TASKS, Task
from vllm_prism.launch import (
    add_engine_flags,
    check_before_engine,
    engine_arguments,
    search_settings,
    start_engine,
)

if TYPE_CHECKING:
    from vllm_prism.evaluate.evaluation import Evaluation


def add_parser(subcommands: Any) -> None:
    summary = "Compare sampling methods on a benchmark or your own problems: accuracy, cost and the verifier."
    parser = subcommands.add_parser(
        "eval",
        help=summary,
        description=summary,
        usage="%(prog)s MODEL (--task TASK | --data PATH) --out DIR [options]",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A checkpoint's hub name or path.")
    add("--task", default="custom", choices=TASKS, help="A benchmark (default: custom, your own --data).")
    add("--out", required=True, type=Path, metavar="DIR", help="For answers and results. A rerun resumes.")
    add(
        "--grader",
        metavar="FILE.py:FUNCTION",
        help="Your own grade(reply, row), which returns True or False.",
    )
    add_problem_flags(parser)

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
    from vllm_prism.evaluate.function_grader import FunctionGrader

    task, arguments = TASKS[args.task], engine_arguments(args)
    methods = plan_methods(args.method, args.sweep, search_settings(args), task.settings)
    for method in methods:
        check_before_engine(method.settings, arguments)
    names = [method.name for method in methods]
    if args.baseline is not None and args.baseline not in names:
        raise ValueError(f"--baseline {args.baseline} is not among the methods: {'  '.join(names)}")
    limits, problems = _limits(task, args), problems_for(task, args)
    check_open(args.method, args.sweep, {name for problem in problems for name in problem.settings})
    path = Path(args.model).resolve()
    return Evaluation(
        model=args.model,
        title=next((toy.title for toy in TOYS.values() if Path(toy.model).resolve() == path), path.name),
        engine_arguments=arguments,
        task=task.name,
        methods=methods,
        baseline=args.baseline or names[0],
        limits=limits,
        problems=problems,
        directory=args.out,
        grader=FunctionGrader(args.grader, problems) if args.grader else None,
    )


def _limits(task: Task, args: argparse.Namespace) -> Limits | None:
    given = {"seconds": args.code_seconds, "megabytes": args.code_megabytes}
    stated = {name: value for name, value in given.items() if value is not None}
    if task.kind != "code" or args.grader:
        for name in stated:
            raise ValueError(f"--code-{name} is for code tasks, and {args.grader or task.name} runs no code")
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
