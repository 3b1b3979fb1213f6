"""From `--method`, `--sweep` and the `--prism-*` flags to the rows of a comparison."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_prism.config.flags import flag
from vllm_prism.config.settings import checked_level
from vllm_prism.launch import with_defaults

DEFAULT_METHODS = ("greedy", "one-sample", "best-of-16", "prism", "prism-k2", "prism-k4", "prism-k8")
BUILT_IN_NAMES = "greedy, one-sample, best-of-N, prism-kK or prism"

_WIDTHS = ("initial_width", "final_width", "survivors")
# Commas separate items, except inside brackets or double quotes.
_ITEM = r'(?:"(?:[^"\\]|\\.)*+"|\[[^\]]*+\]|[^,"\[])++'


@dataclass(frozen=True)
class Method:
    """A row of the comparison: its name, and the arguments of its `PrismParams`."""

    name: str
    settings: dict[str, Any]


def plan_methods(
    specs: Sequence[str], sweeps: Sequence[str], flags: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[Method]:
    """Each method at every combination of the swept values.

    A method's own settings come first, then the sweeps, the flags and the task's `defaults`.

    Raises:
        ValueError: For a bad setting, or a flag or sweep that no method would use.
    """
    named = _named(specs, sweeps)
    axes = _unique(map(_parse_sweep, sweeps), "the sweep of")
    for setting in axes:
        if not any(_is_open(method.settings, setting) for method in named):
            raise ValueError(f"--sweep {setting} would change nothing: every method sets {setting} itself")
    swept = [variant for method in named for variant in _variants(method, axes)]
    _unique(((method.name, method) for method in swept), "the method")
    for setting in flags:
        if not any(_is_open(method.settings, setting) for method in swept):
            raise ValueError(
                f"{flag(setting)} would change nothing: every method sets {setting} itself. "
                "--method prism sets nothing"
            )
    return [_completed(method, flags, defaults) for method in swept]


def check_open(specs: Sequence[str], sweeps: Sequence[str], of_rows: Iterable[str]) -> None:
    """Refuse rows that state a setting in which the methods are meant to differ."""
    compared = {setting for setting, _ in map(_parse_sweep, sweeps)}
    compared.update(*(method.settings for method in _named(specs, sweeps)))
    if "sampler" in compared:
        compared.update(_WIDTHS)
    for setting in sorted(compared.intersection(of_rows)):
        raise ValueError(
            f"rows of the data set {setting}, and so does a method or a sweep. Pass --ignore-column with its "
            "column, or name methods that leave it open, such as --method prism"
        )


def _named(specs: Sequence[str], sweeps: Sequence[str]) -> list[Method]:
    return [_parse_method(spec) for spec in specs or (["prism"] if sweeps else DEFAULT_METHODS)]


def _built_in(name: str) -> dict[str, Any] | None:
    if match := re.fullmatch(r"best-of-(\d+)", name):
        return {"initial_width": match[1], "final_width": match[1]}
    if match := re.fullmatch(r"prism-k(\d+)", name):
        return {"final_width": match[1]}
    fixed: dict[str, dict[str, Any]] = {
        "greedy": {"sampler": "plain", "temperature": 0},
        "one-sample": {"sampler": "plain"},
        "prism": {},
    }
    return fixed.get(name)


def _parse_method(spec: str) -> Method:
    name, has_settings, listed = spec.partition(":")
    built_in = _built_in(name)
    if not name.strip() or (built_in is None and not has_settings):
        raise ValueError(f"--method {spec!r}: expected {BUILT_IN_NAMES}, or NAME:setting=value,...")
    assignments = [_assignment(item) for item in _items(listed)] if has_settings else []
    stated = _unique(((setting, _value(text)) for setting, text in assignments), "the setting")
    # A built-in name keeps its meaning, so a variant of one is known by all that was typed.
    return Method(name, stated) if built_in is None else Method(spec, built_in | stated)


def _parse_sweep(spec: str) -> tuple[str, list[str]]:
    setting, listed = _assignment(spec)
    return setting, _items(listed)


def _variants(method: Method, axes: Mapping[str, list[str]]) -> Iterable[Method]:
    choices = [[(s, text) for text in texts] for s, texts in axes.items() if _is_open(method.settings, s)]
    for combination in itertools.product(*choices):
        name = method.name
        for setting, text in combination:
            name += f"{',' if ':' in name else ':'}{setting}={text}"
        yield Method(name, method.settings | {setting: _value(text) for setting, text in combination})


def _is_open(own: Mapping[str, Any], setting: str) -> bool:
    return setting not in own and not (own.get("sampler") == "plain" and setting in _WIDTHS)


def _completed(method: Method, flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> Method:
    shared = {setting: value for setting, value in flags.items() if _is_open(method.settings, setting)}
    try:
        completed = Method(method.name, checked_level({**defaults, **shared, **method.settings}))
        with_defaults(completed.settings)
    except ValueError as error:
        raise ValueError(f"method {method.name}: {error}") from None
    if "question" in completed.settings:
        raise ValueError(f"method {method.name}: question can't be set, since each problem has its own")
    return completed


def _items(listed: str) -> list[str]:
    if not re.fullmatch(rf"{_ITEM}(?:,{_ITEM})*+", listed):
        raise ValueError(f"{listed!r} has an empty item, or a bracket or double quote that is not closed")
    return [item.strip() for item in re.findall(_ITEM, listed)]


def _assignment(item: str) -> tuple[str, str]:
    setting, _, text = item.partition("=")
    if not text:
        raise ValueError(f"expected setting=value, got {item!r}. Write a pair as window=[0.1,0.6]")
    return setting.strip().replace("-", "_"), text.strip()


def _value(text: str) -> Any:
    """Plain values stay text: the settings' own checks convert and refuse them."""
    try:
        return json.loads(text) if text.startswith(("[", '"')) else text
    except json.JSONDecodeError as error:
        raise ValueError(f"{text} is not a JSON list or string: {error.msg}") from None


def _unique(pairs: Iterable[tuple[str, Any]], what: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{what} {name} is given twice")
        values[name] = value
    return values
