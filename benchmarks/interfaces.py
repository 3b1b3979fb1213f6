"""Each feature through `LLM.chat`, `vllm serve` and one Ray worker, for one request and for many."""

import argparse
import asyncio
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from benchmarks.batch import worker_seconds
from tests.serving.servers import CHAT, serve, user
from vllm_prism import DEMO_MODEL
from vllm_prism.batch.execution import connected
from vllm_prism.batch.job import Recipe
from vllm_prism.demo import problems
from vllm_prism.inputs.rows import RowReader
from vllm_prism.launch import start_engine

type Body = dict[str, Any]
# By feature, the seconds for one request and for all.
type Times = dict[str, tuple[float, float]]

NUM_CLIENTS, NUM_ALONE = 64, 9
ENGINE = {"prism_verifier_fn": "benchmarks.interfaces_verifier:by_length", "prism_verifier": "self"}
SHOTS = [
    turn
    for own in problems(8, seed=5)
    for turn in (*user(own["question"]), {"role": "assistant", "content": f"\\boxed{{{own['answer']}}}"})
]
_NUMBER = {"type": "json_schema", "json_schema": {"name": "gap", "schema": {"type": "integer"}}}
FEATURES: dict[str, Body] = {
    "default": {},
    "plain sampler": {"vllm_xargs": {"prism_sampler": "plain"}},
    "n=4": {"n": 4},
    "8 shots": {"messages": SHOTS},
    "details and trace": {"vllm_xargs": {"prism_details": True, "prism_trace": True}},
    "answer_pattern": {"vllm_xargs": {"prism_answer_pattern": r"boxed\{(\d+)"}},
    "template": {"vllm_xargs": {"prism_template": "<|mask:24|>\\boxed{<|mask|>}"}},
    "JSON schema": {"response_format": _NUMBER, "max_tokens": 8},
    "logit_bias": {"logit_bias": {"20": 2}, "min_tokens": 8},
    "verifier_fn, 100 kB of data": {
        "vllm_xargs": {"prism_verifier": "external", "prism_verifier_data": "x" * 100_000}
    },
}


def bodies_of(feature: str, count: int) -> list[Body]:
    fields = FEATURES[feature]
    return [
        fields | {"messages": [*fields.get("messages", ()), *user(own["question"])], "seed": seed}
        for seed, own in enumerate(problems(count, seed=4))
    ]


def timed(work: dict[str, list[Body]], answer: Callable[[list[Body]], object]) -> Times:
    def seconds(bodies: list[Body]) -> float:
        start = time.perf_counter()
        answer(bodies)
        return time.perf_counter() - start

    return {
        feature: (median(seconds([body]) for body in bodies[:NUM_ALONE]), seconds(bodies))
        for feature, bodies in work.items()
    }


def in_python(work: dict[str, list[Body]]) -> Times:
    llm = start_engine(DEMO_MODEL, **ENGINE)
    from vllm_prism import PrismParams

    def answer(bodies: list[Body]) -> None:
        requests = [RowReader().read({"body": body}) for body in bodies]
        params = [request.params_over(PrismParams()) for request in requests]
        outputs = llm.chat([request.prompt for request in requests], params, use_tqdm=False)
        assert all(output.outputs[0].finish_reason != "error" for output in outputs)

    return timed(work, answer)


def over_http(work: dict[str, list[Body]], folder: Path) -> Times:
    async def post_all(url: str, bodies: list[Body]) -> None:
        waiting = iter(bodies)

        async def client(session: aiohttp.ClientSession) -> None:
            for body in waiting:
                async with session.post(url + CHAT, json=body) as response:
                    assert (await response.json())["choices"][0]["prism"]

        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(NUM_CLIENTS)))

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
    with serve(DEMO_MODEL, folder, "--sampler", "prism", *flags) as server:
        return timed(work, lambda bodies: asyncio.run(post_all(server.url, bodies)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=FEATURES, help=f"any of {', '.join(FEATURES)}")
    parser.add_argument("--requests", type=int, default=128)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    work = {feature: bodies_of(feature, args.requests) for feature in args.features}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        python = pool.submit(in_python, work).result()
    with tempfile.TemporaryDirectory() as folder:
        http = over_http(work, Path(folder))
        with connected(None, verbose=False):
            for feature, bodies in work.items():
                (one, many), (one_served, many_served) = python[feature], http[feature]
                rows = [{"body": body} for body in bodies]
                on_ray = worker_seconds(rows, Path(folder), Recipe(DEMO_MODEL, {}, ENGINE))
                print(
                    f"{feature}: one in {1e3 * one:.0f} ms, {1e3 * one_served:.0f} over HTTP; "
                    f"{len(bodies) / many:.1f} a second, "
                    f"HTTP {many / many_served:.0%}, batch {many / on_ray:.0%}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
