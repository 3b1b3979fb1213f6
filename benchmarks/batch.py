"""What `vllm-prism batch` costs: one worker against `LLM.generate`, and the driver's memory as rows grow.

python -m benchmarks.batch [--problems 2000] [--initial-width 16]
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

import psutil
import ray

import vllm_prism
from vllm_prism.batch.dataset import DEFAULT_BATCH_SIZE
from vllm_prism.batch.execution import compute, connected
from vllm_prism.batch.job import Job, Recipe
from vllm_prism.inputs.rows import RowReader
from vllm_prism.inputs.source import Source
from vllm_prism.launch import start_engine

# Carried by every row, so that a driver that held its input would show it.
PADDING = "x" * 4096


def rows_of(count: int) -> list[dict[str, str]]:
    return [{"prompt": own["question"], "notes": PADDING} for own in vllm_prism.demo.problems(count, seed=0)]


def write_rows(path: Path, rows: list[dict]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def engine_seconds(rows: list[dict[str, str]], settings: dict) -> float:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    llm = start_engine(vllm_prism.DEMO_MODEL)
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
    parser.add_argument("--problems", type=int, default=2000)
    parser.add_argument("--initial-width", type=int, default=16)
    args = parser.parse_args()
    settings = {"seed": 0, "initial_width": args.initial_width}
    with tempfile.TemporaryDirectory() as folder:
        rows = rows_of(args.problems)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            alone = pool.submit(engine_seconds, rows, settings).result()
        print(f"LLM.generate: {args.problems / alone:.1f} rows/s", flush=True)
        with connected(None, verbose=False):
            on_ray = worker_seconds(rows, Path(folder), Recipe(vllm_prism.DEMO_MODEL, settings))
            print(
                f"one worker: {args.problems / on_ray:.1f} rows/s, {alone / on_ray:.0%} of that", flush=True
            )
            for count in (args.problems, 10 * args.problems):
                peak = driver_peak_mib(Path(folder, f"{count}.jsonl"), count)
                print(f"driver's peak memory at {count} rows: {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
