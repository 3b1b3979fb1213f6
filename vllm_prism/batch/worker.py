"""The Ray actor that holds one engine."""

import json
import os
import secrets
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import vllm_prism
from vllm_prism.batch.prompts import RESULT_COLUMNS, Prompt, PromptColumn
from vllm_prism.fingerprint import check_loaded

if TYPE_CHECKING:
    from vllm import RequestOutput, SamplingParams

RESULT_SCHEMA = pa.schema((name, pa.string()) for name in RESULT_COLUMNS)


class Worker:
    """Answers batches of rows.

    Args:
        params: May be the arguments of `PrismParams`, which spares the driver from importing vLLM.
        fingerprint: What the driver found of the model's files. This node's must be the same.
    """

    def __init__(
        self,
        model: str,
        params: "SamplingParams | Mapping[str, Any]",
        column: PromptColumn,
        engine_arguments: Mapping[str, Any],
        fingerprint: Mapping[str, Any] | None = None,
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
        self._column = column
        # Settings that no prompt could meet stop the run here, rather than fail every row.
        self._llm.llm_engine.abort_request(self._enqueue("?"), internal=True)

    def __call__(self, batch: pa.Table) -> pa.Table:
        results: list[dict[str, str]] = [{} for _ in range(len(batch))]
        accepted = []
        for result, row in zip(results, self._rows(batch), strict=True):
            # One at a time, since vLLM drops a whole list for one prompt that it refuses.
            try:
                self._enqueue(self._column.read(row))
                accepted.append(result)
            except Exception as error:  # A chat template can raise anything.
                result["error"] = str(error) or repr(error)
        for result, output in zip(accepted, self._finish(), strict=True):
            result.update(_result(output))
        added = pa.Table.from_pylist(results, RESULT_SCHEMA)
        return pa.table(batch.columns + added.columns, schema=pa.schema([*batch.schema, *RESULT_SCHEMA]))

    def _rows(self, batch: pa.Table) -> list[dict[str, Any]]:
        return batch.select(self._column.matches(batch.column_names)).to_pylist()

    def _enqueue(self, prompt: Prompt) -> list[str]:
        if self._column.raw and isinstance(prompt, str):
            return self._llm.enqueue([prompt], self._params, use_tqdm=False)
        messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._llm.enqueue_chat([messages], self._params, use_tqdm=False)

    def _finish(self) -> "list[RequestOutput]":
        from vllm import RequestOutput

        try:
            return self._llm.wait_for_completion(RequestOutput, use_tqdm=False)
        except Exception:
            # An engine that lost a rank or its device never recovers, and Ray replaces only a dead actor.
            traceback.print_exc()
            os._exit(1)


def _result(output: "RequestOutput") -> dict[str, str]:
    choice = output.outputs[0]
    if choice.finish_reason == "error":
        return {"error": f"the search failed: {choice.stop_reason}"}
    return {"generated_text": choice.text, "prism": json.dumps(vllm_prism.report(output).to_dict())}
