"""From a Ray `Dataset` of prompts to one with their results."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm_prism.batch.cluster import Placement, place
from vllm_prism.inputs.rows import RowReader

if TYPE_CHECKING:
    from ray.data import Dataset
    from vllm import SamplingParams

DEFAULT_BATCH_SIZE = 64
# Ray's default is no limit, so a batch that kills every worker would be tried for ever.
MAX_BATCH_RETRIES = 3
BATCHES_AT_ONCE = 2


def generate(
    dataset: "Dataset",
    model: str,
    params: "SamplingParams | None" = None,
    *,
    column: str | None = None,
    raw: bool = False,
    ignore_columns: Sequence[str] = (),
    workers: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    **engine_arguments: Any,
) -> "Dataset":
    """Add `generated_text`, `prism` (the report, as JSON text) and `error` to each row.

    Like any Ray Data stage, it runs when the result is consumed, and may reorder rows.

    Args:
        params: For every row, under its own fields. Defaults to `PrismParams()`. With `n` above 1, each
            sample is a row of the result, with a `sample_index`.
        column: Holds text or a list of messages. Defaults to `prompt` or `messages`.
        raw: Send text as it is, without the chat template.
        ignore_columns: Those that are only data, though they are named like settings.
        workers: How many engines. Defaults to as many as the GPUs allow, or one on CPUs.
        batch_size: The most rows in a batch. An engine works on two at once.
        engine_arguments: For `vllm.LLM`.
    """
    from ray.data import ActorPoolStrategy

    from vllm_prism.batch.columns import check_no_clash
    from vllm_prism.batch.worker import Worker

    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if isinstance(ignore_columns, str):
        raise TypeError("ignore_columns must be a list of names")
    reader, columns = RowReader(column, raw, ignored=tuple(ignore_columns)), dataset.columns() or []
    # An OpenAI request has an `n` of its own.
    has_samples = (params is not None and params.n != 1) or (
        not column and reader.matches(columns) == ["body"]
    )
    if columns:
        reader.check(columns)
        check_no_clash(columns, has_samples)
    placement = place_on_cluster(workers, engine_arguments, spare_cpus=1)
    # A block goes to one worker, however large it is.
    blocks = dataset.repartition(target_num_rows_per_block=batch_size)
    with warnings.catch_warnings():
        # `max_task_retries` has no named parameter to move to.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return blocks.map_batches(
            Worker,
            fn_constructor_args=(model, params or {}, engine_arguments, reader, has_samples),
            batch_size=batch_size,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(
                size=placement.workers,
                max_concurrent_calls_per_actor=BATCHES_AT_ONCE,
                enable_true_multi_threading=True,
            ),
            num_cpus=placement.num_cpus,
            num_gpus=placement.num_gpus,
            max_task_retries=MAX_BATCH_RETRIES,
        )


def place_on_cluster(workers: int | None, engine_arguments: Mapping[str, Any], spare_cpus: int) -> Placement:
    import ray

    ranks = engine_arguments.get("tensor_parallel_size", 1)
    if not isinstance(ranks, int) or ranks < 1:
        raise ValueError(f"tensor_parallel_size must be a whole number, at least 1, got {ranks!r}")
    placement = place(
        [node["Resources"] for node in ray.nodes() if node["Alive"]], workers, ranks, spare_cpus
    )
    if not placement.num_gpus:
        # The engines say so too, but their logs stay on the workers.
        warnings.warn("No usable GPU was found on Ray's nodes, so the model runs on CPUs.", stacklevel=1)
    return placement
