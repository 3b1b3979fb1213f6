"""A run that is resumed takes its settings from the reports that it saved, whatever today's defaults are."""

import json
from collections.abc import Mapping
from typing import Any

from vllm_prism.config import notes
from vllm_prism.config.presets import PRESETS

# No other setting follows from these, so rows that differ only in their values are of one kind.
_OF_ONE_ROW = ("seed", "verifier_data", "question")
_MAX_KINDS = 1024
# A setting that is newer than the reports gets the value at which it changes nothing.
_BEFORE_ANY_REPORT = PRESETS["paper"] | {"prune_after": 1}


class Resumption:
    """A row goes on as did those that stated the same settings of their own."""

    def __init__(self) -> None:
        self._saved: dict[str, dict[str, Any]] = {}

    def add(self, own: Mapping[str, Any], report: Mapping[str, Any]) -> None:
        """Learn from the report of a row that stated `own`."""
        kind, adjusted = _kind(own), notes.adjusted_settings(report["notes"])
        if kind not in self._saved and len(self._saved) == _MAX_KINDS:
            return
        # A seed that nobody fixed was chosen for that one prompt.
        if not notes.was_repeatable(report["notes"]):
            adjusted.add("seed")
        saved = {name: value for name, value in report["settings"].items() if name not in adjusted}
        self._saved[kind] = saved | self._saved.get(kind, {})

    def settings(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of `PrismParams` to lay over the run's, for a row that states `own`."""
        if not (saved := self._saved and self._saved.get(_kind(own))):
            return dict(own)
        # A stated preset would rank above the saved values, and bring today's meaning with it.
        return {**own, "preset": None, "inherited": _BEFORE_ANY_REPORT | saved}


def _kind(own: Mapping[str, Any]) -> str:
    return json.dumps(
        {name: name in _OF_ONE_ROW or value for name, value in own.items()}, sort_keys=True, default=str
    )
