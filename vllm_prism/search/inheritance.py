"""From what each level stated to the settings of one search."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_prism.search.family import Conventions
from vllm_prism.search.notes import repeatable
from vllm_prism.search.settings import SettingError, Settings

Level = Mapping[str, Any]

_WIDTHS = ("initial_width", "final_width")
_UPPER_BOUNDS = {"final_width": "initial_width", "survivors": "initial_width", "remask_count": "remask_pool"}
_DECLARED = Settings().model_dump(exclude={"steps_per_block", "commit_by", "verifier_prompt"})
_REPEATABLE_SEED = 0

_PRESETS: dict[str, Level] = {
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


def resolve(request: Level, inherited: Sequence[Level], family: Conventions) -> tuple[Settings, list[str]]:
    """The settings of a search, and notes on where they differ from what was asked.

    Args:
        request: What the request stated, already checked.
        inherited: The server's level and then the checkpoint's.
        family: The model family, whose defaults come next.

    Raises:
        SettingError: If stated values conflict.
    """
    check_conflicts(request)
    if any(name in request for name in _WIDTHS):
        request = {"sampler": "prism", **request}
    levels = _with_preset([request, *inherited, family.defaults, _DECLARED], family)
    values = {name: value for level in reversed(levels) for name, value in level.items()}

    if values["sampler"] == "plain":
        values.update(initial_width=1, final_width=1, survivors=1)
    for name, bound in _UPPER_BOUNDS.items():
        if values[name] > values[bound]:
            if _depth(levels, name) <= _depth(levels, bound):
                check_conflicts({name: values[name], bound: values[bound]})
            values[name] = values[bound]

    notes = []
    if values["temperature"] == 0 and values["initial_width"] > 1:
        values["temperature"] = next(level["temperature"] for level in levels if level.get("temperature"))
        values["seed"] = values["seed"] or _REPEATABLE_SEED
        notes.append(repeatable(values["temperature"], values["seed"]))
    return Settings(**values), notes


def check_conflicts(stated: Level) -> None:
    """Refuse values that can't both hold, whatever is inherited."""
    for name in _WIDTHS:
        if stated.get("sampler") == "plain" and stated.get(name, 1) != 1:
            raise SettingError(name, f'sampler="plain" has one trajectory, got {stated[name]}')
    for name, bound in _UPPER_BOUNDS.items():
        if name in stated and bound in stated and stated[name] > stated[bound]:
            raise SettingError(name, f"can't be above {bound} ({stated[bound]}), got {stated[name]}")


def _depth(levels: Sequence[Level], name: str) -> int:
    return next(depth for depth, level in enumerate(levels) if name in level)


def _with_preset(levels: list[Level], family: Conventions) -> list[Level]:
    """Put the preset that applies just under the level that names it."""
    preset, max_tokens, task = (
        levels[_depth(levels, name)][name] for name in ("preset", "max_tokens", "task")
    )
    values = {**_PRESETS[preset], **(family.reference(max_tokens, task) if preset == "reference" else {})}
    below = _depth(levels, "preset") + 1
    return [*levels[:below], values, *levels[below:]]
