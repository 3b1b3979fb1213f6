"""The engine beside a plain uncached torch loop, on the same work in one run."""

import argparse
import functools
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.checkpoints import MDLM_06B, Shape, write_checkpoint
from benchmarks.measure import (
    STANDARD_PROMPT_LENGTH,
    Measurement,
    engine_here,
    in_new_process,
    matmul_rate,
    measuring,
    random_prompt,
    run_searches,
)
from tests.reference.loop import PlainLoop
from vllm_prism import vote
from vllm_prism.demo.toys import TOYS, Toy
from vllm_prism.engine.cpu.products import has_products


def standard(folder: Path) -> None:
    _beside_plain_loop(Shape(), folder, ("adaptive", "shared", "exact"))


def llada2(folder: Path) -> None:
    _beside_plain_loop(Shape("llada2"), folder, ("exact",))


def sdar(folder: Path) -> None:
    _beside_plain_loop(Shape("sdar"), folder, ("exact",), max_tokens=64)


def mdlm(folder: Path) -> None:
    """At the published 0.6B's size, where the plain loop can afford only a short search."""
    short = {"initial_width": 4, "final_width": 2, "max_tokens": 16, "block_length": 16, "prompt_length": 32}
    _beside_plain_loop(MDLM_06B, folder, ("adaptive", "exact"), **short)


def _beside_plain_loop(
    shape: Shape,
    folder: Path,
    caches: tuple[str, ...],
    prompt_length: int = STANDARD_PROMPT_LENGTH,
    **changes: Any,
) -> None:
    # Without bfloat16 products, the plain loop would be slow for a reason that is not its own.
    dtype = torch.bfloat16 if has_products(torch.bfloat16) else torch.float32
    llm = engine_here(write_checkpoint(shape, folder), dtype=dtype)
    search = functools.partial(run_searches, llm, prompt_length=prompt_length, **changes)
    runs = {cache: search(cache=cache) for cache in caches}
    loop, prompt = PlainLoop(folder, dtype), random_prompt(prompt_length, seed=0)
    start = time.perf_counter()
    plain = loop.search(prompt, loop.decode(prompt), runs["exact"].reports[0].settings, ignore_eos=True)
    seconds = time.perf_counter() - start
    print(
        f"{shape.family}, {dtype}, plain loop: {seconds:.1f} s, {plain.nfe} + {plain.verifier_calls} passes"
    )
    for cache, run in runs.items():
        print(f"  cache={cache}: {seconds / run.seconds:.2f}x; {describe(run, shape)}")
        print(f"    replayed: {describe_host(search(replay=run, cache=cache))}")


def concurrent(folder: Path) -> None:
    llm = engine_here(write_checkpoint(Shape(), folder))
    run = run_searches(llm, count=16)
    print(f"16 standard searches at once: {describe(run, Shape())}")
    print(f"  replayed: {describe_host(run_searches(llm, count=16, replay=run))}")


def pairs(folder: Path) -> None:
    _toy_beside_plain_loop(TOYS["pairs"], 100)


def sums(folder: Path) -> None:
    _toy_beside_plain_loop(TOYS["sums"], 60)


def _toy_beside_plain_loop(toy: Toy, count: int) -> None:
    """The plain loop runs the paper's settings, so `paper` is the same work, and the others the same job."""
    from vllm_prism import PrismParams, report

    llm, asked = engine_here(toy.model), toy.problems(count, seed=4)
    loop = PlainLoop(toy.model, llm.model_config.dtype)

    def solve(asked: list[Any], preset: str) -> Measurement:
        chats = [[{"role": "user", "content": problem["question"]}] for problem in asked]
        with measuring() as run:
            params = [PrismParams(seed=seed, preset=preset) for seed in range(len(asked))]
            run.reports = [report(output) for output in llm.chat(chats, params, use_tqdm=False)]
        return run

    def solve_plainly(question: str, settings: dict[str, Any]) -> str | None:
        plain = loop.search(loop.chat(question), question, settings | {"cache": "exact"})
        return vote(plain.texts, plain.scores, prefix=question, method=settings["vote"]).answer

    def accuracy(answers: list[Any]) -> str:
        return f"{fmean(answer == p['answer'] for answer, p in zip(answers, asked, strict=True)):.1%} right"

    # Both sides first warm up on other problems.
    others = toy.problems(count // 10, seed=5)
    solve_plainly(others[0]["question"], solve(others, "paper").reports[0].settings)
    runs = {preset: solve(asked, preset) for preset in ("paper", "default", "fast")}
    start = time.perf_counter()
    papers = zip(asked, runs["paper"].reports, strict=True)
    answers = [solve_plainly(problem["question"], found.settings) for problem, found in papers]
    seconds = time.perf_counter() - start
    print(f"{count} problems in {llm.model_config.dtype}, plain loop: {seconds:.1f} s, {accuracy(answers)}")
    for preset, run in runs.items():
        right = accuracy([found.answer for found in run.reports])
        tokens = fmean(found.computed_tokens for found in run.reports)
        print(f"  {preset}: {seconds / run.seconds:.1f}x, {right}, {tokens:.0f} tokens each; {describe(run)}")


def describe(run: Measurement, shape: Shape | None = None) -> str:
    text = f"{run.seconds:.1f} s, {describe_host(run)}"
    if shape:
        rate = matmul_rate("cuda" if torch.cuda.is_available() else "cpu")
        text += f", {run.flops(shape) / run.seconds / rate:.0%} of {rate / 1e9:.0f} GFLOP/s"
    return text


def describe_host(run: Measurement) -> str:
    steps, rows = len(run.layouts), run.num_rows
    share = run.host_seconds / (0.5e-3 * steps + 20e-6 * rows)
    return (
        f"host {1e3 * run.host_seconds / steps:.2f} ms a step of {rows / steps:.1f} rows "
        f"({share:.0%} of the goal of 0.5 ms + 20 us a row)"
    )


CASES = {case.__name__: case for case in (standard, llada2, sdar, mdlm, concurrent, pairs, sums)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}; all by default"
    )
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    for name in args.cases:
        in_new_process(CASES[name], threads=args.threads)
