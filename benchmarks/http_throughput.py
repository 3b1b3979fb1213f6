"""The demo problems through `vllm serve` with 32 clients, against `LLM.chat`."""

import asyncio
import os
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.serving.servers import CHAT, serve, user
from vllm_prism import DEMO_MODEL
from vllm_prism.demo import problems
from vllm_prism.launch import start_engine

NUM_CLIENTS = 32
WARM_UP, TIMED = (
    [problem["question"] for problem in problems(count, seed)] for count, seed in ((64, 3), (200, 4))
)


async def post_all(url: str, questions: list[str]) -> float:
    waiting = enumerate(questions)

    async def client(session: aiohttp.ClientSession) -> None:
        for seed, question in waiting:
            async with session.post(url + CHAT, json={"messages": user(question), "seed": seed}) as response:
                assert (await response.json())["choices"][0]["prism"]["verifier_calls"]

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(NUM_CLIENTS)))
        return time.perf_counter() - start


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(DEMO_MODEL, Path(folder), "--sampler", "prism") as server,
    ):
        _, served = (asyncio.run(post_all(server.url, questions)) for questions in (WARM_UP, TIMED))

    llm = start_engine(DEMO_MODEL, dtype="float32")
    from vllm_prism import PrismParams

    for questions in (WARM_UP, TIMED):
        start = time.perf_counter()
        llm.chat(
            list(map(user, questions)),
            [PrismParams(seed=seed) for seed in range(len(questions))],
            use_tqdm=False,
        )
        offline = time.perf_counter() - start
    print(f"offline {offline:.1f} s, HTTP {served:.1f} s: {offline / served:.0%} of the throughput")


if __name__ == "__main__":
    main()
