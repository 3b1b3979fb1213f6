"""A worker with a real engine, and no Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from vllm_prism import DEMO_MODEL, demo
from vllm_prism.batch.worker import Worker
from vllm_prism.inputs.rows import RowReader


@pytest.mark.slow
def test_a_quick_batch_does_not_wait_for_the_slow_one_before_it(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    worker = Worker(DEMO_MODEL, {"seed": 0}, {"kv_cache_memory_bytes": 1 << 26}, RowReader())
    engine, question = worker._llm.llm_engine, demo.problems(1, 0)[0]["question"]
    step, has_begun, may_end = engine.step, threading.Event(), threading.Event()
    held = []

    def step_that_holds_the_first_row_back():
        has_begun.set()
        outputs = step() if engine.has_unfinished_requests() else []
        held.extend(output for output in outputs if len(output.outputs) == 2)
        passed = [output for output in outputs if output not in held]
        return passed + held if may_end.is_set() else passed

    monkeypatch.setattr(engine, "step", step_that_holds_the_first_row_back)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(worker, pa.table({"body": [{"prompt": question, "n": 2}]}))
        assert has_begun.wait(60)
        try:
            quick = pool.submit(worker, pa.table({"prompt": [question, ""]})).result(60)
        finally:
            may_end.set()
    assert quick["error"].to_pylist() == [None, "the prompt is empty"]
    assert slow.result()["sample_index"].to_pylist() == [0, 1]


@pytest.mark.slow
def test_settings_that_fit_no_row_stop_a_worker_as_it_starts(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with pytest.raises(ValueError, match="the largest max_tokens that fits"):
        Worker(DEMO_MODEL, {"max_tokens": 5000}, {"kv_cache_memory_bytes": 1 << 26})
