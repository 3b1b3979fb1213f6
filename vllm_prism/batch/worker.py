"""The Ray actor that holds one engine."""

import json
import os
import secrets
import traceback
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import vllm_prism
from vllm_prism.batch.columns import Samples, added_schema, joined
from vllm_prism.fingerprint import check_loaded
from vllm_prism.inputs.conversations import BadRow
from vllm_prism.inputs.request import RowRequest
from vllm_prism.inputs.rows import RowReader

if TYPE_CHECKING:
    from vllm import RequestOutput, SamplingParams


@dataclass
class _Batch:
    rows: list[dict[str, Any]]
    results: dict[int, Samples] = field(default_factory=dict)
    done: Future[None] = field(default_factory=Future)

    def add(self, index: int, samples: Samples) -> None:
        self.results[index] = samples
        if len(self.results) == len(self.rows):
            self.done.set_result(None)


class Worker:
    """Answers batches of rows. Calls may overlap, so that one batch fills the engine as another drains.

    Args:
        params: May be the arguments of `PrismParams`, which spares the driver from importing vLLM.
        reader: None if the driver has read the rows, and sends each one's `request` or `problem`.
        fingerprint: What the driver found of the model's files. This node's must be the same.
    """

    def __init__(
        self,
        model: str,
        params: "SamplingParams | Mapping[str, Any]",
        engine_arguments: Mapping[str, Any],
        reader: RowReader | None = None,
        has_samples: bool = True,
        fingerprint: Mapping[str, Any] | None = None,
    ) -> None:
        self._reader, self._added = reader, added_schema(has_samples)
        self._arrivals: deque[_Batch] = deque()
        self._in_engine: dict[str, tuple[_Batch, int]] = {}
        # An engine is not safe for threads, and torch keeps its device and thread pool for each.
        self._engine_thread = ThreadPoolExecutor(1, "prism-engine")
        self._engine_thread.submit(self._start, model, params, engine_arguments, fingerprint).result()

    def __call__(self, rows: pa.Table) -> pa.Table:
        names = rows.column_names
        if self._reader:
            names = [*self._reader.matches(names), *self._reader.field_columns(names)]
        batch = _Batch(rows.select(names).to_pylist())
        if batch.rows:
            self._arrivals.append(batch)
            self._engine_thread.submit(self._run_until_idle)
            batch.done.result()
        return joined(rows, [batch.results[index] for index in range(len(rows))], self._added)

    def _start(
        self,
        model: str,
        params: "SamplingParams | Mapping[str, Any]",
        engine_arguments: Mapping[str, Any],
        fingerprint: Mapping[str, Any] | None,
    ) -> None:
        # An engine in a child process would outlive a killed actor, and keep its GPU.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # All ranks are on this node. Unset, vLLM finds its address through a public DNS server's.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        from vllm import LLM

        # Unseeded rows draw seeds from the engine's, so workers that shared one would repeat each other.
        defaults: dict[str, Any] = {"seed": secrets.randbits(31), "use_tqdm_on_load": False}
        if engine_arguments.get("tensor_parallel_size", 1) > 1:
            defaults["distributed_executor_backend"] = "mp"
        self._llm = LLM(model, **{**defaults, **engine_arguments})
        if fingerprint is not None:
            check_loaded(fingerprint, model, engine_arguments)
        if isinstance(params, Mapping):
            params = vllm_prism.PrismParams(**{"sampler": engine_arguments.get("sampler", "prism"), **params})
        self._params = params
        # Settings that no prompt could meet stop the run here, rather than fail every row.
        self._llm.llm_engine.abort_request([RowRequest("?").enqueue(self._llm, params)])

    def _run_until_idle(self) -> None:
        try:
            while self._arrivals or self._in_engine:
                while self._arrivals:
                    self._enqueue(self._arrivals.popleft())
                outputs: list[Any] = self._llm.llm_engine.step() if self._in_engine else []
                for output in (output for output in outputs if output.finished):
                    batch, index = self._in_engine.pop(output.request_id)
                    batch.add(index, _samples(output))
        except BaseException:
            # An engine that lost a rank or its device never recovers, and Ray replaces only a dead actor.
            traceback.print_exc()
            os._exit(1)

    def _enqueue(self, batch: _Batch) -> None:
        for index, row in enumerate(batch.rows):
            # One at a time, since vLLM drops a whole list for one prompt that it refuses.
            try:
                request = self._reader.read(row) if self._reader else _staged_request(row)
                self._in_engine[request.enqueue(self._llm, self._params)] = batch, index
            except Exception as error:  # A chat template can raise anything.
                batch.add(index, [{"error": str(error) or repr(error)}])


def _staged_request(row: Mapping[str, Any]) -> RowRequest:
    if row["problem"]:
        raise BadRow(row["problem"])
    return RowRequest(**json.loads(row["request"]))


def _samples(output: "RequestOutput") -> Samples:
    return [
        {"error": f"the search failed: {choice.stop_reason}"}
        if choice.finish_reason == "error"
        else {
            "generated_text": choice.text,
            "prism": json.dumps(vllm_prism.report(output, choice.index).to_dict()),
        }
        for choice in output.outputs
    ]
