"""The clock of a search: which trajectories take the next step, and when they are pruned."""

import math
from typing import NamedTuple, Protocol

from vllm_prism.config.settings import Settings
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.trajectory import Trajectory


class Step(NamedTuple):
    """If `target` is set, the step is followed by a prune, which leaves at most that many."""

    moving: list[Trajectory]
    stage: str
    target: int | None = None


class Schedule(Protocol):
    def plan(self, wave: list[Trajectory]) -> Step | None:
        """The next step of a wave's trajectories; None once no prune awaits them."""

    def goes_on_unpruned(self, state: DecodeState) -> bool:
        """Whether, in the wave last planned, this state's next step is planned too, and no prune follows."""


def schedule_for(settings: Settings, canvas: Canvas) -> Schedule:
    return WindowSchedule(settings) if settings.prune_at == "window" else BlockSchedule(settings, canvas)


def is_worth_a_prune(num_rivals: int, target: int, settings: Settings) -> bool:
    """A search that must narrow prunes to its target. One that need not still prunes within its waves."""
    if settings.final_width < settings.initial_width:
        return num_rivals > target
    return bool(settings.quorum) and num_rivals > settings.survivors


class BlockSchedule:
    """One prune, after the step that starts the second block. That step is a refresh in any case."""

    def __init__(self, settings: Settings, canvas: Canvas) -> None:
        self._settings = settings
        self._block_end = canvas.after_holes(_clock_blocks(settings) * settings.block_length)

    def plan(self, wave: list[Trajectory]) -> Step | None:
        settings = self._settings
        unscored = [trajectory for trajectory in wave if trajectory.score is None]
        if not is_worth_a_prune(len(unscored), settings.final_width, settings):
            return None
        if behind := [trajectory for trajectory in unscored if self.goes_on_unpruned(trajectory.state)]:
            return Step(behind, "explore")
        return Step(unscored, "thin", settings.final_width)

    def goes_on_unpruned(self, state: DecodeState) -> bool:
        return state.first_mask < self._block_end


class WindowSchedule:
    """The paper's. Steps count from 1, so step n is at t = T + 1 - n on its clock, which counts down."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        steps = _clock_blocks(settings) * settings.steps_per_block
        refine_from, thin_from = (_ceil(share * steps) for share in settings.window)
        self._first_thinning = steps + 1 - thin_from
        narrows = settings.initial_width > settings.final_width
        self._last_thinning = max(1, steps - refine_from) if narrows else 0
        self._last_prune = -math.inf
        self._num_rivals = settings.initial_width

    def plan(self, wave: list[Trajectory]) -> Step | None:
        # Those that a quorum paused catch up first.
        step = min(trajectory.state.num_steps for trajectory in wave) + 1
        wave = [trajectory for trajectory in wave if trajectory.state.num_steps < step]
        self._num_rivals = len(wave)
        if step > self._last_thinning:
            return None
        if step < min(self._first_thinning, self._last_thinning):
            return Step(wave, "explore")
        target = self._target(step)
        if target is None or not is_worth_a_prune(len(wave), target, self._settings):
            return Step(wave, "thin")
        self._last_prune = step
        return Step(wave, "thin", target)

    def goes_on_unpruned(self, state: DecodeState) -> bool:
        settings, step = self._settings, state.num_steps + 1
        if step < min(self._first_thinning, self._last_thinning):
            return True
        if step > self._last_thinning:
            return False
        target = self._target(step)
        return target is None or not is_worth_a_prune(self._num_rivals, target, settings)

    def _target(self, step: int) -> int | None:
        settings = self._settings
        if step == self._last_thinning:
            return settings.final_width
        if step - self._last_prune < settings.prune_interval:
            return None
        share = settings.decay ** -(step - self._first_thinning)
        return max(_ceil(settings.initial_width * share), settings.final_width)


def _clock_blocks(settings: Settings) -> int:
    """How many blocks count as the first."""
    return math.ceil(settings.prune_after / settings.block_length)


def _ceil(value: float) -> int:
    # 0.1 * 30 is a hair above 3 in floating point.
    return math.ceil(round(value, 9))
