"""One answer in the making."""

from dataclasses import dataclass

from vllm_prism.search import seeds
from vllm_prism.search.draft import Draft
from vllm_prism.search.settings import Settings


@dataclass(slots=True, eq=False)
class Trajectory:
    """A line of draws.

    Attributes:
        name: Unique in its search, in order of birth.
        draft: What they have made so far.
        score: What the verifier last made of it, or of the parent that it was forked from.
    """

    name: int
    seed: int
    draft: Draft
    score: float = 0.0

    def fork(
        self, name: int, step: int, index: int, settings: Settings, answer_start: int
    ) -> tuple["Trajectory", list[int]]:
        """The `index`-th child at this step, and the positions that it masked again."""
        child = Trajectory(name, seeds.derive(self.seed, step, index), self.draft.copy(), self.score)
        sureness = self.draft.sureness("entropy" if settings.remask_by == "entropy" else "top")
        pool = sorted(sureness, key=sureness.__getitem__)
        if settings.remask_by != "random":
            del pool[settings.remask_pool :]
        pool.sort(key=lambda position: seeds.derive(child.seed, position - answer_start))
        remasked = sorted(pool[: settings.remask_count])
        child.draft.remask(remasked)
        return child, remasked
