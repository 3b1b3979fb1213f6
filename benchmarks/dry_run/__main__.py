"""Runs the engine on pretended GPUs with full-size models, and fails if a count misses its target."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.dry_run.cases import FULL, SHORT, describe, misses, run_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the cases whose name holds this")
    parser.add_argument("--short", action="store_true", help="the two cases that the tests run")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.update(VLLM_NO_USAGE_STATS="1", OMP_NUM_THREADS="1")
    cases = [case for case in (SHORT if args.short else FULL) if args.only in str(case)]
    has_failed = not cases
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, outcome in zip(cases, pool.map(run_case, cases), strict=True):
            print(f"{case}: {describe(outcome)}", flush=True)
            if missed := misses(outcome):
                print(f"  MISSED: {', '.join(missed)}", flush=True)
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
