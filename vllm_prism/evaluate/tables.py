"""The rows of results.json as Markdown that also reads well in a terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

MethodResult = Mapping[str, Any]

# An underscore inside a word is not emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")


def markdown(task: str, model: str, rows: Sequence[MethodResult]) -> str:
    parts = [
        f"{_text(model)} on {rows[0]['problems']:,} {task} problems. Intervals are 95%.\n"
        "Costs are means per problem; seconds are for all of them.",
        _table([_accuracy_cells(row) for row in rows], num_labels=1),
    ]
    if any(row["candidates"] > 1 for row in rows):
        parts.append(
            "Any of K is how often one of the K finished candidates was right. Far above Right,\n"
            "the verifier and the vote are the limit; close to it, the sampling is."
        )
    if paper := next((row["paper"] for row in rows if row["paper"]), None):
        parts.append(f"The Paper columns are what PRISM's authors report for {paper['model']}.")
    if quality := [_verifier_cells(row["name"], stage) for row in rows for stage in row["verifier"]]:
        parts += ["How well the verifier tells right from wrong:", _table(quality, num_labels=2)]
    if notes := [_note(row) for row in rows if row["notes"]]:
        parts.append("\n".join(notes))
    return "\n\n".join(parts) + "\n"


def _accuracy_cells(row: MethodResult) -> dict[str, str]:
    difference, paper = row["difference"], row["paper"] or {}
    return {
        "Method": _text(row["name"]),
        "Right, %": _with_interval(row, ".1f"),
        "Paired difference": _with_interval(difference, "+.1f") if difference else "baseline",
        "Any of K, %": f"{100 * row['any_right']:.1f}" if row["candidates"] > 1 else "",
        "K": f"{row['candidates']:.1f}" if row["candidates"] > 1 else "",
        "Forwards": f"{row['nfe']:,.1f}",
        "Verifier calls": f"{row['verifier_calls']:,.1f}",
        "Computed tokens": f"{row['computed_tokens']:,.0f}",
        "Seconds": f"{row['seconds']:,.1f}",
        "Paper, %": f"{100 * paper['accuracy']:.2f}" if paper else "",
        "Paper, forwards": f"{paper['nfe']:,}" if paper.get("nfe") else "",
    }


def _verifier_cells(method: str, stage: MethodResult) -> dict[str, str]:
    measures = {"F1": "f1", "AUC": "auc", "Calibration error": "calibration_error"}
    return {
        "Method": _text(method),
        "Stage": stage["stage"],
        "Scored": f"{stage['count']:,}",
        "Right, %": f"{100 * stage['right']:.1f}",
    } | {title: "n/a" if stage[key] is None else f"{stage[key]:.3f}" for title, key in measures.items()}


def _note(row: MethodResult) -> str:
    example = _text(max(row["notes"], key=row["notes"].get))
    return f"- Notes on {_text(row['name'])} ({sum(row['notes'].values()):,}), such as: {example}."


def _with_interval(measured: MethodResult, style: str) -> str:
    value, low, high = (format(100 * share, style) for share in (measured["accuracy"], *measured["interval"]))
    return f"{value} ({low} to {high})"


def _table(rows: Sequence[Mapping[str, str]], num_labels: int) -> str:
    """Labels align left and numbers right. A column with nothing in it is left out."""
    columns = []
    for index, title in enumerate(title for title in rows[0] if any(row[title] for row in rows)):
        cells = [title, *(row[title] for row in rows)]
        width = max(map(len, cells))
        align, rule = (str.ljust, "-") if index < num_labels else (str.rjust, ":")
        cells.insert(1, rule.rjust(width, "-"))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
