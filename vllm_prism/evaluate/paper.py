"""Figures that PRISM's authors report (arXiv 2602.01842, Table 1). None was measured with this package."""

from collections.abc import Mapping
from typing import Any

_MODELS = {"llada": "LLaDA-8B-Instruct", "Dream": "Dream-7B-Instruct", "llada2_moe": "LLaDA2.0-mini"}

# Initial and final widths.
_COLUMNS = ((1, 1), (16, 16), (16, 2), (16, 4), (16, 8))
_PERCENT_RIGHT: dict[tuple[str, str], tuple[float | None, ...]] = {
    ("llada", "gsm8k"): (67.58, 87.50, 74.24, 75.30, 85.30),
    ("llada", "math500"): (26.40, 38.00, 30.16, 37.70, 42.80),
    ("llada", "humaneval"): (54.88, 82.32, 71.34, 76.19, 79.27),
    ("llada", "mbpp"): (21.80, 35.20, 29.40, 32.40, 38.20),
    ("Dream", "gsm8k"): (39.09, 55.61, None, None, 53.94),
    ("Dream", "math500"): (None, None, 24.8, 25.4, 29.6),
    ("llada2_moe", "gsm8k"): (52.35, 76.89, None, None, 75.91),
}
_FORWARDS = {
    ("llada", "gsm8k"): (256, 4096, 283, 509, 1048),
    ("llada", "math500"): (256, 4096, 334, 622, 1304),
    ("llada", "humaneval"): (512, 8192, 549, 1133, 2480),
    ("llada", "mbpp"): (512, 8192, 561, 1196, 2576),
}


def paper_figures(model_type: str, task: str, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The paper's result for its model of this family, at these widths."""
    # It has none for greedy decoding, nor for a search that stops early.
    if settings["temperature"] == 0 or (settings["quorum"] and settings["initial_width"] > 1):
        return None
    key, widths = (model_type, task), (settings["initial_width"], settings["final_width"])
    if key not in _PERCENT_RIGHT or widths not in _COLUMNS:
        return None
    column = _COLUMNS.index(widths)
    if (percent := _PERCENT_RIGHT[key][column]) is None:
        return None
    forwards = _FORWARDS[key][column] if key in _FORWARDS else None
    return {"model": _MODELS[model_type], "accuracy": round(percent / 100, 4), "nfe": forwards}
