"""Steps for more trajectories than have room for their KV caches.

If all took one step in turn, each would find its cache dropped. So a few at a time take many steps, and their
states are handed out one step at a time. The search sees what it would have seen with room for all.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.denoiser import Denoiser
from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.rows import Rounds
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.trajectory import Trajectory

# In a block-causal model, a run ends once it has computed this many times what a dropped cache costs.
_TOKENS_PER_RESTORED = 12
# Bounds the memory of one search's states that are not yet due, to about 130 MB.
_MAX_POSITIONS = 1 << 23


class Outlook(NamedTuple):
    """What the search can say of the steps to come.

    Attributes:
        may_go_on: Whether a state's next step will be one like this.
        may_pause: Whether some of the twins that part may be left for good.
    """

    may_go_on: Callable[[DecodeState], bool]
    may_pause: bool


class RunAhead:
    """A `Denoiser` within a limit.

    Attributes:
        max_caches: How many trajectories have room for their caches; None if all have.
    """

    def __init__(self, denoiser: Denoiser, canvas: Canvas, initial_width: int) -> None:
        self._denoiser = denoiser
        self._canvas = canvas
        self._max_positions = _MAX_POSITIONS // initial_width
        self._threshold = 1.0
        self._ahead: dict[Trajectory, deque[DecodeState]] = {}
        self.max_caches: int | None = None

    def live_caches(self, trajectories: list[Trajectory]) -> set[KVCache | None]:
        """Those that the next rows of these trajectories would read."""
        ahead = self._ahead
        return {(ahead[own][-1] if own in ahead else own.state).cache for own in trajectories}

    def step(
        self, trajectories: list[Trajectory], threshold: float, look_ahead: bool, outlook: Outlook
    ) -> Rounds[None]:
        """As `Denoiser.step`."""
        if threshold != self._threshold:
            self._ahead, self._threshold = {}, threshold
        if look_ahead:
            self._ahead = {own: states for own, states in self._ahead.items() if own not in trajectories}
        elif self._ahead or self.max_caches:
            return self._step_in_turns(trajectories, outlook)
        return self._denoiser.step(trajectories, threshold, look_ahead)

    def _step_in_turns(self, trajectories: list[Trajectory], outlook: Outlook) -> Rounds[None]:
        behind = [trajectory for trajectory in trajectories if trajectory not in self._ahead]
        cohorts = self._denoiser.cohorts(behind)
        if self.max_caches is None or (behind == trajectories and len(cohorts) <= self.max_caches):
            yield from self._denoiser.step(behind, self._threshold, look_ahead=False)
        else:
            yield from self._run(cohorts, outlook)
        for trajectory in filter(self._ahead.__contains__, trajectories):
            trajectory.state = self._ahead[trajectory].popleft()
            if not self._ahead[trajectory]:
                del self._ahead[trajectory]

    def _run(self, cohorts: list[list[Trajectory]], outlook: Outlook) -> Rounds[None]:
        """Step the cohorts, depth first, each until it is a good time to drop its cache."""
        passed: dict[Trajectory, list[DecodeState]] = {own: [] for cohort in cohorts for own in cohort}
        while cohorts:
            # One cache is left for what those that wait have in common.
            size = max(1, self.max_caches - 1) if self.max_caches else len(cohorts)
            turn, cohorts = cohorts[:size], cohorts[size:]
            moving = [trajectory for cohort in turn for trajectory in cohort]
            copies = {state: state.copy() for state in {trajectory.state for trajectory in moving}}
            before = {trajectory: copies[trajectory.state] for trajectory in moving}
            in_doubt = yield from self._denoiser.attempt(moving, self._threshold)
            for trajectory in before.keys() - in_doubt:
                passed[trajectory].append(before[trajectory])
            for trajectory in moving:
                self._keep_what_is_needed(trajectory.state)

            going_on = []
            for parts in map(self._denoiser.cohorts, turn):
                may_be_left = len(parts) > 1 and outlook.may_pause
                for part in parts:
                    state, num_steps = part[0].state, len(passed[part[0]])
                    if not num_steps or (not may_be_left and self._goes_on(state, num_steps, outlook)):
                        going_on.append(part)
            cohorts = going_on + cohorts
        self._ahead |= {own: deque([*states[1:], own.state]) for own, states in passed.items()}

    def _goes_on(self, state: DecodeState, num_steps: int, outlook: Outlook) -> bool:
        """A step ahead may be wasted, and can't share a row with a later run, so runs are kept short."""
        canvas = self._canvas
        if state.end or not outlook.may_go_on(state) or num_steps * len(state.tokens) >= self._max_positions:
            return False
        if not self._denoiser.refreshes_next(state):
            return True
        num_restored = canvas.attended(state.block) - canvas.num_frozen
        return (
            canvas.block_causal and num_steps * canvas.attention_block < _TOKENS_PER_RESTORED * num_restored
        )

    def _keep_what_is_needed(self, state: DecodeState) -> None:
        """A refresh in a bidirectional model reads only the frozen positions of a cache."""
        canvas = self._canvas
        if state.cache and (state.end or (not canvas.block_causal and self._denoiser.refreshes_next(state))):
            state.cache = (state.cache.origin or state.cache) if canvas.num_frozen else None
