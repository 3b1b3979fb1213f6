"""One denoising step for a group of trajectories: the rows to run, and what to commit."""

from array import array
from collections.abc import Hashable
from typing import NamedTuple

from vllm_prism.config.settings import Settings
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.commit import COMMIT_RULES
from vllm_prism.decoding.constraint import Constraint
from vllm_prism.decoding.editing import EditingState
from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.logit_edits import LogitEdit, LogitRules
from vllm_prism.decoding.rows import Prediction, Rounds, Row
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.stopping import StopChecker
from vllm_prism.decoding.trajectory import Trajectory


class _Group(NamedTuple):
    """The trajectories that one row serves."""

    members: list[Trajectory]
    is_refresh: bool


class Denoiser:
    """Denoises the trajectories of one search.

    Attributes:
        constraint: The grammar that they are held to, if any. Set it before the first step.
        num_computed_tokens: The positions of all the rows that it has asked for.
    """

    def __init__(
        self, settings: Settings, canvas: Canvas, stops: StopChecker, logit_rules: LogitRules
    ) -> None:
        self._settings = settings
        self._rule = COMMIT_RULES[settings.commit_by]
        self._share, self._remainder = divmod(settings.block_length, settings.steps_per_block)
        self._canvas = canvas
        self._stops = stops
        self._frozen_prompt: KVCache | None = None
        self._logit_rules = logit_rules
        self.constraint: Constraint | None = None
        self.num_computed_tokens = 0

    def step(self, trajectories: list[Trajectory], threshold: float, look_ahead: bool) -> Rounds[None]:
        """Commit some of each trajectory's current block. All that share a state must step together.

        Args:
            threshold: Masks whose confidence is above this commit too; 1 turns that off.
            look_ahead: Refresh, and predict the masks of later blocks too, so that there is a guess to score.
        """
        while trajectories:
            trajectories = yield from self.attempt(trajectories, threshold, look_ahead)

    def attempt(
        self, trajectories: list[Trajectory], threshold: float, look_ahead: bool = False
    ) -> Rounds[list[Trajectory]]:
        """Returns those whose cached step was not confident. They committed nothing, and must refresh."""
        groups = self._group(trajectories, look_ahead)
        rows = [self._row(group, look_ahead) for group in groups]
        predictions = yield rows
        in_doubt = []
        for group, row, prediction in zip(groups, rows, predictions, strict=True):
            confidence = max(prediction.top_probabilities[: 1 if self.constraint else row.num_sampled])
            is_unconfident = confidence < self._settings.refresh_below
            if is_unconfident and not group.is_refresh:
                in_doubt += group.members
                for trajectory in group.members:
                    trajectory.state.must_refresh = True
                continue
            self._commit(group.members, prediction, threshold)
            for state in {trajectory.state for trajectory in group.members}:
                state.num_unconfident = state.num_unconfident + 1 if is_unconfident else 0
                # One guess often makes the next tokens sure. After a run of them, a cached step is wasted.
                state.must_refresh = state.num_unconfident >= self._settings.refresh_after
                state.last_reads, state.last_prediction = row.reads, prediction
        return in_doubt

    def cohorts(self, trajectories: list[Trajectory]) -> list[list[Trajectory]]:
        """Those that would share a row in their next step."""
        return [group.members for group in self._group(trajectories, look_ahead=False)]

    def refreshes_next(self, state: DecodeState) -> bool:
        return self._canvas.is_exact or state.must_refresh or state.starts_block

    def _group(self, trajectories: list[Trajectory], look_ahead: bool) -> list[_Group]:
        """Trajectories whose rows would be equal share one."""
        groups: dict[Hashable, _Group] = {}
        by_state: dict[DecodeState, _Group] = {}
        for trajectory in trajectories:
            state = trajectory.state
            if state not in by_state:
                is_refresh = look_ahead or self.refreshes_next(state)
                # A refresh follows from the tokens and what is frozen; a cached step from all of its cache.
                if is_refresh:
                    origin = self._origin(state) if self._canvas.num_frozen else None
                    key: Hashable = (
                        origin,
                        state.num_steps,
                        state.block,
                        state.tokens[self._canvas.answer_start :].tobytes(),
                    )
                else:
                    key = state.cache, state.tokens[state.block[0] :].tobytes()
                if key not in groups:
                    groups[key] = _Group([], is_refresh)
                by_state[state] = groups[key]
            by_state[state].members.append(trajectory)
        return list(groups.values())

    def _row(self, group: _Group, look_ahead: bool) -> Row:
        canvas, state = self._canvas, group.members[0].state
        length = canvas.attended(state.block)
        origin = self._origin(state) if canvas.num_frozen else None
        if group.is_refresh:
            can_reuse = canvas.block_causal or origin is not None
            positions = canvas.refreshed(state.block, state.num_reusable if can_reuse else 0)
        else:
            positions = canvas.stepped(state.block, state.masked, state.changed)
        sampled = state.open_positions
        row = Row(
            tokens=_take(state.tokens, positions),
            positions=positions,
            length=length,
            reads=sampled + state.later_masks() if look_ahead else sampled,
            shift=canvas.shift,
            num_sampled=len(sampled),
            seeds=[trajectory.seed for trajectory in group.members],
            step=state.num_steps + 1,
            reply_start=canvas.answer_start,
            parent=state.cache if len(positions) < length else None,
        )
        if self.constraint:
            row.edits = [LogitEdit(0, 1, self.constraint.at(state.settled, len(state.changed)).allowed())]
        if self._logit_rules.are_any:
            row.edits = [*self._logit_rules.edits(row.reads, canvas.answer_start), *row.edits]
        if canvas.keeps_pages:
            row.cache = self._cache_of(row, state, group.is_refresh, origin)
        num_reusable = canvas.attention_start(state.block[0])
        for trajectory in group.members:
            trajectory.state.cache, trajectory.state.num_reusable = row.cache, num_reusable
        self.num_computed_tokens += len(positions)
        return row

    def _origin(self, state: DecodeState) -> KVCache | None:
        """The cache whose frozen positions the state's next row keeps; None if it must compute them."""
        canvas, cache = self._canvas, state.cache
        if canvas.block_causal:
            self._frozen_prompt = self._frozen_prompt or KVCache.of_prefix(state.tokens[: canvas.num_frozen])
            return self._frozen_prompt
        # The prompt is stored after the answer, so it moves when the horizon does.
        if cache is None or cache.length != canvas.attended(state.block):
            return None
        return cache.origin or cache

    def _cache_of(self, row: Row, state: DecodeState, is_refresh: bool, origin: KVCache | None) -> KVCache:
        canvas, basis = self._canvas, None
        if is_refresh and canvas.block_causal:
            tokens = state.tokens[canvas.num_frozen : row.length]
            return KVCache(tokens, canvas.unfrozen(row.length), row.length, origin=origin)
        if not is_refresh and (basis := row.parent) and self._settings.cache == "adaptive":
            # It rewrites the whole block, so the steps since the last refresh have left no mark.
            basis = basis.basis or basis
        return KVCache(row.tokens, row.positions, row.length, basis, origin)

    def _commit(self, members: list[Trajectory], prediction: Prediction, threshold: float) -> None:
        chosen_by_quota: dict[int, list[int]] = {}
        states_by_outcome: dict[Hashable, DecodeState] = {}
        for seed_index, trajectory in enumerate(members):
            state = trajectory.state
            if trajectory.is_greedy:
                prediction = prediction.greedy_for(seed_index)
            quota = self._quota(state)
            if self.constraint:
                chosen = self._grammatical_run(state, prediction, seed_index, quota, threshold)
            elif isinstance(state, EditingState):
                chosen = self._fills_and_edits(state, prediction, seed_index, quota, threshold)
            elif self._rule.uses_samples or quota not in chosen_by_quota:
                # A step that looks ahead has also read the masks of later blocks.
                masks = range(prediction.num_sampled)
                chosen = self._rule.choose(prediction, seed_index, quota, threshold, masks)
                chosen_by_quota[quota] = chosen
            else:
                chosen = chosen_by_quota[quota]
            if len(members) == 1:
                state.commit(chosen, prediction, seed_index, self._stops)
                return
            # Those that commit the same tokens to the same state go on sharing one.
            tokens, _ = prediction.samples(seed_index)
            outcome = state, *chosen, *map(tokens.__getitem__, chosen)
            if outcome not in states_by_outcome:
                states_by_outcome[outcome] = state.copy()
                states_by_outcome[outcome].commit(chosen, prediction, seed_index, self._stops)
            trajectory.state = states_by_outcome[outcome]

    def _grammatical_run(
        self, state: DecodeState, prediction: Prediction, seed_index: int, quota: int, threshold: float
    ) -> list[int]:
        """The first mask was sampled under the grammar. Each next one must happen to suit it."""
        assert self.constraint is not None
        length = self._rule.run_length(prediction, seed_index, quota, threshold)
        tokens = list(map(int, prediction.samples(seed_index)[0][:length]))
        if not (length := self.constraint.at(state.settled, len(state.changed)).num_accepted(tokens)):
            raise ValueError("the grammar allows no token that this model can write")
        return list(range(length))

    def _fills_and_edits(
        self, state: EditingState, prediction: Prediction, seed_index: int, quota: int, threshold: float
    ) -> list[int]:
        masks = [index for index, position in enumerate(state.open_positions) if position in state.masked]
        fills = self._rule.choose(prediction, seed_index, quota, threshold, masks)
        return sorted(fills + state.edits(prediction, seed_index, self._settings.edit_threshold or 0))

    def _quota(self, state: DecodeState) -> int:
        """The fewest masks that its next step commits."""
        num_taken = state.steps_in_block
        if self._canvas.spreads_commits:
            return round(len(state.masked) / max(1, self._settings.steps_per_block - num_taken)) or 1
        return self._share + (num_taken < self._remainder) or 1


def _take(tokens: array, positions: array) -> array:
    start, end = positions[0], positions[-1] + 1
    if end - start == len(positions):
        return tokens[start:end]
    return array("i", map(tokens.__getitem__, positions))
