"""A bounded soak of a running server: mixed requests, a tenth disconnecting and a tenth invalid.

    vllm serve $(vllm-prism demo --model-path) --sampler prism --host 127.0.0.1 --dtype float32 \\
        --num-gpu-blocks-override 40 &
    python benchmarks/soak.py --pid $!      # once the server is up

It fails on a 5xx, a hang, a seeded reply that differs from its solo reply, a pool that never queued, a
page that is still held at the end, or memory that grew.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from vllm_prism.demo import problems

MAX_GROWTH_MIB = 64
# Each seeded request is sent about this often, among different neighbours.
REPEATS = 4

SEARCHES: list[dict[str, Any]] = [
    {},
    {"prism_sampler": "plain"},
    {"prism_initial_width": 4, "prism_final_width": 4},
    {"prism_initial_width": 8, "prism_final_width": 2, "prism_trace": True},
    {"prism_initial_width": 8, "prism_cache": "shared"},
    {"prism_initial_width": 4, "prism_cache": "exact", "prism_verifier": "confidence"},
]
OPTIONS: list[dict[str, Any]] = [
    {},
    {},
    {"n": 2},
    {"stop": ["Check"]},
    {"max_tokens": 9},
    {"top_p": 0.9},
    {"priority": 1},
]
MISTAKES: list[dict[str, Any]] = [
    {"presence_penalty": 1},
    {"max_tokens": 10**6},
    {"prism_final_width": 2},
    {"structured_outputs": {"regex": "("}},
    {"vllm_xargs": {"prism_final_widht": 2}},
    {"vllm_xargs": {"prism_initial_width": 10**9}},
]


class Call(NamedTuple):
    kind: str
    route: str
    body: dict[str, Any]
    solo_texts: dict[int, str] | None = None
    patience: float | None = None


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    memory_mib: list[float] = field(default_factory=list)
    longest_queue: float = 0
    seconds: float = 0


def soak(url: str, pid: int, num_requests: int, num_clients: int, time_limit: float) -> Outcome:
    """Raises TimeoutError if the solo replies and the load together take over `time_limit` seconds."""

    async def bounded() -> Outcome:
        # A new connection each time, so that none is reused just as the server closes it.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with (
            asyncio.timeout(time_limit),
            httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as http,
        ):
            return await _load(http, psutil.Process(pid), await _plan(http, num_requests), num_clients)

    return asyncio.run(bounded())


async def _plan(http: httpx.AsyncClient, num_requests: int) -> list[Call]:
    rng = random.Random(0)
    solos = []
    for seed, problem in enumerate(problems(max(1, num_requests * 7 // 10 // REPEATS), seed=0)):
        body: dict[str, Any] = {"seed": seed, "vllm_xargs": rng.choice(SEARCHES), **rng.choice(OPTIONS)}
        route, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": problem["question"]}]
        if rng.random() < 0.3:
            tokenized = await http.post("/tokenize", json={"messages": body.pop("messages")})
            route, body["prompt"] = "/v1/completions", tokenized.json()["tokens"]
        response = (await http.post(route, json=body)).raise_for_status()
        solos.append(Call("seeded", route, body, _texts(response, streamed=False)))

    calls = []
    for index in range(num_requests):
        call = rng.choice(solos)
        body = call.body | {"stream": rng.random() < 0.5}
        if index % 10 == 0:
            call = Call("invalid", call.route, body | rng.choice(MISTAKES))
        elif index % 10 == 1:
            # From before it is parsed to the middle of its search, which is made long.
            body |= {"max_tokens": 96, "ignore_eos": True, "stop": []}
            call = Call("disconnected", call.route, body, patience=10 ** rng.uniform(-2.5, 0))
        elif index % 10 == 2:
            call = Call("unseeded", call.route, body | {"seed": None})
        else:
            call = call._replace(body=body)
        calls.append(call)
    rng.shuffle(calls)
    return calls


async def _load(http: httpx.AsyncClient, server: psutil.Process, calls: list[Call], clients: int) -> Outcome:
    outcome, pending, start = Outcome(), iter(calls), time.monotonic()
    processes = [server, *server.children(recursive=True)]

    async def client() -> None:
        for call in pending:
            await _send(http, call, outcome)

    tasks = [asyncio.create_task(client()) for _ in range(clients)]
    while True:
        is_done = all(task.done() for task in tasks)
        running, waiting, pages_in_use = await _gauges(http)
        outcome.longest_queue = max(outcome.longest_queue, waiting)
        # The first quarter warms the allocators up.
        if outcome.counts.total() >= len(calls) // 4:
            outcome.memory_mib.append(sum(map(_resident_bytes, processes)) / 2**20)
        if is_done and running == waiting == 0:
            break
        await asyncio.sleep(0.25)
    await asyncio.gather(*tasks)
    outcome.seconds = time.monotonic() - start

    if pages_in_use:
        outcome.faults.append(f"{pages_in_use:.1%} of the pages are still held")
    if not outcome.longest_queue:
        outcome.faults.append("nothing queued; lower --num-gpu-blocks-override")
    if (growth := outcome.memory_mib[-1] - outcome.memory_mib[0]) > MAX_GROWTH_MIB:
        outcome.faults.append(f"memory grew by {growth:.0f} MiB")
    return outcome


async def _send(http: httpx.AsyncClient, call: Call, outcome: Outcome) -> None:
    start = time.monotonic()
    try:
        response = await asyncio.wait_for(http.post(call.route, json=call.body), call.patience)
    except TimeoutError:
        outcome.counts["disconnected"] += 1
        return
    outcome.counts["seeded" if call.solo_texts else "invalid" if call.kind == "invalid" else "unseeded"] += 1
    if response.status_code != (400 if call.kind == "invalid" else 200) or 'data: {"error"' in response.text:
        outcome.faults.append(f"{response.status_code} {response.text[:200]} for {call.body}")
    elif call.kind != "invalid":
        outcome.latencies.append(time.monotonic() - start)
        texts = _texts(response, call.body["stream"])
        if len(texts) != call.body.get("n", 1) or texts != (call.solo_texts or texts):
            outcome.faults.append(f"{texts} for {call.body}, but {call.solo_texts} alone")


def _texts(response: httpx.Response, streamed: bool) -> dict[int, str]:
    """The text of each choice that came with its report."""
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    replies = map(json.loads, events if streamed else [response.text])
    choices = [choice for reply in replies for choice in reply["choices"]]
    texts = {choice["index"]: "" for choice in choices if "prism" in choice}
    for choice in choices:
        if choice["index"] in texts:
            message = choice.get("message") or choice.get("delta") or {}
            texts[choice["index"]] += choice.get("text") or message.get("content") or ""
    return texts


async def _gauges(http: httpx.AsyncClient) -> list[float]:
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return [totals[f"vllm:{name}"] for name in names]


def _resident_bytes(process: psutil.Process) -> int:
    # The vote's helper process is replaced when it misses a deadline.
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.memory_info().rss
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pid", type=int, required=True, help="the server's process, to watch its memory")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--time-limit", type=float, default=1200, metavar="SECONDS")
    args = parser.parse_args()
    if args.requests < 10 or args.clients < 1:
        parser.error("--requests must be at least 10 and --clients at least 1")

    outcome = soak(f"http://127.0.0.1:{args.port}", args.pid, args.requests, args.clients, args.time_limit)
    percentiles, memory = statistics.quantiles(outcome.latencies, n=100), outcome.memory_mib
    print(f"{outcome.counts.total()} requests in {outcome.seconds:.0f} s: {dict(outcome.counts)}")
    print(f"latency: median {percentiles[49]:.2f} s, 99th percentile {percentiles[98]:.2f} s")
    print(f"longest queue: {outcome.longest_queue:.0f}")
    print(
        f"memory: {memory[0]:.0f} MiB after a quarter, {memory[-1]:.0f} at the end, {max(memory):.0f} at most"
    )
    print(f"{len(outcome.faults)} faults", *outcome.faults[:20], sep="\n")
    raise SystemExit(bool(outcome.faults))


if __name__ == "__main__":
    main()
