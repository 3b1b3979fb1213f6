"""The time and memory that `batch` takes to read and write each format, at two sizes. No engine runs."""

import csv
import gzip
import json
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vllm_prism import DEMO_MODEL
from vllm_prism.batch.columns import added_schema, joined
from vllm_prism.batch.dataset import DEFAULT_BATCH_SIZE
from vllm_prism.batch.job import Job, Recipe
from vllm_prism.inputs.rows import RowReader
from vllm_prism.inputs.source import Source

SIZES = 10_000, 100_000
QUESTION = "A train leaves at nine, and a second an hour later. When do they meet? " * 6
RESULT = {"generated_text": QUESTION, "prism": json.dumps({"answer": "noon"})}


def _csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])


def _sharegpt(row: dict[str, Any]) -> dict[str, Any]:
    return {"conversations": [{"from": who, "value": row["prompt"]} for who in ("human", "gpt")]}


def _openai(row: dict[str, Any]) -> dict[str, Any]:
    return {"body": {"messages": [{"role": "user", "content": row["prompt"]}], "seed": row["seed"]}}


def _lines(rows: Any) -> str:
    return "\n".join(map(json.dumps, rows))


WRITERS: dict[str, Callable[[Path, list[dict[str, Any]]], object]] = {
    "rows.jsonl": lambda path, rows: path.write_text(_lines(rows)),
    "openai.jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress(_lines(map(_openai, rows)).encode())
    ),
    "sharegpt.json": lambda path, rows: path.write_text(json.dumps(list(map(_sharegpt, rows)))),
    "rows.csv": _csv,
    "rows.txt": lambda path, rows: path.write_text("\n".join(row["prompt"] for row in rows)),
    "rows.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
}


def write(path: Path, count: int) -> None:
    WRITERS[path.name](path, [{"prompt": f"{number}. {QUESTION}", "seed": number} for number in range(count)])


def convert(path: Path) -> tuple[float, float]:
    """Seconds, and the peak of memory in MiB."""
    start = time.perf_counter()
    job = Job(Source(path, RowReader()), path.with_name("out.jsonl"), Recipe(DEMO_MODEL), overwrite=True)
    with job.held():
        for file in job.stage(DEFAULT_BATCH_SIZE):
            staged = pq.ParquetFile(file).read()
            job.checkpoint.save(joined(staged, [[RESULT]] * len(staged), added_schema(has_samples=True)))
        job.publish()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for name in WRITERS:
            for size in SIZES:
                pool.submit(write, Path(folder, name), size).result()
                seconds, mib = pool.submit(convert, Path(folder, name)).result()
                print(f"{name}, {size:,} rows: {seconds:.1f} s, {mib:.0f} MiB", flush=True)
