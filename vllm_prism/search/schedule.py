"""The clock of a search: its stages, and when it prunes."""

import math

from vllm_prism.config.settings import Settings


class Schedule:
    """Steps count from 1, so step n is at t = T + 1 - n on the paper's clock, which counts down."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        steps = settings.steps_per_block
        refine_from, thin_from = (_ceil(share * steps) for share in settings.window)
        has_stages = settings.initial_width > settings.final_width
        self._first_thinning = steps + 1 - thin_from
        self._last_thinning = max(1, steps - refine_from) if has_stages else 0

    def stage(self, step: int) -> str:
        if step > self._last_thinning:
            return "refine"
        if step < min(self._first_thinning, self._last_thinning):
            return "explore"
        return "thin"

    def prune_target(self, step: int, width: int, last_prune: int | None) -> int | None:
        """The width to prune to after this step, or None if there is no prune."""
        settings = self._settings
        if self.stage(step) != "thin":
            return None
        if step == self._last_thinning:
            target = settings.final_width
        elif last_prune is None or step - last_prune >= settings.prune_interval:
            share = settings.decay ** -(step - self._first_thinning)
            target = max(_ceil(settings.initial_width * share), settings.final_width)
        else:
            return None
        return target if width > target else None

    def threshold(self, step: int) -> float:
        """This step's `commit_threshold`; 1 while that is off."""
        settings = self._settings
        is_on = settings.early_commit == "always" or step > self._last_thinning
        return settings.commit_threshold if is_on else 1


def _ceil(value: float) -> int:
    # 0.1 * 30 is a hair above 3 in floating point.
    return math.ceil(round(value, 9))
