"""One denoising step for a group of trajectories: the rows to run, and what to commit."""

import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from operator import itemgetter

from vllm_prism.search.canvas import Canvas
from vllm_prism.search.draft import Draft, Forecast
from vllm_prism.search.ending import Ending
from vllm_prism.search.rows import ENTROPY, MARGIN, TOP, Prediction, Rounds, Row
from vllm_prism.search.schedule import Schedule
from vllm_prism.search.settings import Settings
from vllm_prism.search.trajectory import Trajectory

# The trajectories that one row serves, and whether that row is fresh.
_Group = tuple[list[Trajectory], bool]


class Denoiser:
    def __init__(self, settings: Settings, canvas: Canvas, schedule: Schedule, ending: Ending) -> None:
        self._commit_by = settings.commit_by
        self._refresh_below = settings.refresh_below
        self._is_traced = settings.trace
        self._canvas = canvas
        self._schedule = schedule
        self._ending = ending
        self._sequences = itertools.count(1)

    def step(self, trajectories: list[Trajectory], step: int, look_ahead: bool) -> Rounds[None]:
        """Commit some of each trajectory's current block. All who share a draft must step together.

        With `look_ahead` the step is a refresh, and predicts the masks of later blocks too.
        """
        refresh = look_ahead or self._canvas.is_exact
        while trajectories:
            groups = self._alike(trajectories, refresh)
            rows = [self._row(members, is_fresh, step, look_ahead) for members, is_fresh in groups]
            trajectories = self._advance(groups, rows, (yield rows), step, look_ahead)
            refresh = True

    def _alike(self, trajectories: list[Trajectory], refresh: bool) -> Iterable[_Group]:
        groups: dict[Hashable, _Group] = {}
        start = self._canvas.answer_start
        for trajectory in trajectories:
            draft = trajectory.draft
            # A fresh row follows from the tokens alone; a cached one also from what its cache last saw.
            if is_fresh := refresh or draft.needs_refresh:
                key: Hashable = draft.tokens[start:].tobytes()
            else:
                key = draft.sequence, draft.tokens[draft.block[0] :].tobytes()
            if key in groups:
                groups[key][0].append(trajectory)
            else:
                groups[key] = [trajectory], is_fresh
        return groups.values()

    def _row(self, members: list[Trajectory], is_fresh: bool, step: int, look_ahead: bool) -> Row:
        canvas, draft = self._canvas, members[0].draft
        block, masked = draft.block, draft.masked
        if is_fresh:
            positions = canvas.refreshed(block, draft.num_valid)
        else:
            positions = canvas.stepped(block, masked, draft.changed)
        start, end = positions[0], positions[-1] + 1
        if end - start == len(positions):
            tokens = draft.tokens[start:end]
        else:
            tokens = array("i", map(draft.tokens.__getitem__, positions))

        reads, length = masked + draft.later_masks() if look_ahead else masked, canvas.attended(block)
        parent = draft.sequence if len(positions) < length else None
        sequence, seeds = next(self._sequences) if canvas.keeps_pages else None, []
        num_valid = canvas.attention_start(block[0])
        for trajectory in members:
            seeds.append(trajectory.seed)
            trajectory.draft.sequence, trajectory.draft.num_valid = sequence, num_valid
        return Row(tokens, positions, length, reads, canvas.shift, len(masked), seeds, step, sequence, parent)

    def _advance(
        self,
        groups: Iterable[_Group],
        rows: list[Row],
        predictions: list[Prediction],
        step: int,
        look_ahead: bool,
    ) -> list[Trajectory]:
        """Commit what was predicted. Returns the trajectories whose cached row was in doubt instead."""
        threshold, doubters = self._schedule.threshold(step), []
        for (members, is_fresh), row, prediction in zip(groups, rows, predictions, strict=True):
            top = prediction.each(TOP, row.num_drawn).tolist()
            if (surest := max(top)) < self._refresh_below and not is_fresh:
                doubters += members
                continue
            self._commit(members, prediction, top, surest, threshold)
            if look_ahead or self._is_traced:
                forecast = Forecast(row.reads, prediction, row.num_drawn)
                for trajectory in members:
                    trajectory.draft.forecast = forecast
        return doubters

    def _commit(
        self,
        members: list[Trajectory],
        prediction: Prediction,
        top: list[float],
        surest: float,
        threshold: float,
    ) -> None:
        """`top` holds the top probabilities of the current block's masks, and `surest` the largest."""
        merit, width = top, len(members)
        if self._commit_by == "entropy":
            merit = [-entropy for entropy in prediction.each(ENTROPY, len(top))]
        elif self._commit_by == "margin":
            merit = prediction.each(MARGIN, len(top)).tolist()
        sure = _above(top, threshold) if surest > threshold else []

        chosen, chosen_for = [], 0
        outcomes: dict[Hashable, Draft] = {}
        for member, trajectory in enumerate(members):
            draft = trajectory.draft
            quota = self._schedule.quota(draft.steps_in_block)
            if self._commit_by == "sampled":
                own = prediction.drawn_probability(member, width).tolist()
                chosen = _choose(own, quota, _above(own, threshold))
            elif quota != chosen_for:
                chosen, chosen_for = _choose(merit, quota, sure), quota
            if width > 1:
                outcome = draft, itemgetter(*chosen)(prediction.drawn(member, width)), *chosen
                if outcome in outcomes:
                    trajectory.draft = outcomes[outcome]
                    continue
                trajectory.draft = outcomes[outcome] = draft = draft.copy()
            draft.in_doubt = surest < self._refresh_below
            draft.commit(chosen, prediction, member, width, self._ending)


def _above(probabilities: Sequence[float], threshold: float) -> list[int]:
    return [index for index, probability in enumerate(probabilities) if probability > threshold]


def _choose(merit: list[float], quota: int, sure: list[int]) -> list[int]:
    """The `quota` entries of most merit, ties going left, and the `sure` ones too; ascending."""
    if quota == 1:
        best = [merit.index(max(merit))]
        return sorted({*best, *sure}) if sure else best
    return sorted({*sorted(range(len(merit)), key=merit.__getitem__, reverse=True)[:quota], *sure})
