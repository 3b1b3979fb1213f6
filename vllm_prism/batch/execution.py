"""Runs a job's unfinished rows through Ray."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import ray
from ray.data import DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata
from ray.exceptions import RayActorError, RayError

from vllm_prism.batch.cluster import local_ray
from vllm_prism.batch.dataset import map_workers, place_on_cluster
from vllm_prism.batch.job import Job

_STDERR = 2


class _StagedBatches(Datasource):
    """One block for each file, read on the driver's node so that no other needs its file system."""

    def __init__(self, files: list[Path]) -> None:
        super().__init__()
        self._files = files

    @property
    def supports_distributed_reads(self) -> bool:
        return False

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(functools.partial(_read, file), unknown) for file in self._files]


def _read(file: Path) -> list[pa.Table]:
    return [pq.ParquetFile(file).read()]


@contextmanager
def connected(address: str | None, verbose: bool) -> Iterator[None]:
    """Join the cluster at `address`, or start a local one."""
    context = DataContext.get_current()
    context.enable_progress_bars = False
    # Ray gives up after half an hour without output, which one batch of a large model can take.
    context.execution_no_progress_timeout_s = -1
    with ExitStack() as stack:
        if not verbose:
            logging.disable(logging.ERROR)
            stack.callback(logging.disable, logging.NOTSET)
            os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        # Ray's C++ core announces that log level, on the file descriptor.
        with nullcontext() if verbose else _muted_stderr():
            if address in (None, "local"):
                stack.enter_context(local_ray(log_to_driver=verbose))
            else:
                stack.enter_context(ray.init(address, log_to_driver=verbose))
        yield


@contextmanager
def _muted_stderr() -> Iterator[None]:
    with Path(os.devnull).open("w") as nowhere, os.fdopen(os.dup(_STDERR), "w") as original:
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)


def compute(job: Job, workers: int | None, batch_size: int) -> Iterator[int]:
    """Save the result of every unfinished row, yielding the size of each batch once it is safe on disk."""
    recipe = job.recipe
    placement = place_on_cluster(workers, recipe.engine_arguments, spare_cpus=0)
    num_unfinished = job.num_rows - job.num_finished()
    files = job.stage(min(batch_size, math.ceil(num_unfinished / placement.workers)))
    staged = ray.data.read_datasource(
        _StagedBatches(files), override_num_blocks=len(files), num_cpus=0, concurrency=1
    )
    results = map_workers(
        staged,
        placement,
        None,
        model=recipe.model,
        params=recipe.settings,
        engine_arguments=recipe.engine_arguments,
        fingerprint=job.engine_fingerprint,
    )
    try:
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield job.checkpoint.save(batch)
    except RayError as error:
        raise ChildProcessError(f"{_explain(error)} (--verbose shows the workers' logs)") from error


def _explain(error: RayError) -> str:
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return f"an engine could not start: {_last_exception(str(error))}"
    return f"a batch failed for good: {_last_exception(str(error))}. Finished rows are kept for the next run"


def _last_exception(message: str) -> str:
    """Ray passes a worker's exception on only as text, after its indented traceback."""
    lines = message.strip().splitlines()
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    tail = itertools.dropwhile(lambda line: line.startswith(" "), lines[frames[-1] if frames else 0 :])
    return " ".join(line.strip() for line in tail)
