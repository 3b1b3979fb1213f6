"""From a method's saved answers to its row of results.json."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from vllm_prism.evaluate.function_grader import FunctionGrader
from vllm_prism.evaluate.grading import Attempt, Grader
from vllm_prism.evaluate.methods import DEFAULT_METHODS, Method
from vllm_prism.evaluate.metrics import accuracy_interval, paired_difference, verifier_quality
from vllm_prism.evaluate.paper import paper_figures

Record = Mapping[str, Any]


def summarise(
    task: str, method: Method, records: Sequence[Record], grader: Grader | FunctionGrader
) -> dict[str, Any]:
    """Costs are means per problem, except `seconds`, which is the total."""
    reports = [record["report"] for record in records]
    finalists = [[_attempt(record, own) for own in record["report"]["candidates"]] for record in records]
    winners = [
        own[report["winner"]]._replace(text=record["text"])
        for record, report, own in zip(records, reports, finalists, strict=True)
    ]
    # A lone trajectory is never put to a verifier.
    scored = _scored_replies([own for own in records if own["report"]["settings"]["initial_width"] > 1])
    verdicts = grader.grade(
        [*winners, *chain(*finalists), *(reply for stage in scored.values() for reply, _ in stage)]
    )
    right = [verdicts[reply] for reply in winners]
    any_right = [
        verdicts[winner] or any(map(verdicts.get, own))
        for winner, own in zip(winners, finalists, strict=True)
    ]

    settings = reports[0]["settings"] | {"seed": method.settings.get("seed", 0)}
    is_in_paper = method.name in DEFAULT_METHODS
    return {
        "name": method.name,
        "problems": len(records),
        "accuracy": fmean(right),
        "interval": accuracy_interval(right),
        "any_right": fmean(any_right),
        "candidates": fmean(map(len, finalists)),
        **{cost: fmean(r[cost] for r in reports) for cost in ("nfe", "verifier_calls", "computed_tokens")},
        "seconds": sum(record["seconds"] for record in records),
        "paper": paper_figures(records[0]["model_type"], task, settings) if is_in_paper else None,
        "verifier": [
            {"stage": name, "count": len(stage)}
            | verifier_quality([score for _, score in stage], [verdicts[reply] for reply, _ in stage])
            for name, stage in scored.items()
        ],
        "steps": _steps(reports),
        "settings": settings,
        "notes": dict(Counter(note for report in reports for note in report["notes"])),
        "correct": right,
    }


def with_differences(rows: Sequence[dict[str, Any]], baseline: str) -> list[dict[str, Any]]:
    theirs = next(row["correct"] for row in rows if row["name"] == baseline)
    compared = []
    for row in rows:
        gain, interval = paired_difference(row["correct"], theirs)
        difference = {"baseline": baseline, "accuracy": gain, "interval": interval}
        compared.append(row | {"difference": None if row["name"] == baseline else difference})
    return compared


def _scored_replies(records: Sequence[Record]) -> dict[str, list[tuple[Attempt, float]]]:
    """What the verifier scored at each prune, and at the end."""
    prunes: dict[str, list[tuple[Attempt, float]]] = defaultdict(list)
    final = []
    for record in records:
        report = record["report"]
        for number, scores in enumerate(filter(None, (step["scores"] for step in report["trace"])), 1):
            prunes[f"prune {number}"] += [(_attempt(record, own), own["score"]) for own in scores]
        final += [(_attempt(record, own), own["score"]) for own in report["candidates"]]
    return {**prunes, "final": final} if final else {}


def _attempt(record: Record, scored: Record) -> Attempt:
    """`scored` is a candidate, or a guess at a prune."""
    is_cut_off = scored.get("finish_reason") == "length"
    return Attempt(
        record["problem"], scored["text"], is_cut_off, record["report"]["settings"].get("answer_pattern")
    )


def _steps(reports: Sequence[Record]) -> list[dict[str, Any]]:
    """Each step, over the searches that got that far."""
    by_number = defaultdict(list)
    for report in reports:
        # In format 1, a quorum repeats a step's number for each group that it resumes. The first counts.
        for number, step in {step["step"]: step for step in reversed(report["trace"])}.items():
            by_number[number].append(step)
    return [
        {
            "step": number,
            "searches": len(steps),
            "stage": Counter(step["stage"] for step in steps).most_common(1)[0][0],
            "prunes": sum(bool(step["scores"]) for step in steps),
            "entropy": fmean(step["entropy"] for step in steps),
            "entropy_quartiles": np.quantile([step["entropy"] for step in steps], (0.25, 0.75)).tolist(),
        }
        for number, steps in sorted(by_number.items())
    ]
