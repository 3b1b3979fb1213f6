"""From a method's saved answers to its row of results.json."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from vllm_prism.evaluate.grading import Attempt, Grader
from vllm_prism.evaluate.methods import DEFAULT_METHODS, Method
from vllm_prism.evaluate.metrics import accuracy_interval, paired_difference, verifier_quality
from vllm_prism.evaluate.paper import paper_figures

Record = Mapping[str, Any]


def summarise(task: str, method: Method, records: Sequence[Record], grader: Grader) -> dict[str, Any]:
    """Costs are means per problem, except `seconds`, which is the total."""
    reports = [record["report"] for record in records]
    # A lone trajectory is never put to a verifier.
    scored = _scored_replies(records) if reports[0]["settings"]["initial_width"] > 1 else {}
    winners = [
        Attempt(record["problem"], record["text"], _is_cut_off(report["candidates"][report["winner"]]))
        for record, report in zip(records, reports, strict=True)
    ]
    verdicts = grader.grade([*winners, *(reply for stage in scored.values() for reply, _ in stage)])
    right = [verdicts[reply] for reply in winners]

    settings = reports[0]["settings"] | {"seed": method.settings.get("seed", 0)}
    is_in_paper = method.name in DEFAULT_METHODS
    return {
        "name": method.name,
        "problems": len(records),
        "accuracy": fmean(right),
        "interval": accuracy_interval(right),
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
        index, report = record["problem"], record["report"]
        for number, scores in enumerate(filter(None, (step["scores"] for step in report["trace"])), 1):
            prunes[f"prune {number}"] += [(Attempt(index, own["text"]), own["score"]) for own in scores]
        final += [
            (Attempt(index, own["text"], _is_cut_off(own)), own["score"]) for own in report["candidates"]
        ]
    return {**prunes, "final": final}


def _is_cut_off(candidate: Record) -> bool:
    return candidate["finish_reason"] == "length"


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
