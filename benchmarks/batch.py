"""What `vllm-prism batch` costs: one worker against `LLM.generate`, and the driver's memory as rows grow.

python -m benchmarks.batch [--problems 1000] [--rounds 4] [--initial-width 16]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import psutil
import ray

import vllm_prism
from vllm_prism.batch.dataset import DEFAULT_BATCH_SIZE
from vllm_prism.batch.execution import compute, connected
from vllm_prism.batch.job import Job, Recipe
from vllm_prism.inputs.rows import RowReader
from vllm_prism.inputs.source import Source

# Carried by every row, so that a driver that held its input would show it.
PADDING = "x" * 4096


def rows_of(count: int) -> list[dict[str, str]]:
    return [{"prompt": own["question"], "notes": PADDING} for own in vllm_prism.demo.problems(count, seed=0)]


def write_rows(path: Path, rows: list[dict]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def engine_seconds(rows: list[dict[str, str]], settings: dict) -> float:
    # It imports torch, which the driver does without.
    from benchmarks.measure import engine_here

    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    llm = engine_here(vllm_prism.DEMO_MODEL)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    prompts = llm.get_tokenizer().apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    params = vllm_prism.PrismParams(**settings)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def worker_seconds(rows: list[dict], folder: Path, recipe: Recipe) -> float:
    """From the engine's start, which a first batch of empty rows reports, until the output is in place."""
    source = write_rows(folder / "rows.jsonl", [{}] * DEFAULT_BATCH_SIZE + rows)
    job = Job(Source(source, RowReader()), folder / "timed.jsonl", recipe, overwrite=True)
    with job.held():
        returns = [time.perf_counter() for _ in compute(job, 1, DEFAULT_BATCH_SIZE)]
        job.publish()
    assert job.num_failed == DEFAULT_BATCH_SIZE
    return time.perf_counter() - returns[0]


def driver_peak_mib(source: Path, count: int) -> float:
    """With one-token replies: the driver's work is the same, and the engine's is small."""
    write_rows(source, rows_of(count))
    files = [str(source), str(source.with_suffix(".out.jsonl"))]
    flags = ["--sampler", "plain", "--max-tokens", "1", "--address", ray.get_runtime_context().gcs_address]
    driver = psutil.Popen(
        [sys.executable, "-m", "vllm_prism.cli", "batch", vllm_prism.DEMO_MODEL, *files, *flags],
        stdout=subprocess.DEVNULL,
    )
    peak = 0
    while driver.poll() is None:
        peak = max(peak, driver.memory_info().rss)
        time.sleep(0.05)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, driver.args)
    return peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--initial-width", type=int, default=16)
    args = parser.parse_args()
    rows, settings = rows_of(args.problems), {"seed": 0, "initial_width": args.initial_width}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        # In turns, since a shared machine's speed drifts. No Ray runs beside `LLM.generate`.
        shares = []
        for _ in range(args.rounds):
            alone = pool.submit(engine_seconds, rows, settings).result()
            with connected(None, verbose=False):
                on_ray = worker_seconds(rows, Path(folder), Recipe(vllm_prism.DEMO_MODEL, settings))
            shares.append(alone / on_ray)
            print(f"LLM.generate: {len(rows) / alone:.1f} rows/s; one worker: {shares[-1]:.0%}", flush=True)
        print(f"median: {median(shares):.0%}")
        with connected(None, verbose=False):
            for count in (args.problems, 10 * args.problems):
                peak = driver_peak_mib(Path(folder, f"{count}.jsonl"), count)
                print(f"driver's peak memory at {count} rows: {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
