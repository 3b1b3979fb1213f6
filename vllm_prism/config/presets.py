"""The settings behind each `preset`. A model family may add to `reference`."""

from typing import Any

_PAPER = {
    "prune_at": "window",
    "prune_margin": 0,
    "with_greedy": False,
    "quorum_score": 0.5,
    "commit_threshold": 0.95,
    "vote": "majority",
    "horizon": -1,
    "refresh_below": 0.6,
    "refresh_after": 1,
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"quorum": 2, "refresh_below": 0.6},
    "paper": _PAPER,
    "reference": {
        **_PAPER,
        "window": (0.4, 0.9),
        "prune_interval": 4,
        "commit_threshold": 0.85,
        "early_commit": "always",
        "remask_by": "top",
        "vote": "weighted",
        "verifier_readout": "last",
        "cache": "exact",
    },
}
