"""`vllm-prism batch`."""

import argparse
import os
import signal
import sys
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_prism.batch.dataset import DEFAULT_BATCH_SIZE
from vllm_prism.config.flags import flag, keyword
from vllm_prism.config.inheritance import check_conflicts
from vllm_prism.config.settings import MAX_CHOICES
from vllm_prism.inputs.flags import add_input_flags, open_source
from vllm_prism.launch import add_engine_flags, engine_arguments, search_settings

if TYPE_CHECKING:
    from vllm_prism.batch.job import Job

# Not 1, which a crash of Python or of Ray also gives.
_SOME_ROWS_FAILED = 3


def add_parser(subcommands: Any) -> None:
    summary = "Answer every row of a file, on one or more Ray workers. Run it again to resume."
    parser = subcommands.add_parser(
        "batch",
        help=summary,
        description=summary,
        epilog="Exit status: 0 if every row was answered, 3 if some failed, 2 if the run did not finish.",
    )
    parser.add_argument("model", metavar="MODEL", help="A hub name, or a path that every node has.")
    parser.add_argument(
        "input", metavar="INPUT", type=_path, help="A JSON, CSV, text or Parquet file, or a dataset's folder."
    )
    parser.add_argument(
        "output", metavar="OUTPUT", type=_path, help="A .jsonl file, or else a folder for Parquet parts."
    )
    parser.add_argument("--raw", action="store_true", help="Send text as it is, without the chat template.")
    parser.add_argument(
        "--n", type=_count, default=1, help="Samples for each row; each is a row of the output."
    )
    parser.add_argument(
        "--seed-per-row", action="store_true", help="Add a row's number to --seed, so equal prompts differ."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace finished output.")
    parser.add_argument(
        "--workers", type=_count, metavar="N", help="Engines (default: as many as the GPUs allow, or 1)."
    )
    parser.add_argument(
        "--batch-size",
        type=_count,
        default=DEFAULT_BATCH_SIZE,
        metavar="N",
        help="The most rows that are sent, and saved, together (default: %(default)s).",
    )
    parser.add_argument(
        "--address",
        default=os.environ.get("RAY_ADDRESS") or None,
        metavar="RAY",
        help="A running Ray cluster (default: $RAY_ADDRESS, or start Ray on this machine).",
    )
    for name in ("seed", "max_tokens", "temperature"):
        short = "--" + name.replace("_", "-")
        parser.add_argument(short, dest=keyword(name), metavar="VALUE", help=f"The same as {flag(name)}.")
    add_input_flags(parser)
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if not find_spec("ray"):
        wanted = next(line for line in requires("vllm-prism") or () if line.startswith("ray"))
        raise ValueError(f"batch needs the ray extra: pip install '{wanted.partition(';')[0]}'")
    if (args.address or "").startswith("ray://"):
        raise ValueError(
            "--address can't be a ray:// one; run this on a node of the cluster, with --address auto"
        )
    job = _job(args)
    for notice in job.notices:
        print(notice, file=sys.stderr)
    with job.held():
        num_resumed = job.num_finished()
        if num_resumed < job.num_rows:
            try:
                _compute(job, num_resumed, args)
            except KeyboardInterrupt:
                saved = f"{job.num_finished()} of {job.num_rows} rows"
                print(f"Stopped with {saved} saved. The same command goes on from there.", file=sys.stderr)
                raise
        job.publish()
    resumed = f" ({num_resumed} from an earlier run)" if num_resumed else ""
    counts = f"{job.num_rows - job.num_failed} answered, {job.num_failed} failed"
    print(f"Wrote {args.output}{resumed}: {counts}.")
    if job.first_error:
        print(f"First failure, {job.first_error}", file=sys.stderr)
    return _SOME_ROWS_FAILED if job.num_failed else 0


def _job(args: argparse.Namespace) -> "Job":
    from vllm_prism.batch.job import Job, Recipe

    settings = search_settings(args)
    check_conflicts(settings)
    # A cluster's workers don't start in this process's directory.
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    if args.n > MAX_CHOICES:
        raise ValueError(f"--n must be at most {MAX_CHOICES}, got {args.n}")
    if args.n > 1:
        settings["n"] = args.n
    recipe = Recipe(model, settings, engine_arguments(args), args.seed_per_row)
    return Job(open_source(args.input, args, args.split, raw=args.raw), args.output, recipe, args.overwrite)


def _compute(job: "Job", num_resumed: int, args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from vllm_prism.batch.execution import compute, connected

    if num_resumed:
        print(f"Resuming: {num_resumed} of {job.num_rows} rows are done.", file=sys.stderr)
    with (
        connected(args.address, args.verbose),
        tqdm(total=job.num_rows, initial=num_resumed, unit="row", desc="Starting engines") as progress,
    ):
        # Ray's own handler exits with the signal's number, where a shell expects 128 more.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        for num_rows in compute(job, args.workers, args.batch_size):
            progress.set_description("Generating", refresh=False)
            progress.update(num_rows)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1, got {text!r}")
    return int(text)


def _path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local or mounted path, got {text!r}")
    return Path(text)
