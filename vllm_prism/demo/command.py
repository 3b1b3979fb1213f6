"""`vllm-prism demo`."""

import argparse
from typing import Any

from vllm_prism.demo.toys import TOYS
from vllm_prism.launch import start_engine


def add_parser(subcommands: Any) -> None:
    summary = "Answer fresh toy problems with a packaged model, and show what the search did."
    parser = subcommands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--toy", choices=TOYS, default="pairs", help="Which model (default: %(default)s).")
    parser.add_argument(
        "--model-path", action="store_true", help="Only print the model's path, for vllm serve."
    )
    counts = ", ".join(f"{toy.num_shown} for {name}" for name, toy in TOYS.items())
    parser.add_argument("--problems", type=int, help=f"How many to answer (default: {counts}).")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the problems and fixes every draw.")
    parser.add_argument("--verbose", action="store_true", help="Show vLLM's logs.")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    toy = TOYS[args.toy]
    if args.model_path:
        print(toy.model)
        return 0
    from vllm_prism.demo import show

    if args.problems is not None and args.problems < 1:
        raise ValueError(f"--problems must be at least 1, got {args.problems}")
    asked = toy.problems(args.problems or toy.num_shown, args.seed)
    print("Starting vLLM with the demo model, a toy that knows one kind of puzzle...", flush=True)
    show.compare(start_engine(toy.model, args.verbose), asked, args.seed)
    print(toy.remark)
    return 0
