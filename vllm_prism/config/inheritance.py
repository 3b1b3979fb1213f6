"""From what each level stated to the settings of one search.

The levels, highest first, are the request, the engine, the checkpoint, the model family and the declarations.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_prism.config.conventions import Conventions
from vllm_prism.config.notes import no_search, repeatable
from vllm_prism.config.presets import PRESETS
from vllm_prism.config.settings import SettingError, Settings

Level = Mapping[str, Any]

_WIDTHS = ("initial_width", "final_width")
_UPPER_BOUNDS = {"final_width": "initial_width", "survivors": "initial_width", "remask_count": "remask_pool"}
# Those that are left out follow from other settings.
_DECLARED = Settings().model_dump(exclude={"steps_per_block", "commit_by", "verifier_prompt", "horizon"})
# There is no canvas to size, so a generous limit costs nothing. It is that of LLaDA2's publisher.
_BLOCK_CAUSAL = {"max_tokens": 2048}
# The paper's is a block of LLaDA2. One prune can wait for a sentence or two more.
_BLOCK_CAUSAL_CLOCK = {"window": 32, "block": 64}
_OF_THE_WINDOW = ("window", "decay", "prune_interval")
_WITH_A_WINDOW: dict[str, Any] = {
    "prune_at": "window",
    "final_width": 8,
    "survivors": 2,
    "quorum": 0,
    "with_greedy": False,
    "early_commit": "refine",
}
_OF_A_SEARCH = {
    *("prune_at", "prune_after", "prune_margin", "with_greedy"),
    *("survivors", "decay", "window", "prune_interval", "branching", "quorum", "quorum_score", "vote"),
    *("remask_count", "remask_pool", "remask_by"),
    *("verifier", "verifier_prompt", "verifier_readout", "verifier_data", "question"),
}
_REPEATABLE_SEED = 0


def resolve(request: Level, inherited: Sequence[Level], family: Conventions) -> tuple[Settings, list[str]]:
    """The settings of a search, and notes on where they differ from what was asked.

    Args:
        request: What the request stated, already checked.
        inherited: The engine's level and then the checkpoint's.

    Raises:
        SettingError: If stated values conflict.
    """
    check_conflicts(request)
    if request.keys() & _WIDTHS or request.get("preset", "default") != "default":
        request = {"sampler": "prism", **request}
    of_family = {**_BLOCK_CAUSAL, **family.defaults} if family.block_causal else family.defaults
    levels = _with_preset([request, *inherited, of_family, _DECLARED], family)
    declared = levels.index(_DECLARED)
    levels.insert(declared, _implied(_merged(levels[:declared])))
    if family.block_causal:
        levels.insert(declared, {"prune_after": _BLOCK_CAUSAL_CLOCK[_merged(levels)["prune_at"]]})
    values = _merged(levels)

    if values["sampler"] == "plain":
        values.update(initial_width=1, final_width=1, survivors=1)
    for name, bound in _UPPER_BOUNDS.items():
        if values[name] > values[bound]:
            # A value gives way only to a bound from a higher level.
            if _depth(levels, name) <= _depth(levels, bound):
                check_conflicts({name: values[name], bound: values[bound]})
            values[name] = values[bound]

    notes = []
    asked = {*request, *PRESETS[request.get("preset", "default")]}
    if values["sampler"] == "plain" and "sampler" not in request and (idle := sorted(asked & _OF_A_SEARCH)):
        notes.append(no_search(idle))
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
    for name in _OF_THE_WINDOW if stated.get("prune_at") == "block" else ():
        if stated.get(name, _DECLARED[name]) != _DECLARED[name]:
            raise SettingError(name, 'it shapes the window, and prune_at="block" has none')
    for name, bound in _UPPER_BOUNDS.items():
        if name in stated and bound in stated and stated[name] > stated[bound]:
            raise SettingError(name, f"can't be above {bound} ({stated[bound]}), got {stated[name]}")


def _implied(stated: Level) -> Level:
    """The defaults that follow from what any level states, so that none of it is left with no effect."""
    width = stated.get("initial_width", _DECLARED["initial_width"])
    if stated.get("prune_at", "window" if stated.keys() & _OF_THE_WINDOW else "block") == "window":
        return _WITH_A_WINDOW | {
            name: min(_WITH_A_WINDOW[name], width) for name in ("final_width", "survivors")
        }
    if "final_width" in stated:
        return {"quorum": 0, "with_greedy": False}
    return {"final_width": width, "quorum": min(_DECLARED["quorum"], width)}


def _merged(levels: Sequence[Level]) -> dict[str, Any]:
    return {name: value for level in reversed(levels) for name, value in level.items()}


def _depth(levels: Sequence[Level], name: str) -> int:
    return next(depth for depth, level in enumerate(levels) if name in level)


def _with_preset(levels: list[Level], family: Conventions) -> list[Level]:
    """Put the preset that applies just under the level that names it."""
    values = _merged(levels)
    preset = PRESETS[values["preset"]]
    if values["preset"] == "reference":
        preset = {**preset, **family.reference(values["max_tokens"], values["task"])}
    below = _depth(levels, "preset") + 1
    return [*levels[:below], preset, *levels[below:]]
