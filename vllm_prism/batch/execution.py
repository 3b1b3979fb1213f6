"""Runs a job's unfinished rows on Ray's actors.

Not through Ray Data: its executor and helpers take a tenth of a core, which an engine on a CPU has a use for.
"""

import itertools
import logging
import math
import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import ray
from ray.exceptions import RayActorError, RayError

from vllm_prism.batch.cluster import local_ray
from vllm_prism.batch.dataset import BATCHES_AT_ONCE, MAX_BATCH_RETRIES, place_on_cluster
from vllm_prism.batch.job import Job
from vllm_prism.batch.worker import Worker

_STDERR = 2
# With no limit, an engine that is killed as it loads, as for want of memory, would be started for ever.
_MAX_RESTARTS = 8
# One more waits at the actor, so that it starts without a trip to the driver.
_BATCHES_SENT = BATCHES_AT_ONCE + 1


@contextmanager
def connected(address: str | None, verbose: bool) -> Iterator[None]:
    """Join the cluster at `address`, or start a local one."""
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
    files = deque(job.stage(min(batch_size, math.ceil(num_unfinished / placement.workers))))
    actor = ray.remote(Worker).options(
        num_cpus=placement.num_cpus,
        num_gpus=placement.num_gpus,
        max_concurrency=BATCHES_AT_ONCE,
        max_restarts=_MAX_RESTARTS,
        max_task_retries=MAX_BATCH_RETRIES,
    )
    arguments = recipe.model, recipe.settings, recipe.engine_arguments
    engines: list[Any] = [
        actor.remote(*arguments, fingerprint=job.engine_fingerprint) for _ in range(placement.workers)
    ]
    # No worker is sent a batch until its engine has started.
    pending = {worker.__ray_ready__.remote(): worker for worker in engines}
    loads: Counter[Any] = Counter()
    try:
        while files or loads.total():
            (ready,), _ = ray.wait(list(pending))
            worker, results = pending.pop(ready), ray.get(ready)
            if isinstance(results, pa.Table):
                loads[worker] -= 1
                yield job.checkpoint.save(results)
            # Towards the end, the first to be free must not take all that is left.
            while files and loads[worker] < min(
                _BATCHES_SENT, math.ceil((len(files) + loads.total()) / len(engines))
            ):
                pending[worker.__call__.remote(pq.ParquetFile(files.popleft()).read())] = worker
                loads[worker] += 1
    except RayError as error:
        raise ChildProcessError(f"{_explain(error)} (--verbose shows the workers' logs)") from error
    finally:
        for worker in engines:
            ray.kill(worker)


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
