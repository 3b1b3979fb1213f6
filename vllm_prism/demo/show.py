"""What `vllm-prism demo` prints: one search in detail, then accuracy and cost by method."""

import time
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from vllm import LLM

from vllm_prism import PrismParams, SearchReport, report

METHODS: dict[str, dict[str, Any]] = {
    "greedy": {"sampler": "plain", "temperature": 0},
    "one sample": {"sampler": "plain"},
    "best-of-16": {"initial_width": 16, "final_width": 16},
    "PRISM": {},
    "PRISM, fast": {"preset": "fast"},
}


def compare(llm: LLM, problems: list[dict[str, str]], seed: int) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table("method", title=f"{len(problems)} problems that training never saw (costs are per problem)")
    for heading in ("right", "forwards", "verifier calls", "computed tokens", "seconds for all"):
        table.add_column(heading, justify="right")
    right, forks = {}, {}
    for name, settings in METHODS.items():
        start = time.perf_counter()
        reports = _solve(llm, problems, seed, **settings)
        seconds = time.perf_counter() - start
        right[name] = [found.answer == p["answer"] for found, p in zip(reports, problems, strict=True)]
        forks[name] = [found.forks for found in reports]
        costs = (
            fmean(getattr(found, cost) for found in reports)
            for cost in ("nfe", "verifier_calls", "computed_tokens")
        )
        table.add_row(
            name, f"{fmean(right[name]):.1%}", *(f"{cost:,.0f}" for cost in costs), f"{seconds:.1f}"
        )

    rescued = [
        index for index, is_right in enumerate(right["PRISM"]) if is_right and not right["greedy"][index]
    ]
    index = max(rescued or [0], key=lambda index: forks["PRISM"][index] > 0)
    console.print("\nA problem that the search got right and greedy decoding did not:" if rescued else "")
    (traced,) = _solve(llm, [problems[index]], seed + index, trace=True)
    for line in _narrate(problems[index], traced):
        console.print(line, soft_wrap=True)
    console.print(table)


def _solve(llm: LLM, problems: list[dict[str, str]], seed: int, **settings: Any) -> list[SearchReport]:
    chats: Any = [[{"role": "user", "content": problem["question"]}] for problem in problems]
    params = [PrismParams(seed=seed + index, **settings) for index in range(len(problems))]
    return [report(output) for output in llm.chat(chats, params, use_tqdm=False)]


def _narrate(problem: dict[str, str], found: SearchReport) -> list[str]:
    lines = [f"\n  {problem['question']}\n", f"{found.settings['initial_width']} trajectories start."]
    for step in found.trace or ():
        if not step["scores"]:
            continue
        lines.append(f"\nStep {step['step']}: the model scores its own guesses.")
        alike: dict[tuple[bool, float, str], list[dict[str, Any]]] = {}
        for entry in step["scores"]:
            alike.setdefault((entry["kept"], entry["score"], entry["text"]), []).append(entry)
        for (is_kept, score, text), entries in sorted(alike.items(), reverse=True):
            names = " ".join(f"#{entry['id']}" for entry in entries)
            lines.append(f"  {score:.2f} {'kept  ' if is_kept else 'pruned'} {_shortened(text)}  {names}")
            lines.append(f"       #{entries[0]['id']} {entries[0]['reason']}")
        children: dict[int, list[str]] = {}
        for fork in step["forks"]:
            children.setdefault(fork["parent"], []).append(f"#{fork['child']}")
        lines += [
            f"  #{parent} forked into {' '.join(names)}, each remasked" for parent, names in children.items()
        ]

    votes = ", ".join(f"{answer} gets {weight:.2f}" for answer, weight in found.votes.items())
    weighting = ", weighted by score" if found.settings["vote"] == "weighted" else ""
    lines.append(f"\n{len(found.candidates)} candidates vote{weighting}: {votes}.")
    lines.append(f"\n  {found.candidates[found.winner].text}\n")
    return [*lines, f"The search says {found.answer}; the answer is {problem['answer']}.\n"]


def _shortened(text: str) -> str:
    return f"{text[:22]:22} ... {text[-10:]:>10}"
