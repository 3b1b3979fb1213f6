"""The engine far from the standard search: each line changes one thing, and shows where efficiency drops."""

import argparse
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import Shape, write_checkpoint
from benchmarks.measure import engine_here, in_new_process, run_searches
from benchmarks.speed import describe

# A short search, so that the whole sweep takes minutes.
BASE = {"max_tokens": 64, "steps_per_block": 8, "initial_width": 8, "final_width": 4}
ONE = {"initial_width": 1, "final_width": 1}
CASES: dict[str, tuple[Shape, dict[str, Any]]] = {
    "base": (Shape(), {}),
    "prompt 16": (Shape(), {"prompt_length": 16}),
    "prompt 2000": (Shape(), {"prompt_length": 2000}),
    "prompt 2000, cache=shared": (
        Shape(),
        {"prompt_length": 2000, "cache": "shared", "verifier": "confidence"},
    ),
    "answer 32": (Shape(), {"max_tokens": 32}),
    "answer 1024": (Shape(), {"max_tokens": 1024}),
    "N 1": (Shape(), ONE),
    "N 64": (Shape(), {"initial_width": 64, "final_width": 32}),
    "N 1, 64 requests": (Shape(), ONE | {"count": 64}),
    "top_p 0.9": (Shape(), {"top_p": 0.9}),
    "Dream": (Shape("dream", kv_heads=1), {}),
    "LLaDA2": (Shape("llada2"), {}),
    "LLaDA2, 8 requests": (Shape("llada2"), {"count": 8}),
    "vocabulary 126464": (Shape(vocab=126464), {}),
    "vocabulary 126464, top_p 0.9": (Shape(vocab=126464), {"top_p": 0.9}),
    "vocabulary 126464, answer 512": (Shape(vocab=126464), {"max_tokens": 512, "steps_per_block": 4}),
}


def run_cases(shape: Shape, names: list[str], folder: Path) -> None:
    llm = engine_here(write_checkpoint(shape, folder))
    # A first search also pays for touching fresh memory.
    run_searches(llm, prompt_length=100, **BASE)
    for name in names:
        # Linux resets its record of the peak when this is written, so the next reading is this case's own.
        Path("/proc/self/clear_refs").write_text("5")
        run = run_searches(llm, **BASE | CASES[name][1])
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        print(
            f"{name}: {describe(run, shape)}, peak memory {int(peak.split()[1]) / 2**20:.2f} GiB", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the cases whose name holds this")
    only = parser.parse_args().only
    for shape, names in groupby((name for name in CASES if only in name), lambda name: CASES[name][0]):
        in_new_process(run_cases, shape, list(names))
