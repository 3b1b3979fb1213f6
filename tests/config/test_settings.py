"""Inheritance, conflicts and the clock. No engine is needed."""

import math
from types import SimpleNamespace

import pytest

from vllm_prism.config.conventions import Conventions
from vllm_prism.config.inheritance import resolve
from vllm_prism.config.settings import SettingError, checked_level
from vllm_prism.search.schedule import WindowSchedule


def resolved(request, server=None, checkpoint=None, family=None):
    levels = [checked_level(level or {}) for level in (request, server, checkpoint)]
    return resolve(levels[0], levels[1:], Conventions(defaults=family or {}))[0]


def steps(**stated):
    """What the paper's clock plans for each step."""
    settings = resolved({"preset": "paper", **stated})
    schedule, width = WindowSchedule(settings), settings.initial_width
    trajectory = SimpleNamespace(state=SimpleNamespace(num_steps=0))
    while step := schedule.plan([trajectory] * width):
        yield settings.steps_per_block - trajectory.state.num_steps, step
        trajectory.state.num_steps += 1
        width = step.target or width


def prunes(**stated):
    return [(t, step.target) for t, step in steps(**stated) if step.target]


def test_each_level_yields_to_the_one_above():
    levels = [{"decay": 2}, {"decay": 3, "survivors": 3}, {"decay": 4, "survivors": 4, "max_tokens": 4}]
    family = {"decay": 5, "survivors": 5, "max_tokens": 5, "prune_interval": 5}
    s = resolved({"sampler": "prism"} | levels[0], *levels[1:], family)
    assert (s.decay, s.survivors, s.max_tokens, s.prune_interval, s.temperature) == (2, 3, 4, 5, 0.7)


def test_plain_is_the_default_and_a_width_asks_for_a_search():
    plain = resolved({}, {"final_width": 4})
    assert (plain.sampler, plain.initial_width, plain.final_width, plain.commit_by) == (
        "plain",
        1,
        1,
        "sampled",
    )
    search = resolved({"final_width": 4})
    assert (search.sampler, search.initial_width, search.commit_by) == ("prism", 16, "top")
    assert resolved({"sampler": "plain"}, {"sampler": "prism", "initial_width": 32}).initial_width == 1


def test_preset_counts_as_stated_under_its_own_level():
    assert resolved({"preset": "reference"}, {"prune_interval": 9}).prune_interval == 4
    assert resolved({"preset": "reference", "prune_interval": 7}).prune_interval == 7
    assert resolved({}, {"preset": "reference"}, {"vote": "best"}).vote == "weighted"
    assert resolved({"preset": "default"}, {"preset": "reference"}).cache == "adaptive"


def test_inherited_widths_shrink_to_fit():
    s = resolved({"initial_width": 1}, {"final_width": 4, "survivors": 3})
    assert (s.initial_width, s.final_width, s.survivors) == (1, 1, 1)
    assert resolved({"block_length": 8}).steps_per_block == 8


def test_temperature_zero_explores_repeatably_and_says_so():
    settings, notes = resolve(
        {"sampler": "prism", "temperature": 0}, [{"temperature": 0}, {"temperature": 1.1}], Conventions()
    )
    assert (settings.temperature, settings.seed) == (1.1, 0) and "temperature 0" in notes[0]
    assert resolved({"sampler": "prism", "temperature": 0, "seed": 42}).seed == 42
    assert resolved({"temperature": 0}).temperature == 0


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"initial_width": 4, "final_width": 5}, "final_width"),
        ({"final_width": 17}, "final_width"),
        ({"initial_width": 2, "survivors": 3}, "survivors"),
        ({"sampler": "plain", "initial_width": 4}, "initial_width"),
        ({"remask_count": 7}, "remask_count"),
        ({"initial_width": 0}, "initial_width"),
        ({"initial_width": True}, "initial_width"),
        ({"initial_width": 2.5}, "initial_width"),
        ({"initial_width": 10**5000}, "initial_width"),
        ({"block_length": 0}, "block_length"),
        ({"decay": 1}, "decay"),
        ({"decay": math.nan}, "decay"),
        ({"window": (0.6, 0.1)}, "window"),
        ({"window": 0.5}, "window"),
        ({"cache": "fast"}, "cache"),
        ({"task": "maths"}, "task"),
        ({"verifier_prompt": "Is it right?"}, "verifier_prompt"),
        ({"verifier_prompt": "{answer}" * 2000}, "verifier_prompt"),
        ({"question": "\ud800"}, "question"),
        ({"final_widht": 4}, "did you mean final_width"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_setting_is_named(stated, named):
    with pytest.raises(SettingError, match=named):
        resolved(stated)


def test_a_preset_asks_for_a_search_and_other_settings_say_that_they_do_not():
    assert resolved({"preset": "fast"}).initial_width == 16
    assert resolved({"preset": "fast", "sampler": "plain"}).initial_width == 1
    settings, (note,) = resolve({"vote": "best", "quorum": 1}, [], Conventions())
    assert settings.initial_width == 1 and note.startswith("quorum, vote had no effect")


@pytest.mark.parametrize("final", [2, 4, 8])
def test_the_papers_clock_prunes_at_19_and_16(final):
    assert prunes(final_width=final) == [(19, 9), (16, final)]


def test_other_clocks():
    assert prunes(preset="reference", final_width=2) == [(28, 9), (24, 2)]
    assert prunes(final_width=16) == []
    assert prunes(window=(0.5, 0.5)) == [(17, 8)]
    assert prunes(window=(1, 1)) == [(32, 8)]
    assert prunes(decay=1.01, prune_interval=99) == [(13, 15), (5, 8)]
    # 0.1 * 30 is just above 3 in floating point.
    assert prunes(decay=1.001, steps_per_block=30) == [(4, 8)]


def test_the_papers_stages():
    assert [step.stage for _, step in steps()] == ["explore"] * 12 + ["thin"] * 16


@pytest.mark.parametrize(
    ("stated", "implied"),
    [
        ({}, ("block", 16, 3, "always")),
        ({"initial_width": 2}, ("block", 2, 2, "always")),
        ({"initial_width": 64}, ("block", 64, 3, "always")),
        ({"final_width": 4}, ("block", 4, 0, "always")),
        ({"decay": 2}, ("window", 8, 0, "refine")),
        ({"preset": "paper", "initial_width": 4}, ("window", 4, 0, "refine")),
        ({"preset": "fast", "initial_width": 64}, ("block", 64, 2, "always")),
    ],
)
def test_what_is_stated_takes_effect(stated, implied):
    for s in (resolved({"sampler": "prism"} | stated), resolved({"sampler": "prism"}, stated)):
        assert (s.prune_at, s.final_width, s.quorum, s.early_commit) == implied


def test_lengths_follow_from_the_cache_and_the_family():
    assert [resolved(stated).horizon for stated in ({}, {"cache": "exact"}, {"preset": "paper"})] == [
        512,
        -1,
        -1,
    ]
    assert resolved({"cache": "exact"}, {"horizon": 64}).horizon == 64
    lengths = [
        resolve({}, [], Conventions(block_causal=is_causal))[0].max_tokens for is_causal in (False, True)
    ]
    assert lengths == [256, 2048]


def test_a_window_that_could_have_no_effect_is_refused():
    with pytest.raises(ValueError, match="window: it shapes the window"):
        resolved({"prune_at": "block", "window": (0.2, 0.5)})
