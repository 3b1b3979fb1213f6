"""The settings behind each `preset`. A model family may add to `reference`."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"initial_width": 32, "final_width": 32, "quorum": 1},
    "reference": {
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
