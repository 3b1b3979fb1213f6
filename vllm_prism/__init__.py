"""PRISM test-time search for masked-diffusion language models, as a vLLM plugin."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_prism.plugin import check_vllm_version

if TYPE_CHECKING:
    from vllm_prism.answers.voting import vote
    from vllm_prism.search.report import SearchReport
    from vllm_prism.serving.params import PrismParams
    from vllm_prism.serving.reports import report
    from vllm_prism.serving.verification import verify

__all__ = ["DEMO_MODEL", "DEMO_SUMS_MODEL", "PrismParams", "SearchReport", "report", "verify", "vote"]

DEMO_MODEL = str(Path(__file__).parent / "demo" / "checkpoint")
DEMO_SUMS_MODEL = str(Path(__file__).parent / "demo" / "sums_checkpoint")

# Imported on first use: vLLM takes seconds to load, and it loads this package while doing so.
_HOMES = {
    "PrismParams": "serving.params",
    "SearchReport": "search.report",
    "report": "serving.reports",
    "verify": "serving.verification",
    "vote": "answers.voting",
}


def __getattr__(name: str) -> Any:
    if name == "demo":
        return importlib.import_module(f"{__name__}.demo")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith("serving"):
        check_vllm_version()
    # Kept, since reading vLLM's version takes a millisecond.
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
