"""Disconnects, faults, priority, keep-alive and metrics."""

import contextlib
import json
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.servers import (
    BATCH,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PLAIN,
    POISONED_TOKEN,
    ROOT,
    TIMEOUT,
    body_for,
    user,
)
from vllm_prism import PrismParams

# Takes pages, and thousands of forwards.
LONG = {
    "max_tokens": 480,
    "ignore_eos": True,
    "vllm_xargs": {"prism_initial_width": 4, "prism_commit_threshold": 1, "prism_verifier": "confidence"},
}


@contextlib.contextmanager
def paused(server):
    assert server.http.post("/pause", params={"mode": "keep", "clear_cache": False}).status_code == 200
    try:
        yield
    finally:
        assert server.http.post("/resume").status_code == 200


def test_fifty_disconnects_stop_every_search_and_free_every_page(server):
    before = server.wait_until_idle()
    kinds = [
        (CHAT, {}),
        (CHAT, {"stream": True, "n": 2}),
        (COMPLETIONS, {"prompt": ["1 2", "3 4"]}),
        (COMPLETIONS, {"prompt": ["1 2", "3 4"], "stream": True}),
        (BATCH, {"messages": [user(), user()]}),
    ]
    connections = [server.send_only(route, **LONG, **fields) for route, fields in kinds * 10]
    busy = server.wait_for(lambda now: now["num_requests_running"] + now["num_requests_waiting"] >= 90)
    usages = [server.metrics()["kv_cache_usage_perc"] for _ in range(20)]
    for connection in connections:
        connection.close()
    after = server.wait_until_idle()

    assert busy["kv_cache_usage_perc"] > 0 and all(usages)
    assert after["kv_cache_usage_perc"] == before["kv_cache_usage_perc"] == 0
    assert after["prism_searches_total"] == before["prism_searches_total"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_from_messages_stops_its_search(server, stream):
    before = server.wait_until_idle()
    # This route has no `ignore_eos`, but a block that is 900 long takes many steps however it ends.
    xargs = {"prism_block_length": 900, "prism_commit_threshold": 1, "prism_initial_width": 64}
    with server.send_only(MESSAGES, max_tokens=900, stream=stream, vllm_xargs=xargs):
        server.wait_for(lambda now: now["num_requests_running"] == 1)
    assert server.wait_until_idle()["prism_searches_total"] == before["prism_searches_total"]


def test_an_abort_after_any_step_frees_every_page(demo_llm):
    engine = demo_llm.llm_engine
    pool = engine.engine_core.engine_core.scheduler.pool
    free = pool.get_num_free_blocks()
    params = PrismParams(initial_width=6, final_width=2, seed=0, max_tokens=20, ignore_eos=True)
    (prompt,) = demo_llm.chat(user(), params=params, use_tqdm=False)

    fewest_free, finished, num_steps = free, False, 0
    while not finished:
        engine.add_request("aborted", {"prompt_token_ids": prompt.prompt_token_ids}, params)
        finished = any(output.finished for _ in range(num_steps) for output in engine.step())
        fewest_free = min(fewest_free, pool.get_num_free_blocks())
        engine.abort_request(["aborted"])
        assert pool.get_num_free_blocks() == free
        num_steps += 1
    assert fewest_free < free


def test_a_short_request_is_not_stuck_behind_a_queue_of_wide_searches(server):
    before = server.wait_until_idle()
    with contextlib.ExitStack() as connections:
        for _ in range(6):
            connections.enter_context(server.send_only(CHAT, **LONG))
        server.wait_for(lambda now: now["num_requests_waiting"] > 0)
        server.ask(CHAT, max_tokens=8, vllm_xargs=PLAIN)
        assert server.metrics()["prism_searches_total"] == before["prism_searches_total"] + 1


def test_a_lower_priority_number_starts_first(dream_server):
    before = dream_server.wait_until_idle()
    with contextlib.ExitStack() as stack:
        with paused(dream_server):
            for fields in (LONG | {"n": 16}, {"max_tokens": 1, "priority": -1}):
                body = body_for(CHAT, stream=True, **fields)
                lines = stack.enter_context(dream_server.http.stream("POST", CHAT, json=body)).iter_lines()
                stack.callback(lines.close)
                # By its first keep-alive, the request has reached the engine.
                next(lines)
        assert "data: [DONE]" in list(lines)
        assert dream_server.metrics()["prism_searches_total"] < before["prism_searches_total"] + 16


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, MESSAGES])
def test_a_silent_stream_is_kept_alive(dream_server, route):
    body = body_for(route, stream=True, max_tokens=4)
    with contextlib.ExitStack() as stack:
        with paused(dream_server):
            lines = stack.enter_context(dream_server.http.stream("POST", route, json=body)).iter_lines()
            assert next(lines) == ": keep-alive"
        assert [line for line in lines if line.startswith("data: ")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_in_the_engine_fails_that_request_alone(dream_server, stream):
    def complete(prompt, **fields):
        body = body_for(COMPLETIONS, prompt=prompt, max_tokens=8, ignore_eos=True, seed=0, n=2, **fields)
        return dream_server.post(COMPLETIONS, body)

    alone = complete([5, 6]).json()["choices"]
    with ThreadPoolExecutor() as threads:
        failing = threads.submit(complete, [5, POISONED_TOKEN], stream=stream)
        beside = complete([5, 6]).json()["choices"]
        failed = failing.result(TIMEOUT)
    after = complete([5, 6]).json()["choices"]

    error = json.loads(failed.text.removeprefix("data: ").partition("\n")[0])["error"]
    assert (failed.status_code, error["code"]) == (200 if stream else 500, 500)
    assert "NaN" in error["message"]
    assert [c["text"] for c in beside] == [c["text"] for c in after] == [c["text"] for c in alone]
    assert dream_server.wait_until_idle()["kv_cache_usage_perc"] == 0


def test_metrics_agree_with_the_replies(server):
    before = server.wait_until_idle()
    replies = [
        server.ask(CHAT),
        server.ask(CHAT, stop=" "),
        server.ask(CHAT, max_tokens=5, vllm_xargs=PLAIN),
        server.ask(COMPLETIONS, prompt=["1 2", "3 4 5"], max_tokens=9),
    ]
    server.refusal(CHAT, presence_penalty=1)
    after = server.wait_until_idle()

    reports = [choice["prism"] for reply in replies for choice in reply["choices"]]
    votes = [report["agreement"] for report in reports if len(report["candidates"]) > 1]
    expected = {
        "prompt_tokens_total": sum(reply["usage"]["prompt_tokens"] for reply in replies),
        "generation_tokens_total": sum(reply["usage"]["completion_tokens"] for reply in replies),
        "request_params_max_tokens_sum": sum(report["settings"]["max_tokens"] for report in reports),
        "request_success_total": 5,
        "time_to_first_token_seconds_count": 5,
        "prism_searches_total": 5,
        "prism_forks_total": sum(report["forks"] for report in reports),
        "prism_prunes_total": sum(report["pruned"] for report in reports),
        "prism_verifier_calls_total": sum(report["verifier_calls"] for report in reports),
        "prism_denoising_steps_total": sum(report["nfe"] for report in reports),
        "prism_computed_tokens_total": sum(report["computed_tokens"] for report in reports),
        "prism_vote_agreement_count": 4,
        "prism_vote_agreement_sum": sum(votes),
    }
    growth = {name: after[name] - before[name] for name in after.keys() & before.keys()}
    assert all(expected.values())
    assert {name: growth[name] for name in expected} == pytest.approx(expected)
    parts = growth["request_queue_time_seconds_sum"] + growth["request_inference_time_seconds_sum"]
    assert 0 < parts <= growth["e2e_request_latency_seconds_sum"]


def test_a_short_soak(server):
    server.wait_until_idle()
    soak = runpy.run_path(str(ROOT / "benchmarks/soak.py"))["soak"]

    outcome = soak(server.url, server.process.pid, num_requests=160, num_clients=32, time_limit=TIMEOUT)

    assert outcome.faults == []
    assert outcome.counts.keys() == {"seeded", "unseeded", "invalid", "disconnected"}
    assert outcome.counts.total() == 160
